"""What each layer of a model needs from the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import torch

Positions = TypeVar("Positions", int, np.ndarray)
# Past any length, and small enough that sums of a few cannot overflow.
_FAR = 1 << 40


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
    With `chunk`, a query at position `p` sees only keys `k` with `k // chunk == p // chunk`.
    `value_size` defaults to `head_size`. Only `PagedKVCache.warm` reads `query_heads`.
    """

    heads: int
    head_size: int
    window: int | None = None
    sink_tokens: int = 0
    value_size: int | None = None
    query_heads: int | None = None
    chunk: int | None = None

    def __post_init__(self) -> None:
        sizes = _given(window=self.window, value_size=self.value_size, query_heads=self.query_heads)
        sizes |= _given(chunk=self.chunk)
        require_integers("AttentionLayer", 1, heads=self.heads, head_size=self.head_size, **sizes)
        require_integers("AttentionLayer", 0, sink_tokens=self.sink_tokens)
        if self.sink_tokens and self.window is None:
            raise ValueError("AttentionLayer: sink_tokens needs a window, got window=None")
        if self.chunk is not None and self.sink_tokens > self.chunk:
            raise ValueError(
                f"AttentionLayer: sink_tokens must be at most chunk ({self.chunk}), "
                f"got {self.sink_tokens}"
            )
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
    chunk: ClassVar[None] = None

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


@dataclass(frozen=True)
class SharedLayer:
    """A layer that attends over the keys and values of the earlier layer `source`, and has none.

    It has that layer's window, and by default its `query_heads`.
    """

    source: int
    query_heads: int | None = None

    def __post_init__(self) -> None:
        require_integers("SharedLayer", 0, source=self.source)
        require_integers("SharedLayer", 1, **_given(query_heads=self.query_heads))


PagedLayer = AttentionLayer | LatentLayer
Layer = PagedLayer | RecurrentLayer | SharedLayer


class LifeCycle(NamedTuple):
    """How long a layer needs its tokens."""

    window: int | None
    sink_tokens: int
    chunk: int | None

    @staticmethod
    def of(layer: PagedLayer) -> "LifeCycle":
        window, chunk = (n and int(n) for n in (layer.window, layer.chunk))
        return LifeCycle(window, int(layer.sink_tokens), chunk)

    @property
    def drops_tokens(self) -> bool:
        return bool(self.window or self.chunk)

    @property
    def reach(self) -> int:
        """The most keys that a query sees, sinks aside."""
        return min(self.window or _FAR, self.chunk or _FAR, _FAR)

    def first_visible(self, positions: Positions, back: int = 0) -> Positions:
        """The first key, sinks aside, of a query `back` tokens earlier. It may be negative."""
        first = positions - min(back + (self.window or _FAR) - 1, _FAR)
        if self.chunk is None:
            return first
        chunk = min(self.chunk, _FAR)
        chunk_start = (positions - min(back, _FAR)) // chunk * chunk
        return np.maximum(first, chunk_start)

    def describe_reach(self) -> str:
        sizes = _given(window=self.window, chunk=self.chunk)
        return " and ".join(f"{name} of {size}" for name, size in sizes.items())

    def describe(self) -> str:
        return (
            f"layers with a {self.describe_reach()}" if self.drops_tokens else "full-length layers"
        )
