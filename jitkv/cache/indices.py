"""A step's indices: worked out on the host, and sent to the device in one piece."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.attention.prefixes import MAX_REQUESTS
from . import groups
from .append import Placement, Plan
from .entries import SPARE_ENTRY, ranges
from .frames import ENTRY_BYTES, Buffers, Frame, Size
from .pools import AttentionPool
from .sequences import Sequences
from .step import Groups, Step
from .storage import Storage

ops = torch.ops.jitkv

_MOST_FRAMES = 64
_LEAST_WIDTH = 256


class TreeRows(NamedTuple):
    """For each token of a step: how many of its sequence's new tokens precede it, and which."""

    depths: np.ndarray
    masks: np.ndarray

    @staticmethod
    def of_chains(plan: Plan) -> "TreeRows":
        depths = ranges(np.zeros_like(plan.counts), plan.counts)
        return TreeRows(depths, ~(-2 << np.minimum(depths, 63)))


class StepBuilder:
    """Mirrors the table entries on the device, and lays a step's rows out as the ops want them.

    Only the entries that a sequence has are copied from the mirror into the step's tables, so a
    table's width costs no time.
    """

    @torch.inference_mode(False)
    def __init__(self, sequences: Sequences, storage: Storage) -> None:
        self._sequences, self._entries, self._storage = sequences, sequences.entries, storage
        self._device = device = storage.device
        self._table_count = len(sequences.tables)
        self._has_tables = bool(self._table_count) and device.type != "meta"
        self._mirror = self._mirror_memory = torch.empty(0, dtype=torch.int32, device=device)
        self._mirror_size, self._mirror_addresses = 0, np.empty((self._table_count, 1), np.int64)
        self._host_words, self._words = Buffers(torch.int64, "cpu"), Buffers(torch.int64, device)
        self._tables = Buffers(torch.int32, device)
        self._frames: dict[tuple[int, int, int], Frame] = {}
        self._filled: Frame | None = None
        self._last_shape: tuple[Frame, int] | None = None
        self._clears_tables = self._has_trees = self._has_finder = False
        self._group_table, self._blind_batches = _group_table(storage), groups.blind_batches(device)
        self.tables_prepared = 0
        if largest := storage.sizes.largest_step:
            self._mirror_memory = self._mirror.new_empty(storage.sizes.mirror_entries)
            self._words.get(largest.words)
            self._tables.get(largest.entries)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no mirror, and so sends all entries at its first step."""
        state = {"tables_prepared": self.tables_prepared}
        return StepBuilder, (self._sequences, self._storage), state

    @property
    def nbytes(self) -> int:
        return self._mirror_memory.nbytes + self._words.nbytes + self._tables.nbytes

    @property
    def host_nbytes(self) -> int:
        return self._host_words.nbytes

    def _staged(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        # Torch's pinned allocator reuses a block only once its copy is done.
        staging = torch.empty(
            values.shape, dtype=dtype, device="cpu", pin_memory=self._storage.on_gpu
        )
        staging.numpy()[:] = values
        return staging

    def upload(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return self._staged(values, dtype).to(self._device, non_blocking=True)

    def prepare(self, plan: Plan, pad_to: int | None) -> Frame:
        """Do all that can fail, such as allocating, before the step changes any sequence."""
        if self._filled is None and self._has_tables:
            warm_batched_copy(self._device)
        if not self._has_finder and self._shares_pages():
            nothing = torch.zeros(1, 1, dtype=torch.int32, device=self._device)
            ops.find_prefixes(nothing, nothing[0], self._sequences.page_size)
            self._has_finder = True
        width = self._entries.width
        if pad_to is None:
            longest = max(self._sequences.columns(plan.longest), _LEAST_WIDTH)
            size = (len(plan.rows), plan.tokens, min(width, 1 << (longest - 1).bit_length()))
        else:
            size = (min(pad_to, self._sequences.limits.max_sequences), pad_to, width)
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
        shape = (self._table_count, size)
        if not self._storage.sizes.largest_step:
            self._mirror_memory = self._mirror_memory.new_empty(shape[0] * size)
        self._mirror, self._mirror_size = self._mirror_memory[: shape[0] * size].view(shape), size
        offsets = np.arange(self._table_count)[:, None] * size * ENTRY_BYTES
        self._mirror_addresses = self._mirror.data_ptr() + offsets
        self._entries.mark_all()

    def build(
        self,
        names: tuple[Hashable, ...],
        plan: Plan,
        placed: Placement,
        tree: TreeRows | None,
        frame: Frame,
        pad_to: int | None,
    ) -> Step:
        one_each = plan.tokens == len(names)
        # What depends only on the frame and the number of decoding sequences is often in place.
        shape = (frame, plan.tokens) if one_each else None
        if shape is None or shape != self._last_shape:
            self._put_shape(frame, plan)
        self._last_shape = shape
        self._put_rows(frame.host, plan, placed)
        self._has_trees |= tree is not None
        if self._has_trees:  # a graph that reads the mask also serves steps without a tree
            depths, masks = tree or TreeRows.of_chains(plan)
            frame.host["positions"][: plan.tokens] = plan.before.repeat(plan.counts) + depths
            frame.host["tree"][: plan.tokens] = masks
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

        row_per_request = one_each and frame.size.rows == frame.size.requests
        return Step(
            names, frame.positions, frame.starts, frame.seq_lens, frame.tree if tree else None,
            frame.state_rows, frame.tables, frame.slots,
            _query_starts=None if row_per_request else frame.starts,
            _can_be_captured=pad_to is not None or self._entries.width <= _LEAST_WIDTH,
            _pad_to=pad_to,
            _groups=self._groups(frame, plan, placed, pad_to) if row_per_request else None,
        )  # fmt: skip

    def _shares_pages(self) -> bool:
        number = self._group_table
        return number is not None and self._sequences.tables[number].allocator.has_shared_pages

    def _groups(
        self, frame: Frame, plan: Plan, placed: Placement, pad_to: int | None
    ) -> Groups | None:
        number, page_size = self._group_table, self._sequences.page_size
        if number is None or not 1 < frame.size.requests <= MAX_REQUESTS:
            return None
        table = self._sequences.tables[number]
        are_found = (
            self._shares_pages()
            and len(plan.rows) > 1
            and groups.saves_enough(table.values, placed.row_starts, plan.lengths, page_size)
        )
        if are_found:
            frame.prefixes.copy_(ops.find_prefixes(frame.tables[number], frame.seq_lens, page_size))
        serve_graphs = pad_to is not None and pad_to in self._blind_batches
        return Groups(number, frame.prefixes, are_found, serve_graphs)

    def clear_stale_entries(self) -> None:
        """From now on, the tables hold -1 past each sequence's end.

        Our ops never read there, so this costs a launch each step only once a caller has the table.
        """
        if not self._clears_tables and self._filled:
            for buffer in self._tables.all:
                buffer.fill_(-1)
            ops.batched_copy(*self._filled.fill_lists, self._device)
            self._clears_tables = True

    def _put_shape(self, frame: Frame, plan: Plan) -> None:
        """The starts, the tables' addresses, and all padding."""
        host, requests = frame.host, len(plan.rows)
        host["starts"][0], host["starts"][requests:] = 0, plan.tokens
        host["starts"][1 : requests + 1] = plan.counts.cumsum()
        host["prefixes"][:] = 0
        host["targets"][:], host["blank"][0] = frame.row_addresses, frame.blank_address
        if requests < frame.size.requests:
            host["state_rows"][requests:] = self._sequences.limits.max_sequences
            host["seq_lens"][requests:] = host["sizes"][:, requests:] = 0
            host["sources"][:, requests:] = frame.blank_address
        if plan.tokens < frame.size.rows:
            host["positions"][plan.tokens :] = host["tree"][plan.tokens :] = 0
            host["slots"][:, plan.tokens :] = -1

    def _put_rows(self, host: dict[str, np.ndarray], plan: Plan, placed: Placement) -> None:
        requests, rows = len(plan.rows), plan.tokens
        host["state_rows"][:requests], host["seq_lens"][:requests] = plan.rows, plan.lengths
        host["positions"][:rows] = placed.positions
        pages = self._entries.values.take(placed.entries, 1)
        np.add(pages * self._sequences.page_size, placed.offsets, out=host["slots"][:, :rows])

    def _put_tables(self, frame: Frame, plan: Plan, placed: Placement) -> bool:
        """Whether the frame carries changes of the mirror. Too many are sent at once instead."""
        host, requests = frame.host, len(plan.rows)
        offsets = placed.row_starts * ENTRY_BYTES
        np.add(offsets, self._mirror_addresses, out=host["sources"][:, :requests])
        host["sizes"][:, :requests] = plan.columns * ENTRY_BYTES

        # The device gets -1 in place of a content id, which 32 bits could not hold.
        values, changed = self._entries.values, self._entries.take_changes()
        if changed is None:
            self._mirror.copy_(self._staged(np.maximum(values, -1), torch.int32), non_blocking=True)
        elif len(changed) > len(host["changed"]):
            pages = self.upload(np.maximum(values.take(changed, 1), -1), torch.int32)
            self._mirror.scatter_(1, self.upload(changed).expand_as(pages), pages)
        elif len(changed):
            host["changed"][: len(changed)], host["changed"][len(changed) :] = changed, SPARE_ENTRY
            host["changed_values"][:, : len(changed)] = np.maximum(values.take(changed, 1), -1)
            return True
        return False


def _group_table(storage: Storage) -> int | None:
    """The table of full attention layers, if they can read shared pages together."""
    cycles = storage.blueprint.cycles
    tables = (pool.table for pool in storage.pools if isinstance(pool, AttentionPool))
    whole = (table for table in tables if not cycles[table].drops_tokens)
    return next(whole, None) if groups.can_group(storage.device) else None


def warm_batched_copy(device: torch.device) -> None:
    nothing = torch.zeros(1, dtype=torch.int64, device="cpu")
    ops.batched_copy(nothing, nothing, nothing, "cpu" if device.type == "meta" else device)
