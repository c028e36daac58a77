"""Compiles HIP and CUDA source for the host, against the stand-in headers and the fibre runtime."""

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

from tests.simulator import ptx
from tests.simulator.instrument import instrument

HERE = Path(__file__).parent
TORCH = Path(torch.__file__).parent

COMPILE_FLAGS = [
    *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    # An error finds its source lines through the frames.
    *("-fno-omit-frame-pointer", "-fno-optimize-sibling-calls"),
]
KERNEL_FLAGS = [
    *("-O1", "-fno-unroll-loops", "-fconvergent-functions", "-w"),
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
    assert clang(), "the simulator needs clang++-17 or newer"
    command = [clang(), *COMPILE_FLAGS, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the simulator's compiler failed:\n{done.stderr}")
    return done.stdout


@functools.cache
def _cache():
    """Beside jitkv's own cache."""
    cache = os.environ.get("JITKV_CACHE_DIR") or platformdirs.user_cache_dir("jitkv")
    return Path(f"{Path(cache).absolute()}-simulator")


def _library(name, arguments, make_input=lambda: None):
    library = _cache() / f"{name}.so"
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
    name = f"runtime-{_digest(files, COMPILE_FLAGS, torch.__file__, _cache())}"
    sources = sorted((HERE / "runtime").glob("*.cpp"))
    link = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10"]
    return _library(f"{name}-{torch.__version__}", ["-O2", f"-I{TORCH}/include", *sources, *link])


@functools.cache
def runtime():
    return ctypes.CDLL(str(_runtime_path()))


def _for_the_host(source, arch):
    """The source as plain C++, and the flags that it needs."""
    if arch != "sm_90":
        names = ("HIP_PLATFORM_AMD", "HIP_DEVICE_COMPILE", "HIPCC", arch)
        return source, [f"-I{HERE}/include", *(f"-D__{name}__" for name in names), "-x", "c++"]
    flags = [f"-I{HERE}/include/cuda", "-DJITKV_SM=90", "-E", "-x", "c++", "-"]
    code = ptx.translate(_clang(*KERNEL_FLAGS, *flags, stdin=source))
    # Line tables slow a build, which the many AMD kernels cannot afford.
    return code, ["-gdwarf-4", "-gline-tables-only", "-x", "c++-cpp-output"]


@functools.cache
def load(source, arch):
    """A library that runs the self-contained `source` as `arch`."""
    tools = [(HERE / name).read_bytes() for name in ("compiler.py", "instrument.py", "ptx.py")]
    name = f"{arch}-{_digest(source, tools, _runtime_path().name)}"

    def checked_ir():
        code, flags = _for_the_host(source, arch)
        return instrument(_clang(*KERNEL_FLAGS, "-S", "-emit-llvm", "-o-", *flags, "-", stdin=code))

    arguments = ["-O1", "-Xclang", "-disable-llvm-passes", "-x", "ir", "-", "-x", "none"]
    return ctypes.CDLL(str(_library(name, [*arguments, _runtime_path()], checked_ir)))
