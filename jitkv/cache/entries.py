"""Where the entries of the page tables lie on the host."""

import struct
from collections.abc import Collection
from typing import Any

import numpy as np

NOTHING = np.empty(0, np.int64)
# No row owns this entry, so padding may write to it.
SPARE_ENTRY = 0
_LEAST_CAPACITY = 16


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`first[i], first[i] + 1, ...`, `counts[i]` of them, for one `i` after another."""
    bases = (first + counts - np.add.accumulate(counts)).repeat(counts)
    return bases + np.arange(len(bases))


def int64_array(values: Collection[Any]) -> np.ndarray:
    """Read-only. Several times as fast as numpy's own conversion, and it refuses floats."""
    return np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), np.int64)


def most_entries(rows: int, width: int) -> int:
    """The most that a table of `TableEntries` can ever have."""
    return 1 + 2 * rows * (width + 1)


class TableEntries:
    """The rows of all page tables, each about as long as its sequence.

    Column `c` of row `r` in table `t` is `values[t, starts[r] + c]`. A row that outgrows its
    capacity moves to the end, and when the end is reached all rows are packed into a new array.
    The entry after a row's last is always -1, so the next token's entry can be read unchecked.
    """

    def __init__(self, tables: int, rows: int, width: int) -> None:
        self.width = width  # the most columns of a row
        self.values = np.full((tables, 1), -1, np.int64)
        self.starts = np.zeros(rows, np.int64)
        self._capacities = np.zeros(rows, np.int64)
        self._end = 1
        self._changed: list[np.ndarray] | None = None  # None stands for all entries
        self._changed_count = 0

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.starts.nbytes + self._capacities.nbytes

    def reserve(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """Give each of some distinct rows room for its `columns`. This may move any row."""
        short = columns >= self._capacities[rows]
        if not np.count_nonzero(short):
            return
        rows = rows[short]
        capacities = np.minimum(
            np.maximum(columns[short] * 3 // 2, _LEAST_CAPACITY), self.width + 1
        )
        values, end = self.values, self._end
        if end + capacities.sum() > values.shape[1]:
            everyones = self._capacities.copy()
            everyones[rows] = capacities
            rows = np.flatnonzero(everyones)
            capacities = everyones[rows]
            values, end = np.full((len(values), 1 + 2 * capacities.sum()), -1, np.int64), 1
            self.mark_all()
        starts = end + capacities.cumsum() - capacities
        moved = ranges(starts, self._capacities[rows])
        values[:, moved] = self.values[:, ranges(self.starts[rows], self._capacities[rows])]
        self.values, self._end = values, end + int(capacities.sum())
        self.starts[rows], self._capacities[rows] = starts, capacities
        self.mark(moved)

    def drop(self, row: int) -> None:
        """Give up the room of an empty row."""
        self.starts[row], self._capacities[row] = SPARE_ENTRY, 0

    def mark(self, indices: np.ndarray) -> None:
        """Note that the device has yet to learn of these entries."""
        if self._changed is not None and len(indices):
            self._changed.append(indices)
            self._changed_count += len(indices)
            if self._changed_count > self.values.shape[1]:
                self.mark_all()

    def mark_all(self) -> None:
        self._changed = None

    def take_changes(self) -> np.ndarray | None:
        """The entries marked since the last call, or None for all."""
        changed, self._changed, self._changed_count = self._changed, [], 0
        if changed is None:
            return None
        return changed[0] if len(changed) == 1 else np.concatenate([NOTHING, *changed])
