import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from jitkv.formats import LARGEST
from tests.oracle import assert_matches_reference, marked, moved, randn
from tests.writes.layouts import layouts, make_caches, mixed_slots, strided

FP8 = torch.float8_e4m3fn
KINDS = {"per token": 16, "per page": 1}


def arguments(count, kind, dtype=FP8, layout="BNHD", width=128):
    """Everything of write_quantized before the slots."""
    caches, _, _ = make_caches(layout, dtype, width=width, split=16)
    scales = [torch.full((8, KINDS[kind], 2), 1e-3) for _ in "kv"]
    return *randn(2, count, 2, width), *caches, *scales


@pytest.mark.parametrize(
    "shape", [(), (1,), (2,), (8, 1, 2), (8, 16, 2), (3, 8, 1, 2), (3, 8, 16, 2)]
)
def test_given_scales_of_every_kind(addressing_backend, shape):
    (pool, _), _, _ = make_caches("BL2HND", FP8)
    key_scale, value_scale = (torch.rand(*shape, 2) + 0.01).unbind(-1)
    assert_matches_reference(
        addressing_backend, "write", *randn(2, 40, 2, 64), pool, None, mixed_slots(8, 16, 40),
        "BL2HND", 2, key_scale=key_scale, value_scale=value_scale,
    )  # fmt: skip


@pytest.mark.parametrize("layout", ["BHDNd,BHDN", "BHDNd,BHNDn"])
def test_given_scales_in_packed_layouts(addressing_backend, layout):
    assert_matches_reference(
        addressing_backend, "write", *arguments(70, "per page", layout=layout)[:4],
        mixed_slots(8, 16, 70), layout, key_scale=torch.tensor(0.3), value_scale=torch.rand(2),
    )  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_every_format(addressing_backend, kind, dtype):
    key, *others = arguments(40, kind, dtype)
    key[0], key[1, 0, 5], key[2, 1, 9] = 0, torch.inf, -torch.inf
    slots = mixed_slots(8, 16, 40)
    assert_matches_reference(addressing_backend, "write_quantized", key, *others, slots)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("layout", "width"),
    [("BHN(2D)", 80), ("BNHD", 576), ("BNHD", 45), ("BHDNd,BHDN", 128), ("BHDNd,BHNDn", 512)],
)
def test_layouts_and_widths(addressing_backend, kind, layout, width):
    assert_matches_reference(
        addressing_backend, "write_quantized", *arguments(70, kind, FP8, layout, width),
        mixed_slots(8, 16, 70), layout, scale_max=224.0,
    )  # fmt: skip


@settings(max_examples=12)
@given(data=st.data())
def test_any_layout_strides_and_offsets(addressing_backend, data):
    make, layout = functools.partial(strided, data.draw), data.draw(layouts())
    caches, page_size, heads = make_caches(layout, FP8, 9, 8, 2, 24, 4, make)
    shape = (9, data.draw(st.sampled_from([1, page_size])), heads)
    scales = [make(*shape, dtype=torch.float32) for _ in "kv"]
    key, value = (make(20, heads, 24, dtype=torch.bfloat16).normal_() for _ in "kv")
    with addressing_backend.sharing_binaries():
        assert_matches_reference(
            addressing_backend, "write_quantized", key, value, *caches, *scales,
            mixed_slots(9, page_size, 20), layout, int("L" in layout),
        )  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("index", [40, 127, 300, 511])
def test_amax_spans_the_wave(backend, kind, index):
    key, *others = arguments(1, kind, width=512)
    key.fill_(1)[0, 0, index] = 100
    key[0, 0, 3] = torch.nan
    args = moved((key, *others, torch.tensor([16])), backend.device)
    jitkv.write_quantized(*args)
    assert torch.equal(args[4][1, 0].cpu(), torch.tensor([100.0, 1.0]) / 448)


def test_scales_inside_the_pages(addressing_backend):
    pool = marked(8, 16, 2, 2, 132, dtype=torch.uint8)
    caches, scales = (
        pool[..., :128].unbind(3),
        pool[..., 128:].view(torch.float32)[..., 0].unbind(3),
    )
    assert_matches_reference(
        addressing_backend, "write_quantized", *randn(2, 20, 2, 128), *caches, *scales,
        mixed_slots(8, 16, 20), cache_dtype="float8_e4m3fn",
    )  # fmt: skip


def test_k_and_v_may_differ_in_kind(addressing_backend):
    args = [*arguments(20, "per token")[:5], torch.ones(8, 1, 2), mixed_slots(8, 16, 20)]
    assert_matches_reference(addressing_backend, "write_quantized", *args)


@pytest.mark.parametrize("kind", KINDS)
def test_the_padding_slot_keeps_its_scales(addressing_backend, kind):
    args = arguments(3, kind)
    after = assert_matches_reference(
        addressing_backend, "write_quantized", *args, torch.tensor([21, 0, 0]), pad_slot=0
    )
    assert torch.equal(after[4][0], args[4][0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_slot_past_the_end(addressing_backend, kind):
    args = moved((*arguments(1, kind), torch.tensor([128])), addressing_backend.device)
    with addressing_backend.faulting("jitkv.write_quantized: slot 128 "):
        jitkv.write_quantized(*args)
    assert (args[4] == 1e-3).all()


@pytest.mark.parametrize("chunks", [[1] * 16, [3, 6, 7], [16]])
@pytest.mark.parametrize("layout", ["BNHD", "BHDNd,BHDN"])
def test_a_page_fills_and_is_reused(addressing_backend, chunks, layout):
    _, _, *state = arguments(0, "per page", layout=layout)
    for size in (100.0, 0.1):  # the second use must forget the first one's scale
        key = randn(16, 2, 128) * size * torch.rand(16, 1, 1).bfloat16()
        for part, slots in zip(key.split(chunks), torch.arange(32, 48).split(chunks), strict=True):
            state = assert_matches_reference(
                addressing_backend, "write_quantized", part, part, *state, slots, layout
            )[2:6]
        assert torch.equal(state[2][2, 0], key.abs().amax((0, 2)).float() / 448)
        out, table, starts = torch.empty(2, 16, 2, 128), torch.tensor([[2]]), torch.tensor([0, 16])
        jitkv.reference.gather(
            *state[:2], table, starts, *out, layout, key_scale=state[2], value_scale=state[3]
        )
        assert (out[0] - key).norm() < 0.1 * key.float().norm()


def test_long_pages_and_many_runs(addressing_backend):
    caches = [marked(40, 200, 4, 8, dtype=FP8) for _ in "kv"]
    lengths = torch.randint(1, 150, (40,)).tolist()
    slots = torch.cat([page * 200 + page + torch.arange(n) for page, n in enumerate(lengths)])
    assert_matches_reference(
        addressing_backend, "write_quantized", *randn(2, len(slots), 4, 8), *caches,
        *torch.rand(2, 40, 1, 4) / 50, slots,
    )  # fmt: skip


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32], ids=str)
def test_deepseek_rows(backend, source):
    rows = randn(20, 576, dtype=source) * torch.logspace(-6, 4, 20, dtype=source)[:, None]
    rows[3, 128:256] = 0
    cache, slots = marked(8, 16, 656, dtype=torch.uint8), torch.arange(20)
    tiled = {"cache_dtype": "fp8_ds_mla"}
    split = assert_matches_reference(
        backend, "write", *rows.split(512, 1), cache, None, slots, "BN(2D)", **tiled
    )[2]
    whole = assert_matches_reference(
        backend, "write", rows, None, cache, None, slots, "BND", **tiled
    )
    assert torch.equal(split, whole[2])
    assert split[0, 3, 516:520].view(torch.float32).item() == 2.0**-13
    table, starts, out = torch.tensor([[0, 1]]), torch.tensor([0, 20]), torch.zeros_like(rows)
    out = assert_matches_reference(
        backend, "gather", split, None, table, starts, out, None, "BND", **tiled
    )[4]
    assert torch.equal(out[:, 512:], rows[:, 512:].bfloat16().to(source))
    assert (out - rows).float().norm() < 0.05 * rows.float().norm()
