"""Compiles one source in a private folder, through `torch.utils.cpp_extension.load`."""

import contextvars
import importlib
import importlib.util
import logging
import os
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from . import toolchain
from .flags import flags_for
from .render import Source
from .target import Target

# load() links these into everything. Kernels use none, and a CPU torch lacks half of them.
_TORCH_LIBRARIES = (
    *("c10", "c10_cuda", "c10_hip"),
    *("torch", "torch_cpu", "torch_cuda", "torch_hip", "torch_python"),
)
_importing = threading.Lock()
_building = contextvars.ContextVar("building", default=False)


class CompilerFailed(Exception):
    """Holds the compiler's words."""


def compile_source(source: Source, folder: Path) -> Path:
    """Builds in `folder`, which must be new and empty, and returns the library's path."""
    mark = _building.set(True)
    try:
        return _compile(source, folder)
    finally:
        _building.reset(mark)


def _compile(source: Source, folder: Path) -> Path:
    extension = _extension_for(source.target)
    path = folder / f"{source.name}.{source.suffix}"
    path.write_text(source.render(), encoding="utf-8")
    flags = flags_for(source)
    link = list(flags.link)
    if not source.uses_torch:
        for library in _TORCH_LIBRARIES:
            (folder / f"lib{library}.so").touch()
        link.append("-L.")
    if source.target.platform == "cuda":
        # NVIDIA's wheels leave out the name that the linker looks for.
        runtime = Path(extension.CUDA_HOME, f"lib/libcudart.so.{source.target.runtime_major}")
        if runtime.exists():
            (folder / "libcudart.so").symlink_to(runtime)
    # load() remembers names: it would skip the retry of a failed build, and rename a second build.
    name = f"jitkv_{source.name}_{uuid.uuid4().hex}"
    try:
        extension.load(
            name,
            [str(path)],
            extra_cflags=list(flags.host),
            extra_cuda_cflags=list(flags.device),
            extra_ldflags=link,
            build_directory=str(folder),
            is_python_module=False,
        )
    except UnicodeDecodeError as error:  # load() takes the compiler's words for UTF-8
        raise CompilerFailed(error.object.decode(errors="replace")) from error
    except Exception as error:
        raise CompilerFailed(str(error)) from error
    return folder / f"{name}.so"


def _extension_for(target: Target) -> Any:
    """cpp_extension, set up for the target whatever torch was built for and is plugged in.

    Its toolkit is a set of module globals. They are set in a copy of the module, so that
    other threads and the program's own extensions see no change.
    """
    spec = importlib.util.find_spec("torch.utils.cpp_extension")
    assert spec and spec.loader
    private: Any = importlib.util.module_from_spec(spec)
    logging.getLogger(spec.name).addFilter(_is_of_interest)
    with _importing:  # two threads in one circular import can see its modules half made
        spec.loader.exec_module(private)
    private.torch = _TorchFor(target)
    private.IS_HIP_EXTENSION = is_hip = target.platform == "hip"
    if not target.is_gpu:
        return private
    home = toolchain.home(target.platform, target.runtime_major)
    private.CUDA_HOME = None if is_hip else str(home)
    private.ROCM_HOME = str(home) if is_hip else None
    private.HIP_HOME = os.path.join(home, "hip") if is_hip else None
    if is_hip:
        vars(importlib.import_module("torch.utils.hipify.hipify_python"))["print"] = _hipify_print
    return private


def _is_of_interest(record: logging.LogRecord) -> bool:
    """cpp_extension warns when it sees no GPU, and a build needs none."""
    return not (_building.get() and "runtime is found" in record.getMessage())


def _hipify_print(*args: Any, **kwargs: Any) -> None:
    """hipify announces that it ran, even when it changed nothing. Other callers still hear it."""
    if not _building.get():
        print(*args, **kwargs)


class _TorchFor:
    """torch as cpp_extension should see it: built for the target, and opening no library."""

    def __init__(self, target: Target) -> None:
        versions = {"cuda": None, "hip": None, target.platform: f"{target.runtime_major}.0"}
        self.version = SimpleNamespace(**(vars(torch.version) | versions))
        self.ops = SimpleNamespace(load_library=lambda path: None)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)
