"""Saved recurrent states. A state holds only its sequence's end, so a prefix needs a copy of it."""

import numpy as np

from .allocator import PageAllocator
from .storage import Storage
from .tiers import Tiers
from .transfers import Transfers, copy_pages


class Checkpoints:
    """Each is one page of a pool of their own, and is evicted as any other page is."""

    def __init__(self, storage: Storage, transfers: Transfers) -> None:
        self._storage, self._transfers = storage, transfers
        self._allocator = PageAllocator(storage.sizes.limits.max_checkpoints, protects=True)
        self.tiers = Tiers(len(storage.table_memory), self._allocator, storage, transfers)

    def prepare(self) -> None:
        """Allocate the pool, which may fail, before a publish changes anything."""
        self._storage.memory(self.tiers.kind)

    def save(self, content: int, row: int) -> int:
        """Copy a row's states, unless `content` holds them still. Returns their content id."""
        pages, exists = self.tiers.locate(np.array([content]))
        if exists[0]:
            self._allocator.touch(pages[pages >= 0])
            return content
        page, rows = self._allocator.allocate(1), np.array([row])
        try:
            self.tiers.before_writing(page)
            self._transfers.wait_for_rows(rows)
            copy_pages(self._storage.state_memory.tensors, rows, self.tiers.memory.tensors, page)
            (content,) = self._allocator.identify(page).tolist()
            self._allocator.publish(page)
        finally:
            self._allocator.release(page)
        return content

    def load(self, content: int, row: int) -> None:
        """Set a row's states to a checkpoint, or to zero if there is none."""
        states, rows, ids = self._storage.state_memory, np.array([row]), np.array([content])
        page, exists = self.tiers.locate(ids)
        if exists[0] and page[0] < 0 and self.tiers.host is not None:
            place = self.tiers.host.find(ids)
            self._transfers.to_device(states, rows, self.tiers.host_memory, place)
            self.tiers.host.protect(place)
            return
        self._transfers.wait_for_rows(rows)
        if exists[0]:
            copy_pages(self.tiers.memory.tensors, page, states.tensors, rows)
            self._allocator.protect(page)
        else:
            self._storage.zero_states([row])

    def protect(self, content: int) -> None:
        pages = self._allocator.find(np.array([content]))
        self._allocator.protect(pages[pages >= 0])
