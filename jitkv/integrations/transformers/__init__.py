"""Run a transformers model through a `PagedKVCache`. docs/transformers.md is the manual."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("this needs transformers: pip install 'jitkv[transformers]'")

from .generation import paged_cache
from .model_cache import ModelCache
from .models import layers_of
from .ragged import ragged_steps

__all__ = ["ModelCache", "layers_of", "paged_cache", "ragged_steps"]
