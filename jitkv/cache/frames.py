"""The memory of a step's indices: one buffer of 64-bit words, and the step's page tables."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.attention.prefixes import prefixes_size
from .step import keep_in_place

ENTRY_BYTES = 4
_ALIGNMENT_BYTES = 16  # Inductor copies an input that is not aligned to this


class Buffers:
    """Memory that is never dropped or moved, since a captured graph may read it."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self._dtype, self._device = dtype, device
        self.all: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.all)

    def get(self, size: int) -> Tensor:
        """The same size always gets the same memory. New memory holds -1."""
        if not self.all or len(self.all[-1]) < size:
            length = max(size, 3 * len(self.all[-1]) // 2) if self.all else size
            self.all.append(torch.full((length,), -1, dtype=self._dtype, device=self._device))
        return next(buffer for buffer in self.all if len(buffer) >= size)[:size]


class Size(NamedTuple):
    tables: int
    requests: int
    rows: int
    width: int

    def fields(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """What lies in the words, in order."""
        tables, requests, rows, _ = self
        changes = 2 * requests  # a decoding sequence may take a page and give one back
        return {
            "state_rows": (torch.int64, (requests,)),
            "positions": (torch.int64, (rows,)),
            "tree": (torch.int64, (rows,)),
            "slots": (torch.int64, (tables, rows + rows % 2)),
            "starts": (torch.int32, (requests + 1,)),
            "seq_lens": (torch.int32, (requests,)),
            "prefixes": (torch.int32, (prefixes_size(requests),)),  # the host sends no groups
            # Table entries that the device has yet to learn of.
            "changed": (torch.int64, (changes,)),
            "changed_values": (torch.int32, (tables, changes)),
            # For `batched_copy`, which moves each request's entries into the step's tables.
            "sources": (torch.int64, (tables, requests)),
            "targets": (torch.int64, (tables, requests)),
            "sizes": (torch.int64, (tables, requests)),
            "blank": (torch.int64, (1,)),
        }

    @property
    def words(self) -> int:
        return sum(_words(*field) for field in self.fields().values())

    @property
    def entries(self) -> int:
        """One more row stays blank, to clear the others from."""
        return (self.tables * self.requests + 1) * self.width if self.tables else 0

    def split(self, words: Tensor) -> dict[str, Tensor]:
        fields = self.fields()
        parts = words.split([_words(*field) for field in fields.values()])
        return {
            name: part.view(dtype)[: math.prod(shape)].view(shape)
            for part, (name, (dtype, shape)) in zip(parts, fields.items(), strict=True)
        }


def _words(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES // 8


class Frame:
    """The views that steps of one size use. The host fills `host`, and sends `host_words`."""

    def __init__(self, size: Size, host_words: Tensor, words: Tensor, entries: Tensor) -> None:
        self.size, self.words, self.host_words = size, words, host_words.numpy()
        self.host = {name: part.numpy() for name, part in size.split(host_words).items()}
        self.host["slots"] = self.host["slots"][:, : size.rows]
        device, row_count = size.split(words), size.tables * size.requests
        tables = entries[: row_count * size.width].view(size.tables, size.requests, size.width)
        self.positions, self.starts, self.seq_lens, self.state_rows = (
            keep_in_place(device[name])
            for name in ("positions", "starts", "seq_lens", "state_rows")
        )
        self.tree, self.prefixes = keep_in_place(device["tree"]), keep_in_place(device["prefixes"])
        self.tables = tuple(map(keep_in_place, tables))
        self.slots = tuple(keep_in_place(slots[: size.rows]) for slots in device["slots"])
        self.changes = (device["changed"].expand(size.tables, -1), device["changed_values"])

        addresses = entries.data_ptr() + np.arange(row_count + 1) * size.width * ENTRY_BYTES
        self.row_addresses = addresses[:-1].reshape(size.tables, size.requests)
        self.blank_address = addresses[-1]
        self.fill_lists = [device[name].flatten() for name in ("sources", "targets", "sizes")]
        self.clear_lists = [device["blank"].expand(row_count), *self.fill_lists[1:]]
