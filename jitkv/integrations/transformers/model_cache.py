"""A `PagedKVCache` behind transformers' cache interface."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from jitkv.cache import CacheStats, RecurrentLayer

from .attention import CachedStates
from .batch import Batch
from .forward_pass import OUTSIDE_A_PASS, ForwardPass
from .recurrent import StateLayer


class QueryOffset(int):
    """The mask function is not given the cache, so the cache rides on this argument."""

    cache: "PassCache"


class PagedLayer(CacheLayerMixin):
    """What transformers asks of one layer. The cache itself does the work."""

    is_compileable = True
    is_croppable = True
    supports_early_init = False

    def __init__(self, cache: "PassCache", number: int) -> None:
        super().__init__()
        self._cache, self._number = cache, number
        self.is_initialized = True
        self.is_sliding = any(cache._pass.mask_shapes[number])

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pools exist from the start."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(key_states, value_states, self._number)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._cache.get_mask_sizes(query_length, self._number)

    def get_seq_length(self) -> int:
        return self._cache.get_seq_length()

    def get_max_length(self) -> int:
        return -1  # padding is not stored, so the columns have no limit


class PassCache(Cache):
    """What a model is given for the passes of one `ForwardPass`."""

    def __init__(self, forward_pass: ForwardPass) -> None:
        self._pass = forward_pass
        self._is_called = False  # whether jitkv has begun the pass, and is calling the model
        layers: list[Any] = [
            StateLayer(forward_pass, n)
            if isinstance(layer, RecurrentLayer)
            else PagedLayer(self, n)
            for n, layer in enumerate(forward_pass.layers)
        ]
        super().__init__(layers)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._pass.is_open:
            raise ValueError(OUTSIDE_A_PASS)
        states = CachedStates(self._pass, layer_idx, key_states, value_states)
        return states, states

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0  # no mask is built, and a length would tie a graph to one step

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        """A module that names no layer means its own, which is the only one to hold states."""
        layers = self.layers if layer_idx is None else [self.layers[layer_idx]]
        return any(isinstance(each, StateLayer) and each.has_previous_state[0] for each in layers)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        if torch.compiler.is_compiling() and self._is_called:
            return self
        return self._query_offset()

    @torch.compiler.disable
    def _query_offset(self) -> QueryOffset:
        offset = QueryOffset(self._columns())
        offset.cache = self
        return offset

    def _columns(self) -> int:
        return 0

    def _roll_back(self) -> None:
        """Undo a pass that is still open."""


def find_cache(arguments: Iterable[Any]) -> PassCache | None:
    for argument in arguments:
        if isinstance(argument, PassCache):
            return argument
    return None


class ModelCache(PassCache):
    """What `paged_cache` yields. `paged` is the `PagedKVCache`; its sequence `i` is row `i`."""

    def __init__(self, batch: Batch, input_dtype: torch.dtype) -> None:
        self.paged = batch.paged
        self._batch, self._input_dtype = batch, input_dtype
        self._looks_empty = False  # to a `generate` whose prompt will replace the batch
        self._looks_compileable = True
        self._is_generating = False
        self._length_was_read = False
        super().__init__(batch.forward_pass)

    def stats(self) -> CacheStats:
        """See `PagedKVCache.stats`."""
        return self.paged.stats()

    def warm(self) -> None:
        """Build every kernel that the model will need."""
        self.paged.warm(self._input_dtype)

    def reset(self) -> None:
        """Free every row and forget every prefix, as a change of the model's weights requires."""
        self._batch.clear()
        self.paged.forget_prefixes()

    def _columns(self) -> int:
        return 0 if self._looks_empty else self._batch.columns

    def _roll_back(self) -> None:
        self._batch.remove_columns(0)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._length_was_read = True
        return self._columns()

    @property
    def is_compileable(self) -> bool:
        return self._looks_compileable

    @property
    def batch_size(self) -> int:
        return self._batch.size if self._batch.columns else -1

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
