"""Each kind of model, format, scale and layout against the float64 reference."""

import pytest
import torch

from tests import simulator
from tests.attention.batches import DS_MLA, E4M3, E5M2, FNUZ, FP16, FP32, Model, check

LENGTHS = [5, 0, 203, 16, 1, 49]
QUERIES = [2, 0, 11, 1, 3, 8]
TOKEN, PAGE, HEAD, TENSOR = "token", "page", "head", "tensor"


def mla(heads, **options):
    return Model(heads, 1, 576, 512, **{"page_size": 64, "layout": "BND", **options})


# Each costs a build for each back end. A name that starts with "ragged" gets several queries.
EVERYWHERE = {
    "ragged, 80 wide, pages of 24": Model(6, 2, 80, page_size=24, dtype=FP16, layout="BHN(2D)"),
    "e4m3 by token": Model(4, 1, 128, cache=E4M3, scales=(TOKEN, TOKEN), layout="B2HND"),
    "ragged, fnuz, 256 wide": Model(
        2, 2, 256, cache=FNUZ, scales=(PAGE, HEAD), page_size=1, layout="BHD"
    ),
    "mla, 656 bytes": mla(20, cache=DS_MLA),
    "ragged, x-packed": Model(
        10, 2, 48, 46, cache=torch.int8, scales=(TENSOR, PAGE), layout="BHDNd,BHDN"
    ),
}
ON_A_GPU = {
    "llama": Model(32, 8, 128),
    "llama, e4m3": Model(32, 8, 128, cache=E4M3, scales=(TENSOR, TENSOR)),
    "ragged llama": Model(32, 8, 128),
    "ragged llama, e4m3 by token": Model(32, 8, 128, cache=E4M3, scales=(TOKEN, TOKEN)),
    "gemma": Model(4, 1, 256),
    "ragged gemma": Model(4, 1, 256),
    "mha, 96 wide": Model(3, 3, 96, page_size=7),
    "mqa, 71 heads": Model(71, 1, 64, dtype=FP16),
    "e4m3, 80 wide": Model(7, 1, 80, dtype=FP16, cache=E4M3, scales=(HEAD, TOKEN)),
    "e4m3, 96 wide": Model(16, 1, 96, cache=E4M3, scales=(TOKEN, None), page_size=128),
    "e5m2": Model(cache=E5M2, scales=(PAGE, PAGE)),
    "int8": Model(cache=torch.int8, scales=(TOKEN, TOKEN)),
    "192/128": Model(8, 8, 192, 128, layout="BHN(2D)"),
    "512/64": Model(8, 2, 512, 64, cache=E4M3),
    "fp32": Model(dtype=FP32),
    "fp16 query, bf16 cache": Model(dtype=FP16, cache=torch.bfloat16),
    "mla": mla(16),
    "mla, 128 heads": mla(128, dtype=FP16, page_size=1),
    "ragged mla, 20 heads": mla(20, page_size=16),
    "mla, 100 heads": mla(100),
    "mla, 64 heads, e4m3": mla(64, cache=E4M3, scales=(TENSOR,)),
    "ragged mla, 64 heads, 656 bytes": mla(64, cache=DS_MLA),
    "mla, e4m3": mla(32, cache=E4M3, scales=(TENSOR,)),
    "ragged mla, e4m3 by token": mla(16, cache=E4M3, scales=(TOKEN,)),
    "ragged mla, 656 bytes, fp16": mla(16, cache=DS_MLA, dtype=FP16),
    "mla, 256 + 64": Model(16, 1, 320, 256, layout="BND"),
    "mla, 528 bytes": Model(16, 1, 512, 512, cache=DS_MLA, layout="BND"),
}


def check_model(backend, name, model, lengths):
    queries = QUERIES if name.startswith("ragged") else None
    check(backend, *model.call(lengths, queries, page_scale=2, page_offset=1))
    if model.layout != "BND":
        extras = {"sink_tokens": 3, "softcap": 2.0, "sinks": torch.randn(model.heads)}
        check(backend, *model.call(lengths, queries, window=70, **extras))


@pytest.mark.parametrize("name", EVERYWHERE)
def test_model(backend, name):
    check_model(backend, name, EVERYWHERE[name], LENGTHS)


MAIN_SHAPES = ("llama", "e4m3 by token", "mla, 100 heads")
# `--simulate` runs all the models. These few differ most in their code.
OTHER_KINDS = ("ragged, fnuz, 256 wide", "mha, 96 wide", "ragged mla, 64 heads, 656 bytes")


@pytest.mark.parametrize(
    "name", [*MAIN_SHAPES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_KINDS)]
)
def test_model_on_the_simulated_sm_90(sm_90, name):
    check_model(sm_90, name, (EVERYWHERE | ON_A_GPU)[name], [5, 0, 603, 16, 1, 100])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mla, 100 heads", "ragged mla, e4m3 by token"])
def test_latent_model_on_a_simulated_amd_chip(gfx942, name):
    check_model(gfx942, name, ON_A_GPU[name], [5, 0, 603, 16, 1, 100])


@pytest.mark.parametrize("processors", [1, 2, 70])
@pytest.mark.parametrize("name", ["llama", "mla, 100 heads"])
def test_model_on_a_chip_of_another_size(sm_90, name, processors):
    with simulator.chip(processors, seed=processors):
        check(sm_90, *ON_A_GPU[name].call([5, 0, 603, 100]))


@pytest.mark.slow
def test_a_large_batch_on_the_simulated_sm_90(sm_90):
    check(sm_90, *Model(8, 4, 64).call([700, *torch.randint(40, (130,)).tolist()]))


@pytest.mark.parametrize("name", [*EVERYWHERE, *ON_A_GPU])
def test_model_with_long_requests(gpu, name):
    check_model(gpu, name, {**EVERYWHERE, **ON_A_GPU}[name], [5, 0, 4999, 16, 1, 700])


@pytest.mark.parametrize("name", ["llama", "llama, e4m3", "192/128"])
def test_a_large_batch_runs_the_kernel_with_more_head_tiles(gpu, name):
    check(gpu, *ON_A_GPU[name].call([1500, *torch.randint(90, (70,)).tolist()]))


@pytest.mark.parametrize("name", ["mla, 128 heads", "ragged mla, 64 heads, 656 bytes"])
def test_many_latent_heads_over_many_steps_and_pieces(gpu, name):
    """Each block takes several requests, of one step to a dozen."""
    lengths = torch.randint(1, 800, (150,)).tolist()
    queries = [1 + length % 3 for length in lengths] if name.startswith("ragged") else None
    check(gpu, *ON_A_GPU[name].call(lengths, queries))
