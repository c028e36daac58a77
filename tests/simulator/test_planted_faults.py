"""The simulator must be able to fail: faults planted in the real source are caught."""

from unittest import mock

import pytest
import torch

import jitkv
from tests.conftest import Backend
from tests.oracle import assert_matches_reference, marked
from tests.simulator import missing, registered_empty, simulating

pytestmark = pytest.mark.skipif(missing() is not None, reason=str(missing()))


def write_rows_that_span_a_wave():
    """A row takes 64 lanes, and its largest value lies in the last of them."""
    key, value = torch.ones(2, 2, 1, 512, dtype=torch.bfloat16).index_fill(3, torch.tensor(511), 99)
    caches = [marked(2, 16, 1, 512, dtype=torch.float8_e4m3fnuz) for _ in range(2)]
    scales = [torch.ones(2, 16, 1) for _ in range(2)]
    arguments = (key, value, *caches, *scales, torch.tensor([0, 31]))
    assert_matches_reference(Backend("gfx942"), "write_quantized", *arguments)


def planting(right, wrong):
    def edit(source):
        assert right in source, "the code to plant the fault in has changed"
        return source.replace(right, wrong)

    return simulating("gfx942", edit=edit)


def test_the_source_as_it_is_passes():
    with simulating("gfx942"):
        write_rows_that_span_a_wave()


def test_a_32_lane_assumption_is_caught():
    with (
        planting("__shfl_xor(x, mask)", "__shfl_xor(x, mask, 32)"),
        pytest.raises(AssertionError, match="bytes differ"),
    ):
        write_rows_that_span_a_wave()


def test_a_host_address_of_registered_memory_is_caught():
    with planting("kRegisteredMemoryMoves = true", "kRegisteredMemoryMoves = false"):
        host, device = registered_empty(64, torch.uint8), torch.zeros(64, dtype=torch.uint8)
        lists = torch.tensor([[host.data_ptr()], [device.data_ptr()], [64]])
        with (
            mock.patch("jitkv.ops.copies.devices.is_on_host", return_value=True),
            pytest.raises(RuntimeError, match=r"load at the host's address .* registered memory"),
        ):
            jitkv.batched_copy(*lists, "cpu")


def test_an_out_of_bounds_store_is_caught():
    with (
        planting("(slot / page_size)", "(slot / page_size + 1)"),
        pytest.raises(RuntimeError, match="out-of-bounds store"),
    ):
        write_rows_that_span_a_wave()
