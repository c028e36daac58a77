"""A `PagedKVCache` behind transformers' cache interface."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from jitkv.cache import CacheStats, PagedKVCache

from .batch import Batch


class QueryOffset(int):
    """The mask function is not given the cache, so the batch rides on this argument."""

    batch: Batch


class PagedLayer(CacheLayerMixin):
    is_compileable = True
    is_croppable = True
    supports_early_init = False

    def __init__(self, batch: Batch, index: int) -> None:
        super().__init__()
        self.batch, self.index = batch, index
        self.is_initialized = True
        self.is_sliding = batch.cache.layers[index].window is not None  # type: ignore[union-attr]
        self._is_last = index == len(batch.cache.layers) - 1

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pools exist from the start."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Write the new tokens. The attention function gets this layer in place of K and V."""
        batch = self.batch
        if not batch.pending or batch.step is None:
            raise ValueError(
                "paged_cache: the cache works only inside its `with` block, with its own model, "
                "and with a 2-D attention mask or none"
            )
        key = batch.to_rows(key_states)
        value = batch.to_rows(value_states).to(key.dtype)  # they differ under autocast
        batch.cache.write(batch.step, self.index, key, value)
        if self._is_last:
            batch.pending = False
        return self, self

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.batch.columns + query_length, 0

    def get_seq_length(self) -> int:
        return self.batch.columns

    def get_max_length(self) -> int:
        return -1  # padding is not stored, so the columns have no limit


class ModelCache(Cache):
    """What `paged_cache` yields. `paged` is the `PagedKVCache`; its sequence `i` is row `i`."""

    def __init__(self, paged: PagedKVCache, input_dtype: torch.dtype) -> None:
        self.paged = paged
        self._batch = Batch(paged)
        self._input_dtype = input_dtype
        super().__init__([PagedLayer(self._batch, index) for index in range(len(paged.layers))])

    def stats(self) -> CacheStats:
        """See `PagedKVCache.stats`."""
        return self.paged.stats()

    def warm(self) -> None:
        """Build every kernel that the model will need."""
        self.paged.warm(self._input_dtype)

    @torch.compiler.disable
    def get_query_offset(self, layer_idx: int = 0) -> int:
        offset = QueryOffset(self._batch.columns)
        offset.batch = self._batch
        return offset

    @property
    def batch_size(self) -> int:
        return self._batch.size or -1

    def reset(self) -> None:
        """Free every sequence, for a new batch."""
        self._batch.remove_columns(self._batch.columns)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove `-tokens_to_remove` columns, or keep that many if it is positive."""
        count = int(tokens_to_remove)
        self._batch.remove_columns(max(0, self._batch.columns - count) if count > 0 else -count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._batch.select(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._batch.select(torch.as_tensor(indices).tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._batch.select([row for row in range(self._batch.size) for _ in range(repeats)])
