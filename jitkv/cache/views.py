"""What the cache tells its user."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True, eq=False)
class LayerView:
    """One layer in one step, under the names that the ops give these arguments.

    A latent layer has its whole rows in `key_cache`, and no `value_cache`.
    """

    key_cache: Tensor
    value_cache: Tensor | None
    layout: str
    cache_dtype: str | None
    key_scale: Tensor | None
    value_scale: Tensor | None
    page_table: Tensor
    page_scale: int
    page_offset: int
    seq_lens: Tensor
    query_starts: Tensor
    slots: Tensor
    window: int | None
    sink_tokens: int
    chunk: int | None = None
    tree: Tensor | None = None


class LayerState(NamedTuple):
    """Sequence `r` of the step keeps `states[i][indices[r]]`. Padding shares a spare row."""

    states: tuple[Tensor, ...]
    indices: Tensor


@dataclass(frozen=True)
class PoolStats:
    """One pool. Recurrent layers have no table, and count one page for each sequence."""

    layers: tuple[int, ...]
    table: int | None
    window: int | None
    pages: int
    used_pages: int
    bytes: int
    used_bytes: int


@dataclass(frozen=True)
class CacheStats:
    """Counts since the cache was made, and its memory now. docs/cache.md explains each."""

    steps: int
    tables_prepared: int
    sequences: int
    offloaded_sequences: int
    offloaded_bytes: int
    pools: tuple[PoolStats, ...]
    index_bytes: int = 0
    host_index_bytes: int = 0
    checkpoint_bytes: int = 0
    hits: int = 0
    misses: int = 0
    hit_tokens: int = 0
    missed_tokens: int = 0
    evictions: int = 0
    cached_bytes: int = 0
    host_cached_bytes: int = 0

    @property
    def bytes(self) -> int:
        """All of the cache's memory on its device."""
        return self.index_bytes + self.checkpoint_bytes + sum(pool.bytes for pool in self.pools)

    @property
    def used_bytes(self) -> int:
        return sum(pool.used_bytes for pool in self.pools)
