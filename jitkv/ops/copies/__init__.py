"""The ops that move whole pages, within a device and to and from the host."""

from . import drop_in  # noqa: F401 (registers its ops)
from .batched import batched_copy
from .pages import copy_pages
from .pinned import pinned_empty

__all__ = ["batched_copy", "copy_pages", "pinned_empty"]
