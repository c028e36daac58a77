"""Which sequence holds which pages. Host bookkeeping only: no tensor is touched here.

Every method checks first and then changes, so a refusal leaves things as they were.
"""

import struct
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from .entries import SPARE_ENTRY, TableEntries, ranges
from .layers import require_integers
from .limits import MAX_COUNT, Limits, require_at_most
from .table import Growth, PageTable

Lengths = TypeVar("Lengths", int, np.ndarray)


class OutOfPages(RuntimeError):
    """The cache has no room for a step, a fork or a restore. Nothing has changed."""


@dataclass(slots=True)
class Append:
    """What a step would do. The arrays have one element for each of its sequences."""

    rows: np.ndarray
    counts: np.ndarray
    tokens: int
    longest: int
    before: np.ndarray  # the lengths without the new tokens
    lengths: np.ndarray
    first_columns: np.ndarray  # of the first new token, and its place in that page
    first_offsets: np.ndarray
    columns: np.ndarray  # how many there are with the new tokens
    newcomers: list[Hashable]
    started: list[int]  # their rows
    growths: list[Growth]  # per table


@dataclass(slots=True)
class Placement:
    """Where a step's tokens go."""

    row_starts: np.ndarray  # each sequence's first entry
    positions: np.ndarray  # per token, as are the next two
    entries: np.ndarray
    offsets: np.ndarray
    copies: list[tuple[np.ndarray, np.ndarray]]  # per table: shared pages, and their replacements


@dataclass(frozen=True)
class Outline:
    """Enough to lay a sequence out again in other pages."""

    length: int
    columns: list[np.ndarray]  # per table, those that have a page
    first_kept: list[int]


class Sequences:
    """A resident sequence owns one row of every table and of every recurrent state."""

    def __init__(self, life_cycles: list[tuple[int | None, int]], limits: Limits) -> None:
        max_sequences, page_size = limits.max_sequences, limits.page_size
        self.max_sequences, self.page_size = max_sequences, page_size
        self.max_length = limits.max_length
        self.entries = TableEntries(len(life_cycles), max_sequences, self.columns(self.max_length))
        self.tables = [
            PageTable(*cycle, limits.max_rollback, page_size, limits.pages(*cycle), self.entries, n)
            for n, cycle in enumerate(life_cycles)
        ]
        self.rows: dict[Hashable, int] = {}
        self.offloaded: dict[Hashable, Outline] = {}
        self.lengths = np.zeros(max_sequences, np.int64)
        self._free_rows = list(range(max_sequences - 1, -1, -1))

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes + self.lengths.nbytes + sum(x.nbytes for x in self.tables)

    def columns(self, lengths: Lengths) -> Lengths:
        return (lengths + (self.page_size - 1)) // self.page_size

    def row(self, call: str, name: Hashable) -> int:
        self._refuse_offloaded(call, name)
        if name not in self.rows:
            raise ValueError(f"{call}: there is no sequence {name!r}")
        return self.rows[name]

    def _refuse_offloaded(self, call: str, name: Hashable) -> None:
        if name in self.offloaded:
            raise ValueError(f"{call}: sequence {name!r} is offloaded; restore it first")

    def _peek_rows(self, call: str, count: int) -> list[int]:
        """The rows that `_admit` would hand out."""
        if count > len(self._free_rows):
            raise OutOfPages(
                f"{call}: {len(self.rows) + count} sequences would be resident, "
                f"but max_sequences is {self.max_sequences}"
            )
        return self._free_rows[: -count - 1 : -1]

    def _admit(self, names: list[Hashable]) -> None:
        for name in names:
            self.rows[name] = self._free_rows.pop()

    def _require_pages(self, call: str, table: PageTable, needed: int, available: int) -> None:
        if needed > available:
            kind, limits = "full-length layers", "max_tokens"
            if table.window is not None:
                kind, limits = f"layers with a window of {table.window}", "max_tokens or max_chunk"
            raise OutOfPages(
                f"{call}: the {kind} need {needed} more pages, and {available} of {table.pages} "
                f"are free; free or offload a sequence, or raise {limits}"
            )

    def plan(self, tokens: Mapping[Hashable, int]) -> Append:
        """Find room for `tokens[name]` more tokens of each sequence, known or new."""
        counts, total = _token_counts(tokens, self.max_length)
        rows, newcomers, started = self._rows_of(tokens)
        before = self.lengths[rows]
        lengths = before + counts
        longest = int(lengths[lengths.argmax()]) if total else 0
        if longest > self.max_length:
            raise _too_long(tokens, list(tokens)[lengths.argmax()], self.max_length)
        require_at_most("begin_step", "the tokens of a step", total, MAX_COUNT)

        first_columns = before // self.page_size
        first_offsets = before - first_columns * self.page_size
        if total == len(rows):
            columns, spanned = first_columns + 1, total
        else:
            columns = self.columns(lengths)
            spanned = int((columns - first_columns).sum())
        new_pages = spanned - int(np.count_nonzero(first_offsets))
        tails = self.entries.starts[rows] + first_columns
        growths = [table.plan(rows, before, tails, new_pages) for table in self.tables]
        for table, growth in zip(self.tables, growths, strict=True):
            self._require_pages("begin_step", table, growth.needed, growth.available)
        return Append(
            rows, counts, total, longest, before, lengths, first_columns, first_offsets, columns,
            newcomers, started, growths,
        )  # fmt: skip

    def _rows_of(self, names: Collection[Hashable]) -> tuple[np.ndarray, list[Hashable], list[int]]:
        """The rows that `names` have or would get, the new names, and the rows of those."""
        try:
            return int64_array([*map(self.rows.__getitem__, names)]), [], []
        except KeyError:
            newcomers = [name for name in names if name not in self.rows]
        for name in newcomers:
            self._refuse_offloaded("begin_step", name)
        started = self._peek_rows("begin_step", len(newcomers))
        rows = int64_array([*map(self.rows.get, names, repeat(-1))]).copy()
        rows[rows < 0] = started
        return rows, newcomers, started

    def append(self, plan: Append) -> Placement:
        """Carry out a plan whose entries are reserved."""
        self._admit(plan.newcomers)
        self.lengths[plan.rows] = plan.lengths
        row_starts = self.entries.starts[plan.rows]
        tails = row_starts + plan.first_columns
        positions, entries, offsets = plan.before, tails, plan.first_offsets
        if plan.tokens > len(plan.rows):
            positions = ranges(plan.before, plan.counts)
            columns = positions // self.page_size
            entries = row_starts.repeat(plan.counts) + columns
            offsets = positions - columns * self.page_size
        new = entries[offsets == 0]
        self.entries.mark(new)
        growing = zip(self.tables, plan.growths, strict=True)
        copies = [table.grow(plan.rows, growth, tails, new) for table, growth in growing]
        return Placement(row_starts, positions, entries, offsets, copies)

    def share(self, call: str, sources: Mapping[Hashable, Hashable]) -> tuple[list[int], list[int]]:
        """Make each key what its value was. Returns the target rows and the source rows."""
        source_rows = [self.row(call, name) for name in sources.values()]
        newcomers = [name for name in sources if name not in self.rows]
        for name in newcomers:
            self._refuse_offloaded(call, name)
        self._peek_rows(call, len(newcomers))
        self._admit(newcomers)
        target_rows = [self.rows[name] for name in sources]

        targets, origins = int64_array(target_rows), int64_array(source_rows)
        old, new = self.columns(self.lengths[targets]), self.columns(self.lengths[origins])
        self.entries.reserve(targets, new)
        starts = self.entries.starts
        # A target that was the longer one ends in copies of the spare entry, which has no page.
        excess = np.maximum(old - new, 0)
        to = np.concatenate([ranges(starts[targets], new), ranges(starts[targets] + new, excess)])
        of = np.concatenate([ranges(starts[origins], new), np.full(excess.sum(), SPARE_ENTRY)])
        for table in self.tables:
            table.share(to, of)
            table.first_kept[targets] = table.first_kept[origins]
        self.lengths[targets] = self.lengths[origins]
        return target_rows, source_rows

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
            for table in self.tables:
                if not table.can_resume_at(row, int(length)):
                    raise ValueError(
                        f"truncate: at length {length}, sequence {name!r} needs pages that its "
                        f"window of {table.window} has given back; max_rollback is "
                        f"{table.max_rollback}"
                    )
        for name, length in lengths.items():
            self._cut(self.rows[name], int(length))

    def _cut(self, row: int, length: int) -> None:
        for table in self.tables:
            table.cut(row, int(self.lengths[row]), length)
        self.lengths[row] = length

    def evict(self, name: Hashable) -> None:
        row = self.rows.pop(name)
        self._cut(row, 0)
        self.entries.drop(row)
        self._free_rows.append(row)

    def outline(self, row: int) -> tuple[Outline, list[np.ndarray]]:
        """A sequence's outline, and its pages in each table."""
        entries = [table.row(row, int(self.lengths[row])) for table in self.tables]
        columns = [np.flatnonzero(each >= 0) for each in entries]
        pages = [each[each >= 0] for each in entries]
        first_kept = [int(table.first_kept[row]) for table in self.tables]
        return Outline(int(self.lengths[row]), columns, first_kept), pages

    def readmit(self, name: Hashable) -> tuple[int, list[np.ndarray]]:
        """Find a row and fresh pages for an offloaded sequence."""
        outline = self.offloaded[name]
        (row,) = self._peek_rows("restore", 1)
        layout = list(zip(self.tables, outline.columns, outline.first_kept, strict=True))
        for table, columns, _ in layout:
            self._require_pages("restore", table, len(columns), table.free_count)
        self.entries.reserve(np.array([row]), np.array([self.columns(outline.length)]))
        del self.offloaded[name]
        self._admit([name])
        self.lengths[row] = outline.length
        return row, [table.fill(row, columns, first_kept) for table, columns, first_kept in layout]


def int64_array(values: Collection[Any]) -> np.ndarray:
    """Read-only. Several times as fast as numpy's own conversion, and it refuses floats."""
    return np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), np.int64)


def _token_counts(tokens: Mapping[Hashable, int], max_length: int) -> tuple[np.ndarray, int]:
    """The counts, and their sum."""
    values = [*tokens.values()]
    try:
        counts = int64_array(values)
        if values.count(1) == len(values):
            return counts, len(values)
        if counts.min() >= 1 and counts.max() <= max_length:
            return counts, int(counts.sum())
    except (struct.error, TypeError):
        pass
    for name, count in tokens.items():
        require_integers("begin_step", 1, **{f"the token count of {name!r}": count})
    raise _too_long(tokens, max(tokens, key=tokens.__getitem__), max_length)


def _too_long(tokens: Mapping[Hashable, int], name: Hashable, max_length: int) -> ValueError:
    return ValueError(
        f"begin_step: {tokens[name]} more tokens would make sequence {name!r} longer than "
        f"max_length ({max_length})"
    )
