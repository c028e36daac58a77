"""A paged cache for a whole model: pools, page tables and the sequences that hold the pages."""

from .cache import PagedKVCache
from .layers import AttentionLayer, LatentLayer, RecurrentLayer
from .sequences import OutOfPages
from .step import Step
from .views import CacheStats, LayerState, LayerView, PoolStats

__all__ = [
    "AttentionLayer",
    "CacheStats",
    "LatentLayer",
    "LayerState",
    "LayerView",
    "OutOfPages",
    "PagedKVCache",
    "PoolStats",
    "RecurrentLayer",
    "Step",
]
