"""A cache's limits: how many pages they take, and whether the ops can serve them."""

import dataclasses
import math
from typing import Any

from ..ops.arguments.caches import MAX_HEADS, MAX_PAGE_SIZE, MAX_TOKEN_ELEMENTS
from ..ops.arguments.views import ACCESS_BYTES
from ..ops.attention.launch import MAX_HEAD_SIZE
from ..ops.attention.requests import MAX_COUNT
from .layers import LatentLayer, LifeCycle, PagedLayer, require_integers

_MAX_INTEGER = (1 << 63) - 1
_MAX_COPY_ACCESSES = (1 << 31) - 1024
_LEAST_CHECKPOINTS = 4


def require_at_most(call: str, what: str, value: int | None, most: int) -> None:
    if value is not None and value > most:
        raise ValueError(f"{call}: {what} must be at most {most}, got {value}")


def check_layer(number: int, layer: PagedLayer) -> None:
    """Refuse a layer that some op would refuse later."""
    if isinstance(layer, LatentLayer):
        heads, size_name = 1, "latent_size + rotary_size"
        size = int(layer.latent_size) + int(layer.rotary_size)
    else:
        heads, size = int(layer.heads), int(max(layer.head_size, layer.value_size or 0))
        size_name = "head_size" if size == layer.head_size else "value_size"
    for what, value, most in [
        ("heads", heads, MAX_HEADS),
        ("query_heads", layer.query_heads, MAX_HEADS),
        (size_name, size, MAX_HEAD_SIZE),
        (f"heads x {size_name}", heads * size, MAX_TOKEN_ELEMENTS),
        ("window", layer.window, _MAX_INTEGER),
        ("chunk", layer.chunk, _MAX_INTEGER),
        ("sink_tokens", layer.sink_tokens, _MAX_INTEGER),
    ]:
        require_at_most("PagedKVCache", f"layer {number}'s {what}", value, most)


def check_page_bytes(what: str, nbytes: int) -> None:
    """Refuse a page or a state that `copy_pages` could not move."""
    most = _MAX_COPY_ACCESSES * math.gcd(nbytes, ACCESS_BYTES)
    require_at_most("PagedKVCache", f"the bytes of {what}", nbytes, most)


@dataclasses.dataclass(frozen=True)
class Limits:
    max_tokens: int
    max_sequences: int
    max_length: int
    max_chunk: int
    page_size: int
    max_rollback: int
    max_checkpoints: int

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            require_integers("PagedKVCache", 0 if name == "max_rollback" else 1, **{name: value})
            object.__setattr__(self, name, int(value))  # numpy's integers would wrap around
        for what, value, most in [
            ("page_size", self.page_size, MAX_PAGE_SIZE),
            ("max_sequences", self.max_sequences, MAX_COUNT),
            ("max_checkpoints", self.max_checkpoints, MAX_COUNT),
            ("max_length, which defaults to max_tokens,", self.max_length, MAX_COUNT),
        ]:
            require_at_most("PagedKVCache", what, value, most)

    @staticmethod
    def with_defaults(given: dict[str, Any], max_tokens: int) -> "Limits":
        """Fills in those of `given` that are None."""
        values = {"max_tokens": max_tokens} | {k: v for k, v in given.items() if v is not None}
        values.setdefault("max_length", values["max_tokens"])
        values.setdefault("max_chunk", values["max_length"])
        require_integers("PagedKVCache", 1, max_sequences=given["max_sequences"])
        values.setdefault("max_checkpoints", max(given["max_sequences"], _LEAST_CHECKPOINTS))
        return Limits(**given | values)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    @property
    def width(self) -> int:
        """The most columns of a table."""
        return self._pages_for(self.max_length)

    @property
    def pages_for_all_tokens(self) -> int:
        """Each sequence may end in a page with a single token."""
        wasted = min(self.max_sequences, self.max_tokens) * (self.page_size - 1)
        return (self.max_tokens + wasted) // self.page_size

    def pages(self, cycle: LifeCycle) -> int:
        """Enough for any sequences that keep to the limits."""
        # The span that is kept may start anywhere in a page.
        span = cycle.reach - 1 + self.max_rollback + self.max_chunk + self.page_size - 1
        per_sequence = min(self.width, self._pages_for(span) + self._pages_for(cycle.sink_tokens))
        return min(self.max_sequences * per_sequence, self.pages_for_all_tokens)
