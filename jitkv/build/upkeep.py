"""Lists and deletes what jitkv wrote to a cache folder.

Deleting is safe beside running processes: an open library stays mapped, a process that loses one
before opening it builds it again, and the files of a build that may be running are left alone.
"""

import contextlib
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import entry, settings

_STEM = r"[a-z][a-z0-9_]*-(?:cpu|sm_[0-9]+|gfx[0-9]+)-[0-9a-f]{32}"
_FINISHED = re.compile(rf"({_STEM})\.(?:so|cpp|cu|hip|log|lock)")
_UNFINISHED = re.compile(rf"{_STEM}\.(?:[a-z]+\.[0-9a-f]{{32}}\.partial|\w{{8}}\.build)")
_LONGEST_BUILD_SECONDS = 3600


@dataclass(frozen=True)
class Entry:
    library: Path
    size_bytes: int
    last_used: float  # as far as the file system tracks reads
    files: tuple[Path, ...]

    def is_usable(self) -> bool:
        return entry.is_whole(self.library, as_use=False)

    def source(self) -> Path | None:
        return next((file for file in self.files if file.suffix in (".cpp", ".cu", ".hip")), None)


def entries(root: Path) -> list[Entry]:
    """Also those that have only the source and log of a failed build."""
    files: dict[str, list[Path]] = {}
    for path in _children(root):
        if (match := _FINISHED.fullmatch(path.name)) and not path.is_dir():
            files.setdefault(match[1], []).append(path)
    found = []
    for name, paths in files.items():
        with contextlib.suppress(FileNotFoundError):
            stats = [path.lstat() for path in paths]
            used = max(max(stat.st_atime, stat.st_mtime) for stat in stats)
            size = sum(stat.st_size for stat in stats)
            found.append(Entry(entry.entry_path(root, name), size, used, tuple(paths)))
    return found


def prune(root: Path, unused_seconds: float) -> list[Entry]:
    """Deletes what is damaged, failed or unused, and what killed builds left."""
    oldest = time.time() - unused_seconds
    return _delete(root, lambda one: one.last_used < oldest or not one.is_usable())


def clear(root: Path) -> list[Entry]:
    return _delete(root, lambda one: True)


def unfinished(root: Path) -> Iterator[Path]:
    """The folders and files of builds that are running, or were killed."""
    return (path for path in _children(root) if _UNFINISHED.fullmatch(path.name))


def _delete(root: Path, is_doomed: Callable[[Entry], bool]) -> list[Entry]:
    if root.resolve() in [folder.resolve() for folder in settings.prebuilt_dirs()]:
        raise ValueError(f"{root} is also in JITKV_PREBUILT_DIRS, where nothing is deleted")
    running = set()
    for path in unfinished(root):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.lstat().st_mtime < _LONGEST_BUILD_SECONDS:
                running.add(path.name.partition(".")[0])
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    doomed = [
        one
        for one in entries(root)
        if (one.library in one.files or one.library.stem not in running) and is_doomed(one)
    ]
    for one in doomed:
        for path in one.files:
            path.unlink(missing_ok=True)
    return doomed


def _children(root: Path) -> list[Path]:
    folder = root / entry.FORMAT
    return sorted(folder.iterdir()) if folder.exists() else []
