"""A step's indices: worked out on the host, and sent to the device in one piece."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from .entries import SPARE_ENTRY
from .frames import ENTRY_BYTES, Buffers, Frame, Size
from .sequences import Append, Placement, Sequences
from .step import MOST_DECODE_QUERIES, Step, runs_of

ops = torch.ops.jitkv

_MOST_FRAMES = 64
_LEAST_WIDTH = 256


class StepBuilder:
    """Mirrors the table entries on the device, and lays a step's rows out as the ops want them.

    Only the entries that a sequence has are copied from the mirror into the step's tables, so a
    table's width costs no time.
    """

    def __init__(self, sequences: Sequences, device: torch.device) -> None:
        self._sequences, self._entries, self._device = sequences, sequences.entries, device
        self._pinned = device.type == "cuda"
        self._table_count = len(sequences.tables)
        self._has_tables = bool(self._table_count) and device.type != "meta"
        self._mirror = torch.empty(self._table_count, 0, dtype=torch.int32, device=device)
        self._mirror_size, self._mirror_addresses = 0, np.empty((self._table_count, 1), np.int64)
        self._host_words, self._words = Buffers(torch.int64, "cpu"), Buffers(torch.int64, device)
        self._tables = Buffers(torch.int32, device)
        self._frames: dict[tuple[int, int, int], Frame] = {}
        self._filled: Frame | None = None
        self._clears_tables = False
        self.tables_prepared = 0

    @property
    def nbytes(self) -> int:
        return self._mirror.nbytes + self._words.nbytes + self._tables.nbytes

    @property
    def host_nbytes(self) -> int:
        return self._host_words.nbytes

    def _staged(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        # Torch's pinned allocator reuses a block only once its copy is done.
        staging = torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=self._pinned)
        staging.numpy()[:] = values
        return staging

    def upload(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return self._staged(values, dtype).to(self._device, non_blocking=True)

    def prepare(self, plan: Append, pad_to: int | None) -> Frame:
        """Do all that can fail, such as allocating, before the step changes any sequence."""
        if self._filled is None and self._has_tables:
            warm_batched_copy(self._device)
        width = self._entries.width
        if pad_to is None:
            longest = max(self._sequences.columns(plan.longest), _LEAST_WIDTH)
            size = (len(plan.rows), plan.tokens, min(width, 1 << (longest - 1).bit_length()))
        else:
            size = (min(pad_to, self._sequences.max_sequences), pad_to, width)
        frame = self._frames.get(size) or self._new_frame(size)
        self._entries.reserve(plan.rows, plan.columns)
        if self._mirror_size != self._entries.values.shape[1]:
            self._new_mirror(self._entries.values.shape[1])
        return frame

    @torch.inference_mode(False)
    def _new_frame(self, key: tuple[int, int, int]) -> Frame:
        size = Size(self._table_count, *key)
        words = size.words
        memory = self._host_words.get(words), self._words.get(words), self._tables.get(size.entries)
        if len(self._frames) >= _MOST_FRAMES:
            del self._frames[next(iter(self._frames))]
        self._frames[key] = frame = Frame(size, *memory)
        return frame

    @torch.inference_mode(False)
    def _new_mirror(self, size: int) -> None:
        self._mirror, self._mirror_size = self._mirror.new_empty(self._table_count, size), size
        offsets = np.arange(self._table_count)[:, None] * size * ENTRY_BYTES
        self._mirror_addresses = self._mirror.data_ptr() + offsets
        self._entries.mark_all()

    def build(
        self, names: tuple[Hashable, ...], plan: Append, placed: Placement, frame: Frame, pads: bool
    ) -> Step:
        self._put_rows(frame.host, plan, placed)
        has_changes = self._has_tables and self._put_tables(frame, plan, placed)
        if self._clears_tables and self._filled:  # by lists that are about to be overwritten
            ops.batched_copy(*self._filled.clear_lists, self._device)
        frame.words.copy_(self._staged(frame.host_words), non_blocking=True)
        if has_changes:
            self._mirror.scatter_(1, *frame.changes)
        if self._has_tables:
            ops.batched_copy(*frame.fill_lists, self._device)
            self._filled = frame
        self.tables_prepared += self._table_count

        one_each = plan.tokens == len(names)
        row_per_request = one_each and frame.size.rows == frame.size.requests
        decodes = one_each or plan.counts.max() <= MOST_DECODE_QUERIES
        return Step(
            names, frame.positions, frame.starts, frame.seq_lens, frame.state_rows, frame.tables,
            frame.slots,
            _query_starts=None if row_per_request else frame.starts,
            _runs=None if decodes else runs_of(plan.counts, plan.lengths),
            _can_be_captured=pads or self._entries.width <= _LEAST_WIDTH,
        )  # fmt: skip

    def clear_stale_entries(self) -> None:
        """From now on, the tables hold -1 past each sequence's end.

        Our ops never read there, so this costs a launch each step only once a caller has the table.
        """
        if not self._clears_tables and self._filled:
            for buffer in self._tables.all:
                buffer.fill_(-1)
            ops.batched_copy(*self._filled.fill_lists, self._device)
            self._clears_tables = True

    def _put_rows(self, host: dict[str, np.ndarray], plan: Append, placed: Placement) -> None:
        _put(host["state_rows"], plan.rows, self._sequences.max_sequences)
        _put(host["positions"], placed.positions, 0)
        _put(host["seq_lens"], plan.lengths, 0)
        pages = self._entries.values.take(placed.entries, 1)
        _put(host["slots"], pages * self._sequences.page_size + placed.offsets, -1)
        host["starts"][0] = 0
        _put(host["starts"][1:], plan.counts.cumsum(), plan.tokens)

    def _put_tables(self, frame: Frame, plan: Append, placed: Placement) -> bool:
        """Whether the frame carries changes of the mirror. Too many are sent at once instead."""
        host = frame.host
        sources = placed.row_starts * ENTRY_BYTES + self._mirror_addresses
        _put(host["sources"], sources, self._mirror_addresses)
        _put(host["sizes"], plan.columns * ENTRY_BYTES, 0)
        host["targets"][:], host["blank"][0] = frame.row_addresses, frame.blank_address

        values, changed = self._entries.values, self._entries.take_changes()
        if changed is None:
            self._mirror.copy_(self._staged(values, torch.int32), non_blocking=True)
        elif len(changed) > len(host["changed"]):
            pages = self.upload(values.take(changed, 1), torch.int32)
            self._mirror.scatter_(1, self.upload(changed).expand_as(pages), pages)
        elif len(changed):
            _put(host["changed"], changed, SPARE_ENTRY)
            host["changed_values"][:, : len(changed)] = values.take(changed, 1)
            return True
        return False


def warm_batched_copy(device: torch.device) -> None:
    nothing = torch.zeros(1, dtype=torch.int64, device="cpu")
    ops.batched_copy(nothing, nothing, nothing, "cpu" if device.type == "meta" else device)


def _put(target: np.ndarray, values: np.ndarray, padding: int | np.ndarray) -> None:
    count = values.shape[-1]
    if count == target.shape[-1]:
        target[...] = values
    else:
        target[..., :count], target[..., count:] = values, padding
