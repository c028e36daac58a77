from unittest import mock

import numpy
import pytest
import torch

import jitkv
from jitkv.build import dispatcher
from jitkv.ops.copies import devices, pages
from tests import simulator


class Memory:
    """Puts tensors on a back end's device or on its host. A simulated chip is told which."""

    def __init__(self, backend):
        self.backend = backend
        self._on_host = []

    def put(self, tensor, place):
        """A copy of the contiguous `tensor`: on the "device", "pinned" or "pageable"."""
        if place == "device":
            return tensor.to(self.backend.device, copy=True)
        if place == "pinned":
            empty = torch.empty if self.backend.is_simulated else jitkv.pinned_empty
            if self.backend.name in simulator.AMD_ARCHS:
                empty = simulator.registered_empty
            copy = empty(tensor.shape, dtype=tensor.dtype)
        else:
            memory = torch.from_numpy(numpy.empty(tensor.nbytes + 8, numpy.uint8))
            copy = memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        if self.backend.is_simulated:
            self._on_host.append(copy.untyped_storage())
            dispatcher.forget_plans()
        return copy.copy_(tensor)

    def indices(self, values, place="device"):
        return self.put(torch.as_tensor(values, dtype=torch.int64), place)

    def is_on_host(self, call, operand):
        storage = operand.tensor.untyped_storage()
        return any(storage is known for known in self._on_host)

    def wait(self):
        if self.backend.name == "cuda":
            torch.cuda.synchronize()


@pytest.fixture
def memory(addressing_backend):
    memory = Memory(addressing_backend)
    if not addressing_backend.is_simulated:
        yield memory
        return
    with (
        mock.patch.object(devices, "is_on_host", memory.is_on_host),
        mock.patch.object(pages, "is_on_host", memory.is_on_host),
    ):
        yield memory
