"""The ops that move whole pages, within a device and to and from the host."""

from .batched import batched_copy
from .pages import copy_pages
from .pinned import pinned_empty

__all__ = ["batched_copy", "copy_pages", "pinned_empty"]
