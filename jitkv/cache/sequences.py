"""Which sequence has which row. Host bookkeeping only: no tensor is touched here.

Every method checks first and then changes, so a refusal leaves things as they were.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from .allocator import PageAllocator
from .blueprint import Sizes
from .entries import SPARE_ENTRY, TableEntries, int64_array, ranges
from .layers import LifeCycle, Positions, require_integers
from .limits import MAX_COUNT
from .table import PageTable

if TYPE_CHECKING:
    from .drafts import Draft
    from .swap import SwappedSequence


class OutOfPages(RuntimeError):
    """The cache has no room for what was asked. Nothing has changed.

    `needed` and `free` count the pages of the first table that is short, with cached pages as free.
    If `table` is None they count places for sequences instead.
    """

    def __init__(
        self, message: str = "", needed: int = 0, free: int = 0, table: int | None = None
    ) -> None:
        super().__init__(message)
        self.needed, self.free, self.table = needed, free, table


class Sequences:
    """A resident sequence owns one row of every table and of every recurrent state."""

    def __init__(self, cycles: list[LifeCycle], sizes: Sizes) -> None:
        self.limits = limits = sizes.limits
        self.page_size, self.max_step_tokens = limits.page_size, sizes.max_step_tokens
        self.entries = TableEntries(len(cycles), limits.max_sequences, limits.width)
        self.tables = []
        for number, (cycle, pages) in enumerate(zip(cycles, sizes.pages, strict=True)):
            # A pool that is sized for windows alone would be flushed by one long prompt.
            is_small = cycle.drops_tokens and pages < limits.pages_for_all_tokens
            allocator = PageAllocator(pages, protects=is_small)
            self.tables.append(PageTable(cycle, limits, allocator, self.entries, number))
        self.rows: dict[Hashable, int] = {}
        self.swapped: dict[Hashable, SwappedSequence] = {}
        self.drafts: dict[Hashable, Draft] = {}  # of sequences that end in a tree
        self.lengths = np.zeros(limits.max_sequences, np.int64)
        # The first token of a step that was given up.
        self.first_unwritten = np.full(limits.max_sequences, MAX_COUNT)
        self._free_rows = list(range(limits.max_sequences - 1, -1, -1))

    @property
    def nbytes(self) -> int:
        own = self.entries.nbytes + self.lengths.nbytes + self.first_unwritten.nbytes
        return own + sum(table.nbytes for table in self.tables)

    def columns(self, lengths: Positions) -> Positions:
        return (lengths + (self.page_size - 1)) // self.page_size

    def __contains__(self, name: Hashable) -> bool:
        return name in self.rows or name in self.swapped

    def length(self, call: str, name: Hashable) -> int:
        if name in self.swapped:
            return self.swapped[name].length
        return int(self.lengths[self.row(call, name)])

    # Checks

    def row(self, call: str, name: Hashable) -> int:
        self.refuse_swapped(call, [name])
        if name not in self.rows:
            raise ValueError(f"{call}: there is no sequence {name!r}")
        return self.rows[name]

    def refuse_known(self, call: str, name: Hashable) -> None:
        if name in self:
            raise ValueError(f"{call}: there is a sequence {name!r} already")

    def refuse_swapped(self, call: str, names: Collection[Hashable]) -> None:
        if self.swapped:
            for name in filter(self.swapped.__contains__, names):
                raise ValueError(f"{call}: sequence {name!r} is offloaded; restore it first")

    def refuse_drafts(self, call: str, names: Collection[Hashable]) -> None:
        if self.drafts:
            for name in filter(self.drafts.__contains__, names):
                raise ValueError(
                    f"{call}: sequence {name!r} ends in a tree of drafts; accept a path first"
                )

    def peek_rows(self, call: str, count: int) -> list[int]:
        """The rows that `admit` would hand out."""
        if count > len(self._free_rows):
            message = (
                f"{call}: {len(self.rows) + count} sequences would be resident, "
                f"but max_sequences is {self.limits.max_sequences}"
            )
            raise OutOfPages(message, count, len(self._free_rows))
        return self._free_rows[: -count - 1 : -1]

    def require_pages(self, call: str, number: int, needed: int, available: int) -> None:
        if needed > available:
            table = self.tables[number]
            limits = "max_tokens or max_chunk" if table.cycle.drops_tokens else "max_tokens"
            message = (
                f"{call}: the {table.cycle.describe()} need {needed} more pages, and {available} "
                f"of {table.allocator.pages} are free; free or offload a sequence, "
                f"or raise {limits}"
            )
            raise OutOfPages(message, needed, available, number)

    # Changes

    def admit(self, names: list[Hashable]) -> None:
        for name in names:
            self.rows[name] = self._free_rows.pop()

    def start(self, call: str, name: Hashable, length: int) -> int:
        """Give a sequence a row with room for `length` tokens, for the caller to fill."""
        (row,) = self.peek_rows(call, 1)
        self.entries.reserve(np.array([row]), np.array([self.columns(length)]))
        self.admit([name])
        self.lengths[row] = length
        return row

    def share(self, call: str, sources: Mapping[Hashable, Hashable]) -> tuple[np.ndarray, ...]:
        """Make each key what its value was. Returns the target rows and the source rows."""
        origins = int64_array([self.row(call, name) for name in sources.values()])
        self.refuse_drafts(call, sources.values())
        newcomers = [name for name in sources if name not in self.rows]
        self.refuse_swapped(call, newcomers)
        self.peek_rows(call, len(newcomers))
        self.admit(newcomers)
        targets = int64_array([self.rows[name] for name in sources])

        old, new = self.columns(self.lengths[targets]), self.columns(self.lengths[origins])
        self.entries.reserve(targets, new)
        starts = self.entries.starts
        # A target that was the longer one ends in copies of the spare entry, which has no page.
        excess = np.maximum(old - new, 0)
        to = np.concatenate([ranges(starts[targets], new), ranges(starts[targets] + new, excess)])
        of = np.concatenate([ranges(starts[origins], new), np.full(excess.sum(), SPARE_ENTRY)])
        for table in self.tables:
            table.share((targets, origins), to, of)
        self.lengths[targets] = self.lengths[origins]
        self.first_unwritten[targets] = self.first_unwritten[origins]
        for name in self.drafts.keys() & sources.keys():
            del self.drafts[name]
        return targets, origins

    def truncate(self, lengths: Mapping[Hashable, int]) -> None:
        """Cut each sequence to its length, or none of them."""
        for name, length in lengths.items():
            row = self.row("truncate", name)
            require_integers("truncate", 0, length=length)
            if length > self.lengths[row]:
                raise ValueError(
                    f"truncate: length must be at most the {self.lengths[row]} tokens of "
                    f"sequence {name!r}, got {length}"
                )
            if name in self.drafts and length > self.drafts[name].start:
                self.refuse_drafts("truncate", [name])
            for table in self.tables:
                if not table.can_resume_at(row, int(length)):
                    raise ValueError(
                        f"truncate: at length {length}, sequence {name!r} needs pages that its "
                        f"{table.cycle.describe_reach()} has given back; max_rollback is "
                        f"{self.limits.max_rollback}"
                    )
        for name, length in lengths.items():
            self.cut(name, int(length))

    def cut(self, name: Hashable, length: int) -> None:
        row = self.rows[name]
        for table in self.tables:
            table.cut(row, int(self.lengths[row]), length)
        self.lengths[row] = length
        if length <= self.first_unwritten[row]:
            self.first_unwritten[row] = MAX_COUNT
        self.drafts.pop(name, None)

    def remove(self, name: Hashable) -> None:
        self.cut(name, 0)
        row = self.rows.pop(name)
        self.entries.drop(row)
        self._free_rows.append(row)
