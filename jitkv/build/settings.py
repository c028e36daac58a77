"""The environment variables, read when they are needed so that import touches nothing.

One that is empty or blank counts as unset, and a bad value raises a ValueError that names it.
"""

import os
from pathlib import Path

from . import forks
from .errors import BuildError


def is_set(name: str) -> bool:
    return bool(os.environ.get(name, "").strip())


def path(name: str) -> Path | None:
    return _expanded(name, os.environ[name]) if is_set(name) else None


def program(name: str) -> str | None:
    """A name to look for on PATH, or an absolute path: a build runs in a folder of its own."""
    if not is_set(name):
        return None
    text = os.environ[name].strip()
    return str(_expanded(name, text)) if os.sep in text else text


def _expanded(name: str, text: str) -> Path:
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        home = text.partition(os.sep)[0]
        raise ValueError(f"{name} holds {text!r}, but {home} is no user's home folder") from None


def _flag(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if not text:
        return default
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    raise ValueError(f"{name} must be 0 or 1, got {text!r}")


def cache_dir() -> Path:
    if chosen := path("JITKV_CACHE_DIR"):
        return chosen
    with forks.postponed:
        import platformdirs

    try:
        return platformdirs.user_cache_path("jitkv").absolute()
    except RuntimeError as error:
        raise BuildError(f"jitkv has no cache folder ({error}): set JITKV_CACHE_DIR") from None


def prebuilt_dirs() -> list[Path]:
    listed = os.environ.get("JITKV_PREBUILT_DIRS", "").split(os.pathsep)
    return [_expanded("JITKV_PREBUILT_DIRS", entry) for entry in listed if entry.strip()]


def searched_dirs() -> list[Path]:
    try:
        return [*prebuilt_dirs(), cache_dir()]
    except BuildError:  # a container's user may have no home, and a prebuilt library needs none
        return prebuilt_dirs()


def max_jobs() -> int:
    text = os.environ.get("MAX_JOBS", "").strip()
    if not text:
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"MAX_JOBS must be a number of at least 1, got {text!r}")
    return int(text)


def jit_disabled() -> bool:
    return _flag("JITKV_DISABLE_JIT", False)


def debug() -> bool:
    return _flag("JITKV_DEBUG", False)


def dependent_launch() -> bool:
    return _flag("JITKV_PDL", True)


def prefix_min_batch() -> int | None:
    text = os.environ.get("JITKV_PREFIX_MIN_BATCH", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"JITKV_PREFIX_MIN_BATCH must be a number of requests, got {text!r}")
    return int(text) if text else None
