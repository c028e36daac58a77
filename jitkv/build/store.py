"""Finds a library in memory, the prebuilt folders or the cache; else locks and builds it."""

import contextlib
import ctypes
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import entry, settings
from .errors import BuildError
from .render import Source

_log = logging.getLogger("jitkv")
_QUIET_WAIT_SECONDS = 15
_LONGEST_WAIT_SECONDS = 300
_opened: dict[str, ctypes.CDLL] = {}  # never closed: graphs may hold their kernels


def load(source: Source) -> ctypes.CDLL:
    name = entry.entry_name(source)
    if name not in _opened:
        path = ensure(source)
        try:
            _opened.setdefault(name, ctypes.CDLL(str(path)))
        except OSError as error:
            raise BuildError(f"jitkv could not open {path}: {error}") from error
    return _opened[name]


def ensure(source: Source) -> Path:
    """The path of the source's library, built if need be."""
    name = entry.entry_name(source)
    if path := _find(name):
        return path
    if settings.jit_disabled():
        raise BuildError(
            f"jitkv has no build of {name} and JITKV_DISABLE_JIT is set. Fill the cache with "
            f"`jitkv warm MODEL --target {source.target.arch}`"
        )
    path = entry.entry_path(settings.cache_dir(), name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path.with_suffix(".lock")):
            if not entry.is_whole(path):
                _build(source, path)
    except OSError as error:
        raise BuildError(
            f"jitkv could not store {name} in {path.parent}: {error}. "
            "Set JITKV_CACHE_DIR to a writable folder with free space"
        ) from error
    return path


def ensure_all(sources: Sequence[Source]) -> None:
    """Builds whichever are missing, side by side."""
    missing = [source for source in dict.fromkeys(sources) if not _find(entry.entry_name(source))]
    if len(missing) == 1:
        ensure(missing[0])
    elif missing:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(missing)) as pool:
            list(pool.map(ensure, missing))


def _find(name: str) -> Path | None:
    roots = [*settings.prebuilt_dirs(), settings.cache_dir()]
    return next(filter(entry.is_whole, (entry.entry_path(root, name) for root in roots)), None)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock only saves work; the rename gives safety. So without it, build anyway."""
    import filelock

    lock = filelock.FileLock(path)
    try:
        try:
            lock.acquire(timeout=_QUIET_WAIT_SECONDS)
        except filelock.Timeout:
            _log.warning("jitkv: waiting for another process to build %s", path.stem)
            lock.acquire(timeout=_LONGEST_WAIT_SECONDS)
    except (OSError, NotImplementedError) as error:
        _log.warning("jitkv: going on without the lock %s (%s)", path, error)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.release()


def _build(source: Source, path: Path) -> None:
    from .compile import CompilerFailed, compile_source

    source_path, log_path = path.with_suffix(f".{source.suffix}"), path.with_suffix(".log")
    entry.write_atomically(source_path, source.render().encode())
    _log.warning("jitkv: compiling %s", path.stem)
    start = time.monotonic()
    # ninja and the shell cannot take every path, so an unusual cache builds in the system's folder.
    beside = path.parent if re.fullmatch(r"[\w./+-]+", os.fspath(path.parent)) else None
    with tempfile.TemporaryDirectory(".build", f"{path.stem}.", beside, True) as folder:
        try:
            library = compile_source(source, Path(folder))
        except CompilerFailed as error:
            entry.write_atomically(log_path, str(error).encode())
            raise BuildError(
                f"jitkv could not compile {path.stem}:\n{error}\n"
                f"source: {source_path}\nlog: {log_path}"
            ) from None
        entry.publish(path, library.read_bytes())
    _log.warning("jitkv: compiled %s in %.1f s", path.stem, time.monotonic() - start)
