"""The environment variables, read when they are needed so that import touches nothing."""

import os
from pathlib import Path

from .errors import BuildError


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
    if chosen := os.environ.get("JITKV_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    try:
        return platformdirs.user_cache_path("jitkv")
    except RuntimeError as error:
        raise BuildError(f"jitkv has no cache folder ({error}): set JITKV_CACHE_DIR") from None


def prebuilt_dirs() -> list[Path]:
    listed = os.environ.get("JITKV_PREBUILT_DIRS", "").split(os.pathsep)
    return [Path(entry).expanduser().absolute() for entry in listed if entry]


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
