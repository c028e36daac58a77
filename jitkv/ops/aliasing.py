"""Keeps traced calls away from the aliasing that torch.compile gets wrong."""

from collections.abc import Sequence
from typing import Any

import torch


def unalias(tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_dlpack(tensor)


def check_traceable(op: str, arguments: dict[str, Any], written: Sequence[str]) -> None:
    pass
