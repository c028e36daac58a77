"""What `pickle`, `copy.deepcopy` and `torch.save` keep of a cache.

They do not all keep views of one tensor together, and `torch.multiprocessing` would share the pools
between two caches. So the pages in use travel as bytes on the host, and the copy gets new pools.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .layers import Layer
from .limits import Limits
from .sequences import Sequences
from .transfers import Selection, copy_pages

# Raise this when the bookkeeping changes, so that an older pickle is refused and not misread.
VERSION = 1


@dataclass
class Snapshot:
    layers: tuple[Layer, ...]
    limits: Limits
    dtype: torch.dtype | str
    on_device: Tensor  # empty; a tensor, so that `torch.load` can map it to another device
    sequences: Sequences
    contents: list[list[Tensor]]
    host_copies: dict[Hashable, list[list[Tensor]]]
    steps: int
    tables_prepared: int


def checked(state: object) -> Snapshot:
    if not (isinstance(state, tuple) and state[0] == VERSION):
        raise ValueError("PagedKVCache: this was pickled by another version of jitkv")
    return state[1]


def as_bytes(tensor: Tensor) -> Tensor:
    """Plain `pickle` cannot load every dtype."""
    return tensor.flatten().view(torch.uint8)


def from_bytes(data: Tensor, like: Tensor, pages: int) -> Tensor:
    return data.cpu().view(like.dtype).view(pages, *like.shape[1:])


def read_pages(selection: Selection) -> list[Tensor]:
    tensors, pages = selection
    saved = [x.new_empty(len(pages), *x.shape[1:], device="cpu") for x in tensors if not x.is_meta]
    if saved:
        copy_pages(tensors, saved, (pages, np.arange(len(pages))))
    return list(map(as_bytes, saved))


def write_pages(selection: Selection, contents: list[Tensor]) -> None:
    tensors, pages = selection
    if contents and len(pages):
        saved = [from_bytes(*pair, len(pages)) for pair in zip(contents, tensors, strict=True)]
        copy_pages(saved, tensors, (np.arange(len(pages)), pages))
