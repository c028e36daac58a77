"""Finds the compilers. Only a build needs them; a cache hit never comes here."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from .errors import BuildError

_COMPILERS = {"cuda": "nvcc", "hip": "hipcc"}
_HOME_VARIABLES = {"cuda": ("CUDA_HOME", "CUDA_PATH"), "hip": ("ROCM_HOME", "ROCM_PATH")}
_USUAL_HOMES = {"cuda": "/usr/local/cuda", "hip": "/opt/rocm"}


def cxx() -> str:
    name = os.environ.get("CXX", "c++")
    if path := shutil.which(name):
        return path
    raise BuildError(f"jitkv needs a C++ compiler and found no {name!r}: install g++ or set CXX")


def ninja() -> str:
    """Makes sure that ninja is on PATH, where cpp_extension looks, in a venv not activated too."""
    if path := shutil.which("ninja"):
        return path
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    if not (BIN_DIR and (path := shutil.which("ninja", path=BIN_DIR))):
        raise BuildError("jitkv needs ninja and found none: pip install ninja")
    os.environ["PATH"] = os.pathsep.join(filter(None, [os.environ.get("PATH"), BIN_DIR]))
    return path


def home(platform: str) -> Path:
    """The folder of the CUDA toolkit or of ROCm."""
    compiler, variables = _COMPILERS[platform], _HOME_VARIABLES[platform]
    for variable in variables:
        if chosen := os.environ.get(variable):
            if not Path(chosen, "bin", compiler).exists():
                raise BuildError(f"{variable} is {chosen}, which has no bin/{compiler}")
            return Path(chosen).absolute()
    if found := shutil.which(compiler):
        return _home_of(Path(found).resolve())
    if Path(_USUAL_HOMES[platform], "bin", compiler).exists():
        return Path(_USUAL_HOMES[platform])
    raise BuildError(f"jitkv needs {compiler} and found none: put it on PATH or set {variables[0]}")


def runtime_major(platform: str) -> int:
    """The major version of the CUDA or HIP runtime that the toolkit links to."""
    root = home(platform)
    header, pattern, divisor = {
        "cuda": ("cuda_runtime_api.h", r"#define\s+CUDART_VERSION\s+(\d+)", 1000),
        "hip": ("hip/hip_version.h", r"#define\s+HIP_VERSION_MAJOR\s+(\d+)", 1),
    }[platform]
    for path in [root / "include" / header, *root.glob(f"targets/*/include/{header}")]:
        if path.exists() and (match := re.search(pattern, path.read_text(errors="replace"))):
            return int(match[1]) // divisor
    raise BuildError(f"the toolkit in {root} has no include/{header}: install its runtime headers")


def _home_of(compiler: Path) -> Path:
    if compiler.name == "nvcc":
        # What is on PATH may be a wrapper script; a dry run tells where the real one lies.
        dry_run = [str(compiler), "--dryrun", "-E", "-x", "cu", os.devnull]
        report = subprocess.run(dry_run, capture_output=True, text=True).stderr
        if match := re.search(r"^#\$ _HERE_=(.+)$", report, re.MULTILINE):
            return Path(match[1]).parent
    return compiler.parent.parent
