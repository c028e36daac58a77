"""A library in the cache runs as the user, and its digest only finds damage, not tampering."""

import grp
import logging
import os
import pwd
import stat
from pathlib import Path

from . import settings

_warned: set[Path] = set()


def warn_if_shared(library: Path) -> None:
    root = library.parent.parent
    if root in _warned:
        return
    if risk := risk_in(root, library.parent, library):
        _warned.add(root)
        logging.getLogger("jitkv").warning(
            "jitkv: other users can change the code that this process loads: %s. Use a folder of "
            "your own, or make it read-only (chmod -R go-w) and name it in JITKV_PREBUILT_DIRS",
            risk,
        )


def risk_in(root: Path, *inside: Path) -> str | None:
    """How another user could replace what is loaded from `root`, if one could."""
    # Naming a prebuilt folder is trusting whoever built it.
    trusts_owner = root in settings.prebuilt_dirs()
    for path in (root, *inside):
        try:
            status = path.stat()
            if os.statvfs(path).f_flag & os.ST_RDONLY:
                continue
        except OSError:
            continue
        if not trusts_owner and status.st_uid not in (0, os.geteuid()):
            return f"{path} belongs to user {status.st_uid}"
        if not trusts_owner and status.st_mode & stat.S_ISVTX and stat.S_ISDIR(status.st_mode):
            continue  # others can only add to it, and what they add fails the test above
        if status.st_mode & stat.S_IWOTH:
            return f"everyone can write to {path}"
        if status.st_mode & stat.S_IWGRP and not _is_owners_group(status):
            return f"group {status.st_gid} can write to {path}"
    return None


def _is_owners_group(status: os.stat_result) -> bool:
    """Many systems give each user a group of one, and a umask to match."""
    try:
        group = grp.getgrgid(status.st_gid)
        return group.gr_name == pwd.getpwuid(status.st_uid).pw_name and not group.gr_mem
    except KeyError:
        return False
