"""The contents of a cache's pages, for `pickle`, `copy.deepcopy` and `torch.save`.

They do not all keep views of one tensor together, and `torch.multiprocessing` would share the pools
between two caches. So a copy gets new pools, and the pages that hold something travel as bytes.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from .sequences import Sequences
from .storage import Storage
from .tiers import Tiers
from .transfers import copy_pages, read_pages

# Raise this when the bookkeeping changes, so that an older pickle is refused and not misread.
VERSION = 2

Selection = tuple[list[Tensor], np.ndarray]


def _selections(sequences: Sequences, storage: Storage, kinds: list[Tiers]) -> Iterator[Selection]:
    yield storage.state_memory.tensors, np.array([*sequences.rows.values()], np.int64)
    for tiers in kinds:
        if len(pages := tiers.device.with_contents()):
            yield tiers.memory.tensors, pages
        if tiers.host is not None:
            yield tiers.host_memory, tiers.host.with_contents()


def read(sequences: Sequences, storage: Storage, kinds: list[Tiers]) -> list[list[Tensor]]:
    selected = _selections(sequences, storage, kinds)
    return [read_pages(tensors, pages) for tensors, pages in selected]


def write(
    sequences: Sequences, storage: Storage, kinds: list[Tiers], contents: list[list[Tensor]]
) -> None:
    selected = _selections(sequences, storage, kinds)
    for (tensors, pages), saved in zip(selected, contents, strict=True):
        on_host = [x if x.is_meta else x.cpu() for x in saved]
        copy_pages(on_host, np.arange(len(pages)), tensors, pages)
