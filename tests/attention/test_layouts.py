"""AMD's layouts, and rows with a scale between them, run on the tensor cores."""

import pytest
import torch

from jitkv.ops.registry import plan_for
from tests import simulator
from tests.attention import test_attend, test_models
from tests.attention.batches import E4M3, E5M2, FNUZ, FP16, Model, check, moved_to_meta, run
from tests.attention.test_models import HEAD, PAGE, TENSOR, TOKEN

X_PACKED, SHUFFLED, SCALES_BETWEEN = "BHDNd,BHDN", "BHDNd,BHNDn", "BNHD,BNHD"
MODELS = {
    "x-packed": Model(8, 2, 128, layout=X_PACKED),
    "x-packed, 192 wide, pages of 32": Model(2, 2, 192, page_size=32, layout=X_PACKED),
    "shuffled, pages of 48": Model(page_size=48, dtype=FP16, layout=SHUFFLED),
    "x-packed, 256 wide, pages of 4": Model(2, 1, 256, page_size=4, dtype=FP16, layout=X_PACKED),
    "x-packed, e4m3, pages of 64": Model(
        8, 2, 128, page_size=64, cache=E4M3, scales=(TENSOR, HEAD), layout=X_PACKED
    ),
    "shuffled, 80 wide, pages of 24": Model(4, 2, 80, page_size=24, layout=SHUFFLED),
    "shuffled, int8 by token": Model(cache=torch.int8, scales=(TOKEN, TOKEN), layout=SHUFFLED),
    "shuffled, e5m2 by page": Model(
        8, 2, 96, page_size=32, cache=E5M2, scales=(PAGE, PAGE), layout=SHUFFLED
    ),
    "scales between": Model(8, 2, 128, cache=E4M3, scales=(TOKEN, TOKEN), layout=SCALES_BETWEEN),
    "bf16, four bytes apart": Model(page_size=5, layout=SCALES_BETWEEN),
}
# One for each way in which AMD's kernels load a tile.
ON_AMD = {
    "x-packed": Model(layout=X_PACKED),
    "shuffled, by token": Model(cache=FNUZ, scales=(TOKEN, TOKEN), page_size=32, layout=SHUFFLED),
    "x-packed, 80 wide, pages of 12": Model(6, 2, 80, page_size=12, dtype=FP16, layout=X_PACKED),
    "scales between, 112 wide": Model(
        4, 2, 112, page_size=3, cache=torch.int8, scales=(TOKEN, TOKEN), layout=SCALES_BETWEEN
    ),
}
QUICK = {("x-packed", "prefill"), ("shuffled, by token", "decode")}
KERNELS = ("decode", "prefill")


def call_for(kernel, model, **options):
    """Lengths and windows end within a lane's four keys, and the keys beside those hold NaN."""
    queries = [5, 0, 140, 1] if kernel == "prefill" else None
    return model.call([5, 0, 203, 130], queries, "attend", **options)


def kernel_for(arch, op, args, options):
    args, options = moved_to_meta(args, options)
    *_, source = plan_for(simulator.target(arch), op, *args, **options).sources()
    return source.name


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", MODELS)
def test_the_tuned_kernels_serve_it(name, arch):
    for kernel in KERNELS:
        assert kernel_for(arch, *call_for(kernel, MODELS[name])) == kernel


@pytest.mark.parametrize(
    ("name", "kernels"), [("x-packed", ["prefill"]), ("scales between", ["decode", "prefill"])]
)
def test_a_mixed_step_over_codes_is_two_launches(name, kernels):
    op, *call = call_for("prefill", MODELS[name])
    args, options = moved_to_meta(*call)
    plan = plan_for(simulator.target("sm_90"), op, *args, **options)
    assert [source.name for source in plan.sources()] == kernels


@pytest.mark.parametrize("name", MODELS)
def test_decode(gpu, name):
    test_models.check_model(gpu, name, MODELS[name], [5, 0, 1203, 16, 1, 700])


@pytest.mark.parametrize("name", MODELS)
def test_prefill(gpu, name):
    test_attend.check_model(
        gpu, MODELS[name], [*test_attend.LENGTHS, 1500], [*test_attend.QUERIES, 33]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x-packed", "shuffled, pages of 48"])
def test_tma_on_the_simulated_sm_90(sm_90, name):
    for options in ({}, {"window": 70, "sink_tokens": 3}):
        check(sm_90, *call_for("prefill", MODELS[name], **options))


def check_tuned(backend, kernel, *call):
    assert kernel_for(backend.name, *call) == kernel
    check(backend, *call)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        pytest.param(name, kernel, marks=[] if (name, kernel) in QUICK else pytest.mark.slow)
        for name in ON_AMD
        for kernel in KERNELS
    ],
)
def test_on_a_simulated_amd_chip(gfx942, name, kernel):
    for options in ({}, {"window": 70, "sink_tokens": 3}):
        check_tuned(gfx942, kernel, *call_for(kernel, ON_AMD[name], **options))


@pytest.mark.slow
def test_amd_reads_dims_in_runs_of_4_bytes(gfx942):
    op, (query, *caches, table, lengths), options = call_for("decode", Model())
    caches = [cache.unflatten(3, (-1, 2)).permute(0, 2, 3, 1, 4).contiguous() for cache in caches]
    options["layout"] = "BHDNd"
    check_tuned(gfx942, "decode", op, [query, *caches, table, lengths], options)


@pytest.mark.parametrize("kernel", KERNELS)
def test_what_amd_cannot_load_4_bytes_at_a_time_goes_to_the_plain_kernel(kernel):
    op, (query, keys, values, *indices), options = call_for(kernel, Model())
    shifted = keys.new_zeros(keys.numel() + 1, device="meta")[1:].view_as(keys)
    transposed = [cache.permute(0, 2, 3, 1).contiguous() for cache in (keys, values)]
    for call in (
        call_for(kernel, Model(page_size=6, layout=X_PACKED)),
        (op, [query, shifted, values, *indices], options),
        (op, [query, *transposed, *indices], options | {"layout": "BHDN"}),
    ):
        assert kernel_for("gfx942", *call) == "decode_plain"


@pytest.mark.slow
def test_amd_does_not_read_a_cache_with_no_pages(gfx942):
    op, (query, keys, values, table, lengths), options = call_for("decode", Model())
    args = [query, keys[:0].clone(), values[:0].clone(), table, lengths]
    with gfx942.faulting("page"):
        out, _ = run(gfx942, op, args, options)
    assert (out == 0).all()
