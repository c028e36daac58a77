"""Compiles HIP source for the host, against the stand-in headers and the fibre runtime."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import filelock
import platformdirs
import torch

from tests.simulator.instrument import instrument

HERE = Path(__file__).parent
TORCH = Path(torch.__file__).parent

COMPILE_FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden"]
KERNEL_FLAGS = [
    *("-O1", "-fno-unroll-loops", "-fno-strict-aliasing", "-fconvergent-functions", "-w"),
    *("-D__HIP_PLATFORM_AMD__", "-D__HIP_DEVICE_COMPILE__", "-D__HIPCC__"),
    # Their handlers are in runtime/memory.cpp.
    "-fsanitize=array-bounds,shift-exponent,integer-divide-by-zero",
]


@functools.cache
def clang():
    """A host clang with __bf16 arithmetic, which came in version 17, or None."""
    found = (shutil.which(f"clang++-{version}") for version in (22, 23, 21, 20, 19, 18, 17))
    return next(filter(None, found), None)


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _contents(folder):
    return [path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()]


def _clang(*arguments, stdin=None):
    command = [clang(), *COMPILE_FLAGS, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the simulator's compiler failed:\n{done.stderr}")
    return done.stdout


def _library(name, arguments, make_input=lambda: None):
    cache = os.environ.get("JITKV_CACHE_DIR") or platformdirs.user_cache_dir("jitkv")
    library = Path(f"{cache.rstrip('/')}-simulator") / f"{name}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            _clang("-shared", "-Wl,--no-undefined", *arguments, "-o", partial, stdin=make_input())
            partial.rename(library)
    return library


@functools.cache
def _runtime_path():
    files = [*_contents(HERE / "runtime"), *_contents(HERE / "include")]
    name = f"runtime-{_digest(files, (HERE / 'instrument.py').read_bytes(), torch.__file__)}"
    sources = sorted((HERE / "runtime").glob("*.cpp"))
    link = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10"]
    return _library(f"{name}-{torch.__version__}", ["-O2", f"-I{TORCH}/include", *sources, *link])


@functools.cache
def runtime():
    return ctypes.CDLL(str(_runtime_path()))


def compile_hip(source, arch, include_dirs=(), headers=()):
    """The path of a library that runs `source` as `arch`. `headers` joins the cache key."""
    flags = [*KERNEL_FLAGS, f"-D__{arch}__"]
    name = f"{arch}-{_digest(source, headers, flags, _runtime_path().name)}"
    flags += [f"-I{folder}" for folder in (HERE / "include", *include_dirs)]

    def checked_ir():
        ir = _clang(*flags, "-S", "-emit-llvm", "-o", "-", "-x", "c++", "-", stdin=source)
        return instrument(ir)

    inputs = ["-x", "ir", "-", "-x", "none", _runtime_path()]
    return _library(name, ["-O1", "-Xclang", "-disable-llvm-passes", *inputs], checked_ir)
