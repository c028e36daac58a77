"""What each layer of a model needs from the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import torch


def require_integers(owner: str, least: int, **values: object) -> None:
    """Refuse values that are not integers of at least `least`."""
    for name, value in values.items():
        if not isinstance(value, Integral) or int(value) < least:
            raise ValueError(
                f"{owner}: {name} must be an integer of at least {least}, got {value!r}"
            )


def _given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class AttentionLayer:
    """A layer that keeps a key and a value for each token and each of its `heads` KV heads.

    `window` counts keys, the query's own included; the first `sink_tokens` stay visible beside it.
    `value_size` defaults to `head_size`. Only `PagedKVCache.warm` reads `query_heads`.
    """

    heads: int
    head_size: int
    window: int | None = None
    sink_tokens: int = 0
    value_size: int | None = None
    query_heads: int | None = None

    def __post_init__(self) -> None:
        sizes = _given(window=self.window, value_size=self.value_size, query_heads=self.query_heads)
        require_integers("AttentionLayer", 1, heads=self.heads, head_size=self.head_size, **sizes)
        require_integers("AttentionLayer", 0, sink_tokens=self.sink_tokens)
        if self.sink_tokens and self.window is None:
            raise ValueError("AttentionLayer: sink_tokens needs a window, got window=None")
        if (self.query_heads or 0) % self.heads:
            raise ValueError(
                f"AttentionLayer: query_heads must be a multiple of heads ({self.heads}), "
                f"got {self.query_heads}"
            )


@dataclass(frozen=True)
class LatentLayer:
    """An MLA layer: one row for each token, the latent and then the rotary part.

    Only `PagedKVCache.warm` reads `query_heads`.
    """

    latent_size: int = 512
    rotary_size: int = 64
    query_heads: int | None = None

    window: ClassVar[None] = None
    sink_tokens: ClassVar[int] = 0

    def __post_init__(self) -> None:
        heads = _given(query_heads=self.query_heads)
        require_integers("LatentLayer", 1, latent_size=self.latent_size, **heads)
        require_integers("LatentLayer", 0, rotary_size=self.rotary_size)


@dataclass(frozen=True)
class RecurrentLayer:
    """A layer that keeps, for each sequence, one tensor of each of `shapes`, and no pages."""

    shapes: Sequence[Sequence[int]]
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if not self.shapes or not all(isinstance(shape, Sequence) for shape in self.shapes):
            raise ValueError(
                "RecurrentLayer: shapes must be a list of shapes, such as [(16, 64)], "
                f"got {self.shapes!r}"
            )
        if not isinstance(self.dtype, torch.dtype):
            raise ValueError(f"RecurrentLayer: dtype must be a torch.dtype, got {self.dtype!r}")
        object.__setattr__(self, "shapes", tuple(tuple(shape) for shape in self.shapes))
        for shape in self.shapes:
            for size in shape:
                require_integers("RecurrentLayer", 1, size=size)


PagedLayer = AttentionLayer | LatentLayer
Layer = PagedLayer | RecurrentLayer
