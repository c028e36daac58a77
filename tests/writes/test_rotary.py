import pytest
import torch

import jitkv
from tests.oracle import assert_same_storages, marked, moved, randn, run_both
from tests.writes.layouts import make_caches, mixed_slots
from tests.writes.test_four_bit import cache_of, slow

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def angles(size, dtype=torch.float32):
    theta = torch.arange(50)[:, None] * 1e4 ** -torch.linspace(0, 1, size // 2)
    return torch.cat([theta.cos(), theta.sin()], 1).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "held", "layout", "width", "rotary_size", "neox", "norms"),
    [
        (BF16, BF16, "BNHD", 128, 128, True, ""),
        (BF16, FP8, "BHN(2D)", 128, 64, True, "qk"),
        (torch.float16, torch.int8, "BHDNd,BHDN", 80, 32, False, "k"),
        (torch.float32, torch.float32, "B2HND", 96, 90, False, "q"),
        (torch.float32, BF16, "BNHD", 576, 64, True, "qk"),
    ],
)
def test_against_the_reference(
    addressing_backend, dtype, held, layout, width, rotary_size, neox, norms
):
    caches, _, _ = make_caches(layout, held, width=width)
    qkv, slots = randn(23, 10, width, dtype=dtype), mixed_slots(8, 16, 21)
    query, key, value = qkv.split([6, 2, 2], 1)
    scales = {"key_scale": torch.rand(2) + 0.01} if held.itemsize == 1 else {}
    weights = {"query_norm": randn(width, dtype=dtype), "key_norm": torch.randn(width)}
    (got, _), (expected, _) = run_both(
        addressing_backend, "rotary_write", query, key, value, *caches, slots,
        torch.randint(0, 50, (21,)), angles(rotary_size), layout, neox=neox, key_out=key, **scales,
        **{name: weight for name, weight in weights.items() if name[0] in norms},
    )  # fmt: skip
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(got[:3], expected[:3], rtol=step, atol=2e-5)
    assert torch.equal(got[0][21:], query[21:]) and not torch.equal(got[0][20], query[20])
    # Whatever the rotation's last bit, the cache holds exactly what `write` makes of key_out.
    jitkv.reference.write(got[1], value, *caches, slots, layout, **scales)
    assert_same_storages(got[3:5], tuple(caches))


@pytest.mark.parametrize(
    ("neox", "expected"), [(True, [-3, -4, 1, 2, 5, 6]), (False, [-2, 1, -4, 3, 5, 6])]
)
def test_a_quarter_turn(real_backend, neox, expected):
    row = torch.arange(1.0, 7).view(1, 1, 6)
    args = (
        row.clone(),
        row,
        torch.ones(1, 1, 10),
        torch.zeros(1, 1, 1, 6),
        torch.zeros(1, 1, 1, 10),
    )
    zero, turn = torch.tensor([0]), torch.tensor([[0.0, 0, 1, 1]])
    args = moved((*args, zero, zero, turn), real_backend.device)
    jitkv.rotary_write(*args, neox=neox)
    assert args[0].flatten().tolist() == args[3].flatten().tolist() == expected
    assert torch.equal(args[1].cpu(), row) and (args[4] == 1).all()


@pytest.mark.parametrize(
    ("slot", "position", "words"),
    [(0, 50, "position 50"), (0, -1, "position -1"), (128, 0, "slot 128")],
)
def test_bad_indices(addressing_backend, slot, position, words):
    query, key, value = randn(1, 10, 128).split([6, 2, 2], 1)
    caches = marked(8, 16, 2, 128), marked(8, 16, 2, 128)
    before = (
        query,
        key,
        value,
        *caches,
        torch.tensor([slot]),
        torch.tensor([position]),
        angles(128),
    )
    args = moved(before, addressing_backend.device)
    with addressing_backend.faulting(f"jitkv.rotary_write: {words} "):
        jitkv.rotary_write(*args)
    assert_same_storages(args, before)


def rotated_then(backend, write, rows, tables, cache, **options):
    """The cache must hold exactly what `write` makes of key_out, whatever its last bit."""
    query, key, value = rows
    slots, positions = mixed_slots(8, 16, 21), torch.randint(0, 50, (21,))
    (got, kwargs), (expected, wanted) = run_both(
        backend, "rotary_write", query, key, value, slots=slots, positions=positions,
        cos_sin=tables, key_out=key, **cache, **options,
    )  # fmt: skip
    torch.testing.assert_close(got, expected, rtol=torch.finfo(key.dtype).eps, atol=2e-5)
    assert torch.equal(got[0][21:], query[21:]) and not torch.equal(got[0][20], query[20])
    for result, rotated in ((kwargs, got[1]), (wanted, expected[1])):
        written = moved(cache, "cpu")
        write(rotated, value, slots, {name.removesuffix("_out"): x for name, x in written.items()})
        assert_same_storages({name: result[name] for name in cache}, written)


def computing(cache):
    return {name.replace("_scale", "_scale_out"): value for name, value in cache.items()}


@pytest.mark.parametrize(
    ("formats", "widths", "dtype", "rotary_size", "options"),
    [
        ("int4,int8", (128, 64), BF16, 64, {"scale_max": 100.0}),
        slow("int4", (128, 128), BF16, 128, {}),
        slow("int8,int4", (128, 128), BF16, 128, {"key_norm": torch.linspace(0.1, 1, 128)}),
        slow("int4", (96, 6), torch.float16, 18, {"neox": False}),
        slow("nvfp4", (80, 48), BF16, 32, {"neox": False, "key_factor": torch.tensor(0.3)}),
        slow("float8_e4m3fn", (72, 200), torch.float32, 72, {}),
        slow("int4", (2048, 64), torch.float32, 64, {}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_computed_scales(addressing_backend, formats, widths, dtype, rotary_size, options):
    def write(key, value, slots, cache):
        shared = {name: options[name] for name in options.keys() & {"scale_max", "key_factor"}}
        jitkv.reference.write_quantized(key, value, slots=slots, **cache, **shared)

    query, key = randn(23, 7, widths[0], dtype=dtype).split([5, 2], 1)
    rows = query, key, randn(23, 2, widths[1], dtype=dtype)
    cache = computing(cache_of(formats, widths, "BLHND"))
    rotated_then(addressing_backend, write, rows, angles(rotary_size), cache, **options)


@pytest.mark.slow
@pytest.mark.parametrize("has_value", [True, False])
def test_only_one_operand_computes_its_scales(addressing_backend, has_value):
    """V beside a 16-bit K, or K alone."""
    cache = computing(cache_of("bfloat16,int4" if has_value else "int4"))
    if has_value:
        cache |= {"key_cache": marked(8, 16, 2, 128), "key_scale_out": None}
    else:
        cache |= {"value_cache": None, "value_scale_out": None}

    def write(key, value, slots, cache):
        name = "value" if has_value else "key"
        pools = cache[f"{name}_cache"], None, cache[f"{name}_scale"], None
        jitkv.reference.write_quantized(
            value if has_value else key, None, *pools, slots, cache_dtype="int4"
        )
        if has_value:
            jitkv.reference.write(key, None, cache["key_cache"], None, slots)

    query, key, value = randn(23, 9, 128).split([5, 2, 2], 1)
    rotated_then(
        addressing_backend, write, (query, key, value if has_value else None), angles(128), cache
    )


@pytest.mark.parametrize(
    ("held", "row", "layout", "heads", "neox"),
    [
        ("fp8_ds_mla", 656, "BND", 16, False),
        slow("bfloat16", 1152, "BN(2D)", 128, True),
        slow("float8_e4m3fn", 576, "BN(2D)", 5, False),
    ],
)
def test_mla_rows(addressing_backend, held, row, layout, heads, neox):
    def write(key, value, slots, cache):
        scales = {"key_scale": cache["value_scale"], "value_scale": cache["key_scale"]}
        jitkv.reference.write(value, key, slots=slots, **cache | scales)

    scales = torch.tensor([0.3, 0.02]) if held == "float8_e4m3fn" else (None, None)
    cache = {"key_cache": marked(8, 16, row, dtype=torch.uint8), "value_cache": None}
    cache |= {
        "layout": layout,
        "cache_dtype": held,
        "key_scale": scales[0],
        "value_scale": scales[1],
    }
    latent, key = randn(23, 576).split([512, 64], 1)
    rows = randn(23, heads, 192)[..., 128:], key, latent
    rotated_then(addressing_backend, write, rows, angles(64), cache, neox=neox, mla=True)


@pytest.mark.parametrize(
    ("slot", "position", "words"), [(0, 50, "position 50"), (128, 0, "slot 128")]
)
def test_bad_indices_with_computed_scales(addressing_backend, slot, position, words):
    query, key = randn(1, 7, 128).split([5, 2], 1)
    before = computing(cache_of("int4,int8", (128, 64), "BLHND"))
    before |= {"query": query, "key": key, "key_out": key, "value": randn(1, 2, 64)}
    before |= {"slots": torch.tensor([slot]), "positions": torch.tensor([position])}
    arguments = moved(before | {"cos_sin": angles(64)}, addressing_backend.device)
    with addressing_backend.faulting(f"jitkv.rotary_write: {words} "):
        jitkv.rotary_write(**arguments)
    del arguments["cos_sin"]
    assert_same_storages(arguments, before)


SCALES = torch.ones(8, 16, 2)
MLA = {"mla": True, "layout": "BNH(2D)", "value_cache": None, "cache_dtype": "int8"}
MLA |= {"key_cache": marked(8, 16, 2, 256, dtype=torch.int8), "key_scale_out": None}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_scale": SCALES}, "key_scale: expected None beside key_scale_out"),
        ({"value_scale_out": None, "value_scale": SCALES}, "value_scale_out: expected a tensor"),
        ({"key_scale_out": torch.ones(8, 1, 2)}, "key_scale_out: .*a scale per token"),
        ({"value_scale_out": torch.ones(8, 1, 2)}, "value_scale_out: expected shape"),
        ({"key_scale_out": SCALES[:1].expand(8, 16, 2)}, "key_scale_out: .*distinct"),
        ({"key_scale_out": None, "scale_max": 9.0}, "scale_max: expected None"),
        ({"cache_dtype": "fp8_ds_mla"}, "cache_dtype: .*needs mla=True"),
        ({"mla": True}, "cache_dtype: .*4 bits are for separate K and V"),
        (MLA, "value_scale_out: expected None, as mla is set"),
        (MLA | {"value": None}, "value: expected the latent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(changes, message):
    query, key, value = randn(3, 5, 2, 128)
    arguments = {"query": query, "key": key, "value": value, "cos_sin": angles(128)}
    arguments |= {"slots": torch.arange(5), "positions": torch.arange(5)}
    with pytest.raises(ValueError, match=f"jitkv.rotary_write: {message}"):
        jitkv.rotary_write(**arguments | computing(cache_of("int8,int4")) | changes)
