"""Copies between the cache and host memory, on a stream of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .entries import NOTHING
from .table import PageTable

ops = torch.ops.jitkv

# Tensors with pages on axis 0, and some of those pages.
Selection = tuple[list[Tensor], np.ndarray]


def copy_pages(src: list[Tensor], dst: list[Tensor], pairs: tuple[np.ndarray, np.ndarray]) -> None:
    if src and len(pairs[0]):
        ops.copy_pages(src, dst, *(torch.from_numpy(pages.astype(np.int64)) for pages in pairs))


@dataclass
class _Transfer:
    done: torch.cuda.Event
    row: int | None  # that must not be used before then
    pages: Sequence[np.ndarray]  # per table


class Transfers:
    """Orders copies against the model's stream, and lets the two overlap where they can.

    A copy in flight counts as one more holder of its pages, so they are neither handed out nor
    appended to in place. The model's stream waits only once it needs such a page or row.
    """

    def __init__(self, tables: list[PageTable], device: torch.device) -> None:
        self._tables, self._device = tables, device
        self._stream: torch.cuda.Stream | None = None
        self.in_flight: list[_Transfer] = []

    def host_copy(self, selections: list[Selection]) -> list[list[Tensor]]:
        """Empty host tensors for the selected pages."""
        pinned = self._device.type == "cuda"
        return [
            [
                torch.empty(
                    len(pages), *x.shape[1:], dtype=x.dtype, device="cpu", pin_memory=pinned
                )
                for x in tensors
            ]
            for tensors, pages in selections
        ]

    def move(
        self, selections: list[Selection], host: list[list[Tensor]], row: int, to_host: bool
    ) -> None:
        """Start copying one sequence. `selections` has one entry per table, then the states."""

        def copy() -> None:
            for (tensors, pages), saved in zip(selections, host, strict=True):
                in_order = np.arange(len(pages))
                if to_host:
                    copy_pages(tensors, saved, (pages, in_order))
                else:
                    copy_pages(saved, tensors, (in_order, pages))

        if self._device.type != "cuda":
            copy()
            return
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
            for tensors, _ in selections:
                for tensor in tensors:
                    tensor.record_stream(self._stream)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            copy()
        held = [pages for _, pages in selections[:-1]]
        for table, pages in zip(self._tables, held, strict=True):
            table.hold(pages)
        states, _ = selections[-1]
        busy_row = None if to_host and not states else row
        self.in_flight.append(_Transfer(self._stream.record_event(), busy_row, held))

    def settle(self, rows: Sequence[int] | None = None) -> None:
        """Order the current stream after the copies of `rows`, or after all. The host goes on."""
        wanted = None if rows is None else set(rows)
        count = 0
        for number, transfer in enumerate(self.in_flight, 1):
            if wanted is None or transfer.row in wanted or transfer.done.query():
                count = number
        if count:
            torch.cuda.current_stream(self._device).wait_event(self.in_flight[count - 1].done)
        for transfer in self.in_flight[:count]:
            for table, pages in zip(self._tables, transfer.pages, strict=True):
                table.release(pages)
        del self.in_flight[:count]

    def finish(self) -> None:
        """Wait on the host for every copy, so that it may read the host tensors."""
        self.settle()
        if self._stream is not None:
            self._stream.synchronize()

    def used_pages(self, table: int) -> int:
        """How many of a table's pages a sequence holds."""
        copied = np.concatenate([NOTHING, *(each.pages[table] for each in self.in_flight)])
        own = self._tables[table]
        return own.pages - own.free_count - len(own.abandoned(copied))
