"""One entry of the build cache: a library followed by a digest of itself and its key."""

import hashlib
import os
import platform
import uuid
from pathlib import Path

import torch

from .flags import flags_for
from .render import Source

FORMAT = "v1"  # the folder that holds the entries; other versions' folders are never read
_DIGEST_BYTES = 32


def entry_name(source: Source) -> str:
    parts = [FORMAT, *source.ingredients(), repr(source.target), platform.machine()]
    parts.append(repr(tuple(flags_for(source))))
    if source.uses_torch:
        parts += [torch.__version__, torch.version.git_version]
    key = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
    return f"{source.name}-{source.target.arch}-{key}"


def entry_path(root: Path, name: str) -> Path:
    return root / FORMAT / f"{name}.so"


def is_whole(path: Path, as_use: bool = True) -> bool:
    """Opening a cut library kills the process with SIGBUS, so this comes first.

    Pruning goes by access times, so a look that is not `as_use` leaves them alone where it may.
    """
    try:
        unseen = not as_use and path.stat().st_uid == os.geteuid()
        with open(path, "rb", opener=_open_unseen if unseen else None) as file:
            data = file.read()
    except OSError:
        return False
    return data[-_DIGEST_BYTES:] == _digest(path, data[:-_DIGEST_BYTES])


def publish(path: Path, library: bytes) -> None:
    write_atomically(path, library + _digest(path, library))


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o644)
        partial.write_bytes(data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _open_unseen(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOATIME)


def _digest(path: Path, library: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + library).digest()
