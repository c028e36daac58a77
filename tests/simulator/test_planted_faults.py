"""The simulator must be able to fail: faults planted in the real source are caught."""

from unittest import mock

import pytest
import torch

import jitkv
from tests.attention.batches import Model, check
from tests.attention.test_models import ON_A_GPU
from tests.conftest import Backend
from tests.oracle import assert_matches_reference, marked
from tests.simulator import missing, registered_empty, simulating
from tests.simulator.test_sm90 import check_two_products

pytestmark = pytest.mark.skipif(missing() is not None, reason=str(missing()))


def write_rows_that_span_a_wave():
    """A row takes 64 lanes, and its largest value lies in the last of them."""
    key, value = torch.ones(2, 2, 1, 512, dtype=torch.bfloat16).index_fill(3, torch.tensor(511), 99)
    caches = [marked(2, 16, 1, 512, dtype=torch.float8_e4m3fnuz) for _ in range(2)]
    scales = [torch.ones(2, 16, 1) for _ in range(2)]
    arguments = (key, value, *caches, *scales, torch.tensor([0, 31]))
    assert_matches_reference(Backend("gfx942"), "write_quantized", *arguments)


def planting(right, wrong, arch="gfx942"):
    def edit(source):
        assert right in source, "the code to plant the fault in has changed"
        return source.replace(right, wrong)

    return simulating(arch, edit=edit)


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


@pytest.mark.slow
@pytest.mark.parametrize("op", ["decode", "attend"])
def test_stale_values_that_amds_kernels_do_not_clear_are_caught(op):
    with (
        planting("values.words[1] & kept.words[1]", "values.words[1]"),
        pytest.raises(AssertionError, match="wrong rows"),
    ):
        check(Backend("gfx942"), *Model().call([18], [2], op))


@pytest.mark.slow
def test_a_combine_that_does_not_wait_for_the_last_split_is_caught():
    with (
        planting("if (state % kGaveUp != tile.splits) return false;", ""),
        pytest.raises(AssertionError, match="wrong rows"),
    ):
        check(Backend("gfx942"), *Model().call([1500]))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def first_words(value):
    return value[:40]


@pytest.mark.parametrize(
    ("model", "right", "wrong", "message"),
    [
        ("llama", "wait_group<kLookahead>", "wait_group<kLookahead + 1>", "wrong rows"),
        slow("mla, 100 heads", "<sizeof(bytes), 1024>", "<1024, 1024>", "wrong rows"),
        slow("mla, 100 heads", "cp_async_wait_group<0>(), ", "", "no thread has waited for"),
        slow("mla, 100 heads", "fence_proxy_async(), ", "", "no fence.proxy.async"),
        slow("mla, 100 heads", "if (step) sync(kKeysRead + (step - 1) % 2);", "", "changed|twice"),
        slow(
            "mla, 100 heads",
            "arrive(kProbabilitiesIn);",
            "",
            r"threads 128-255 wait for barrier 2 \(128 of 256 arrived\) \[sm90_mla.h:\d+",
        ),
    ],
    ids=first_words,
)
def test_a_fault_in_sm90s_decode_is_caught(model, right, wrong, message):
    with (
        planting(right, wrong, "sm_90"),
        pytest.raises((AssertionError, RuntimeError), match=message),
    ):
        check(Backend("sm_90"), *ON_A_GPU[model].call([1500, 40]))


WAIT, RELEASE = (
    "wgmma_wait_group<0>(output);",
    "if (lane == 0) mbarrier_arrive(&shared.empty[stage]);",
)
FULL = "mbarrier_wait(&shared.full[stage], turn / kStages & 1);"


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("make_smem_desc<8192, 1024>", "make_smem_desc<1024, 1024>", "wrong products"),
        (f"{WAIT}\n      {RELEASE}", RELEASE + WAIT, "wgmma's B changed while .* in flight"),
        (
            "empty[i], 8)",
            "empty[i], 9)",
            r"threads 0 wait for the mbarrier .*lacks 1 of 9 arrivals.* \[probes.cu:\d+",
        ),
        slow("wgmma_wait_group<0>(scores)", "wgmma_wait_group<1>(scores)", "wrong products"),
        slow(WAIT, "output[1][3] *= 2;" + WAIT, "an accumulator was written while"),
        slow(FULL, "", "B holds warp 0's copy that no thread has waited for"),
        slow("full, 2 * sizeof(Tile))", "full, sizeof(Tile))", "16384 unexpected bytes in flight"),
        slow("full, 2 * sizeof(Tile))", "full, 3 * sizeof(Tile))", "deadlock"),
        slow("cp_async_mbarrier_arrive_noinc(&", "mbarrier_arrive(&", "A holds .* copy"),
        slow("setmaxnreg_inc<232>", "setmaxnreg_inc<240>", "wait for registers in setmaxnreg"),
        slow("  __syncthreads();\n  if (threadIdx.x <", "if (threadIdx.x <", "is not initialised"),
        slow("context, p.keys, keys,", "context, p.keys, keys + 32768,", "out-of-bounds TMA load"),
    ],
    ids=first_words,
)
def test_a_fault_in_a_pipeline_is_caught(right, wrong, message):
    with (
        planting(right, wrong, "sm_90"),
        pytest.raises((AssertionError, RuntimeError), match=message),
    ):
        check_two_products(Backend("sm_90"))
