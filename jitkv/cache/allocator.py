"""Who uses the pages of one pool, and which page gives way next."""

from itertools import repeat

import numpy as np

from .entries import NOTHING, int64_array
from .queues import LruQueue, PageQueue

NO_ID = -1


class PageAllocator:
    """Reference counts, and the eviction of pages that are unused but cached.

    A page is in use while its `ref_count` is above zero. After that it is free, or it stays cached
    until `allocate` runs out of free pages. Two kinds stay: *published* pages, which hold a prefix,
    and pages that a window has left behind, which may be published yet.

    A *content id* stands for what a page holds, and the page gets a new one before that changes.
    So the prefix tree and swapped sequences keep ids, ask `find` where they are now, and need not
    hear of evictions. An id modulo the pool's size is the page that it was made for, so finding it
    is one comparison. Only contents that were copied in from elsewhere are looked up in a dict.

    Arrays by page have a last element for the page -1, which is never used.
    """

    def __init__(self, pages: int, protects: bool = False, first_id: int = 0) -> None:
        self.pages = pages
        self.protects = protects  # whether `protect` does anything
        self.ref_counts = np.zeros(pages + 1, np.int64)
        self.published = np.zeros(pages + 1, bool)
        self.protected = np.zeros(pages + 1, bool)
        self._id_base = first_id - first_id % pages
        self.ids = np.arange(pages + 1) + self._id_base
        self._copied_in: dict[int, int] = {}  # from id to page
        self._is_copied_in = np.zeros(pages + 1, bool)
        self._free = PageQueue(pages)
        self._free.push(np.arange(pages))
        self._cached, self._cached_protected = LruQueue(pages), LruQueue(pages if protects else 0)
        self._references = 0
        # Until these are set, steps skip the work that they stand for.
        self.has_given_ids = self.has_published = False
        self.cached_count = 0  # of published pages that nobody uses
        self.evictions = 0
        # Evicted prefixes as (pages, ids, protected), for a host tier to save. None without one.
        self.evicted: list[tuple[np.ndarray, np.ndarray, np.ndarray]] | None = None

    @property
    def available(self) -> int:
        """How many pages `allocate` can hand out."""
        return len(self._free) + len(self._cached) + len(self._cached_protected)

    @property
    def used(self) -> int:
        return self.pages - self.available

    @property
    def has_shared_pages(self) -> bool:
        return self._references > self.used

    @property
    def nbytes(self) -> int:
        arrays = (self.ref_counts, self.ids, self.published, self.protected, self._is_copied_in)
        queues = (self._free, self._cached, self._cached_protected)
        return sum(x.nbytes for x in arrays) + sum(x.nbytes for x in queues)

    def with_contents(self) -> np.ndarray:
        """The pages that are in use or cached."""
        cached = (queue.peek(len(queue)) for queue in (self._cached, self._cached_protected))
        return np.concatenate([np.flatnonzero(self.ref_counts), *cached])

    # Reference counts

    def allocate(self, count: int) -> np.ndarray:
        """Take free pages, and then cached ones, least recently used first."""
        if count <= len(self._free):
            pages = self._free.pop(count)
        else:
            pages = self._evict(count - len(self._free))
            if self._free:
                pages = np.concatenate([self._free.pop(len(self._free)), pages])
        self.ref_counts[pages] = 1
        self._references += count
        return pages

    def hold(self, pages: np.ndarray) -> None:
        """Add a reference to each page, whether in use or cached. Only the former may repeat."""
        self._dequeue(pages[self.ref_counts[pages] == 0])
        np.add.at(self.ref_counts, pages, 1)
        self._references += len(pages)

    def release(self, pages: np.ndarray) -> None:
        """Drop a reference to each page. Those that stay cached will give way in this order."""
        unused = self._drop_references(pages)
        if self.has_published:
            published = self.published[unused]
            self._enqueue(unused[published])
            unused = unused[~published]
        self._make_free(unused)

    def leave(self, pages: np.ndarray) -> np.ndarray:
        """Release pages that a window has left behind, but keep them cached. Returns their ids."""
        self._enqueue(self._drop_references(pages))
        return self.identify(pages)

    def abandoned(self, pages: np.ndarray) -> np.ndarray:
        """The pages that nobody would use after `release(pages)`."""
        distinct, counts = np.unique(pages, return_counts=True)
        return distinct[self.ref_counts[distinct] == counts]

    def _drop_references(self, pages: np.ndarray) -> np.ndarray:
        """Returns the pages that are now unused, each once and in order."""
        if self.has_shared_pages:
            np.subtract.at(self.ref_counts, pages, 1)
            unused = pages[self.ref_counts[pages] == 0]
            # Of a page's repeats, only one finds its own number again.
            self.ref_counts[unused] = numbers = np.arange(len(unused))
            unused = unused[self.ref_counts[unused] == numbers]
        else:
            unused = pages
        self.ref_counts[unused] = 0
        self._references -= len(pages)
        return unused

    # Content ids

    def identify(self, pages: np.ndarray) -> np.ndarray:
        self.has_given_ids = True
        return self.ids[pages]

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The page that holds each content, or -1."""
        pages = ids - ids // self.pages * self.pages
        (elsewhere,) = (self.ids[pages] != ids).nonzero()
        if len(elsewhere) and not self._copied_in:
            pages[elsewhere] = -1
        elif len(elsewhere):
            found = map(self._copied_in.get, ids[elsewhere].tolist(), repeat(-1))
            pages[elsewhere] = int64_array([*found])
        return pages

    def assign(self, pages: np.ndarray, ids: np.ndarray) -> None:
        """Newly allocated pages have been filled with the contents `ids`."""
        self.has_given_ids = True
        self.ids[pages], self._is_copied_in[pages] = ids, True
        self._copied_in.update(zip(ids.tolist(), pages.tolist(), strict=True))

    def overwrite(self, pages: np.ndarray) -> None:
        """Some distinct pages, or -1, are about to change. Any prefix in them is evicted."""
        if self.has_published and len(lost := pages[self.published[pages]]):
            self.evictions += len(lost)
            if self.evicted is not None:
                self.evicted.append((lost, self.ids[lost], self.protected[lost]))
            self.unpublish(lost)
        self._renew_ids(pages)

    def _renew_ids(self, pages: np.ndarray) -> None:
        if self._copied_in:
            for content in self.ids[pages[self._is_copied_in[pages]]].tolist():
                del self._copied_in[content]
            self._is_copied_in[pages] = False
        if self.has_given_ids:
            self._id_base += self.pages
            self.ids[pages] = pages + self._id_base

    # Cached pages

    def publish(self, pages: np.ndarray) -> None:
        """Keep some distinct pages cached when nobody uses them."""
        self.cached_count += _count((self.ref_counts[pages] == 0) & ~self.published[pages])
        self.published[pages] = self.has_published = True

    def unpublish(self, pages: np.ndarray) -> None:
        """For pages that are in no queue."""
        self.published[pages] = self.protected[pages] = False

    def discard(self, pages: np.ndarray) -> None:
        """Free those of some distinct pages that are cached but not published."""
        pages = pages[(self.ref_counts[pages] == 0) & ~self.published[pages]]
        self._dequeue(pages)
        self._make_free(pages)

    def touch(self, pages: np.ndarray) -> None:
        """Count some distinct pages as just used. They will give way in this order."""
        unused = pages[self.ref_counts[pages] == 0]
        self._dequeue(unused)
        self._enqueue(unused)

    def protect(self, pages: np.ndarray) -> None:
        """Move published pages to a queue of their own, which a stream of others cannot flush."""
        if self.protects and len(pages):
            unused = pages[self.ref_counts[pages] == 0]
            self._dequeue(unused)
            self.protected[pages] = self.published[pages]
            self._enqueue(unused)

    def unpublish_all(self) -> None:
        pages = np.flatnonzero(self.published)
        unused = pages[self.ref_counts[pages] == 0]
        self._dequeue(unused)
        self.unpublish(pages)
        self._make_free(unused)

    def next_to_evict(self, count: int) -> np.ndarray:
        count = min(count, len(self._cached) + len(self._cached_protected))
        protected = self._protected_share(count)
        parts = self._cached.peek(count - protected), self._cached_protected.peek(protected)
        return np.concatenate(parts)

    def _protected_share(self, count: int) -> int:
        """The longer queue gives way, so each kind of page is sure of half the room."""
        excess = len(self._cached_protected) - len(self._cached)
        return max(0, min(count, (excess + count) // 2))

    def _evict(self, count: int) -> np.ndarray:
        protected = self._protected_share(count)
        pages = self._cached.pop(count - protected)
        if protected:
            pages = np.concatenate([pages, self._cached_protected.pop(protected)])
        evictions = self.evictions
        self.overwrite(pages)
        self.cached_count -= self.evictions - evictions
        return pages

    def _make_free(self, pages: np.ndarray) -> None:
        self._renew_ids(pages)
        self._free.push(pages)

    def _by_queue(self, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not (self.protects and self.has_published):
            return pages, NOTHING
        protected = self.protected[pages]
        return pages[~protected], pages[protected]

    def _enqueue(self, pages: np.ndarray) -> None:
        if len(pages):
            plain, protected = self._by_queue(pages)
            self._cached.push(plain)
            if len(protected):
                self._cached_protected.push(protected)
            if self.has_published:
                self.cached_count += _count(self.published[pages])

    def _dequeue(self, pages: np.ndarray) -> None:
        if len(pages):
            plain, protected = self._by_queue(pages)
            self._cached.remove(plain)
            if len(protected):
                self._cached_protected.remove(protected)
            self.cached_count -= _count(self.published[pages])


def _count(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask))
