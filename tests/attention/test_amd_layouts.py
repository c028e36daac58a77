"""The layouts that AMD's tuned kernels read, in decode and in prefill."""

import pytest
import torch

from jitkv.ops.registry import plan_for
from tests import simulator
from tests.attention.batches import E4M3, E5M2, FNUZ, FP16, Model, check, run
from tests.oracle import moved

X_PACKED, SHUFFLED = "BHDNd,BHDN", "BHDNd,BHNDn"
TOKEN, PAGE, HEAD, TENSOR = "token", "page", "head", "tensor"
MODELS = {
    "x-packed": Model(layout=X_PACKED),
    "shuffled, by token": Model(cache=FNUZ, scales=(TOKEN, TOKEN), page_size=32, layout=SHUFFLED),
    "inline scales": Model(cache=E4M3, scales=(TOKEN, TOKEN), has_inline_scales=True),
    "x-packed, 80 wide, pages of 12": Model(6, 2, 80, page_size=12, dtype=FP16, layout=X_PACKED),
    "x-packed, by page": Model(4, 1, 128, cache=E4M3, scales=(PAGE, PAGE), layout=X_PACKED),
    "x-packed, 192/128": Model(2, 2, 192, 128, cache=E5M2, scales=(HEAD, TENSOR), layout=X_PACKED),
    "x-packed, pages of 1": Model(page_size=1, layout=X_PACKED),
    "shuffled, 256 wide": Model(4, 1, 256, page_size=24, layout=SHUFFLED),
    "shuffled, 96 wide": Model(4, 2, 96, cache=torch.int8, scales=(TENSOR, HEAD), layout=SHUFFLED),
    "inline scales, 112 wide": Model(
        4, 2, 112, page_size=3, cache=torch.int8, scales=(TOKEN, TOKEN), has_inline_scales=True
    ),
}
QUICK = {("x-packed", "attend"), ("shuffled, by token", "decode"), ("inline scales", "decode")}


def kernel_for(op, args, options):
    args, options = moved((args, options), "meta")
    return plan_for(simulator.target("gfx942"), op, *args, **options).sources()[0].name


def call_of(model, op, **options):
    """Lengths and windows end within a lane's four keys, and the keys beside those hold NaN."""
    queries = [5, 0, 40, 1] if op == "attend" else None
    return model.call([5, 0, 203, 130], queries, op, **options)


def check_tuned(backend, op, args, options):
    assert kernel_for(op, args, options) == {"attend": "prefill", "decode": "decode"}[op]
    check(backend, op, args, options)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        pytest.param(name, op, marks=[] if (name, op) in QUICK else pytest.mark.slow)
        for name in MODELS
        for op in ("decode", "attend")
    ],
)
def test_layout(gfx942, name, op):
    for options in ({}, {"window": 70, "sink_tokens": 3}):
        check_tuned(gfx942, *call_of(MODELS[name], op, **options))


@pytest.mark.slow
def test_a_prefill_of_transposed_values_that_end_within_a_step(gfx942):
    check_tuned(gfx942, *call_of(Model(4, 2, 40, layout=X_PACKED), "attend"))


@pytest.mark.slow
@pytest.mark.parametrize("op", ["decode", "attend"])
def test_dims_in_runs_of_4_bytes(gfx942, op):
    _, (query, *caches, table, lengths), options = call_of(Model(), op)
    caches = [cache.unflatten(3, (-1, 2)).permute(0, 2, 3, 1, 4).contiguous() for cache in caches]
    check_tuned(gfx942, op, [query, *caches, table, lengths], options | {"layout": "BHDNd"})


@pytest.mark.parametrize("op", ["decode", "attend"])
def test_what_no_load_of_4_bytes_can_read_goes_to_the_plain_kernel(op):
    assert kernel_for(*call_of(Model(page_size=6, layout=X_PACKED), op)) == "decode_plain"
    _, (query, keys, values, *indices), options = call_of(Model(), op)
    shifted = keys.new_zeros(keys.numel() + 1)[1:].view_as(keys)
    assert kernel_for(op, [query, shifted, values, *indices], options) == "decode_plain"
    transposed = [cache.permute(0, 2, 3, 1).contiguous() for cache in (keys, values)]
    options["layout"] = "BHDN"
    assert kernel_for(op, [query, *transposed, *indices], options) == "decode_plain"


@pytest.mark.slow
@pytest.mark.parametrize("op", ["decode", "attend"])
def test_a_cache_with_no_pages_is_not_read(gfx942, op):
    _, (query, keys, values, table, lengths), options = call_of(Model(), op)
    with gfx942.faulting("page"):
        out, _ = run(
            gfx942, op, [query, keys[:0].clone(), values[:0].clone(), table, lengths], options
        )
    assert (out == 0).all()
