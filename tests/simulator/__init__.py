"""Runs the rendered HIP source on CPU memory, with 64 lanes to a wave.

It checks indexing, wave logic, formats, alignment and bounds. It says nothing of speed or memory
ordering, and its matrix instructions only follow the documented lane map.
"""

import contextlib
import platform

from tests.simulator import compiler

ARCHS = ("gfx942", "gfx950")


def missing():
    """Why the simulator cannot run here, or None."""
    if platform.system() != "Linux":
        return "the simulator needs Linux"
    if compiler.clang() is None:
        return "the simulator needs clang++-17 or newer; ci/install-rocm.sh installs clang++-22"
    return None


@contextlib.contextmanager
def guarded_tensors():
    """CPU tensors made inside start as NaN and lie between red zones that kernels may not touch."""
    compiler.runtime().simulator_guard_tensors(True)
    try:
        yield
    finally:
        compiler.runtime().simulator_guard_tensors(False)
