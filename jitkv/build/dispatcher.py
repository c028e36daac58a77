"""The Python side of the C++ dispatcher, which serves every call that it has a plan for."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from . import render, store
from .program import Program, Sym
from .spec import KernelSpec

# In the order of templates/dispatcher/plan.h.
OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32)
_MESSAGE_BYTES = 512

_library: ctypes.CDLL | None = None
_installed: set[str] = set()
_install_lock = threading.Lock()


@dataclass(frozen=True)
class Launch:
    spec: KernelSpec
    words: list[Sym]  # the run-time members of Params, then the launch's table
    table_size: int


@dataclass(frozen=True)
class Plan:
    program: Program
    launches: Sequence[Launch]
    device: torch.device
    debug: bool  # run once, check for faults, and forget
    dependent_launch: bool

    def sources(self) -> list[render.Source]:
        return [render.kernel_source(launch.spec) for launch in self.launches]


def is_waiting() -> bool:
    """Whether the dispatcher called the running planner, and expects a plan from it."""
    return _library is not None and bool(_library.jitkv_is_waiting())


def take_overlap() -> tuple[int, ...] | None:
    """Why the dispatcher called, if two arguments overlap: each one's index, and its list item."""
    found = _array([0] * 4)
    return tuple(found) if _library is not None and _library.jitkv_take_overlap(found) else None


def install(op_name: str, overlap_rules: Sequence[tuple[int, int, bool]], upcoming: Plan) -> None:
    """Hands the op's CPU and CUDA keys to the dispatcher."""
    global _library
    source = render.dispatcher_source()
    if _library is None:
        store.ensure_all([source, *upcoming.sources()])
    library = store.load(source)
    with _install_lock:
        _library = library
        if op_name not in _installed:
            rules = _array([word for rule in overlap_rules for word in rule])
            library.jitkv_install(op_name.encode(), rules, len(overlap_rules))
            _installed.add(op_name)


def submit(plan: Plan) -> None:
    assert _library is not None
    results = [word for launch in plan.launches for word in launch.words]
    words, registers = plan.program.encode(results)
    index = -1 if plan.device.type == "cpu" else plan.device.index
    words += [index, plan.debug, plan.dependent_launch, len(plan.launches)]
    for launch, source in zip(plan.launches, plan.sources(), strict=True):
        entry = ctypes.cast(store.load(source).jitkv_run, ctypes.c_void_p).value or 0
        count = len(launch.words)
        words += [entry, launch.table_size, count, *registers[:count]]
        del registers[:count]
    _library.jitkv_submit(_array(words))


def _array(words: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(words))(*words)


def forget_plans() -> None:
    """Every op's next call goes to its planner."""
    if _library is not None:
        _library.jitkv_forget_plans()


def take_fault() -> str | None:
    """What a kernel noted, if anything. Clears the note."""
    return _read_fault(clear=True)


def new_fault() -> str | None:
    """What a kernel noted, once. The note stays for `take_fault`."""
    return _read_fault(clear=False)


def _read_fault(clear: bool) -> str | None:
    if _library is None:
        return None
    message = ctypes.create_string_buffer(_MESSAGE_BYTES)
    found = _library.jitkv_read_fault(message, _MESSAGE_BYTES, clear)
    return message.value.decode() if found else None
