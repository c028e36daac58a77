"""Generate with a transformers model through a `PagedKVCache`."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("this needs transformers: pip install 'jitkv[transformers]'")

from .hooks import paged_cache
from .model_cache import ModelCache
from .models import layers_of

__all__ = ["ModelCache", "layers_of", "paged_cache"]
