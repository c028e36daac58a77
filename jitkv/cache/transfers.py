"""Copies of whole pages, and their order against the model's work."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from .storage import Storage

ops = torch.ops.jitkv


class PageMemory:
    """Tensors that have pages on axis 0, each seen as `[pages, bytes]`."""

    def __init__(self, tensors: list[Tensor], pages: int) -> None:
        self.tensors = [tensor.view(pages, -1).view(torch.uint8) for tensor in tensors]
        self.tickets = np.zeros(pages, np.int64)  # of the last copy of each on the side stream

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def copy_pages(
    src: list[Tensor], src_pages: np.ndarray, dst: list[Tensor], dst_pages: np.ndarray
) -> None:
    if src and len(src_pages) and not (src[0].is_meta or dst[0].is_meta):
        lists = (torch.from_numpy(pages.astype(np.int64)) for pages in (src_pages, dst_pages))
        ops.copy_pages(src, dst, *lists)


def host_pages(like: list[Tensor], count: int, pinned: bool = False) -> list[Tensor]:
    return [
        torch.empty(
            count,
            x.shape[1],
            dtype=x.dtype,
            device="meta" if x.is_meta else "cpu",
            pin_memory=pinned,
        )
        for x in like
    ]


def read_pages(tensors: list[Tensor], pages: np.ndarray) -> list[Tensor]:
    """A copy in pageable memory, complete on return."""
    saved = host_pages(tensors, len(pages))
    copy_pages(tensors, pages, saved, np.arange(len(pages)))
    return saved


class SideStream:
    """Runs copies beside the model. Each has a ticket, and they finish in the tickets' order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.stream: torch.cuda.Stream | None = None
        self.in_flight: deque[tuple[int, torch.cuda.Event]] = deque()
        self._issued = 0

    def run(self, copy: Callable[[], None], tensors: list[Tensor]) -> int:
        """Queue `copy`, which uses the device's `tensors`, behind the model's work so far."""
        if self._device.type != "cuda":
            copy()
            return 0
        if self.stream is None:
            self.stream = torch.cuda.Stream(self._device)
        for tensor in tensors:
            tensor.record_stream(self.stream)
        self.stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self.stream):
            copy()
        self._issued += 1
        self.in_flight.append((self._issued, self.stream.record_event()))
        return self._issued

    def wait(self, ticket: int) -> None:
        """Order the current stream after that copy. The host goes on."""
        event = None
        while self.in_flight and self.in_flight[0][0] <= ticket:
            _, event = self.in_flight.popleft()
        if event is not None:
            torch.cuda.current_stream(self._device).wait_event(event)
        while self.in_flight and self.in_flight[0][1].query():
            self.in_flight.popleft()

    def synchronize(self) -> None:
        """Wait on the host for every copy."""
        if self.stream is not None:
            self.stream.synchronize()
        self.in_flight.clear()


class Transfers:
    """Moves pages between the device and the host.

    The model's stream waits for a copy only when it is about to write one of its pages, or to use
    a sequence whose pages are on their way. Such a sequence's row of the states has the ticket.
    """

    def __init__(self, storage: "Storage") -> None:
        self._storage = storage
        self.side = SideStream(storage.device)
        self._is_built = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Transfers, (self._storage,)

    def build(self) -> None:
        """Load the kernel now, so that no call can fail halfway through."""
        if not self._is_built and self._storage.device.type != "meta":
            warm_copy_pages(self._storage.device)
        self._is_built = True

    def to_host(
        self, memory: PageMemory, pages: np.ndarray, host: list[Tensor], places: np.ndarray
    ) -> None:
        self._run(memory, pages, lambda: copy_pages(memory.tensors, pages, host, places))

    def to_device(
        self, memory: PageMemory, pages: np.ndarray, host: list[Tensor], places: np.ndarray
    ) -> None:
        self._run(memory, pages, lambda: copy_pages(host, places, memory.tensors, pages))

    def _run(self, memory: PageMemory, pages: np.ndarray, copy: Callable[[], None]) -> None:
        if memory.tensors and len(pages):
            memory.tickets[pages] = self.side.run(copy, memory.tensors)

    def wait_for(self, memory: PageMemory, pages: np.ndarray) -> None:
        if self.side.in_flight:
            self.side.wait(int(memory.tickets[pages].max(initial=0)))

    def wait_for_rows(self, rows: np.ndarray) -> None:
        self.wait_for(self._storage.state_memory, rows)

    def delay_row(self, row: int, memory: PageMemory, pages: np.ndarray) -> None:
        """Make the row's next use wait for the copies of `pages`."""
        if self.side.in_flight:
            tickets = self._storage.state_memory.tickets
            tickets[row] = memory.tickets[pages].max(initial=tickets[row])


def warm_copy_pages(device: torch.device) -> None:
    """One kernel serves every route. No page is copied."""
    pool, no_page = torch.empty(2, 1, dtype=torch.uint8, device=device), np.full(2, -1)
    ops.copy_pages([pool], [pool], *[torch.from_numpy(no_page)] * 2)
