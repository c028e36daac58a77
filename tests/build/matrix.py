"""The binaries that CI compiles for each GPU target.

The writes cover every pair of layout and cache dtype. Input dtype, kind of scale and shape rotate
through those pairs, and so do the other kernels.
"""

import functools
from itertools import product

import torch

from jitkv import AttentionLayer, LatentLayer
from jitkv.ops.recording import sources_of
from jitkv.prebuild.calls import SCALE_KINDS, Engine
from jitkv.prebuild.config import Model
from tests.attention import batches
from tests.attention.batches import E4M3, E5M2, FNUZ, FP16
from tests.oracle import moved

INPUTS = (torch.bfloat16, torch.float16, torch.bfloat16, torch.float32, torch.float16)
LAYOUTS = ("BNHD", "BHN(2D)", "BHDNd,BHDN", "BHDNd,BHNDn")
CACHES = (None, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.int8)
LAYERS = (
    AttentionLayer(8, 128, query_heads=32),
    AttentionLayer(1, 256, query_heads=4),
    AttentionLayer(2, 64, query_heads=16),
    AttentionLayer(4, 192, value_size=128, query_heads=64),
)


def _meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _unaligned_write():
    rows, cache = _meta(3, 1, 46), _meta(8, 16, 1, 46)
    torch.ops.jitkv.write(rows, rows, cache, cache.clone(), _meta(3, dtype=torch.int32))


def _batched_copy():
    words = torch.zeros(3, dtype=torch.int64)
    torch.ops.jitkv.batched_copy(words, words, words, torch.device("cpu"))


def _indexer_and_fused_mla():
    ops, slots, u8 = torch.ops.jitkv, _meta(3, dtype=torch.int64), torch.uint8
    ops.indexer_k_quant_and_cache(_meta(3, 128), _meta(8, 64, 132, dtype=u8), slots, 128, "ue8m0")
    rows = _meta(3, 16, 64), _meta(3, 64), _meta(3, 512)
    cache = _meta(8, 64, 656, dtype=u8), "fp8_ds_mla", _meta(1, dtype=torch.float32)
    ops.concat_and_cache_mla_rope_fused(slots, *rows, _meta(9, 64), False, slots, *cache)


def _entries():
    """Name -> (calls, the kernels to take from them, which variant of each)."""
    entries = {
        "unaligned": (_unaligned_write, ["write"], 0),
        "drop-ins": (_indexer_and_fused_mla, ["write", "rotary_write"], 0),
        "addresses": (_batched_copy, ["batched_copy"], 0),
    }
    for (i, layout), (j, cache) in product(enumerate(LAYOUTS), enumerate(CACHES)):
        dtype, scales = INPUTS[(i + j) % 5], SCALE_KINDS[(i + j) % 4]
        model = Model((LAYERS[(3 * i + j) % 4],), norms_heads=j % 2 == 1)
        computed = scales if cache and scales in ("page", "token") else None
        kernels = ["write_page_scaled" if computed == "page" else "write"]
        kernels += ["gather"] * (j % 4 == i) + ["rotary_write"] * (
            (i + j) % 4 == 0 and not computed
        )
        is_tuned = i < 2 and dtype != torch.float32
        kernels += ["decode" if is_tuned else "decode_plain"] * (i < 2 or i == j)
        kernels += ["compute_slots", "copy_pages"] * (i == j == 0)
        engine = Engine(model, dtype, cache or dtype, 16, layout, scales)
        name = f"{layout}-{dtype}-{cache or 'same'}-{scales}".replace("torch.", "")
        entries[name] = (engine.calls, kernels, -i)
    for variant, (cache, heads) in enumerate(
        [(torch.bfloat16, 16), (torch.float8_e4m3fn, 128), ("fp8_ds_mla", 16)]
    ):
        model = Model((LatentLayer(query_heads=heads),))
        engine = Engine(model, torch.bfloat16, cache, 64, "BN(2D)", "tensor")
        kernels = ["write", "decode_wide" if heads > 32 else "decode"]
        kernels += ["gather"] * (cache == "fp8_ds_mla")
        entries[f"latent-{cache}".replace("torch.", "")] = (engine.calls, kernels, variant)
    for cache, layout in (("int4", "BNHD"), ("nvfp4", "B2HND"), ("int8,int4", "BHN(2D)")):
        engine = Engine(Model(LAYERS[:1]), torch.bfloat16, cache, 16, layout, "token")
        entries[cache] = (engine.calls, ["write", "gather", "rotary_write"], 0)
    engine = Engine(Model(LAYERS[2:3]), torch.float32, "int4,nvfp4", 16, "BNHD", "token")
    entries["int4,nvfp4"] = (engine.calls, ["decode_plain"], 0)
    return entries


def _attention(kernel, model):
    def calls():
        op, *call = model.call([20], [2], "attend") if kernel == "prefill" else model.call([20])
        args, keywords = moved(call, "meta")
        getattr(torch.ops.jitkv, op)(*args, **keywords)

    return calls, [kernel], 0


def _amd_entries():
    model, by_token = batches.Model, ("token", "token")
    llama = functools.partial(model, 32, 8, 128)
    prefills = {
        "bfloat16": llama(),
        "256": model(8, 4, 256, dtype=FP16),
        "40": model(71, 1, 40, page_size=7),
        "fnuz": llama(cache=FNUZ, scales=("tensor", "head")),
        "e4m3": model(4, 4, 192, 128, cache=E4M3, scales=("token", "page")),
        "e5m2": model(cache=E5M2, page_size=1, scales=by_token),
    }
    both = {
        "x-packed": llama(layout=LAYOUTS[2]),
        "shuffled": llama(layout=LAYOUTS[3], page_size=64, cache=FNUZ, scales=by_token),
        "inline-scales": llama(cache=torch.int8, scales=by_token, layout="BNHD,BNHD"),
    }
    mla = functools.partial(model, kv_heads=1, width=576, value_width=512, layout="BND")
    decodes = {
        "mla-128": mla(128, page_size=64),
        "mla-32": mla(32, page_size=1),
        "80": model(6, 2, 80, page_size=24),
    }
    return {
        f"{kernel}-{name}": _attention(kernel, one)
        for kernel, models in (("prefill", prefills | both), ("decode", decodes | both))
        for name, one in models.items()
    }


ENTRIES, AMD_ENTRIES = _entries(), _amd_entries()
# Each kernel once or twice, for the targets that only have to build.
FEW = ("BNHD-bfloat16-same-tensor", "BHN(2D)-bfloat16-float8_e4m3fn-page", "latent-fp8_ds_mla")


@functools.cache
def sources(name, target):
    """Fails if the entry's calls do not launch a kernel that it names."""
    calls, kernels, variant = (ENTRIES | AMD_ENTRIES)[name]
    recorded, chosen = sources_of(calls, target), []
    for kernel in kernels:
        if kernel == "decode_wide" and target.arch != "sm_90":
            kernel = "decode"
        if kernel == "decode_plain" and target.platform == "hip" and "-float32-" not in name:
            kernel = "decode"
        variants = [source for source in recorded if source.name == kernel]
        assert variants, f"{name} does not launch {kernel}"
        chosen.append(variants[variant % len(variants)])
    if "decode_plain" not in kernels and {"decode", "decode_wide"} & set(kernels):
        assert "decode_plain" not in {source.name for source in recorded}, f"{name} falls back"
    return chosen
