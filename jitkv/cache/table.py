"""One page table on the host, and the allocator of its pages.

Everything works on arrays, so a step costs about the same for any number of sequences. A cell is
an index into the flattened table.
"""

from dataclasses import dataclass

import numpy as np

NOTHING = np.empty(0, np.int64)


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`first[i], first[i] + 1, ...`, `counts[i]` of them, for one `i` after another."""
    bases = (first + counts - counts.cumsum()).repeat(counts)
    return bases + np.arange(len(bases))


@dataclass(slots=True)
class Growth:
    """What a step would do to one table."""

    first_kept: np.ndarray | None  # per sequence, after the step
    stale: np.ndarray  # cells that the window has left behind
    shared: np.ndarray  # cells whose page must be copied before it is written
    new: np.ndarray
    available: int

    @property
    def needed(self) -> int:
        return len(self.shared) + len(self.new)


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
        shape: tuple[int, int],
    ) -> None:
        self.window, self.sink_tokens, self.max_rollback = window, sink_tokens, max_rollback
        self.page_size, self.pages = page_size, pages
        rows, self.width = shape
        self.cells = np.full(rows * self.width, -1, np.int64)
        self.holders = np.zeros(pages, np.int64)
        self.free_count = pages
        self._free = np.arange(pages - 1, -1, -1)  # a stack
        # Columns from the sink's end up to a row's `first_kept` have been given back.
        self._sink_pages = -(-sink_tokens // page_size)
        self.first_kept = np.full(rows, self._sink_pages)
        self.changed: list[np.ndarray] = []  # cells that the device has yet to learn of

    def row(self, row: int) -> np.ndarray:
        return self.cells[row * self.width : (row + 1) * self.width]

    def _assign(self, cells: np.ndarray, pages: np.ndarray | int) -> None:
        if len(cells):
            self.cells[cells] = pages
            self.changed.append(cells)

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
            freed = self._abandoned(pages)
            np.subtract.at(self.holders, pages, 1)
        self._free[self.free_count : self.free_count + len(freed)] = freed[::-1]
        self.free_count += len(freed)

    def _abandoned(self, pages: np.ndarray) -> np.ndarray:
        """The pages that nobody would hold after `release(pages)`."""
        distinct, counts = np.unique(pages, return_counts=True)
        return distinct[self.holders[distinct] == counts]

    def plan(
        self, rows: np.ndarray, lengths: np.ndarray, tails: np.ndarray, new: np.ndarray
    ) -> Growth:
        """Changes nothing. `tails` are the part-filled cells that the step appends to."""
        first_kept, stale = None, NOTHING
        if self.window is not None:
            before = self.first_kept[rows]
            oldest = lengths - (self.window - 1 + self.max_rollback)
            first_kept = np.maximum(before, oldest // self.page_size)
            stale = ranges(rows * self.width + before, first_kept - before)

        shared = tails[self.holders[self.cells[tails]] > 1]
        if len(shared):
            # When all of a page's holders would leave it, one stays.
            abandoned = self._abandoned(self.cells[np.concatenate([stale, shared])])
            distinct, first = np.unique(self.cells[shared], return_index=True)
            shared = np.delete(shared, first[np.isin(distinct, abandoned)])

        growth = Growth(first_kept, stale, shared, new, self.free_count)
        if growth.needed > growth.available:
            growth.available += len(self._abandoned(self.cells[stale]))
        return growth

    def grow(self, rows: np.ndarray, growth: Growth) -> tuple[np.ndarray, np.ndarray]:
        """Carry out a plan. Returns the pages to copy, and where to."""
        if growth.first_kept is not None and len(growth.stale):
            self.first_kept[rows] = growth.first_kept
            self.release(self.cells[growth.stale])
            self._assign(growth.stale, -1)
        if len(growth.new):
            self._assign(growth.new, self._take(len(growth.new)))
        if not len(growth.shared):
            return NOTHING, NOTHING
        originals, copies = self.cells[growth.shared], self._take(len(growth.shared))
        self._assign(growth.shared, copies)
        self.release(originals)
        return originals, copies

    def can_resume_at(self, row: int, length: int) -> bool:
        """Whether a query at position `length` would find its own page and every key it sees."""
        first = 0 if self.window is None else max(0, length + 1 - self.window)
        columns = slice(first // self.page_size, -(-length // self.page_size))
        return bool((self.row(row)[columns] >= 0).all())

    def cut(self, row: int, length: int) -> None:
        """Give back the pages past `length` tokens."""
        kept = -(-length // self.page_size)
        cells = row * self.width + kept + np.flatnonzero(self.row(row)[kept:] >= 0)
        self.release(self.cells[cells])
        self._assign(cells, -1)
        self.first_kept[row] = min(self.first_kept[row], max(kept, self._sink_pages))

    def share(self, targets: list[int], sources: list[int]) -> None:
        """Make each target row what its source row was."""
        table = self.cells.reshape(-1, self.width)
        old, new = table[targets], table[sources]
        index, column = np.nonzero(old != new)
        old, new = old[index, column], new[index, column]
        self.hold(new[new >= 0])
        self.release(old[old >= 0])
        self._assign(np.array(targets, np.int64)[index] * self.width + column, new)
        self.first_kept[targets] = self.first_kept[sources]

    def fill(self, row: int, columns: np.ndarray, first_kept: int) -> np.ndarray:
        """Give an empty row fresh pages in `columns`, and return them."""
        pages = self._take(len(columns))
        self._assign(row * self.width + columns, pages)
        self.first_kept[row] = first_kept
        return pages
