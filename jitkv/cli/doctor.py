"""Show the versions, the target and the toolchain, and what is missing.

It exits with 1 if a kernel for the target could not be built here.
"""

import argparse
import contextlib
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from ..build import entry, settings, toolchain, trust, upkeep
from ..build import target as targets
from ..build.errors import BuildError
from ._device import describe

_VARIABLES = ("JITKV_", "CUDA_HOME", "CUDA_PATH", "ROCM_HOME", "ROCM_PATH", "CXX", "MAX_JOBS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="check for this target (default: the best device present)")


def show(label: str, text: object) -> None:
    print(f"{label:<10}{text}", flush=True)


def show_versions(device: torch.device) -> None:
    try:
        show("jitkv", metadata.version("jitkv"))
    except metadata.PackageNotFoundError:
        show("jitkv", "not installed; running from its source")
    runtime = f"HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    show("torch", f"{torch.__version__}, {runtime.replace('CUDA None', 'for CPU only')}")
    show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    show("device", describe(device))


def run(args: argparse.Namespace) -> int:
    device = targets.best_device()
    show_versions(device)
    if device.type == "cpu" and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
        show("note", "this machine has a GPU driver, but this torch sees no GPU")
    problems = _check_tools(args.target, device)
    with contextlib.suppress(BuildError, ValueError):  # of the settings, which are checked below
        problems += _check_folders()
    for name, value in sorted(os.environ.items()):
        if name.startswith(_VARIABLES):
            show("set", f"{name}={value}")
    for read in (
        settings.cache_dir,
        settings.prebuilt_dirs,
        settings.jit_disabled,
        settings.debug,
        settings.dependent_launch,
        settings.max_jobs,
        settings.prefix_min_batch,
    ):
        try:
            read()
        except (BuildError, ValueError) as error:
            problems.append(str(error))
    for problem in problems:
        show("PROBLEM", problem)
    print("Only kernels that are already built will run." if problems else "Ready to build.")
    return 1 if problems else 0


def _check_tools(name: str | None, device: torch.device) -> list[str]:
    try:
        target = targets.named(name) if name else targets.of_device(device)
    except BuildError as error:
        return [str(error)]
    show("target", target.arch)
    problems = []
    for tool, find in toolchain.tools_for(target).items():
        try:
            path = Path(str(find()))
            show(tool, _version(path / "bin" / tool if path.is_dir() else path))
        except (BuildError, ValueError, OSError, subprocess.SubprocessError) as error:
            problems.append(str(error))
    return problems


def _version(program: Path) -> str:
    done = subprocess.run(
        [program, "--version"], capture_output=True, text=True, timeout=60, check=True
    )
    lines = done.stdout.splitlines() or [""]
    return f"{program}: {next((line for line in lines if 'release' in line), lines[0])}"


def _check_folders() -> list[str]:
    cache, problems = settings.cache_dir(), []
    for root in settings.searched_dirs():
        try:
            libraries = sum(one.is_usable() for one in upkeep.entries(root))
        except OSError as error:
            problems.append(str(error))
            continue
        show("cache" if root == cache else "prebuilt", f"{root}: {libraries} libraries")
        if risk := trust.risk_in(root, root / entry.FORMAT):
            show("warning", f"other users can change the code in it: {risk}")
        if root != cache and not libraries:
            show("warning", "it should be a copy of a cache folder that `jitkv warm` filled")
    nearest = next(path for path in (cache / entry.FORMAT / "x").parents if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        problems.append(f"{nearest} is not a writable folder: set JITKV_CACHE_DIR to one")
    return problems
