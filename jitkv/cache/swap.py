"""Moves whole sequences to host memory and back."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from .entries import NOTHING
from .limits import MAX_COUNT
from .sequences import Sequences
from .storage import Storage
from .tiers import Tiers
from .transfers import Transfers, host_pages, read_pages

_ONLY_ROW = np.zeros(1, np.int64)


@dataclass
class SwappedRow:
    """One table's pages of a sequence: its sinks, and its tokens from `first` on."""

    first: int
    first_loaded: int  # as in `PageTable`
    columns: np.ndarray
    ids: np.ndarray  # by which pages that are still on the device are shared again
    pages: list[Tensor]


@dataclass
class SwappedSequence:
    length: int
    first_unwritten: int
    rows: list[SwappedRow]
    states: list[Tensor]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for part in (self.states, *(r.pages for r in self.rows)) for x in part)


class Swap:
    def __init__(
        self, sequences: Sequences, storage: Storage, tiers: list[Tiers], transfers: Transfers
    ) -> None:
        self._sequences, self._storage = sequences, storage
        self._tiers, self._transfers = tiers, transfers

    def _held(self, row: int) -> Iterator[tuple[Tiers, SwappedRow, np.ndarray]]:
        """For each table: the row without ids or contents yet, and its pages."""
        for table, tiers in zip(self._sequences.tables, self._tiers, strict=True):
            entries = table.row(row, int(self._sequences.lengths[row]))
            columns, firsts = (
                np.flatnonzero(entries >= 0),
                (table.first_held(row), int(table.first_loaded[row])),
            )
            yield tiers, SwappedRow(*firsts, columns, NOTHING, []), entries[columns]

    def copy_out(self, name: Hashable, first_unwritten: int) -> SwappedSequence:
        """Start copying a resident sequence to the host. Every page goes, shared or not."""
        sequences, states = self._sequences, self._storage.state_memory
        row, pinned = sequences.row("offload", name), self._storage.on_gpu
        sequences.refuse_drafts("offload", [name])
        rows = []
        for tiers, own, pages in self._held(row):
            own.ids = tiers.device.identify(pages)
            own.pages = host_pages(tiers.memory.tensors, len(pages), pinned)
            self._transfers.to_host(tiers.memory, pages, own.pages, np.arange(len(pages)))
            rows.append(own)
        host = host_pages(states.tensors, 1, pinned)
        self._transfers.to_host(states, np.array([row]), host, _ONLY_ROW)
        return SwappedSequence(int(sequences.lengths[row]), first_unwritten, rows, host)

    def read(self, name: Hashable) -> SwappedSequence:
        """A sequence, resident or not, in host memory that may be read at once."""
        if name in self._sequences.swapped:
            self._transfers.side.synchronize()
            return self._sequences.swapped[name]
        row = self._sequences.rows[name]
        self._transfers.wait_for_rows(np.array([row]))
        rows = [
            replace(own, pages=read_pages(tiers.memory.tensors, pages))
            for tiers, own, pages in self._held(row)
        ]
        states = read_pages(self._storage.state_memory.tensors, np.array([row]))
        return SwappedSequence(int(self._sequences.lengths[row]), MAX_COUNT, rows, states)

    def copy_in(self, call: str, name: Hashable, swapped: SwappedSequence) -> None:
        """Make a sequence resident. Only the pages that the device lacks are copied."""
        sequences = self._sequences
        sequences.peek_rows(call, 1)
        found = [x.device.find(own.ids) for x, own in zip(self._tiers, swapped.rows, strict=True)]
        for tiers, pages in zip(self._tiers, found, strict=True):
            needed = int(np.count_nonzero(tiers.device.ref_counts[pages] == 0))
            sequences.require_pages(call, tiers.kind, needed, tiers.device.available)

        row = sequences.start(call, name, swapped.length)
        try:
            for tiers, own, known in zip(self._tiers, swapped.rows, found, strict=True):
                pages, missing = tiers.acquire(known), np.flatnonzero(known < 0)
                sequences.tables[tiers.kind].fill(
                    row, own.columns, pages, own.first, own.first_loaded
                )
                tiers.load(pages[missing], own.ids[missing], own.pages, missing)
                self._transfers.delay_row(row, tiers.memory, pages)
            states = self._storage.state_memory
            self._transfers.to_device(states, np.array([row]), swapped.states, _ONLY_ROW)
        except BaseException:  # a failed build, say: the host copy is still whole
            sequences.remove(name)
            raise
        if swapped.first_unwritten < swapped.length:
            sequences.first_unwritten[row] = swapped.first_unwritten
