"""First-in, first-out queues of pages, which work on whole arrays."""

import numpy as np


class PageQueue:
    def __init__(self, pages: int) -> None:
        self._pages = np.zeros(2 * pages, np.int64)
        self._head = self._tail = self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes

    def push(self, pages: np.ndarray) -> None:
        if self._tail + len(pages) > len(self._pages):
            pages = np.concatenate([self.pop(self._count), pages])
            self._head = self._tail = 0
        self._put(pages)
        self._tail += len(pages)
        self._count += len(pages)

    def _put(self, pages: np.ndarray) -> None:
        self._pages[self._tail : self._tail + len(pages)] = pages

    def pop(self, count: int) -> np.ndarray:
        pages, self._head = self._first(count)
        self._count -= count
        return pages

    def peek(self, count: int) -> np.ndarray:
        return self._first(count)[0]

    def _first(self, count: int) -> tuple[np.ndarray, int]:
        """The oldest pages, and where the next one lies."""
        end = self._head + count
        if self._tail - self._head == self._count or not count:
            return self._pages[self._head : end].copy(), end
        while len(found := np.flatnonzero(self._pages[self._head : end] >= 0)) < count:
            end = min(self._tail, 2 * end - self._head + 64)
        places = self._head + found[:count]
        return self._pages[places], int(places[-1]) + 1


class LruQueue(PageQueue):
    """A page may also leave from the middle, and -1 then takes its place."""

    def __init__(self, pages: int) -> None:
        super().__init__(pages)
        self._places = np.zeros(pages, np.int64)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._places.nbytes

    def _put(self, pages: np.ndarray) -> None:
        super()._put(pages)
        self._places[pages] = np.arange(self._tail, self._tail + len(pages))

    def remove(self, pages: np.ndarray) -> None:
        self._pages[self._places[pages]] = -1
        self._count -= len(pages)
