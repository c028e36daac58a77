"""Attention over the 4-bit formats, and over K and V in different formats."""

import pytest
import torch

import jitkv
from jitkv import reference
from tests.attention import test_attend
from tests.attention.batches import BF16, E4M3, FP16, FP32, INT4, NVFP4, Model, check, run
from tests.attention.test_models import LENGTHS, TENSOR, TOKEN, check_model

INT8 = torch.int8
# As in test_models.py, a name that starts with "ragged" gets several queries.
MODELS = {
    "ragged, nvfp4 and int4, 96 wide": Model(
        4, 2, 48, 96, cache=(NVFP4, INT4), scales=(TENSOR, None), layout="BHN(2D)"
    ),
    "int4 and nvfp4": Model(4, 1, 128, cache=(INT4, NVFP4), scales=(None, TENSOR), layout="B2HND"),
    "int4": Model(32, 8, 128, cache=INT4),
    "ragged int4": Model(32, 8, 128, cache=INT4),
    "int4, 64 wide": Model(9, 3, 64, cache=INT4, dtype=FP16),
    "int4, 256 wide": Model(4, 1, 256, cache=INT4),
    "int4, 1,024 wide": Model(2, 1, 64, 1024, cache=INT4),
    "int4, 6 wide, fp32": Model(2, 1, 6, cache=INT4, dtype=FP32, page_size=5),
    "int4, x-packed": Model(4, 2, 192, 64, cache=INT4, layout="BHDNd,BHDN"),
    "int8 and int4": Model(32, 8, 128, cache=(INT8, INT4), scales=(TOKEN, None)),
    "ragged int8 and int4": Model(32, 8, 128, cache=(INT8, INT4), scales=(TOKEN, None)),
    "e4m3 and nvfp4": Model(cache=(E4M3, NVFP4), scales=(TENSOR, None)),
    "bf16 and int4, packed": Model(cache=(BF16, INT4), layout="BHN(2D)"),
    "nvfp4": Model(32, 8, 128, cache=NVFP4),
    "ragged nvfp4": Model(32, 8, 128, cache=NVFP4, scales=(TENSOR, TENSOR)),
}
QUICK = list(MODELS)[:2]
OTHER_KINDS = ["int4, 256 wide", "int4, 6 wide, fp32", "ragged int8 and int4"]


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_KINDS)]
)
def test_model(addressing_backend, name):
    check_model(addressing_backend, name, MODELS[name], LENGTHS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4 and nvfp4", "ragged int8 and int4"])
def test_model_on_the_simulated_sm_90(sm_90, name):
    check_model(sm_90, name, MODELS[name], [5, 0, 603, 16, 1, 100])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4, 64 wide", "int4 and nvfp4"])
def test_prefill_on_a_simulated_amd_chip(gfx942, name):
    test_attend.check_model(gfx942, MODELS[name], [70, 0, 333, 77], [70, 0, 20, 1])


@pytest.mark.parametrize("name", MODELS)
def test_model_with_long_requests(gpu, name):
    check_model(gpu, name, MODELS[name], [5, 0, 1203, 16, 1, 700])


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("ragged")])
def test_prefill(gpu, name):
    test_attend.check_model(gpu, MODELS[name], [70, 0, 333, 77, 900], [70, 0, 20, 1, 5])


@pytest.mark.parametrize("queries", [1, 2, 40])
def test_a_lone_request_goes_to_the_prefill_kernel_whatever_its_size(gpu, queries):
    check(gpu, *MODELS["int4"].call([300], [queries], "attend"))


def test_a_large_batch(gpu):
    check(gpu, *MODELS["int4"].call([1500, *torch.randint(90, (70,)).tolist()]))


def check_extreme_rows(backend, model, op="decode"):
    """Each request has one key, so its result is that token's value."""
    op, args, options = model.call([1] * 4, [1] * 4, op)
    largest, shape = (
        torch.finfo(model.dtype).max,
        (model.kv_heads, model.value_width or model.width),
    )
    value = torch.tensor([0, 1.5, -largest, largest])[:, None, None].repeat(1, *shape)
    value[3] *= torch.randn(shape).sign()
    names = ("layout", "cache_dtype", "key_scale", "value_scale", "key_factor")
    slots, where = args[3][:, 0] * model.page_size, {name: options[name] for name in names}
    key = torch.randn(4, model.kv_heads, model.width)
    reference.write_quantized(key, value, *args[1:3], slots=slots, **where)
    out = run(backend, op, args, options)[0][:, :: model.heads // model.kv_heads].double()
    torch.testing.assert_close(out[:3], value[:3].double(), rtol=2**-7, atol=0)
    assert (out[3] - value[3]).norm() < 0.15 * value[3].double().norm()


def test_rows_that_are_constant_zero_or_near_the_largest_value(addressing_backend):
    check_extreme_rows(addressing_backend, MODELS["ragged, nvfp4 and int4, 96 wide"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "dtype", "op"),
    [
        ("gfx942", BF16, "decode"),
        ("gfx942", FP16, "attend"),
        ("sm_90", BF16, "decode"),
        ("sm_90", BF16, "attend"),
        ("sm_90", FP16, "attend"),
    ],
    ids=str,
)
def test_such_rows_on_the_tensor_cores(request, chip, dtype, op):
    check_extreme_rows(request.getfixturevalue(chip), Model(9, 3, 64, cache=INT4, dtype=dtype), op)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_scale": None}, r"key_scale: expected shape \[\d+, 16, 8\] for int4"),
        ({"value_scale": torch.ones(1)}, "value_scale: expected shape"),
        ({"cache_dtype": None}, "cache_dtype: expected the name"),
        ({"key_factor": torch.ones(1)}, "key_factor: expected None"),
    ],
    ids=str,
)
def test_bad_input(changes, message):
    _, args, options = MODELS["int4"].call([5])
    with pytest.raises(ValueError, match=message):
        jitkv.decode(*args, **options | changes)
