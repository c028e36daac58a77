"""Finds a library in memory, the prebuilt folders or the cache; else locks and builds it."""

import contextlib
import ctypes
import fcntl
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from . import entry, forks, settings, trust
from .errors import BuildError
from .render import Source

_log = logging.getLogger("jitkv")
_QUIET_WAIT_SECONDS = 15
_LONGEST_WAIT_SECONDS = 300
_OPEN_ATTEMPTS = 3
_opened: dict[str, ctypes.CDLL] = {}  # never closed: graphs may hold their kernels


def load(source: Source) -> ctypes.CDLL:
    name = entry.entry_name(source)
    attempts = _OPEN_ATTEMPTS
    while name not in _opened:
        path = ensure(source)
        trust.warn_if_shared(path)
        try:
            _opened.setdefault(name, ctypes.CDLL(str(path)))
        except OSError as error:
            attempts -= 1  # someone may have cleared the cache this instant
            if not attempts:
                raise BuildError(f"jitkv could not open {path}: {error}") from error
    return _opened[name]


def ensure(source: Source) -> Path:
    """The path of the source's library, built if need be."""
    if path := _find(source):
        return path
    _require_jit(source)
    return _obtain(source)


def ensure_all(sources: Sequence[Source]) -> None:
    """Builds whichever are missing, side by side."""
    if missing := [source for source in sources if not _find(source)]:
        _require_jit(missing[-1])  # any `jitkv warm` builds the dispatcher, which comes first
        if threading.main_thread().is_alive():  # after it, Python starts no pool; `load` builds
            build_all(missing)


def build_all(sources: Sequence[Source], progress: bool = False) -> list[Path]:
    """The libraries' paths. A request to build is obeyed under JITKV_DISABLE_JIT too."""
    paths = {source: _find(source) for source in sources}
    missing = [source for source, path in paths.items() if path is None]
    pool = ThreadPoolExecutor(settings.max_jobs())
    try:
        with _progress_bar(len(missing), progress) as advance:
            builds = {pool.submit(_obtain, source): source for source in missing}
            for build in as_completed(builds):
                paths[builds[build]] = build.result()
                advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return [path for path in paths.values() if path]


@contextlib.contextmanager
def _progress_bar(total: int, wanted: bool) -> Iterator[Callable[[], object]]:
    if not (wanted and total):
        yield lambda: None
        return
    with forks.postponed:
        from tqdm.contrib.logging import tqdm_logging_redirect

    with tqdm_logging_redirect(total=total, desc="jitkv", unit="build", loggers=[_log]) as bar:
        yield bar.update


def _find(source: Source) -> Path | None:
    name = entry.entry_name(source)
    paths = (entry.entry_path(root, name) for root in settings.searched_dirs())
    return next(filter(entry.is_whole, paths), None)


def _require_jit(source: Source) -> None:
    if not settings.jit_disabled():
        return
    from . import ticket

    name = entry.entry_name(source)
    searched = ", ".join(_describe_miss(root, name) for root in settings.searched_dirs())
    if source.uses_torch:
        advice = f"Run `jitkv warm MODEL` with this torch, {torch.__version__}"
    else:
        advice = (
            f"Build a model's kernels with `jitkv warm MODEL --target {source.target.arch}`, "
            f"or just this one with\n  jitkv warm --kernel {ticket.encode(source)}"
        )
    raise BuildError(
        f"jitkv has no build of {name} in {searched}, and JITKV_DISABLE_JIT is set. {advice}"
    )


def _describe_miss(root: Path, name: str) -> str:
    """Another `jitkv warm` would not mend a wrong path, or files that this user may not read."""
    path = entry.entry_path(root, name)
    try:
        path.open("rb").close()
    except FileNotFoundError:
        return str(root) if path.parent.exists() else f"{root} (no cache there)"
    except OSError as error:
        return f"{root} ({error.strerror})"
    return f"{root} (damaged there)"


def _obtain(source: Source) -> Path:
    # First, so that other builders wait here: as setuptools loads it reorders `sys.meta_path`, and
    # an import in another thread can then miss its module.
    with forks.postponed:
        import setuptools  # noqa: F401

        from . import compile, toolchain  # noqa: F401

    toolchain.require(source.target)
    path = entry.entry_path(settings.cache_dir(), entry.entry_name(source))
    try:
        path.parent.parent.mkdir(0o755, parents=True, exist_ok=True)
        path.parent.mkdir(0o755, exist_ok=True)
        with _locked(path.with_suffix(".lock")) as has_lock:
            if not entry.is_whole(path):
                _build(source, path, has_lock)
    except OSError as error:
        raise BuildError(
            f"jitkv could not store {path.stem} in {path.parent}: {error}. "
            "Set JITKV_CACHE_DIR to a writable folder with free space"
        ) from error
    return path


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """The lock only saves work; the rename gives safety. So without it, build anyway."""
    with forks.postponed:
        import filelock

    lock = filelock.FileLock(path)
    try:
        # Where flock is missing, filelock would make do with a file that outlives a killed owner.
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_UN)
        try:
            lock.acquire(timeout=_QUIET_WAIT_SECONDS)
        except filelock.Timeout:
            _log.warning("jitkv: waiting for another process to build %s", path.stem)
            lock.acquire(timeout=_LONGEST_WAIT_SECONDS)
    except (OSError, NotImplementedError) as error:
        _log.warning("jitkv: going on without the lock %s (%s)", path, error)
    try:
        yield lock.is_locked
    finally:
        with contextlib.suppress(OSError):
            lock.release()


def _build(source: Source, path: Path, has_lock: bool) -> None:
    from .compile import CompilerFailed, compile_source

    source_path, log_path = path.with_suffix(f".{source.suffix}"), path.with_suffix(".log")
    with forks.postponed:  # the first rendering imports Jinja2
        text = source.render()
    entry.write_atomically(source_path, text.encode())
    _log.warning("jitkv: compiling %s", path.stem)
    start = time.monotonic()
    # load() cannot take every path and may need locks, so an unusual cache builds in the system's
    # temporary folder.
    is_usual = has_lock and re.fullmatch(r"[\w./+-]+", os.fspath(path.parent))
    beside = path.parent if is_usual else None
    # Not a TemporaryDirectory, which a forked child would delete as it exits.
    folder = Path(tempfile.mkdtemp(".build", f"{path.stem}.", beside))
    try:
        entry.publish(path, compile_source(source, folder).read_bytes())
    except CompilerFailed as error:
        entry.write_atomically(log_path, str(error).encode())
        raise BuildError(
            f"jitkv could not compile {path.stem}:\n{error}\nsource: {source_path}\nlog: {log_path}"
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    log_path.unlink(missing_ok=True)
    _log.warning("jitkv: compiled %s in %.1f s", path.stem, time.monotonic() - start)
