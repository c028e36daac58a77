"""A step's indices, worked out on the host once per table and sent to the device in one piece."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from .sequences import Appended, Sequences
from .table import NOTHING, ranges

# Sequences with more new tokens than this go through gather and SDPA.
MOST_DECODE_QUERIES = 8
_MOST_FRAMES = 64
_ALIGNMENT_WORDS = 2  # Inductor copies an input that is not aligned to 16 bytes


def keep_in_place(tensor: Tensor) -> Tensor:
    """Tell torch.compile's CUDA graphs to use this very memory."""
    if tensor.is_cuda:
        torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


@dataclass
class Run:
    """Neighbouring sequences of a step that one call can serve."""

    requests: slice
    rows: slice
    shape: tuple[int, int] | None  # each one's new tokens and length; None if they all decode
    # Index tensors, made by the first layer that needs them.
    indices: dict[Hashable, tuple[Tensor, ...]] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Step:
    """One forward pass. Its tensors are overwritten by the next step.

    Sequence `sequences[r]` has rows `starts[r]:starts[r + 1]` and then `seq_lens[r]` tokens in all.
    `positions` has one entry for each row. Padding has position 0 and length 0.
    """

    sequences: tuple[Hashable, ...]
    positions: Tensor
    starts: Tensor
    seq_lens: Tensor

    _state_rows: Tensor
    _tables: tuple[Tensor, ...]
    _slots: tuple[Tensor, ...]
    _query_starts: Tensor | None  # None when row r is sequence r
    _runs: list[Run] | None  # None when every sequence decodes
    _valid: bool = True
    _used: bool = False  # by `write`, `view` or `state`; a graph's replay leaves no trace

    def __repr__(self) -> str:
        return f"Step({len(self.sequences)} sequences, {len(self.positions)} rows)"


class _Frame:
    """Where the indices of steps of one size lie, in a buffer of 64-bit words."""

    def __init__(self, requests: int, rows: int, table_count: int) -> None:
        self.words, self.row_per_request = 0, rows == requests
        self.state_rows, self.positions = self._reserve(requests), self._reserve(rows)
        self.slots = [self._reserve(rows) for _ in range(table_count)]
        self.starts, self.seq_lens = self._reserve(requests + 1, 2), self._reserve(requests, 2)
        # Room for what a decode step changes: each sequence may take a page and give one back.
        self.room = 2 * requests * table_count
        self.cells, self.pages = self._reserve(self.room), self._reserve(self.room, 2)

    def _reserve(self, count: int, per_word: int = 1) -> slice:
        start = self.words * per_word
        self.words += -(-count // (per_word * _ALIGNMENT_WORDS)) * _ALIGNMENT_WORDS
        return slice(start, start + count)


@dataclass
class _DeviceFrame:
    frame: _Frame
    buffer: Tensor
    changes: tuple[Tensor, Tensor]
    tables: Tensor
    tensors: tuple[Tensor, Tensor, Tensor, Tensor, tuple[Tensor, ...], tuple[Tensor, ...]]


class StepBuilder:
    """Keeps a copy of every table on the device, and sends it only the cells that changed."""

    def __init__(self, sequences: Sequences, device: torch.device) -> None:
        self._sequences, self._device = sequences, device
        self._pinned = device.type == "cuda"
        self._table_count = len(sequences.tables)
        # The last row is for padding, and never has a page.
        shape = (self._table_count, sequences.max_sequences + 1, sequences.width)
        self._mirror = torch.full(shape, -1, dtype=torch.int32, device=device)
        self._mirror_cells = self._mirror.view(-1)
        self._last_cell = self._mirror.numel() - 1
        self._step_tables = torch.empty_like(self._mirror_cells)
        # Buffers are never dropped or moved, since a captured graph may read them.
        self._buffers: dict[int, Tensor] = {}
        self._frames: dict[tuple[int, int], _DeviceFrame] = {}
        self.tables_prepared = 0

    def _staging(self, words: int) -> Tensor:
        # Torch's pinned allocator reuses a block only once its copy is done.
        return torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=self._pinned)

    def upload(self, values: list[int] | np.ndarray) -> Tensor:
        staging = self._staging(len(values))
        staging.numpy()[:] = values
        return staging.to(self._device, non_blocking=True)

    def padded_frame(self, pad_to: int) -> _DeviceFrame:
        return self._frame(min(pad_to, self._sequences.max_sequences), pad_to)

    def _frame(self, requests: int, rows: int) -> _DeviceFrame:
        return self._frames.get((requests, rows)) or self._new_frame(requests, rows)

    @torch.inference_mode(False)
    def _new_frame(self, requests: int, rows: int) -> _DeviceFrame:
        frame = _Frame(requests, rows, self._table_count)
        capacity = 1 << frame.words.bit_length()
        if capacity not in self._buffers:
            self._buffers[capacity] = torch.empty(capacity, dtype=torch.int64, device=self._device)
        wide = self._buffers[capacity][: frame.words]
        narrow = wide.view(torch.int32)
        shape = (self._table_count, requests, self._sequences.width)
        tables = self._step_tables[: shape[0] * shape[1] * shape[2]].view(shape)
        tensors = (
            keep_in_place(wide[frame.positions]),
            keep_in_place(narrow[frame.starts]),
            keep_in_place(narrow[frame.seq_lens]),
            keep_in_place(wide[frame.state_rows]),
            tuple(map(keep_in_place, tables)),
            tuple(keep_in_place(wide[slots]) for slots in frame.slots),
        )
        if len(self._frames) >= _MOST_FRAMES:
            del self._frames[next(iter(self._frames))]
        changes = (wide[frame.cells], narrow[frame.pages])
        self._frames[requests, rows] = _DeviceFrame(frame, wide, changes, tables, tensors)
        return self._frames[requests, rows]

    def _changes(self) -> tuple[np.ndarray, np.ndarray]:
        """The mirror's cells that are out of date, and their pages."""
        cells, pages = [NOTHING], [NOTHING]
        cells_per_table = (self._sequences.max_sequences + 1) * self._sequences.width
        for index, table in enumerate(self._sequences.tables):
            for changed in table.changed:
                cells.append(changed + index * cells_per_table if index else changed)
                pages.append(table.cells[changed])
            table.changed.clear()
        return np.concatenate(cells), np.concatenate(pages)

    def _fill(self, words: np.ndarray, frame: _Frame, appended: Appended, tokens: int) -> None:
        sequences, counts, count = self._sequences, appended.counts, len(appended.counts)
        positions, first_cells = appended.lengths - counts, appended.rows * sequences.width
        if tokens > count:
            positions, first_cells = ranges(positions, counts), first_cells.repeat(counts)
        columns = positions // sequences.page_size
        cells, offsets = first_cells + columns, positions - columns * sequences.page_size

        _put(words[frame.state_rows], appended.rows, sequences.max_sequences)
        _put(words[frame.positions], positions, 0)
        for table, slots in zip(sequences.tables, frame.slots, strict=True):
            _put(words[slots], table.cells[cells] * sequences.page_size + offsets, -1)
            self.tables_prepared += 1
        halves = words.view(np.int32)
        halves[frame.starts.start] = 0
        _put(halves[frame.starts][1:], counts.cumsum(), tokens)
        _put(halves[frame.seq_lens], appended.lengths, 0)

    def build(self, names: tuple[Hashable, ...], appended: Appended, pad_to: int | None) -> Step:
        tokens = int(appended.counts.sum())
        target = self._frame(len(names), tokens) if pad_to is None else self.padded_frame(pad_to)

        frame = target.frame
        cells, pages = self._changes()
        if len(cells) > frame.room:
            self._mirror_cells.scatter_(0, self.upload(cells), self.upload(pages).int())
            cells = pages = NOTHING
        staging = self._staging(frame.words)
        words = staging.numpy()
        self._fill(words, frame, appended, tokens)
        _put(words[frame.cells], cells, self._last_cell)
        _put(words.view(np.int32)[frame.pages], pages, -1)

        target.buffer.copy_(staging, non_blocking=True)
        if len(cells):
            self._mirror_cells.scatter_(0, *target.changes)
        _, starts, _, state_rows, _, _ = target.tensors
        torch.index_select(self._mirror, 1, state_rows, out=target.tables)

        one_each = tokens == len(names)
        decodes = one_each or appended.counts.max() <= MOST_DECODE_QUERIES
        query_starts = None if one_each and frame.row_per_request else starts
        return Step(names, *target.tensors, query_starts, None if decodes else _runs(appended))


def _put(target: np.ndarray, values: np.ndarray, padding: int) -> None:
    target[: len(values)] = values
    if len(target) > len(values):
        target[len(values) :] = padding


def _runs(appended: Appended) -> list[Run]:
    def shape(sequence: tuple[int, int]) -> tuple[int, int] | None:
        return sequence if sequence[0] > MOST_DECODE_QUERIES else None

    runs, request, row = [], 0, 0
    sequences = zip(appended.counts.tolist(), appended.lengths.tolist(), strict=True)
    for common, members in groupby(sequences, shape):
        counts = [count for count, _ in members]
        requests, rows = slice(request, request + len(counts)), slice(row, row + sum(counts))
        runs.append(Run(requests, rows, common))
        request, row = requests.stop, rows.stop
    return runs
