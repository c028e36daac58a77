"""One page table on the host: which page each column of each row has.

Everything works on arrays, so a step costs about the same for any number of sequences.
"""

from dataclasses import dataclass

import numpy as np

from .allocator import PageAllocator
from .entries import NOTHING, TableEntries, ranges
from .layers import LifeCycle, Positions
from .limits import Limits

# For each sequence of a step, its `first_kept` before and after. None without a window.
Kept = tuple[np.ndarray, np.ndarray] | None


@dataclass(slots=True)
class Growth:
    """What a step would do to one table."""

    kept: Kept
    copied: np.ndarray  # the sequences whose last page is copied before it is written
    needed: int
    available: int


class PageTable:
    """The pages of the layers that have one life cycle.

    Column `position // page_size` of a sequence's row holds its page, or a negative number: -1, or
    `-2 - id` for the content id of a page that the window has left behind.
    """

    def __init__(
        self,
        cycle: LifeCycle,
        limits: Limits,
        allocator: PageAllocator,
        entries: TableEntries,
        number: int,
    ) -> None:
        self.cycle, self.allocator = cycle, allocator
        self.page_size, self.max_rollback = limits.page_size, limits.max_rollback
        self._entries, self._number = entries, number
        self.sink_tokens = min(cycle.sink_tokens, limits.max_length)
        self.sink_pages = -(-self.sink_tokens // self.page_size)
        # Columns from the sinks' end up to a row's `first_kept` have been given back.
        self.first_kept = np.full(limits.max_sequences, self.sink_pages)
        # A loaded sequence lacks the tokens from the sinks' end up to here, even inside its pages.
        self.first_loaded = np.zeros(limits.max_sequences, np.int64)

    @property
    def nbytes(self) -> int:
        return self.allocator.nbytes + self.first_kept.nbytes + self.first_loaded.nbytes

    @property
    def values(self) -> np.ndarray:
        return self._entries.values[self._number]

    def row(self, row: int, length: int) -> np.ndarray:
        """The entries of a row's first `length` tokens."""
        start = self._entries.starts[row]
        return self.values[start : start - (-length // self.page_size)]

    def assign(self, indices: np.ndarray, pages: np.ndarray | int) -> None:
        self.values[indices] = pages
        self._entries.mark(indices)

    # What a sequence needs

    def first_needed(self, lengths: Positions) -> Positions:
        """The first token, sinks aside, that a sequence of this length keeps. May be negative."""
        return self.cycle.first_visible(lengths, self.max_rollback)

    def needed_columns(self, length: int, first: int | None = None) -> np.ndarray:
        """The columns of the sinks, and those from token `first` to the end."""
        end = -(-length // self.page_size)
        first = self.first_needed(length) if first is None else first
        if not self.sink_pages:
            return np.arange(max(first // self.page_size, 0), end)
        sinks = min(self.sink_pages, end)
        return np.concatenate(
            [np.arange(sinks), np.arange(max(first // self.page_size, sinks), end)]
        )

    def first_held(self, row: int) -> int:
        """The token from which on the row has every one."""
        kept = (
            self.first_kept[row] * self.page_size if self.first_kept[row] > self.sink_pages else 0
        )
        return int(max(kept, self.first_loaded[row]))

    def can_resume_at(self, row: int, length: int) -> bool:
        """Whether a query at position `length` would find its own page and every key it sees."""
        first = max(self.cycle.first_visible(length), 0)
        if max(first, self.sink_tokens) < min(length, self.first_loaded[row]):
            return False
        return bool((self.row(row, length)[first // self.page_size :] >= 0).all())

    def whole_pages(self, row: int, length: int) -> np.ndarray:
        """For each column, the page that still holds all of its tokens, or -1."""
        pages = self.row(row, length).copy()
        if self.cycle.drops_tokens:
            left = pages < -1
            pages[left] = self.allocator.find(-2 - pages[left])
            if (end := self.first_loaded[row]) > self.sink_tokens:
                pages[self.sink_tokens // self.page_size : -(-end // self.page_size)] = -1
        return pages

    # A step

    def _behind(self, row_starts: np.ndarray, kept: Kept) -> np.ndarray:
        """The entries that the window would leave behind."""
        return NOTHING if kept is None else ranges(row_starts + kept[0], kept[1] - kept[0])

    def plan(
        self, rows: np.ndarray, lengths: np.ndarray, first_columns: np.ndarray, new_pages: int
    ) -> Growth:
        """What appending to `rows`, from `first_columns` on, would do. Changes nothing."""
        allocator, kept, starts = self.allocator, None, self._entries.starts
        if self.cycle.drops_tokens:
            before = self.first_kept[rows]
            kept = before, np.maximum(before, self.first_needed(lengths) // self.page_size)

        copied = published = NOTHING
        if allocator.has_shared_pages or allocator.has_published:
            tails = self.values[starts[rows] + first_columns]
            (copied,) = (allocator.ref_counts[tails] > 1).nonzero()
            if len(copied):
                # When all of a page's users would leave it, one stays.
                behind = self.values[self._behind(starts[rows], kept)]
                abandoned = allocator.abandoned(np.concatenate([behind, tails[copied]]))
                distinct, first = np.unique(tails[copied], return_index=True)
                copied = np.delete(copied, first[np.isin(distinct, abandoned)])
            (published,) = allocator.published[tails].nonzero()

        growth = Growth(kept, copied, len(copied) + new_pages, allocator.available)
        if growth.needed > growth.available:
            behind = self.values[self._behind(starts[rows], kept)]
            growth.available += len(allocator.abandoned(behind))
        # A prefix outlives a write to its page if there is room for a copy.
        if (
            len(published)
            and len(both := np.union1d(copied, published)) + new_pages <= growth.available
        ):
            growth.copied = both
        return growth

    def grow(
        self,
        rows: np.ndarray,
        row_starts: np.ndarray,
        growth: Growth,
        tails: np.ndarray,
        new: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Carry out a plan, given the entries of the first new tokens and of the new pages.

        Returns the pages to copy, and where to.
        """
        allocator, values = self.allocator, self.values
        if growth.kept and len(behind := self._behind(row_starts, growth.kept)):
            self.first_kept[rows] = growth.kept[1]
            self.assign(behind, -2 - allocator.leave(values[behind]))
        originals = copies = NOTHING
        if len(growth.copied):
            shared = tails[growth.copied]
            originals, copies = values[shared], allocator.allocate(len(shared))
            self.assign(shared, copies)
        if allocator.has_given_ids:
            allocator.overwrite(values[tails])
        if len(new):
            values[new] = allocator.allocate(len(new))
        if len(originals):  # only now, or one could be handed out before it has been copied
            allocator.release(originals)
        return originals, copies

    # Whole rows

    def cut(self, row: int, old_length: int, length: int) -> None:
        """Give back the pages past `length` tokens, the last one first."""
        kept, entries = -(-length // self.page_size), self.row(row, old_length)
        dropped = entries[kept:][::-1]
        self.allocator.release(dropped[dropped >= 0])
        if self.cycle.drops_tokens:
            left = self.allocator.find(-2 - dropped[dropped < -1])
            self.allocator.discard(left[left >= 0])
        self.assign(self._entries.starts[row] + np.arange(kept, len(entries)), -1)
        self.first_kept[row] = min(self.first_kept[row], max(kept, self.sink_pages))
        self.first_loaded[row] = min(self.first_loaded[row], length)

    def share(self, rows: tuple[np.ndarray, np.ndarray], to: np.ndarray, of: np.ndarray) -> None:
        """Make the target rows what the source rows were: the entries `to` become those `of`."""
        old, new = self.values[to], self.values[of]
        (changed,) = (old != new).nonzero()
        old, new = old[changed], new[changed]
        self.allocator.hold(new[new >= 0])
        self.allocator.release(old[old >= 0][::-1])
        self.assign(to[changed], new)
        targets, sources = rows
        self.first_kept[targets] = self.first_kept[sources]
        self.first_loaded[targets] = self.first_loaded[sources]

    def fill(
        self, row: int, columns: np.ndarray, pages: np.ndarray, first: int, first_loaded: int = 0
    ) -> None:
        """Give an empty row `pages`, which hold its sinks and the tokens from `first` on."""
        self.assign(self._entries.starts[row] + columns, pages)
        self.first_kept[row] = max(first // self.page_size, self.sink_pages)
        self.first_loaded[row] = first_loaded
