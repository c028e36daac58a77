"""The simulator's own semantics, on small kernels written for the purpose."""

import ctypes
from pathlib import Path

import pytest
import torch

from tests import simulator

SOURCE = Path(__file__).with_name("probes.hip").read_text()


@pytest.fixture(params=simulator.AMD_ARCHS)
def arch(request):
    return request.param


@pytest.fixture
def probe(arch):
    if reason := simulator.missing():
        pytest.skip(reason)
    library = simulator.compiler.load(SOURCE, arch)

    def run(name, source, out, blocks=1, threads=64, shared_bytes=0):
        function = getattr(library, f"run_{name}")
        function.restype = ctypes.c_char_p
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (source, out)]
        if error := function(*pointers, blocks, threads, shared_bytes):
            raise RuntimeError(error.decode())
        return out

    with simulator.guarded_tensors():
        yield run


def test_a_block_reduces_through_waves_of_64_and_shared_memory(probe):
    values = torch.arange(512.0)
    sums = probe("block_sum", values, torch.empty(2), blocks=2, threads=256, shared_bytes=16)
    assert sums.tolist() == values.view(2, 256).sum(1).tolist()


def test_diverged_lanes_meet_again(probe):
    out = probe("diverge", torch.arange(64.0), torch.empty(64))
    after_branch = [lane ^ 1 if lane < 32 else lane for lane in range(64)]
    assert out.tolist() == [after_branch[lane ^ 32] for lane in range(64)]


def test_a_ballot_has_64_bits(probe):
    votes = torch.zeros(64).index_fill(0, torch.tensor([1, 40]), 1)
    assert probe("ballot", votes, torch.empty(1, dtype=torch.int64)).item() == 2 + 2**40


def test_a_missing_barrier_reads_junk(probe):
    out = probe("no_barrier", torch.ones(128), torch.empty(128), threads=128)
    assert out.isnan().sum() == 64


@pytest.mark.parametrize("kind", ["fp8", "bf8"])
def test_conversions_match_torch_and_do_not_saturate(probe, arch, kind):
    name = {"fp8": "e4m3fn", "bf8": "e5m2"}[kind]
    dtype = getattr(torch, f"float8_{name[:4]}fnuz" if arch == "gfx942" else f"float8_{name}")
    codes = torch.arange(256, dtype=torch.int32)
    decoded = probe(f"from_{kind}", codes, torch.empty(256), threads=256)
    expected = codes.to(torch.uint8).view(dtype).float()
    assert ((decoded == expected) | (decoded.isnan() & expected.isnan())).all()

    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    encoded = probe(f"to_{kind}", values, torch.empty(2**16, dtype=torch.uint8), 256, 256)
    largest = torch.finfo(dtype).max
    in_range = values.abs() <= largest
    assert torch.equal(encoded[in_range], values[in_range].to(dtype).view(torch.uint8))
    assert not encoded.view(dtype).float()[~(values.abs() < 1.1 * largest)].isfinite().any()


def test_the_matrix_tile_multiplies(probe):
    a_and_b = torch.randint(-4, 5, (2, 16, 16), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(probe("matmul", a_and_b, torch.empty(16, 16)), a_and_b[0] @ a_and_b[1])


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        (slice(0, 256), 255, "out-of-bounds store of 16 bytes at offset 1008"),
        (slice(8, None), 256, "out-of-bounds load of 16 bytes"),
        (slice(1, None), 256, "misaligned load"),
    ],
)
def test_bad_accesses_are_caught(probe, source, out, message):
    with pytest.raises(RuntimeError, match=message):
        probe("copy", torch.zeros(260)[source], torch.zeros(out))
    assert probe("copy", torch.ones(256), torch.zeros(256)).sum() == 256


def test_a_wild_access_fails_the_launch_and_not_the_process(probe):
    with pytest.raises(RuntimeError, match="unmapped address"):
        probe("copy", torch.zeros(256), torch.zeros(0))


def test_dynamic_shared_memory_has_bounds(probe):
    with pytest.raises(RuntimeError, match="out-of-bounds store"):
        probe("block_sum", torch.zeros(256), torch.zeros(1), threads=256, shared_bytes=12)


@pytest.mark.parametrize(
    "launch",
    [{"blocks": 0}, {"threads": 1025}, {"blocks": 2**26}, {"shared_bytes": 161 << 10}],
    ids=str,
)
def test_launch_limits(probe, launch):
    with pytest.raises(RuntimeError, match=r"invalid configuration|shared memory"):
        probe("copy", torch.zeros(256), torch.zeros(256), **launch)
