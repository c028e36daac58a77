import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from tests.conftest import needs_gpu
from tests.oracle import assert_matches_reference, marked, moved, randn
from tests.writes.layouts import CONTRACT_LAYOUTS, layouts, make_caches, mixed_slots, strided

BF16 = torch.bfloat16


def default_caches(dtype=BF16):
    return marked(8, 16, 2, 64, dtype=dtype), marked(8, 16, 2, 64, dtype=dtype)


def changed(pool):
    """The indices of the pool's elements that no longer hold the marker."""
    return (pool != marked(*pool.shape)).flatten().nonzero().flatten().tolist()


@pytest.mark.parametrize("layout", CONTRACT_LAYOUTS)
def test_every_layout(addressing_backend, layout):
    caches, page_size, heads = make_caches(layout, BF16, pages=64)
    qkv = randn(50, 3, heads, 64)
    slots, layer = mixed_slots(64, page_size, 50), int("L" in layout)
    after = assert_matches_reference(
        addressing_backend, "write", qkv[:, 1], qkv[:, 2], *caches, slots, layout, layer
    )
    assert changed(after[2])


@pytest.mark.parametrize("layout", ["BHDNd,BHDN", "BHDNd,BHNDn"])
@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float8_e4m3fn], ids=str)
def test_token_inner_layouts_with_every_slot_pattern(addressing_backend, layout, dtype):
    caches, _, _ = make_caches(layout, dtype, pages=12, split=16 // dtype.itemsize)
    runs = [torch.arange(32, 64), torch.arange(69, 101), torch.arange(8, 16), torch.full((8,), -1)]
    slots = torch.cat([*runs, torch.randperm(40)[:21] * 2 + 112])
    key, value = randn(2, len(slots), 2, 64, dtype=dtype)
    assert_matches_reference(addressing_backend, "write", key, value, *caches, slots, layout)


@settings(max_examples=40)
@given(data=st.data())
def test_any_layout_strides_and_offsets(addressing_backend, data):
    draw = data.draw
    make = functools.partial(strided, draw)
    layout, split = draw(layouts()), draw(st.sampled_from([1, 2, 8]))
    page_size, width = split * draw(st.integers(1, 3)), 8 * draw(st.integers(1, 3))
    caches, page_size, heads = make_caches(
        layout, BF16, 9, page_size, draw(st.integers(1, 3)), width, split, make
    )
    count = draw(st.integers(0, 20))
    key, value = (make(count, heads, width, dtype=BF16).normal_() for _ in "kv")
    slots = make(count, dtype=draw(st.sampled_from([torch.int32, torch.int64])))
    slots.copy_(mixed_slots(9, page_size, count))
    layer = draw(st.integers(0, 2)) if "L" in layout else 0
    with addressing_backend.sharing_binaries():
        assert_matches_reference(
            addressing_backend, "write", key, value, *caches, slots, layout, layer
        )


def test_page_stride(addressing_backend):
    pool = moved(marked(8, 2, 16, 2, 64), addressing_backend.device)
    ones = torch.ones(1, 2, 64, dtype=BF16, device=pool.device)
    jitkv.write(ones, ones, *pool.unbind(1), torch.tensor([17], device=pool.device))
    assert changed(pool.cpu()) == [*range(4224, 4224 + 128), *range(6272, 6272 + 128)]


def test_inner_strides(addressing_backend):
    pool = moved(marked(8, 2, 16, 128), addressing_backend.device)
    ones = torch.ones(1, 2, 64, dtype=BF16, device=pool.device)
    caches = pool.transpose(1, 2).split(64, -1)
    jitkv.write(ones, 2 * ones, *caches, torch.tensor([19], device=pool.device))
    assert pool.flatten()[6528:6656].tolist() == [1] * 64 + [2] * 64
    assert len(changed(pool.cpu())) == 256


def test_source_strides(addressing_backend):
    key, value = randn(2, 5, 64).transpose(0, 1), randn(5, 12, 64)[:, 3:5]
    assert (key.stride(), value.stride()) == ((64, 320, 1), (768, 64, 1))
    slots = torch.arange(10)[::2]
    assert_matches_reference(addressing_backend, "write", key, value, *default_caches(), slots)


def test_offsets_past_32_bits(real_backend):
    device = real_backend.device
    cache = torch.empty(131073, 16, 8, 128, dtype=torch.uint8, device=device)
    cache[0] = 7
    key = torch.randn(1, 8, 128, device=device).to(torch.float8_e4m3fn)
    slots = torch.tensor([2097152], dtype=torch.int32, device=device)
    jitkv.write(key, None, cache, None, slots, cache_dtype=key.dtype)
    out, starts = torch.empty_like(key), torch.tensor([0, 1], device=device)
    jitkv.gather(cache, None, slots[None] // 16, starts, out, None, cache_dtype=key.dtype)
    assert torch.equal(cache[131072, 0], key[0].view(torch.uint8))
    assert torch.equal(out.view(torch.uint8), key.view(torch.uint8))
    assert (cache[0] == 7).all()


def test_rows_of_92_bytes(addressing_backend):
    caches = marked(8, 16, 1, 46), marked(8, 16, 1, 46)
    key, value = randn(2, 7, 1, 46)
    assert_matches_reference(addressing_backend, "write", key, value, *caches, torch.arange(7))


@pytest.mark.parametrize("shifted", range(4))
def test_an_unaligned_pointer_after_an_aligned_call(addressing_backend, shifted):
    for offset in (0, 1):
        tensors = [*randn(2, 5, 2, 64), *default_caches()]
        old = tensors[shifted]
        tensors[shifted] = marked(old.numel() + 1)[offset:][: old.numel()].view_as(old).copy_(old)
        assert_matches_reference(addressing_backend, "write", *tensors, torch.arange(5))


def test_padding(addressing_backend):
    key = randn(8, 2, 64)
    key[1:3] = torch.nan
    for slots, pad_slot, writes in [([3, -1, -1, 20], -1, 2), ([21, 0, 0], 0, 1)]:
        after = assert_matches_reference(
            addressing_backend, "write", key, key, *default_caches(), torch.tensor(slots),
            pad_slot=pad_slot,
        )  # fmt: skip
        assert (after[2] != marked(8, 16, 2, 64)).any(-1).any(-1).sum() == writes
    assert_matches_reference(
        addressing_backend, "write", key, key, *default_caches(), torch.arange(5)
    )


@pytest.mark.parametrize("bad", [128, 2**32 + 5, 2**63 - 1])
def test_a_slot_past_the_end(addressing_backend, bad):
    key, slots = torch.ones(2, 2, 64, dtype=BF16), torch.tensor([3, bad])
    key, slots, pool = moved((key, slots, marked(2, 10, 16, 2, 64)), addressing_backend.device)
    with addressing_backend.faulting(f"jitkv.write: slot {bad} "):
        jitkv.write(key, key, *pool[:, :8], slots)
    assert len(changed(pool.cpu())) == (0 if addressing_backend.name == "cpu" else 256)


def test_no_tokens(backend):
    key = randn(0, 2, 64)
    assert_matches_reference(backend, "write", key, key, *default_caches(), torch.arange(0))


@pytest.mark.parametrize("count", [65535, 65536, 70000])
def test_more_tokens_than_a_grid_axis(addressing_backend, count):
    caches = marked(4400, 16, 1, 8), marked(4400, 16, 1, 8)
    key, value = randn(2, count, 1, 8)
    slots = torch.randperm(70400)[:count]
    assert_matches_reference(addressing_backend, "write", key, value, *caches, slots)


@needs_gpu
def test_more_threads_than_one_launch(gpu):
    count, width = 2**23 + 5, 257  # an odd width gives each element a thread
    key = torch.randint(0, 255, (count, width), dtype=torch.uint8, device=gpu.device)
    cache = torch.zeros_like(key)
    jitkv.write(key, None, cache, None, torch.arange(count, device=gpu.device), "BD")
    assert torch.equal(cache, key)


@pytest.mark.parametrize(("key_width", "value_width"), [(192, 128), (512, 64), (64, 128)])
def test_unequal_widths(addressing_backend, key_width, value_width):
    key, value, slots = randn(5, 2, key_width), randn(5, 2, value_width), torch.arange(5) * 7
    caches = marked(8, 16, 2, key_width), marked(8, 16, 2, value_width)
    assert_matches_reference(addressing_backend, "write", key, value, *caches, slots)
    pool = marked(8, 2, 16, key_width + value_width)
    assert_matches_reference(addressing_backend, "write", key, value, pool, None, slots, "BHN(2D)")


def test_forty_packed_heads(addressing_backend):
    caches, _, _ = make_caches("BHDNd,BHDN", BF16, pages=2, heads=40, width=128)
    key, value = randn(2, 3, 40, 128)
    slots = torch.tensor([3, 30, 17])
    assert_matches_reference(addressing_backend, "write", key, value, *caches, slots, "BHDNd,BHDN")


@pytest.mark.parametrize(
    ("layout", "page_size", "heads", "width", "quantizes"),
    [
        ("BHDNd,BHDN", 16, 8, 128, False),
        ("BHDNd,BHNDn", 32, 12, 80, False),
        ("BHDNd,BHDN", 8, 8, 128, False),
        ("BHDNd,BHDN", 16, 8, 128, True),
    ],
)
def test_a_long_batch_of_decodes_and_prefills_that_start_anywhere(
    addressing_backend, layout, page_size, heads, width, quantizes
):
    pages, dtype = 3072 // page_size, torch.int8 if quantizes else BF16
    shuffled = (torch.randperm(pages)[:, None] * page_size + torch.arange(page_size)).flatten()
    decodes, padding = shuffled[2500::17], torch.full((19,), -1)
    runs = shuffled[5:600], decodes, shuffled[640:940], padding, shuffled[1007:1200]
    slots = torch.cat(runs)
    caches, _, _ = make_caches(layout, dtype, pages, page_size, heads, width)
    scales = marked(2, pages, page_size, heads, dtype=torch.float32) if quantizes else ()
    op, tokens = "write_quantized" if quantizes else "write", randn(2, len(slots), heads, width)
    assert_matches_reference(addressing_backend, op, *tokens, *caches, *scales, slots, layout)


def test_a_byte_pool_that_holds_16_bit_values(addressing_backend):
    key, value, slots = *randn(2, 5, 2, 64), torch.arange(5) * 7
    pool = moved(marked(8, 2, 16, 2, 128, dtype=torch.uint8), addressing_backend.device)
    inputs = moved((key, value, pool, None, slots), addressing_backend.device)
    jitkv.write(*inputs[:2], pool, None, inputs[4], "B2NHD", cache_dtype=BF16)
    expected = marked(8, 2, 16, 2, 64)
    jitkv.reference.write(key, value, expected, None, slots, "B2NHD")
    assert torch.equal(pool.view(BF16).cpu(), expected)
