"""A paged cache for a whole model. docs/architecture.md says which file does what."""

from .cache import PagedKVCache
from .layers import AttentionLayer, LatentLayer, RecurrentLayer, SharedLayer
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
    "SharedLayer",
    "Step",
]
