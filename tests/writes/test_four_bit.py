"""write_quantized, gather and copy_pages with the 4-bit formats, and with pairs of formats."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from jitkv import reference
from jitkv.formats import parse_formats
from jitkv.layout import parse
from tests.conftest import needs_gpu, using
from tests.oracle import (
    assert_matches_reference,
    assert_same_storages,
    marked,
    moved,
    randn,
    run_both,
)
from tests.writes.layouts import cache_shape, layouts, mixed_slots, strided

BF16, FP16, FP32, U8 = torch.bfloat16, torch.float16, torch.float32, torch.uint8
PAGES, HEADS = 8, 2
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def cache_of(formats, widths=(128, 128), layout="BNHD", make=marked, split=4):
    """The keywords that write_quantized and gather share."""
    held, axes = parse_formats(formats), parse(layout)
    page_size, heads = (16 if "N" in axes[0] else 1), (HEADS if "H" in axes[0] else 1)
    sizes = [one.row_size(width) for one, width in zip(held, widths, strict=True)]
    if "(2D)" in axes[0]:
        sizes = [sum(sizes) // 2]
    caches = [
        make(*cache_shape(one, PAGES, page_size, heads, size, split), dtype=U8)
        for one, size in zip((axes[0], axes[-1]), sizes[: 2 - ("2" in axes[0])], strict=False)
    ]
    cache = dict(zip(("key_cache", "value_cache"), [*caches, None], strict=False))
    layers = [3] if "L" in axes[0] else []
    for name, one, width in zip(("key_scale", "value_scale"), held, widths, strict=True):
        shape, dtype = one.token_scale(width)
        cache[name] = make(*layers, PAGES, page_size, heads, *shape, dtype=dtype)
    return cache | {"layout": layout, "layer": len(layers), "cache_dtype": formats}


def hard_rows(tokens, heads, width, dtype):
    """Finite rows of every size, led by those that the formats promise to get right."""
    info = torch.finfo(dtype)
    sizes = torch.logspace(-30, 30, tokens) if dtype != FP16 else torch.logspace(-6, 3, tokens)
    rows = torch.randn(tokens, heads, width)
    rows[::2] *= sizes[::2, None, None]
    rows[0], rows[1], rows[2], rows[3] = 0, 1.7, -0.3, info.max
    rows[4] = rows[4].sign() * info.max
    rows[5] = rows[5].sign() * info.tiny / 8
    rows[6] = 0
    rows[6, :, 0], rows[6, 0, -1] = -5, -1e-4  # all of its rotation lies far from zero
    rows[7] = (rows[7] * 8).round() / 4  # ties
    rows[7, :, ::16] = 6
    return rows.to(dtype)


def write_and_gather(backend, cache, widths=(128, 128), dtype=BF16, make=marked):
    """Both ops against their references. Returns the keys that went in and those that came out."""
    scale = cache["key_scale"][1] if cache["layer"] else cache["key_scale"]
    page_size, heads = scale.shape[1:3]
    tokens = min(45, PAGES * page_size + 2)
    rows = [
        make(tokens, heads, n, dtype=dtype).copy_(hard_rows(tokens, heads, n, dtype))
        for n in widths
    ]
    slots = mixed_slots(PAGES, page_size, tokens)
    got, expected = run_both(backend, "write_quantized", *rows, slots=slots, **cache)
    assert_same_storages(got, expected)

    # All pages, one that is missing, and rows of no request.
    table, count = torch.tensor([[*range(PAGES), -1]]), (PAGES + 1) * page_size
    outs = {
        n: make(count + 3, heads, w, dtype=dtype)
        for n, w in zip(("key_out", "value_out"), widths, strict=True)
    }
    indices = {"page_table": table, "starts": torch.tensor([1, count + 1])}
    read = {name: got[1][name] for name in cache}
    got, expected = run_both(backend, "gather", **read, **indices, **outs)
    assert_same_storages(got, expected)
    kept = slots >= 0
    return rows[0][kept], got[1]["key_out"][slots[kept] + 1]


def factors(formats):
    named = zip(("key_factor", "value_factor"), parse_formats(formats), strict=True)
    return {name: torch.tensor([0.37]) for name, held in named if held.name == "nvfp4"}


@pytest.mark.parametrize(
    ("formats", "widths", "layout", "dtype"),
    [
        ("int4,nvfp4", (128, 128), "BL2HND", BF16),
        ("int4,nvfp4", (96, 48), "BHN(2D)", BF16),
        slow("int4", (128, 128), "BNHD", BF16),
        slow("int4", (64, 256), "BNHD", FP16),
        slow("int4", (72, 6), "BNHD", FP32),
        slow("int4", (2, 1536), "BNHD", BF16),
        slow("int4", (128, 128), "BHDNd,BHDN", BF16),
        slow("nvfp4", (128, 128), "BNHD", BF16),
        slow("nvfp4", (80, 256), "BHND", FP16),
        slow("nvfp4", (16, 64), "BHDNd,BHNDn", FP32),
        slow("int8,int4", (128, 128), "BNHD", BF16),
        slow("int8,int4", (192, 128), "BNH(2D)", FP16),
        slow("float8_e4m3fn,nvfp4", (72, 64), "BNHD", BF16),
        slow("int8,float8_e4m3fn", (64, 64), "B2NHD", BF16),
    ],
    ids=str,
)
def test_the_bytes_are_the_references(addressing_backend, formats, widths, layout, dtype):
    cache = cache_of(formats, widths, layout) | (factors(formats) if widths[0] != 128 else {})
    write_and_gather(addressing_backend, cache, widths, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["gfx950", "sm_90"])
def test_the_other_simulated_chips(chip, request):
    with using(chip, request.config) as backend:
        write_and_gather(backend, cache_of("int4,nvfp4", layout="BL2HND"))


@pytest.mark.slow
@settings(max_examples=6)
@given(data=st.data())
def test_any_layout_strides_and_offsets(addressing_backend, data):
    make = functools.partial(strided, data.draw)
    cache = cache_of("nvfp4,int4", (32, 32), data.draw(layouts()), make)
    with addressing_backend.sharing_binaries():
        write_and_gather(addressing_backend, cache, (32, 32), make=make)


@pytest.mark.parametrize(("widths", "layout"), [((128, 128), "BL2HND"), ((96, 48), "BHN(2D)")])
def test_a_value_that_is_not_finite_spoils_only_its_own_row(addressing_backend, widths, layout):
    cache = cache_of("int4,nvfp4", widths, layout)
    cache |= factors("int4,nvfp4") if widths[0] != 128 else {}
    rows, slots = [randn(8, HEADS, width) for width in widths], torch.arange(8)
    clean, _ = run_both(addressing_backend, "write_quantized", *rows, slots=slots, **cache)
    for x in rows:
        x[1, 0, 40], x[3, 0, 0], x[5, 0, -1] = torch.nan, torch.inf, -torch.inf
        x[6, 0, :2], x[7, 0] = torch.inf, -torch.nan
    got, expected = run_both(addressing_backend, "write_quantized", *rows, slots=slots, **cache)
    assert_same_storages(got, expected)

    def read(arguments):
        outs = [marked(8, HEADS, width) for width in widths]
        indices = torch.zeros(1, 1, dtype=torch.int64), torch.tensor([0, 8])
        named = dict(
            zip(("page_table", "starts", "key_out", "value_out"), (*indices, *outs), strict=True)
        )
        done = run_both(
            addressing_backend, "gather", **named, **{n: arguments[1][n] for n in cache}
        )[0][1]
        return done["key_out"], done["value_out"]

    is_bad = ~rows[0].isfinite().all(-1)
    (keys, values), (clean_keys, clean_values) = read(got), read(clean)
    assert keys[is_bad].isnan().all() and values.isfinite().all()
    assert keys[~is_bad].equal(clean_keys[~is_bad]) and values[~is_bad].equal(clean_values[~is_bad])


@pytest.mark.parametrize("factor", [0.0, -1.0, torch.nan])
def test_a_bad_factor_leaves_nan_and_not_zeros(addressing_backend, factor):
    cache = cache_of("int4,nvfp4", layout="BL2HND") | {"value_factor": torch.tensor(factor)}
    rows, slots = [randn(1, HEADS, 128) for _ in "kv"], torch.tensor([0])
    got, expected = run_both(addressing_backend, "write_quantized", *rows, slots=slots, **cache)
    assert_same_storages(got, expected)
    assert got[1]["value_scale"][1, 0, 0].float().isnan().all()


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("width", [64, 96, 128])
def test_what_int4_gives_back(dtype, width):
    """Of the reference, whose bytes the kernels have."""
    rows = hard_rows(64, HEADS, width, dtype)
    back = reference.unpack_int4(*reference.pack_int4(rows), dtype).double()
    rows = rows.double()
    assert back.isfinite().all() and not back[0].any()
    assert (back[1:4] == back[1:4, :, :1]).all()
    torch.testing.assert_close(back[1:4], rows[1:4], rtol=2**-7, atol=0)
    torch.testing.assert_close(back[6], rows[6], rtol=0, atol=5 * 2**-8)
    errors = (back - rows).norm(dim=-1) / rows.norm(dim=-1)
    assert errors[4].max() < 0.15 and errors[8:].max() < 0.16 and errors[8:].mean() < 0.11


def test_the_bytes_of_known_rows():
    # H x / 4 is (2.5, -0.5, -1, 0). The step 3.5 / 15 is 0x3E6F, and the zero 1 / step 0x4449.
    codes, word = reference.pack_int4(torch.tensor([1.0, 2, 3, 4]))
    assert codes.tolist() == [0x2F, 0x40] and word.view(torch.int32) == 0x3E6F4449

    # Twice each midpoint of E2M1, whose ties go to the even code.
    row = torch.tensor([12, 0.5, 1.5, 2.5, 3.5, 5, 7, 10, -12, -0.5, -0.0, 0, 1, -3, 8, torch.nan])
    codes, scales = reference.pack_nvfp4(row)
    assert codes.tolist() == [0x07, 0x22, 0x44, 0x66, 0x8F, 0x08, 0xB1, 0x06]
    assert scales.float().tolist() == [2]
    assert reference.pack_nvfp4(row * 3, torch.tensor(3.0))[0].equal(codes)
    back = reference.unpack_nvfp4(codes, scales)
    assert back.tolist() == [12, 0, 2, 2, 4, 4, 8, 8, -12, 0, 0, 0, 1, -3, 8, 0]


@needs_gpu
@pytest.mark.parametrize("factor", [1.0, 0.25])
def test_nvfp4_is_flashinfers(factor):
    flashinfer = pytest.importorskip("flashinfer")
    ours = moved(cache_of("nvfp4"), "cuda")
    theirs = moved(ours, "cuda")
    key, value = (
        (randn(2, 128, HEADS, 128) * torch.logspace(-3, 4, 128)[:, None, None]).bfloat16().cuda()
    )
    slots, given = torch.randperm(128).cuda(), torch.tensor([factor]).cuda()
    jitkv.write_quantized(key, value, slots=slots, key_factor=given, value_factor=given, **ours)
    caches, scales = (
        (theirs[f"key_{part}"], theirs[f"value_{part}"]) for part in ("cache", "scale")
    )
    flashinfer.page.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
        key, value, slots, caches, scales, given, given, "NHD"
    )
    assert_same_storages(ours, theirs)


def test_copy_pages_moves_codes_and_scales_between_layouts(addressing_backend):
    def pools(cache):
        return [cache[name] for name in ("key_cache", "value_cache", "key_scale", "value_scale")]

    source, target = cache_of("int4,nvfp4"), cache_of("int4,nvfp4", layout="BHND")
    rows = randn(2, 16, HEADS, 128)
    reference.write_quantized(*rows, slots=torch.arange(16), **source)
    pairs = torch.tensor([0]), torch.tensor([5])
    src, dst = ([x[..., None] if x.dim() == 3 else x for x in pools(c)] for c in (source, target))
    layouts = ["BNHD"], ["BHND", "BHND", "BNHD", "BNHD"]
    copied = assert_matches_reference(addressing_backend, "copy_pages", src, dst, *pairs, *layouts)[
        1
    ]
    reference.write_quantized(*rows, slots=torch.arange(80, 96), **target)
    assert_same_storages(copied, pools(target))


BAD = [
    ({"cache_dtype": "int3"}, 'cache_dtype: expected one of .*int4, nvfp4, or a pair.*"int8,int4"'),
    ({"cache_dtype": "int4,int4,int4"}, "cache_dtype: expected one of"),
    ({"cache_dtype": "fp8_ds_mla,int4"}, "cache_dtype: expected one of"),
    ({"key": randn(5, 2, 127)}, "a head size that is a multiple of 2 for int4, got 127"),
    (
        {"key": randn(5, 2, 64)},
        "key_cache: expected rows of 32 bytes, for int4 heads of 64, got 64",
    ),
    ({"key": marked(5, 2, 128, dtype=U8)}, "key: expected float32 or float16 or bfloat16"),
    ({"key_cache": marked(8, 16, 2, 64)}, "key_cache: expected uint8"),
    (
        {"value": randn(5, 2, 72), "value_cache": marked(8, 16, 2, 36, dtype=U8)},
        "value_cache: expected a head size that is a multiple of 16 for nvfp4, got 72",
    ),
    ({"key_scale": torch.ones(8, 1, 2)}, r"key_scale: expected shape \[8, 16, 2\] for int4"),
    ({"key_scale": marked(8, 16, 2)}, "key_scale: expected float32"),
    ({"value_scale": torch.ones(8, 16, 2)}, r"value_scale: expected shape \[8, 16, 2, 8\] for nv"),
    ({"value_scale": None}, r"value_scale: expected shape \[8, 16, 2, 8\].*got None"),
    ({"value_scale": torch.ones(8, 16, 2, 8)}, "value_scale: expected float8_e4m3fn or uint8"),
    ({"value_scale": marked(2, 8, 16, 2, 8, dtype=U8), "layer": 2}, "layer: expected one of"),
    ({"layer": 1}, "layer: expected 0"),
    ({"key_factor": torch.ones(1)}, "key_factor: expected None, as only nvfp4"),
    ({"value_factor": torch.ones(2)}, "value_factor: expected one element"),
    ({"value_factor": marked(1)}, "value_factor: expected float32"),
    ({"scale_max": 7.0}, "scale_max: expected None, as no 8-bit scale"),
    ({"value": None, "value_cache": None}, "cache_dtype: expected one format, as there is no V"),
    (
        cache_of("int4", layout="B2NHD") | {"cache_dtype": "int8,int4"},
        r"key_cache: expected a layout with \(2D\), or two tensors, for int8 beside int4",
    ),
    (
        cache_of("int4", (4098, 128)) | {"key": randn(5, 2, 4098)},
        "key: expected a head size of at most 4096",
    ),
]


@pytest.mark.parametrize(("changes", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input(changes, message):
    rows = {"key": randn(5, 2, 128), "value": randn(5, 2, 128), "slots": torch.arange(5)}
    arguments = cache_of("int4,nvfp4") | rows | changes
    before = moved(arguments, "cpu")
    with pytest.raises(ValueError, match=f"jitkv.write_quantized: .*{message}"):
        jitkv.write_quantized(**arguments)
    assert_same_storages(arguments, before)


def test_the_ops_that_take_no_four_bit_rows_say_so():
    cache, slots = cache_of("int4"), torch.arange(5)
    with pytest.raises(ValueError, match="`write_quantized` takes this one"):
        jitkv.write(*randn(2, 5, 2, 128), slots=slots, **cache)
    with pytest.raises(ValueError, match="4 bits are for separate K and V"):
        jitkv.decode_mla(
            randn(5, 2, 128), marked(8, 16, 64, dtype=U8), slots[:, None], slots, 1.0, 64,
            cache_dtype="int4",
        )  # fmt: skip
