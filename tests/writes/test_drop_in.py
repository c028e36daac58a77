"""Each drop-in op on one layer of a pool, where the originals assume dense pages."""

import pytest
import torch

from jitkv import reference
from tests.conftest import needs_gpu
from tests.oracle import assert_same_storages, marked, moved, randn
from tests.writes.layouts import mixed_slots
from tests.writes.test_four_bit import slow

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def layer_of_pool(*shape, dtype=BF16):
    return marked(8, 3, *shape, dtype=dtype)[:, 1]


def packed_caches(dtype, shuffled):
    x = 16 // dtype.itemsize
    value_shape = (2, 16 // x, 64, x) if shuffled else (2, 64, 16)
    caches = layer_of_pool(2, 64 // x, 16, x, dtype=dtype), layer_of_pool(*value_shape, dtype=dtype)
    return caches, "BHDNd,BHNDn" if shuffled else "BHDNd,BHDN"


def called(backend, op, *args, **kwargs):
    copies = moved(args, backend.device)
    getattr(torch.ops.jitkv, op)(*copies, **kwargs)
    return copies


def owners_fp8(backend):
    is_gfx942 = backend.name == "gfx942" or (
        backend.name == "cuda"
        and getattr(torch.cuda.get_device_properties(0), "gcnArchName", "").startswith("gfx942")
    )
    return "float8_e4m3fnuz" if is_gfx942 else "float8_e4m3fn"


@pytest.mark.parametrize("flag", [None, "asm_layout", "interleaved_v"])
@pytest.mark.parametrize("mode", ["auto", "fp8"])
def test_reshape_and_cache(addressing_backend, flag, mode):
    (key_cache, value_cache), layout = packed_caches(BF16 if mode == "auto" else torch.uint8, flag)
    passed = value_cache.view(8, 2, 64, 16) if flag == "interleaved_v" else value_cache
    key, value, slots, scale = *randn(2, 40, 2, 64), mixed_slots(8, 16, 37), torch.tensor(0.3)
    got = called(
        addressing_backend, "reshape_and_cache", key, value, key_cache, passed, slots, mode,
        scale, scale, **({flag: True} if flag else {}),
    )  # fmt: skip
    extra = () if mode == "auto" else (owners_fp8(addressing_backend), scale, scale)
    reference.write(key, value, key_cache, value_cache, slots, layout, 0, *extra)
    assert_same_storages(got[2:4], (key_cache, value_cache))


@pytest.mark.parametrize("mode", ["fp8", "fp8_e4m3", "fp8_e5m2"])
def test_reshape_and_cache_flash(backend, mode):
    caches = layer_of_pool(2, 16, 128, dtype=torch.uint8).transpose(1, 2).split(64, -1)
    inputs, slots, scales = randn(2, 9, 2, 64), mixed_slots(8, 16, 9), torch.rand(2, 2)
    got = called(
        backend, "reshape_and_cache_flash", *inputs, *caches, slots, mode, *scales[..., None]
    )
    held = "float8_e5m2" if mode == "fp8_e5m2" else owners_fp8(backend)
    reference.write(*inputs, *caches, slots, "BNHD", 0, held, *scales)
    assert_same_storages(got[2:4], caches)


def test_reshape_paged_cache(addressing_backend):
    caches = layer_of_pool(2, 16, 2, 64).unbind(1)
    inputs, slots = randn(2, 9, 2, 64), mixed_slots(8, 16, 9).int()
    got = called(addressing_backend, "reshape_paged_cache", slots, *inputs, *caches)
    reference.write(*inputs, *caches, slots)
    assert_same_storages(got[3:], caches)


@pytest.mark.parametrize(
    ("mode", "dtype", "row", "rotary", "skip_scale"),
    [
        ("auto", BF16, 576, 64, False),
        ("fp8", FP8, 576, 64, False),
        ("fp8", FP8, 576, 64, True),
        ("fp8", FP8, 512, 0, False),
        ("fp8_ds_mla", torch.uint8, 656, 64, False),
        ("fp8_ds_mla", torch.uint8, 656, 0, False),
        ("fp8_ds_mla", torch.uint8, 528, 0, False),
    ],
)
def test_concat_and_cache_mla(addressing_backend, mode, dtype, row, rotary, skip_scale):
    cache, rows = layer_of_pool(16, row, dtype=dtype), randn(9, 512 + rotary)
    slots, scale = mixed_slots(8, 16, 9), torch.tensor([0.3])
    got = called(
        addressing_backend, "concat_and_cache_mla", rows[:, :512], rows[:, 512:], cache, slots,
        mode, scale, skip_scale,
    )  # fmt: skip
    held, scale = (
        mode if dtype == torch.uint8 else None,
        scale if mode == "fp8" and not skip_scale else None,
    )
    reference.write(rows, None, cache, None, slots, "BND", 0, held, scale)
    assert_same_storages(got[2], cache)


@pytest.mark.parametrize("asm_layout", [False, True])
def test_pertoken_quant(addressing_backend, asm_layout):
    caches, layout = packed_caches(torch.int8, asm_layout)
    scales = torch.zeros(2, 8, 2, 16) if asm_layout else torch.zeros(2, 2, 130)
    inputs, slots = randn(2, 40, 2, 64), mixed_slots(8, 16, 40)
    op = "reshape_and_cache_with_pertoken_quant"
    got = called(addressing_backend, op, *inputs, *caches, *scales, slots, asm_layout)
    by_token = scales.mT if asm_layout else scales[..., :128].view(2, 2, 8, 16).permute(0, 2, 3, 1)
    reference.write_quantized(*inputs, *caches, *by_token, slots, layout)
    assert_same_storages(got[2:6], (*caches, *scales))


@pytest.mark.parametrize("asm_layout", [False, True])
def test_block_quant_from_a_strided_batch(addressing_backend, asm_layout):
    caches, layout = packed_caches(FP8, asm_layout)
    scales = torch.full((2, 8, 2) if asm_layout else (2, 2, 8), 1e-3)
    key, value = randn(2, 25, 2, 64)[:, :20], randn(20, 2, 2, 64).transpose(0, 1)
    slots, op = mixed_slots(8, 16, 40), "reshape_and_cache_with_block_quant"
    got = called(addressing_backend, op, key, value, *caches, *scales, slots, asm_layout)
    by_page = (scales if asm_layout else scales.mT)[:, :, None]
    reference.write_quantized(
        key.flatten(0, 1), value.flatten(0, 1), *caches, *by_page, slots, layout
    )
    assert_same_storages(got[2:6], (*caches, *scales))


@pytest.mark.parametrize("asm_layout", [True, slow(False)])
def test_block_quant_for_asm_pa(addressing_backend, asm_layout):
    """Four pages share a scale, and a second call raises the scale of what the first began."""
    caches, _ = packed_caches(FP8, asm_layout)
    scales = torch.zeros(2, 2, 2)
    # The same tokens in plain pages of 64.
    plain, plain_scales = marked(2, 2, 64, 2, 64, dtype=FP8), torch.zeros(2, 2, 1, 2)
    for slots, size in (
        ([*range(64, 104), -1, *range(19)], 1),
        ([*range(104, 128), *range(19, 55)], 9),
    ):
        slots, rows = torch.tensor(slots), randn(2, 2, 30, 2, 64) * size
        got = called(
            addressing_backend, "reshape_and_cache_with_block_quant_for_asm_pa", *rows, *caches,
            *scales, slots, asm_layout, 64,
        )  # fmt: skip
        reference.write_quantized(*rows.flatten(1, 2), *plain, *plain_scales, slots)
        keys, values = plain.view(2, 8, 16, 2, 64)
        caches[0].copy_(keys.unflatten(3, (4, 16)).permute(0, 2, 3, 1, 4))
        caches[1].view(8, 2, 64, 16).copy_(values.permute(0, 2, 3, 1))
        scales.copy_(plain_scales[:, :, 0] if asm_layout else plain_scales[:, :, 0].mT)
        assert_same_storages(got[2:6], (*caches, *scales))


@pytest.mark.parametrize(
    ("mode", "dtype", "row"),
    [("fp8_ds_mla", torch.uint8, 656), slow("auto", BF16, 576), slow("fp8", FP8, 576)],
)
def test_concat_and_cache_mla_rope_fused(addressing_backend, mode, dtype, row):
    cache, slots, scale = (
        layer_of_pool(16, row, dtype=dtype),
        mixed_slots(8, 16, 9),
        torch.tensor([0.3]),
    )
    query, (latent, key) = randn(9, 16, 192)[..., 128:], randn(9, 576).split([512, 64], 1)
    # Position 1 is a quarter turn, which is exact.
    cos_sin = torch.eye(2).repeat_interleave(32, 1)
    got = called(
        addressing_backend, "concat_and_cache_mla_rope_fused", torch.ones(9, dtype=torch.int64),
        query, key, latent, cos_sin, False, slots, cache, mode, scale,
    )  # fmt: skip
    for rows in (query, key):
        rows.copy_(torch.stack([-rows[..., 1::2], rows[..., 0::2]], -1).flatten(-2))
    held, scale = mode if dtype == torch.uint8 else None, scale if mode == "fp8" else None
    reference.write(torch.cat([latent, key], 1), None, cache, None, slots, "BND", 0, held, scale)
    assert_same_storages((*got[1:4], got[7]), (query, key, latent, cache))


@needs_gpu
@pytest.mark.parametrize(("mode", "dtype"), [("auto", BF16), ("fp8", torch.uint8)])
@pytest.mark.parametrize("is_neox", [False, True])
def test_concat_and_cache_mla_rope_fused_agrees_with_vllm(mode, dtype, is_neox):
    """These cosines and sines leave one rounding, however the products are summed."""
    pytest.importorskip("vllm._C_stable_libtorch")
    cos_sin = torch.tensor([1, -1, 0.5, -0.25])[torch.randint(4, (50, 64))].bfloat16()
    ours = (
        torch.randint(50, (99,)),
        randn(99, 16, 192)[..., 128:],
        randn(99, 64),
        randn(99, 512),
        cos_sin,
    )
    ours += (
        is_neox,
        torch.randperm(128)[:99],
        marked(8, 16, 576, dtype=dtype),
        mode,
        torch.tensor([0.25]),
    )
    ours, theirs = moved(ours, "cuda"), moved(ours, "cuda")
    torch.ops.jitkv.concat_and_cache_mla_rope_fused(*ours)
    torch.ops._C_cache_ops.concat_and_cache_mla_rope_fused(*theirs)
    assert_same_storages(ours, theirs)
