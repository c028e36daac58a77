"""Runs the rendered HIP source on CPU memory, with 64 lanes to a wave.

It checks indexing, wave logic, formats, alignment and bounds. It says nothing of speed or memory
ordering, and its matrix instructions only follow the documented lane map.
"""

import contextlib
import ctypes
import functools
import os
import platform
from unittest import mock

import torch

from tests.simulator import compiler

ARCHS = ("gfx942", "gfx950")


def missing():
    """Why the simulator cannot run here, or None. In CI it must run, so its tests go on to fail."""
    if os.environ.get("JITKV_TEST_TOOLCHAINS") == "required":
        return None
    if platform.system() != "Linux" or compiler.clang() is None:
        return "the simulator needs Linux and clang++-17 or newer: run ci/install-rocm.sh"
    return None


@contextlib.contextmanager
def guarded_tensors():
    """CPU tensors made inside start as NaN and lie between red zones that kernels may not touch."""
    compiler.runtime().simulator_guard_tensors(True)
    try:
        yield
    finally:
        compiler.runtime().simulator_guard_tensors(False)


def registered_empty(shape, dtype):
    """`pinned_empty` as on a real chip: a kernel that uses the tensor's own address fails."""
    compiler.runtime().simulator_register_tensors(True)
    try:
        return torch.empty(shape, dtype=dtype)
    finally:
        compiler.runtime().simulator_register_tensors(False)


def device_address(tensor):
    """What hipHostGetDevicePointer gives for the tensor."""
    find = compiler.runtime().simulator_device_address
    find.restype = ctypes.c_void_p
    return find(ctypes.c_void_p(tensor.data_ptr()))


@contextlib.contextmanager
def simulating(arch, specialised=False, edit=lambda source: source):
    """Ops on CPU tensors run their HIP source as `arch`, after `edit` has had its way with it.

    Kernels take their sizes at run time, to save compiles, unless `specialised` asks for the form
    that a real GPU gets.
    """
    from jitkv.build import store
    from jitkv.build.target import Target
    from jitkv.ops.registry import choosing_targets

    target, real_load = Target("hip", arch), store.load

    def load(source):
        if source.target != target:
            return real_load(source)
        return compiler.load_hip(edit(_render(source)), arch)

    with (
        mock.patch.object(store, "load", load),
        mock.patch.object(store, "ensure_all", lambda sources: None),
        choosing_targets(lambda device: (target, specialised)),
        guarded_tensors(),
    ):
        yield


@functools.cache
def _render(source):
    return source.render()
