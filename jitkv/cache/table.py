"""One page table on the host, and the allocator of its pages.

Everything works on arrays, so a step costs about the same for any number of sequences.
"""

from dataclasses import dataclass

import numpy as np

from .entries import NOTHING, TableEntries, ranges

# Past any length, and small enough that sums of a few cannot overflow.
_FAR = 1 << 40


@dataclass(slots=True)
class Growth:
    """What a step would do to one table."""

    first_kept: np.ndarray | None  # per sequence, after the step
    shared: np.ndarray  # which of the tails must be copied before they are written
    needed: int
    available: int


class PageTable:
    """The pages of the layers that have one life cycle: the same window and sink tokens.

    Column `position // page_size` of a sequence's row holds its page, or -1.
    """

    def __init__(
        self,
        window: int | None,
        sink_tokens: int,
        max_rollback: int,
        page_size: int,
        pages: int,
        entries: TableEntries,
        number: int,
    ) -> None:
        self.window, self.sink_tokens, self.max_rollback = window, sink_tokens, max_rollback
        self.page_size, self.pages = page_size, pages
        self._entries, self._number = entries, number
        self.holders = np.zeros(pages + 1, np.int64)  # the last stands for the entry -1
        self.free_count = pages
        self._free = np.arange(pages - 1, -1, -1)  # a stack
        # Columns from the sink's end up to a row's `first_kept` have been given back.
        self._sink_pages = -(-min(sink_tokens, _FAR) // page_size)
        self.first_kept = np.full(len(entries.starts), self._sink_pages)

    @property
    def nbytes(self) -> int:
        return self.holders.nbytes + self._free.nbytes + self.first_kept.nbytes

    @property
    def values(self) -> np.ndarray:
        return self._entries.values[self._number]

    def row(self, row: int, length: int) -> np.ndarray:
        """The entries of a row's first `length` tokens."""
        start = self._entries.starts[row]
        return self.values[start : start - (-length // self.page_size)]

    def _assign(self, indices: np.ndarray, pages: np.ndarray | int) -> None:
        self.values[indices] = pages
        self._entries.mark(indices)

    def _take(self, count: int) -> np.ndarray:
        self.free_count -= count
        pages = self._free[self.free_count : self.free_count + count][::-1].copy()
        self.holders[pages] = 1
        return pages

    def hold(self, pages: np.ndarray) -> None:
        np.add.at(self.holders, pages, 1)

    def release(self, pages: np.ndarray) -> None:
        if self.holders[pages].sum() == len(pages):  # none is shared: the usual case, and faster
            self.holders[pages], freed = 0, pages
        else:
            freed = self.abandoned(pages)
            np.subtract.at(self.holders, pages, 1)
        self._free[self.free_count : self.free_count + len(freed)] = freed[::-1]
        self.free_count += len(freed)

    def abandoned(self, pages: np.ndarray) -> np.ndarray:
        """The pages that nobody would hold after `release(pages)`."""
        distinct, counts = np.unique(pages, return_counts=True)
        return distinct[self.holders[distinct] == counts]

    def _behind(self, rows: np.ndarray, first_kept: np.ndarray | None) -> np.ndarray:
        """The entries that the window would leave behind."""
        if first_kept is None:
            return NOTHING
        before = self.first_kept[rows]
        return ranges(self._entries.starts[rows] + before, first_kept - before)

    def plan(
        self, rows: np.ndarray, lengths: np.ndarray, tails: np.ndarray, new_pages: int
    ) -> Growth:
        """Changes nothing. `tails` are the entries of each sequence's first new token."""
        first_kept = None
        if self.window is not None:
            oldest = lengths - min(self.window - 1 + self.max_rollback, _FAR)
            first_kept = np.maximum(self.first_kept[rows], oldest // self.page_size)

        pages = self.values[tails]
        (shared,) = (self.holders[pages] > 1).nonzero()
        if len(shared):
            # When all of a page's holders would leave it, one stays.
            behind = self.values[self._behind(rows, first_kept)]
            abandoned = self.abandoned(np.concatenate([behind, pages[shared]]))
            distinct, first = np.unique(pages[shared], return_index=True)
            shared = np.delete(shared, first[np.isin(distinct, abandoned)])

        growth = Growth(first_kept, shared, len(shared) + new_pages, self.free_count)
        if growth.needed > growth.available:
            growth.available += len(self.abandoned(self.values[self._behind(rows, first_kept)]))
        return growth

    def grow(
        self, rows: np.ndarray, growth: Growth, tails: np.ndarray, new: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Carry out a plan. Returns the pages to copy, and where to."""
        if len(behind := self._behind(rows, growth.first_kept)):
            self.first_kept[rows] = growth.first_kept
            self.release(self.values[behind])
            self._assign(behind, -1)
        if len(new):
            self.values[new] = self._take(len(new))
        if not len(growth.shared):
            return NOTHING, NOTHING
        shared = tails[growth.shared]
        originals, copies = self.values[shared], self._take(len(shared))
        self._assign(shared, copies)
        self.release(originals)
        return originals, copies

    def can_resume_at(self, row: int, length: int) -> bool:
        """Whether a query at position `length` would find its own page and every key it sees."""
        first = 0 if self.window is None else max(0, length + 1 - self.window)
        return bool((self.row(row, length)[first // self.page_size :] >= 0).all())

    def cut(self, row: int, old_length: int, length: int) -> None:
        """Give back the pages past `length` tokens."""
        kept = -(-length // self.page_size)
        held = np.flatnonzero(self.row(row, old_length)[kept:] >= 0)
        indices = self._entries.starts[row] + kept + held
        self.release(self.values[indices])
        self._assign(indices, -1)
        self.first_kept[row] = min(self.first_kept[row], max(kept, self._sink_pages))

    def share(self, targets: np.ndarray, sources: np.ndarray) -> None:
        """Make each target entry what its source entry was."""
        old, new = self.values[targets], self.values[sources]
        (changed,) = (old != new).nonzero()
        old, new = old[changed], new[changed]
        self.hold(new[new >= 0])
        self.release(old[old >= 0])
        self._assign(targets[changed], new)

    def fill(self, row: int, columns: np.ndarray, first_kept: int) -> np.ndarray:
        """Give an empty row fresh pages in `columns`, and return them."""
        pages = self._take(len(columns))
        self._assign(self._entries.starts[row] + columns, pages)
        self.first_kept[row] = first_kept
        return pages
