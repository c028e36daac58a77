"""The simulated SM90's instructions, on kernels that a real one runs as well."""

import ctypes
import os
from pathlib import Path

import pytest
import torch

from jitkv.build import render, store, target
from tests import simulator
from tests.attention.batches import Model, check
from tests.simulator import ptx


@pytest.fixture(params=["sm_90", pytest.param("gpu", marks=pytest.mark.gpu)])
def chip(request):
    return request.getfixturevalue(request.param)


def probe(backend, name, *arguments):
    simulated = backend.is_simulated
    chosen = simulator.target(backend.name) if simulated else target.of_device(backend.device)
    if chosen.arch != "sm_90":
        pytest.skip("needs an SM90")
    path = os.path.relpath(Path(__file__).with_name("probes.cu"), render.TEMPLATES)
    library = store.load(render.Source("probes", chosen, render._with_includes(path, "cuda")))
    function = getattr(library, f"run_{name}")
    function.restype = ctypes.c_char_p
    words = [one.data_ptr() if isinstance(one, torch.Tensor) else one for one in arguments]
    if error := function(*map(ctypes.c_int64, words)):
        raise RuntimeError(error.decode())


def check_two_products(backend, length=300, view=lambda pool: pool[:, :, :128]):
    """Small integers keep every sum exact. The keys past `length` are NaN, and must count as 0."""
    items = 3
    query = torch.randint(-1, 2, (items, 128, 128)).to(backend.device, torch.bfloat16)
    pools = [torch.randint(-1, 2, (items, length + 64, 136)).to(query) for _ in range(2)]
    for pool in pools:
        pool[:, length:] = torch.nan
    keys, values = (view(pool[:, :length]) for pool in pools)
    out = torch.empty(query.shape, device=backend.device)
    next_item = torch.zeros(1, dtype=torch.int32, device=backend.device)
    strides = [2 * stride for stride in keys.stride()[:2]]
    probe(backend, "two_products", query, keys, values, out, next_item, items, length, *strides)
    query, keys, values = (one.cpu().double() for one in (query, keys, values))
    assert torch.equal(out.cpu().double(), query @ keys.mT @ values), "wrong products"


@pytest.mark.parametrize("length", [1, 64, 300])
def test_a_pipeline_of_tma_and_wgmma_multiplies(chip, length):
    check_two_products(chip, length)


def test_a_tensor_maps_axes_may_overlap(chip):
    check_two_products(chip, 70, lambda pool: pool.as_strided((3, 70, 128), (16, 8, 1)))


@pytest.mark.parametrize("seed", range(1, 6))
def test_the_pipeline_is_right_in_any_order_of_its_warps(sm_90, seed):
    with simulator.chip(processors=2, seed=seed):
        check_two_products(sm_90)


@pytest.mark.parametrize(
    "view",
    [lambda pool: pool[:, :, 4:132], lambda pool: pool.as_strided((3, 9, 128), (16, 132, 1))],
    ids=["address", "stride"],
)
def test_a_misaligned_tensor_map_is_refused(chip, view):
    with pytest.raises(RuntimeError, match="cuTensorMapEncodeTiled failed with CUDA error 1"):
        check_two_products(chip, 9, view)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_packed_arithmetic_and_bit_instructions(chip, dtype):
    operands = torch.randn(3, 2048).to(dtype)
    out = torch.empty(10, 1024, dtype=torch.int32, device=chip.device)
    probe(chip, "arithmetic", operands.to(chip.device), out, 1024)
    *pairs, lop3, prmt = out.cpu()

    a, b, c = operands.double()
    results = pairs[:4] if dtype == torch.float16 else pairs[4:]
    for result, exact in zip(results, (a + b, a - b, a * b, a * b + c), strict=True):
        # torch rounds a double twice, so this may be nearer than its answer, but never further.
        assert ((result.view(dtype) - exact).abs() <= (exact.to(dtype) - exact).abs()).all()

    a, b, c = operands.view(torch.int32)
    assert torch.equal(lop3, a & b | c)
    a, b, _ = operands.view(torch.int8).view(3, -1, 4)
    expected = torch.stack([b[:, 1], a[:, 0], b[:, 3], a[:, 3] >> 7], 1)
    assert torch.equal(prmt.view(torch.int8), expected.flatten())


@pytest.mark.slow
def test_a_chips_size_decides_how_a_request_is_split(sm_90):
    """Splits add up in another order, so only their bits tell them apart."""
    call, results = Model(dtype=torch.float32).call([500]), []
    for processors in (1, 9, 1):
        with simulator.chip(processors):
            results.append(check(sm_90, *call)[0])
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def test_an_unknown_instruction_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"no instruction tcgen05\.commit\.b64"):
        ptx.translate('asm volatile("tcgen05.commit.b64 [%0];" ::"r"(barrier));')
