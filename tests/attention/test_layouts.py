"""AMD's layouts, and rows with a scale between them, run on the tensor cores."""

import pytest
import torch

from jitkv.build import target
from jitkv.ops.registry import plan_for
from tests.attention import test_attend, test_models
from tests.attention.batches import E4M3, E5M2, FP16, Model, moved_to_meta
from tests.attention.test_models import HEAD, PAGE, TENSOR, TOKEN

X_PACKED, SHUFFLED, SCALES_BETWEEN = "BHDNd,BHDN", "BHDNd,BHNDn", "BNHD,BNHD"
MODELS = {
    "x-packed": Model(8, 2, 128, layout=X_PACKED),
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


@pytest.mark.parametrize("name", MODELS)
def test_the_tuned_kernels_serve_it(name):
    for queries, kernel in ((None, "decode"), ([40], "prefill")):
        op, *call = MODELS[name].call([50], queries, "attend")
        args, options = moved_to_meta(*call)
        (source,) = plan_for(target.named("sm_90"), op, *args, **options).sources()
        assert source.name == kernel


@pytest.mark.parametrize("name", MODELS)
def test_decode(gpu, name):
    test_models.check_model(gpu, name, MODELS[name], [5, 0, 1203, 16, 1, 700])


@pytest.mark.parametrize("name", MODELS)
def test_prefill(gpu, name):
    test_attend.check_model(
        gpu, MODELS[name], [*test_attend.LENGTHS, 1500], [*test_attend.QUERIES, 33]
    )
