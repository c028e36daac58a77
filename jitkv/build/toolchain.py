"""Finds the compilers. Only a build needs them; a cache hit never comes here."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from . import forks, settings
from .errors import BuildError
from .target import Target

_COMPILERS = {"cuda": "nvcc", "hip": "hipcc"}
_HOME_VARIABLES = {"cuda": ("CUDA_HOME", "CUDA_PATH"), "hip": ("ROCM_HOME", "ROCM_PATH")}
_USUAL_HOMES = {"cuda": "/usr/local/cuda", "hip": "/opt/rocm"}
_PYPI_CUDA = 13  # the first version whose wheels hold nvcc
# The packages of ROCm's wheels. The first holds all of the second, once `rocm-sdk init` has run.
_ROCM_PACKAGES = ("_rocm_sdk_devel", "_rocm_sdk_core")
_RUNTIMES = {"cuda": "libcudart.so", "hip": "libamdhip64.so"}


def cxx() -> str:
    name = settings.program("CXX") or "c++"
    if path := shutil.which(name):
        return os.path.abspath(path)
    raise BuildError(f"jitkv needs a C++ compiler and found no {name!r}: install g++ or set CXX")


def ninja() -> str:
    """Makes sure that ninja is on PATH, where cpp_extension looks, in a venv not activated too."""
    if path := shutil.which("ninja"):
        return path
    try:
        with forks.postponed:
            from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    if not (BIN_DIR and (path := shutil.which("ninja", path=BIN_DIR))):
        raise BuildError("jitkv needs ninja and found none: pip install ninja")
    os.environ["PATH"] = os.pathsep.join(filter(None, [os.environ.get("PATH"), BIN_DIR]))
    return path


def require(target: Target) -> None:
    """Raises one error that names every tool that a build for `target` lacks."""
    missing = []
    for find in tools_for(target).values():
        try:
            find()
        except BuildError as error:
            missing.append(str(error))
    if missing:
        raise BuildError("; ".join(missing))


def tools_for(target: Target) -> dict[str, Callable[[], object]]:
    """Each tool's name, and a function that finds it or raises BuildError."""
    tools: dict[str, Callable[[], object]] = {"c++": cxx, "ninja": ninja}
    if target.is_gpu:
        tools[_COMPILERS[target.platform]] = lambda: home(target.platform, target.runtime_major)
    return tools


def home(platform: str, major: int | None = None) -> Path:
    """The folder of the CUDA toolkit or of ROCm: the first found, or the first of that version."""
    others = {}
    for root in _homes(platform):
        try:
            found = runtime_major(platform, root)
        except BuildError as error:  # what is on PATH may be a wrapper, outside any toolkit
            others[root] = str(error)
            continue
        if major in (None, found):
            return root
        others[root] = f"version {found} in {root}"
    wanted = _COMPILERS[platform] + (f" of {platform.upper()} {major}" if major else "")
    fix = f"put it on PATH or set {_HOME_VARIABLES[platform][0]}"
    if platform == "cuda" and major in (None, _PYPI_CUDA):
        fix += ", or install jitkv's nvcc extra"
    raise BuildError(
        f"jitkv needs {wanted} and found {', '.join(others.values()) or 'none'}: {fix}"
    )


def runtime_major(platform: str, root: Path) -> int:
    """The major version of the CUDA or HIP runtime that the toolkit in `root` links to."""
    header, pattern, divisor = {
        "cuda": ("cuda_runtime_api.h", r"#define\s+CUDART_VERSION\s+(\d+)", 1000),
        "hip": ("hip/hip_version.h", r"#define\s+HIP_VERSION_MAJOR\s+(\d+)", 1),
    }[platform]
    for path in [root / "include" / header, *root.glob(f"targets/*/include/{header}")]:
        if path.exists() and (match := re.search(pattern, path.read_text(errors="replace"))):
            return int(match[1]) // divisor
    raise BuildError(f"one in {root} without its runtime header include/{header}")


def runtime_links(target: Target) -> dict[str, Path]:
    """Wheels hold a runtime only under its versioned name. This is the name the linker wants."""
    name = _RUNTIMES[target.platform]
    library = home(target.platform, target.runtime_major) / "lib" / f"{name}.{target.runtime_major}"
    return {name: library} if library.exists() else {}


def environment(target: Target) -> dict[str, str]:
    """The variables that a build runs with. torch and the compilers take a blank one as given."""
    variables = dict(os.environ, CXX=cxx())
    variables.pop("MAX_JOBS", None)  # it counts builds, and each has one source
    for name in ("CC", "PYTORCH_NVCC"):
        if not settings.is_set(name):
            variables.pop(name, None)
    if not target.is_gpu:
        return variables
    root = home(target.platform, target.runtime_major)
    for name in variables.keys() & _HOME_VARIABLES[target.platform]:
        variables[name] = str(root)
    # Wheels hold no symbolic links, and some of their compilers look for this folder through one.
    bitcode = root / "lib/llvm/amdgcn/bitcode"
    if bitcode.is_dir() and not settings.is_set("HIP_DEVICE_LIB_PATH"):
        variables["HIP_DEVICE_LIB_PATH"] = str(bitcode)
    return variables


def _homes(platform: str) -> Iterator[Path]:
    compiler = _COMPILERS[platform]
    for variable in _HOME_VARIABLES[platform]:
        if chosen := settings.path(variable):
            if not (chosen / "bin" / compiler).exists():
                raise BuildError(f"{variable} is {chosen}, which has no bin/{compiler}")
            yield chosen
            return
    if platform == "hip":  # first, since a torch that came with these runs on them
        yield from _in_wheels(compiler, *_ROCM_PACKAGES)
    if found := shutil.which(compiler):
        yield _home_of(Path(found).resolve())
    if Path(_USUAL_HOMES[platform], "bin", compiler).exists():
        yield Path(_USUAL_HOMES[platform])
    if platform == "cuda":
        yield from _in_wheels(compiler, f"nvidia/cu{_PYPI_CUDA}")


def _in_wheels(compiler: str, *packages: str) -> Iterator[Path]:
    roots = (Path(folder, package).absolute() for folder in sys.path for package in packages)
    return (root for root in roots if os.path.exists(root / "bin" / compiler))


@functools.cache
def _home_of(compiler: Path) -> Path:
    if compiler.name == "nvcc":
        # What is on PATH may be a wrapper script; a dry run tells where the real one lies.
        dry_run = [str(compiler), "--dryrun", "-E", "-x", "cu", os.devnull]
        report = forks.run(
            dry_run, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ).stderr
        if match := re.search(r"^#\$ _HERE_=(.+)$", report, re.MULTILINE):
            return Path(match[1]).parent
    return compiler.parent.parent
