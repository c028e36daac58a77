"""The pages of one kind on the device, and the host tier behind them."""

import numpy as np
from torch import Tensor

from .allocator import NO_ID, PageAllocator
from .limits import MAX_COUNT
from .storage import Storage
from .transfers import PageMemory, Transfers

# More than any pool has.
_LOST = MAX_COUNT + 1
# Where the ids of empty host pages start, far from any of the device's.
_HOST_IDS = 1 << 62
# The part of the smaller tier that is copied to the host before its turn to be evicted.
_WRITE_AHEAD_SHARE = 16


class Tiers:
    """Finds contents on the device or on the host, and moves prefixes between the two.

    Whatever writes to pages that it has allocated calls `before_writing` or `load` first.
    """

    def __init__(
        self, kind: int, allocator: PageAllocator, storage: Storage, transfers: Transfers
    ) -> None:
        self.kind, self.device = kind, allocator
        self._storage, self._transfers = storage, transfers
        self.host: PageAllocator | None = None
        self._evicted_since = self._written_ahead = 0  # the last write-ahead, and its pages
        if storage.sizes.host_pages:
            self.host = PageAllocator(storage.sizes.host_pages[kind], allocator.protects, _HOST_IDS)
            allocator.evicted = []

    @property
    def memory(self) -> PageMemory:
        return self._storage.memory(self.kind)

    @property
    def host_memory(self) -> list[Tensor]:
        return self._storage.host_memory[self.kind]

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each content's page on the device or -1, and whether either tier has it."""
        pages = self.device.find(ids)
        exists = pages >= 0
        if self.host is not None and self.host.has_published:
            exists[~exists] = self.host.find(ids[~exists]) >= 0
        return pages, exists

    def prices(self, pages: np.ndarray, exists: np.ndarray) -> np.ndarray:
        """How many of the device's available pages it takes to use each content."""
        return np.where(exists, self.device.ref_counts[pages] == 0, _LOST)

    def acquire(self, pages: np.ndarray) -> np.ndarray:
        """Hold `pages`, with a newly allocated one in place of each -1."""
        if not np.count_nonzero(missing := pages < 0):
            self.device.hold(pages)
            return pages
        pages = pages.copy()
        self.device.hold(pages[~missing])
        pages[missing] = self.device.allocate(int(np.count_nonzero(missing)))
        return pages

    def before_writing(self, pages: np.ndarray) -> None:
        self._save_evicted()
        self._transfers.wait_for(self.memory, pages)
        self._write_ahead()

    def load(
        self, pages: np.ndarray, ids: np.ndarray, host: list[Tensor], places: np.ndarray
    ) -> None:
        """Start filling new `pages` with the contents `ids`, which lie at `places` of `host`."""
        self._save_evicted()
        self._transfers.to_device(self.memory, pages, host, places)
        self.device.assign(pages[ids != NO_ID], ids[ids != NO_ID])

    def load_from_host_tier(self, pages: np.ndarray, ids: np.ndarray) -> None:
        assert self.host is not None
        places = self.host.find(ids)
        self.host.hold(places)  # or the pages that made room could take their places
        try:
            self.load(pages, ids, self.host_memory, places)
            self.host.unpublish(places)
        finally:
            self.host.release(places[::-1])

    def forget_prefixes(self) -> None:
        for allocator in filter(None, (self.device, self.host)):
            allocator.unpublish_all()

    def _save_evicted(self) -> None:
        while self.device.evicted:
            pages, ids, protected = self.device.evicted.pop(0)
            self._save(pages, ids, protected)
            self._evicted_since += len(pages)

    def _write_ahead(self) -> None:
        """Save the next pages to be evicted beside this step, so that a later one need not wait."""
        if self.host is not None and 2 * self._evicted_since > self._written_ahead:
            count = min(self.device.pages, self.host.pages) // _WRITE_AHEAD_SHARE
            pages = self.device.next_to_evict(count)
            self._evicted_since, self._written_ahead = 0, len(pages)
            pages = pages[self.device.published[pages]]
            self._save(pages, self.device.ids[pages], self.device.protected[pages])

    def _save(self, pages: np.ndarray, ids: np.ndarray, protected: np.ndarray) -> None:
        """Copy to the host what it lacks. Without room for all, the last pages count most."""
        host = self.host
        assert host is not None
        places = host.find(ids)
        host.hold(places[places >= 0])
        new = np.flatnonzero(places < 0)
        new = new[max(0, len(new) - host.available) :]
        places[new] = host.allocate(len(new))
        try:
            self._transfers.to_host(self.memory, pages[new], self.host_memory, places[new])
            host.assign(places[new], ids[new])
            host.publish(places[new])
            host.protect(places[protected & (places >= 0)])
        finally:
            host.release(places[places >= 0])
