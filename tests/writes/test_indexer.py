"""The drop-ins for the cache of a sparse model's indexer."""

import pytest
import torch

from jitkv.reference import indexer
from tests.conftest import needs_gpu
from tests.oracle import assert_same_storages, marked, moved, randn, storage_bytes
from tests.writes.layouts import mixed_slots
from tests.writes.test_drop_in import called, layer_of_pool, owners_fp8
from tests.writes.test_four_bit import slow

U8, FP8 = torch.uint8, torch.float8_e4m3fn
WRITE, GATHER = "indexer_k_quant_and_cache", "cp_gather_indexer_k_quant_cache"


def keys(tokens=40, width=128):
    """Strided rows of many sizes: zeros, under the floor of 1e-4, and on a power of two."""
    rows = (randn(tokens, 2, width) * torch.logspace(-7, 4, tokens)[:, None, None]).bfloat16()[:, 0]
    rows[0], rows[9, 5] = 0, 448
    return rows


@pytest.mark.parametrize(
    ("mode", "width", "block", "preshuffle"),
    [
        ("ue8m0", 128, 128, False),
        slow("fp8", 128, 128, False),
        slow("mxfp8", 128, 128, False),
        slow("ue8m0", 256, 64, True),
    ],
)
def test_the_write(addressing_backend, mode, width, block, preshuffle):
    cache = layer_of_pool(64, width + width // block * 4, dtype=U8)
    arguments = keys(40, width), cache, mixed_slots(8, 64, 38), block, mode, preshuffle
    got = called(addressing_backend, WRITE, *arguments)
    held = cache.view(getattr(torch, owners_fp8(addressing_backend)))
    indexer.indexer_k_quant_and_cache(arguments[0], held, *arguments[2:])
    assert_same_storages(got, arguments)


@pytest.mark.parametrize(
    ("mode", "scale"), [("ue8m0", [0, 0, 0, 0x3C]), ("mxfp8", [0x78] * 4), ("", [0, 0, 0xC0, 0x3B])]
)
def test_where_the_reference_puts_known_bytes(mode, scale):
    """448 * 1.5 / 256 needs the scale 1.5 / 256, or 1 / 128 as a power of two."""
    cache, row = torch.zeros(2, 64, 132, dtype=U8), torch.zeros(1, 128)
    row[0, 3] = -448 * 1.5 / 256
    indexer.indexer_k_quant_and_cache(row, cache, torch.tensor([64 + 5]), 128, mode)
    expected = torch.zeros(2, 64 * 132, dtype=U8)
    expected[1, 5 * 128 + 3] = 0xFA if mode else 0xFE  # -320 and -448
    expected[1, 64 * 128 + 5 * 4 :][:4] = torch.tensor(scale)
    assert cache.flatten(1).equal(expected)


@pytest.mark.parametrize(
    ("scales", "dtype", "preshuffle"), [(4, U8, False), slow(2, torch.float32, True)], ids=str
)
def test_the_gather(addressing_backend, scales, dtype, preshuffle):
    cache = layer_of_pool(64, 128 + scales * dtype.itemsize, dtype=U8)
    storage_bytes(cache).random_(0, 256)
    outs = marked(200, 2, 128, dtype=FP8)[:, 1], marked(200, 3, scales, dtype=dtype)[:, 2]
    table, starts = torch.tensor([[7, 2], [0, 0], [-1, 4]]).int(), torch.tensor([0, 100, 100, 170])
    arguments = cache, *outs, table, starts.int(), preshuffle
    got = called(addressing_backend, GATHER, *arguments)
    indexer.cp_gather_indexer_k_quant_cache(*arguments)
    assert_same_storages(got, arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": randn(5, 1, 128)}, r"k: expected shape \[tokens, width\]"),
        ({"k": randn(4, 128)}, "k: expected a row for each of 5 slots"),
        ({"quant_block_size": 0}, "quant_block_size: expected a divisor"),
        ({"quant_block_size": 64}, r"kv_cache: expected shape \[pages, page size, 136 or more"),
        ({"kv_cache": marked(8, 64, 132)}, "kv_cache: expected uint8"),
        ({"kv_cache": marked(8, 64, 144, dtype=U8)[..., :132]}, "kv_cache: expected dense pages"),
        ({"kv_cache": marked(8, 1, 133, dtype=U8)}, "kv_cache: expected scales that are aligned"),
        ({"kv_cache": marked(8, 8, 132, dtype=U8), "preshuffle": True}, "kv_cache: .*of 16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(changes, message):
    arguments = {"k": randn(5, 128), "kv_cache": marked(8, 64, 132, dtype=U8)}
    arguments |= {"slot_mapping": torch.arange(5), "quant_block_size": 128, "kv_cache_dtype": ""}
    with pytest.raises(ValueError, match=f"jitkv.{WRITE}: {message}"):
        getattr(torch.ops.jitkv, WRITE)(**arguments | changes)


@needs_gpu
@pytest.mark.parametrize("mode", ["ue8m0", "fp8", "mxfp8"])
def test_the_bytes_are_vllms(mode):
    pytest.importorskip("vllm._C_stable_libtorch")
    table, starts = torch.tensor([[7, 2], [1, 4]]).int(), torch.tensor([0, 100, 170]).int()
    ours = moved(
        (keys(300).contiguous(), marked(8, 64, 132, dtype=U8), mixed_slots(8, 64, 300),
         marked(170, 128, dtype=FP8), marked(170, 4, dtype=U8), table, starts), "cuda",
    )  # fmt: skip
    theirs = moved(ours, "cuda")
    for ops, (k, cache, slots, *rest) in (
        (torch.ops.jitkv, ours),
        (torch.ops._C_cache_ops, theirs),
    ):
        getattr(ops, WRITE)(k, cache, slots, 128, mode)
        getattr(ops, GATHER)(cache, *rest)
    assert_same_storages(ours, theirs)
