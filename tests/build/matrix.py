"""The binaries that CI compiles for each GPU target.

Builds are most of CI's time, so the entries cover each kind of layout, format, scale and kernel
once, and not their products. The two AMD chips share the entries between them. They differ in the
matrix instruction and in their 8-bit floats: gfx942 converts fnuz itself, and gfx950 the others.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from jitkv import AttentionLayer, LatentLayer
from jitkv.ops.recording import sources_of
from jitkv.prebuild import config
from jitkv.prebuild.calls import Engine
from tests.attention.batches import BF16, DS_MLA, E4M3, E5M2, FNUZ, FP16, FP32, INT4, NVFP4, Model
from tests.attention.test_layouts import SCALES_BETWEEN, SHUFFLED, X_PACKED
from tests.attention.test_models import HEAD, PAGE, TENSOR, TOKEN, mla
from tests.attention.test_sparse import sparse_call
from tests.oracle import moved

SM90, GFX942, GFX950 = ("sm_90",), ("gfx942",), ("gfx950",)
INT8, BY_TOKEN = torch.int8, (TOKEN, TOKEN)
llama = functools.partial(Model, 32, 8, 128)


@dataclass(frozen=True)
class Entry:
    archs: tuple[str, ...]
    calls: Callable[[], object]
    kernels: tuple[str, ...]  # of each, the first that the calls launch


def _meta(*shape, dtype=BF16):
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
    cache = _meta(8, 64, 656, dtype=u8), "fp8_ds_mla", _meta(1, dtype=FP32)
    ops.concat_and_cache_mla_rope_fused(slots, *rows, _meta(9, 64), False, slots, *cache)


def _engine(layout, dtype, cache, scales, layer=None, norms_heads=False):
    model = config.Model((layer or AttentionLayer(8, 128),), norms_heads=norms_heads)
    return Engine(model, dtype, cache, 16, layout, scales).calls


def _on_meta(op, *call):
    args, options = moved(call, "meta")
    getattr(torch.ops.jitkv, op)(*args, **options)


def _attend(model, queries=None, op="attend", **options):
    return lambda: _on_meta(*model.call([99], queries and [queries], op, **options))


def _sparse(model):
    return lambda: _on_meta(*sparse_call(model, 2, 20))


def _with_prefixes():
    op, args, options = moved(llama().call([99, 99], op="attend"), "meta")
    _on_meta(op, args, options | {"prefixes": torch.ops.jitkv.find_prefixes(*args[3:], 16)})


def _entry(archs, calls, kernels):
    return Entry(archs, calls, tuple(kernels.split()))


def _decode(archs, model, kernel="decode", **options):
    return _entry(archs, _attend(model, **options), kernel)


def _prefill(archs, model, **options):
    return _entry(archs, _attend(model, 70, **options), "prefill")


ENTRIES = {
    "plain rows": _entry(
        SM90 + GFX950,
        _engine("BNHD", BF16, BF16, TENSOR),
        "write rotary_write gather compute_slots copy_pages",
    ),
    "unaligned": _entry(SM90 + GFX942, _unaligned_write, "write"),
    "addresses": _entry(SM90 + GFX950, _batched_copy, "batched_copy"),
    "e4m3 by page": _entry(
        SM90 + GFX950,
        _engine("BHN(2D)", BF16, E4M3, PAGE, AttentionLayer(4, 192, value_size=128)),
        "write_page_scaled",
    ),
    "fnuz, x-packed": _entry(
        SM90 + GFX942,
        _engine(X_PACKED, FP16, FNUZ, HEAD, AttentionLayer(1, 256), norms_heads=True),
        "rotary_write",
    ),
    "e5m2 by token, shuffled": _entry(
        SM90 + GFX950, _engine(SHUFFLED, FP32, E5M2, TOKEN, AttentionLayer(2, 64)), "write"
    ),
    "latent, 656 bytes": _entry(
        SM90 + GFX942, _engine("BN(2D)", BF16, DS_MLA, TENSOR, LatentLayer()), "write gather"
    ),
    "int8 and int4": _entry(
        SM90 + GFX942, _engine("BHN(2D)", BF16, "int8,int4", TOKEN), "write gather"
    ),
    "nvfp4": _entry(SM90 + GFX950, _engine("B2HND", BF16, NVFP4, TOKEN), "write"),
    "drop-ins": _entry(SM90 + GFX942, _indexer_and_fused_mla, "write rotary_write"),
    "decode": _decode(SM90 + GFX942 + GFX950, llama()),
    "decode, drafts, e4m3": _decode(
        SM90 + GFX950, llama(cache=E4M3, scales=BY_TOKEN), queries=4, op="decode"
    ),
    "decode, x-packed, 256": _decode(SM90 + GFX950, Model(4, 1, 256, dtype=FP16, layout=X_PACKED)),
    "decode, shuffled": _decode(
        SM90 + GFX942, llama(layout=SHUFFLED, page_size=64, cache=FNUZ, scales=(TENSOR, HEAD))
    ),
    "decode, scales between, 80": _decode(
        GFX942, Model(6, 2, 80, page_size=24, cache=INT8, scales=BY_TOKEN, layout=SCALES_BETWEEN)
    ),
    "decode, invariant": _decode(SM90 + GFX942, llama(), invariant=True),
    "decode, int4": _decode(SM90 + GFX942, llama(cache=INT4)),
    "decode, e4m3 and nvfp4": _decode(
        SM90 + GFX950, llama(cache=(E4M3, NVFP4), scales=(TENSOR, None))
    ),
    "decode, plain": _decode(SM90 + GFX942, Model(dtype=FP32, cache=(INT4, NVFP4)), "decode_plain"),
    "mla": _decode(SM90 + GFX950, mla(16)),
    "mla, invariant": _decode(SM90, mla(16), invariant=True),
    "mla, 128 heads": _decode(GFX950, mla(128)),
    "mla, wide": _decode(SM90, mla(128), "decode_wide"),
    "mla, sparse": _entry(GFX942, _sparse(mla(32, cache=DS_MLA)), "decode"),
    "mla, sparse and wide": _entry(SM90, _sparse(mla(64, cache=DS_MLA)), "decode_wide"),
    "prefill": _prefill(SM90 + GFX950, llama()),
    "prefill, 64, invariant": _prefill(SM90 + GFX942, Model(), invariant=True),
    "prefill, 256": _prefill(SM90 + GFX942, Model(8, 4, 256, dtype=FP16)),
    "prefill, e4m3": _prefill(
        SM90 + GFX950, Model(4, 4, 192, 128, cache=E4M3, scales=(TOKEN, PAGE))
    ),
    "prefill, x-packed": _prefill(SM90 + GFX942, llama(layout=X_PACKED)),
    "prefill, int4 and nvfp4": _prefill(GFX950, llama(cache=(INT4, NVFP4))),
    "prefixes": _entry(SM90 + GFX942, _with_prefixes, "find_prefixes decode prefill"),
}
BUILDS = [(arch, name) for name, entry in ENTRIES.items() for arch in entry.archs]


@functools.cache
def sources(name, target):
    """Fails if the entry's calls do not launch a kernel that it names."""
    entry = ENTRIES[name]
    first = {source.name: source for source in reversed(sources_of(entry.calls, target))}
    for kernel in entry.kernels:
        assert kernel in first, f"{name} does not launch {kernel}"
    return [first[kernel] for kernel in entry.kernels]
