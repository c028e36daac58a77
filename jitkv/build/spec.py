"""The description of one kernel binary."""

import re
from dataclasses import dataclass

from .target import Target


def _check(pattern: str, text: str) -> None:
    # Everything here ends up in a source file or a path.
    if not re.fullmatch(pattern, text):
        raise ValueError(f"jitkv: {text!r} cannot be part of a kernel's source")


@dataclass(frozen=True)
class Member:
    """One member of the kernel's `Params`: a constant, a run-time word, or a nested struct."""

    name: str
    type: str = ""
    constant: str | None = None
    word: int | None = None
    members: tuple["Member", ...] = ()

    def __post_init__(self) -> None:
        _check(r"[a-z][a-z0-9_]*", self.name)
        _check(r"([A-Za-z][A-Za-z0-9_]*\*?)?", self.type)
        if self.word is not None:
            _check(r"[0-9]+", repr(self.word))
        if self.constant is not None:
            _check(r"-?[0-9]+|true|false|[A-Za-z]+::k[A-Za-z0-9]+", self.constant)


@dataclass(frozen=True)
class KernelSpec:
    name: str  # in kernels.py
    target: Target
    members: tuple[Member, ...]

    def __post_init__(self) -> None:
        _check(r"[a-z][a-z0-9_]*", self.name)
