"""Which sequence holds which pages. Host bookkeeping only: no tensor is touched here.

Every method checks first and then changes, so a refusal leaves things as they were.
"""

import contextlib
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from .layers import require_integers
from .table import PageTable, ranges


class OutOfPages(RuntimeError):
    """The cache has no room for a step, a fork or a restore. Nothing has changed."""


@dataclass(slots=True)
class Appended:
    """The outcome of a step's bookkeeping."""

    rows: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray  # with the new tokens
    started: list[int]  # the rows of new sequences
    copies: list[tuple[np.ndarray, np.ndarray]]  # per table: shared pages, and their replacements


@dataclass(frozen=True)
class Outline:
    """Enough to lay a sequence out again in other pages."""

    length: int
    columns: list[np.ndarray]  # per table, those that have a page
    first_kept: list[int]


class Sequences:
    """A resident sequence owns one row of every table and of every recurrent state."""

    def __init__(
        self, tables: list[PageTable], max_sequences: int, max_length: int, page_size: int
    ) -> None:
        self.tables = tables
        self.max_sequences, self.max_length, self.page_size = max_sequences, max_length, page_size
        self.width = -(-max_length // page_size)
        self.rows: dict[Hashable, int] = {}
        self.offloaded: dict[Hashable, Outline] = {}
        self.lengths = np.zeros(max_sequences, np.int64)
        self._free_rows = list(range(max_sequences - 1, -1, -1))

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

    def append(self, tokens: Mapping[Hashable, int], most_tokens: int | None) -> Appended:
        """Find pages for `tokens[name]` more tokens of each sequence, known or new."""
        counts = _token_counts(tokens)
        if most_tokens is not None and counts.sum() > most_tokens:
            raise ValueError(
                f"begin_step: pad_to must be at least the step's {counts.sum()} tokens, "
                f"got {most_tokens}"
            )
        rows = np.fromiter(map(self.rows.get, tokens, repeat(-1)), np.int64, len(tokens))
        newcomers, started = [], []
        if rows.min(initial=0) < 0:
            newcomers = [name for name in tokens if name not in self.rows]
            for name in newcomers:
                self._refuse_offloaded("begin_step", name)
            rows[rows < 0] = started = self._peek_rows("begin_step", len(newcomers))

        before = self.lengths[rows]
        too_long = counts > self.max_length - before
        if np.count_nonzero(too_long):
            name = list(tokens)[too_long.argmax()]
            raise ValueError(
                f"begin_step: {tokens[name]} more tokens would make sequence {name!r} longer "
                f"than max_length ({self.max_length})"
            )
        after = before + counts
        held = (before + (self.page_size - 1)) // self.page_size
        ends = rows * self.width + held
        tails = ends[held * self.page_size > before] - 1
        new = ranges(ends, (after + (self.page_size - 1)) // self.page_size - held)
        plans = [(table, table.plan(rows, before, tails, new)) for table in self.tables]
        for table, growth in plans:
            self._require_pages("begin_step", table, growth.needed, growth.available)

        self._admit(newcomers)
        self.lengths[rows] = after
        copies = [table.grow(rows, growth) for table, growth in plans]
        return Appended(rows, counts, after, started, copies)

    def share(self, call: str, sources: Mapping[Hashable, Hashable]) -> tuple[list[int], list[int]]:
        """Make each key what its value was. Returns the target rows and the source rows."""
        source_rows = [self.row(call, name) for name in sources.values()]
        newcomers = [name for name in sources if name not in self.rows]
        for name in newcomers:
            self._refuse_offloaded(call, name)
        self._peek_rows(call, len(newcomers))
        self._admit(newcomers)
        target_rows = [self.rows[name] for name in sources]
        for table in self.tables:
            table.share(target_rows, source_rows)
        self.lengths[target_rows] = self.lengths[source_rows]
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
            table.cut(row, length)
        self.lengths[row] = length

    def evict(self, name: Hashable) -> None:
        row = self.rows.pop(name)
        self._cut(row, 0)
        self._free_rows.append(row)

    def outline(self, row: int) -> tuple[Outline, list[np.ndarray]]:
        """A sequence's outline, and its pages in each table."""
        columns = [np.flatnonzero(table.row(row) >= 0) for table in self.tables]
        pages = [table.row(row)[held] for table, held in zip(self.tables, columns, strict=True)]
        first_kept = [int(table.first_kept[row]) for table in self.tables]
        return Outline(int(self.lengths[row]), columns, first_kept), pages

    def readmit(self, name: Hashable) -> tuple[int, list[np.ndarray]]:
        """Find a row and fresh pages for an offloaded sequence."""
        outline = self.offloaded[name]
        (row,) = self._peek_rows("restore", 1)
        layout = list(zip(self.tables, outline.columns, outline.first_kept, strict=True))
        for table, columns, _ in layout:
            self._require_pages("restore", table, len(columns), table.free_count)
        del self.offloaded[name]
        self._admit([name])
        self.lengths[row] = outline.length
        return row, [table.fill(row, columns, first_kept) for table, columns, first_kept in layout]


def _token_counts(tokens: Mapping[Hashable, int]) -> np.ndarray:
    # Unlike numpy, `array` refuses floats.
    with contextlib.suppress(TypeError, OverflowError):
        counts = np.frombuffer(array("q", list(tokens.values())), np.int64)
        if counts.min(initial=1) >= 1:
            return counts
    for name, count in tokens.items():
        require_integers("begin_step", 1, **{f"the token count of {name!r}": count})
    raise ValueError(f"begin_step: token counts must be at most max_length, got {tokens}")
