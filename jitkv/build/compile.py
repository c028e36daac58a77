"""Compiles one source in a private folder, through `torch.utils.cpp_extension.load`."""

import contextvars
import importlib
import importlib.util
import logging
import os
import re
import signal
import subprocess
import sysconfig
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from . import forks, toolchain
from .flags import flags_for
from .render import Source
from .target import Target

# load() links these into everything. Kernels use none, and a CPU torch lacks half of them.
_TORCH_LIBRARIES = (
    *("c10", "c10_cuda", "c10_hip"),
    *("torch", "torch_cpu", "torch_cuda", "torch_hip", "torch_python"),
)
_STATUS = "jitkv: exit status"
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
    with forks.postponed:  # also, two threads in one circular import can see its modules half made
        extension = _extension_for(source.target)
    path = folder / f"{source.name}.{source.suffix}"
    path.write_text(source.render(), encoding="utf-8")
    flags = flags_for(source)
    link = list(flags.link)
    if not source.uses_torch:
        for library in _TORCH_LIBRARIES:
            (folder / f"lib{library}.so").touch()
        link.append("-L.")
    if source.target.is_gpu:
        for link_name, library_path in toolchain.runtime_links(source.target).items():
            (folder / link_name).symlink_to(library_path)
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
    except Exception as error:
        # load() wraps a tool's failure, or trips over words that are not UTF-8.
        causes = (error, error.__context__)
        failed = next(
            (one for one in causes if isinstance(one, subprocess.CalledProcessError)), None
        )
        raise CompilerFailed(_describe(failed) if failed else str(error)) from error
    return folder / f"{name}.so"


def _run_ninja(command: list[str], cwd: str, **options: Any) -> object:
    """Makes each step print its status if it fails: ninja drops it before version 1.13."""
    rules = Path(cwd, "build.ninja")
    report = f' || {{ echo "{_STATUS} $$?"; exit 1; }}'.encode()
    rules.write_bytes(re.sub(rb"(?m)^ +command = .*", rb"\g<0>" + report, rules.read_bytes()))
    return forks.run(command, cwd=cwd, **options)


def _describe(failure: subprocess.CalledProcessError) -> str:
    """How the tool ended, then its words."""
    words = (failure.output or b"").decode(errors="replace")
    if reported := re.search(rf"{_STATUS} (\d+)\n", words):
        tool, status, words = "The compiler", int(reported[1]), words.replace(reported[0], "")
    else:
        tool, status = failure.cmd[0], failure.returncode
    number = -status if status < 0 else status - 128  # a shell or a wrapper adds 128 to a signal
    if number not in signal.valid_signals():
        return f"{tool} ended with status {status}.\n{words}"
    hint = " If memory ran out, lower MAX_JOBS." if number == signal.SIGKILL else ""
    return f"{tool} was killed by signal {number} (status {128 + number}).{hint}\n{words}"


def _extension_for(target: Target) -> Any:
    """cpp_extension, set up for the target whatever torch was built for and is plugged in.

    Its toolkit is a set of module globals. They are set in a copy of the module, so that
    other threads and the program's own extensions see no change.
    """
    spec = importlib.util.find_spec("torch.utils.cpp_extension")
    assert spec and spec.loader
    private: Any = importlib.util.module_from_spec(spec)
    logging.getLogger(spec.name).addFilter(_is_of_interest)
    spec.loader.exec_module(private)
    sysconfig.get_config_vars()  # an import that load() would make later, open to a fork
    variables = toolchain.environment(target)
    versions = {"cuda": None, "hip": None, target.platform: f"{target.runtime_major}.0"}
    private.os = _Overlay(os, environ=variables, getenv=variables.get)
    private.subprocess = _Overlay(subprocess, run=_run_ninja, check_output=forks.check_output)
    private.torch = _Overlay(
        torch,
        version=_Overlay(torch.version, **versions),
        ops=SimpleNamespace(load_library=lambda path: None),
    )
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


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: object, **replaced: object) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
