"""Runs the rendered GPU source on CPU memory, as an AMD chip or an SM90.

docs/targets.md says what that checks, and what it cannot.
"""

import contextlib
import ctypes
import functools
import os
import platform
from unittest import mock

import torch

from jitkv.build import store
from jitkv.build.target import Target
from jitkv.ops.registry import choosing_targets
from tests.simulator import compiler

AMD_ARCHS = ("gfx942", "gfx950")
ARCHS = (*AMD_ARCHS, "sm_90")


def target(arch):
    return Target("hip", arch) if arch in AMD_ARCHS else Target("cuda", arch, 13)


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
def chip(processors=6, seed=0):
    """Sets the chip's count of multiprocessors, and the seed of the order in which warps run."""
    runtime = compiler.runtime()
    processors = runtime.simulator_exchange_processors(processors)
    seed = runtime.simulator_exchange_seed(seed)
    try:
        yield
    finally:
        runtime.simulator_exchange_processors(processors)
        runtime.simulator_exchange_seed(seed)


@contextlib.contextmanager
def simulating(arch, specialised=False, edit=lambda source: source, **settings):
    """Ops on CPU tensors run their GPU source as `arch`, after `edit` has had its way with it.

    Kernels take their sizes at run time, to save compiles, unless `specialised` asks for the form
    that a real GPU gets. The settings are those of `chip`.
    """
    chosen, real_load = target(arch), store.load

    def load(source):
        if source.target != chosen:
            return real_load(source)
        return compiler.load(edit(_render(source)), arch)

    with (
        mock.patch.object(store, "load", load),
        mock.patch.object(store, "ensure_all", lambda sources: None),
        choosing_targets(lambda device: (chosen, specialised)),
        guarded_tensors(),
        chip(**settings),
    ):
        yield


@functools.cache
def _render(source):
    return source.render()
