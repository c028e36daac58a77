"""The cache writes of vLLM, AITER and xLLM, with their owners' arguments."""

from dataclasses import replace

import torch

from ...build.program import Int
from ...formats import FORMATS, dtype_name
from ..arguments.caches import CacheArguments
from ..planning import Call, Operand, Overlaps, Written
from ..registry import drop_in
from ..writes.quantized import plan_write_quantized
from ..writes.rotary import plan_rotary_write
from ..writes.write import plan_write

_STAGES_TOKENS = Overlaps(staged=("slot_mapping", "key", "value"))
_UNSCALED = ("auto", "float16", "bfloat16")
_FP8_NAMES: dict[torch.dtype, tuple[str, ...]] = {
    torch.uint8: ("fp8", "fp8_e4m3", "fp8_e5m2"),
    torch.float8_e4m3fn: ("fp8", "fp8_e4m3"),
    torch.float8_e4m3fnuz: ("fp8", "fp8_e4m3"),
    torch.float8_e5m2: ("fp8_e5m2",),
}


@drop_in(_STAGES_TOKENS)
def reshape_and_cache(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Written[Operand],
    value_cache: Written[Operand],
    slot_mapping: Operand,
    kv_cache_dtype: str,
    k_scale: Operand | None = None,
    v_scale: Operand | None = None,
    asm_layout: bool = False,
    interleaved_v: bool = False,
) -> None:
    value_cache, layout = _packed(call, key_cache, value_cache, asm_layout or interleaved_v)
    held = held_dtype(call, key_cache, kv_cache_dtype)
    scales = (k_scale, v_scale) if held else (None, None)
    cache = CacheArguments(key_cache, value_cache, layout, 0, held, *scales)
    plan_write(call, key, value, slot_mapping, cache)


@drop_in(_STAGES_TOKENS)
def reshape_and_cache_flash(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Written[Operand],
    value_cache: Written[Operand],
    slot_mapping: Operand,
    kv_cache_dtype: str,
    k_scale: Operand | None = None,
    v_scale: Operand | None = None,
) -> None:
    held = held_dtype(call, key_cache, kv_cache_dtype)
    scales = (_flat(k_scale), _flat(v_scale)) if held else (None, None)
    cache = CacheArguments(key_cache, value_cache, "BNHD", 0, held, *scales)
    plan_write(call, key, value, slot_mapping, cache)


@drop_in(Overlaps(staged=("slot_ids", "keys", "values")))
def reshape_paged_cache(
    call: Call,
    slot_ids: Operand,
    keys: Operand,
    values: Operand,
    key_cache: Written[Operand],
    value_cache: Written[Operand],
) -> None:
    plan_write(call, keys, values, slot_ids, CacheArguments(key_cache, value_cache))


@drop_in(Overlaps(staged=("slot_mapping", "kv_c", "k_pe")))
def concat_and_cache_mla(
    call: Call,
    kv_c: Operand,
    k_pe: Operand,
    kv_cache: Written[Operand],
    slot_mapping: Operand,
    kv_cache_dtype: str,
    scale: Operand | None = None,
    skip_scale: bool = False,
) -> None:
    cache = _latent_cache(call, kv_cache, kv_cache_dtype, None if skip_scale else scale)
    if k_pe.shape[-1:] == (0,):
        cache = replace(cache, value_scale=None)
    plan_write(call, kv_c, k_pe, slot_mapping, cache)


@drop_in(Overlaps(staged=("slot_mapping", "positions", "kv_c")))
def concat_and_cache_mla_rope_fused(
    call: Call,
    positions: Operand,
    q_pe: Written[Operand],
    k_pe: Written[Operand],
    kv_c: Operand,
    cos_sin_cache: Operand,
    is_neox: bool,
    slot_mapping: Operand,
    kv_cache: Written[Operand],
    kv_cache_dtype: str,
    kv_cache_scale: Operand,
) -> None:
    cache = _latent_cache(call, kv_cache, kv_cache_dtype, kv_cache_scale)
    plan_rotary_write(
        call, q_pe, k_pe, kv_c, slot_mapping, positions, cos_sin_cache, cache, pad_slot=-1,
        neox=is_neox, query_norm=None, key_norm=None, eps=0.0, key_out=k_pe, mla=True,
    )  # fmt: skip


@drop_in(_STAGES_TOKENS)
def reshape_and_cache_with_pertoken_quant(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Written[Operand],
    value_cache: Written[Operand],
    k_dequant_scales: Written[Operand],
    v_dequant_scales: Written[Operand],
    slot_mapping: Operand,
    asm_layout: bool = False,
) -> None:
    value_cache, layout = _packed(call, key_cache, value_cache, asm_layout)
    pages, heads, _, page_size, _ = key_cache.shape

    def by_token(scale: Operand) -> Operand:
        if asm_layout:
            if scale.shape != (pages, heads, page_size):
                expected = f"shape [{pages}, {heads}, {page_size}]"
                raise call.error(scale.name, expected, list(scale.shape))
            return scale.permute(0, 2, 1)
        if scale.ndim != 2 or scale.shape[0] != heads or scale.shape[1] < pages * page_size:
            expected = f"shape [{heads}, {pages * page_size} or more]"
            raise call.error(scale.name, expected, list(scale.shape))
        return scale.split_axis(1, pages, page_size).permute(1, 2, 0)

    scales = by_token(k_dequant_scales), by_token(v_dequant_scales)
    cache = CacheArguments(key_cache, value_cache, layout, 0, _own_dtype(call, key_cache), *scales)
    plan_write_quantized(call, key, value, slot_mapping, cache)


@drop_in(_STAGES_TOKENS)
def reshape_and_cache_with_block_quant(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Written[Operand],
    value_cache: Written[Operand],
    k_dequant_scales: Written[Operand],
    v_dequant_scales: Written[Operand],
    slot_mapping: Operand,
    asm_layout: bool = False,
) -> None:
    value_cache, layout = _packed(call, key_cache, value_cache, asm_layout)
    cache = CacheArguments(
        key_cache,
        value_cache,
        layout,
        0,
        _own_dtype(call, key_cache),
        k_dequant_scales,
        v_dequant_scales,
    )
    _plan_block_quant(call, key, value, slot_mapping, cache, key_cache.shape[1], asm_layout)


@drop_in(_STAGES_TOKENS)
def reshape_and_cache_with_block_quant_for_asm_pa(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Written[Operand],
    value_cache: Written[Operand],
    k_dequant_scales: Written[Operand],
    v_dequant_scales: Written[Operand],
    slot_mapping: Operand,
    asm_layout: bool = False,
    ori_block_size: Int = 128,
) -> None:
    """The neighbouring pages that share a scale are written as one page."""
    value_cache, _ = _packed(call, key_cache, value_cache, asm_layout)
    pages, heads, _, page_size, _ = key_cache.shape
    if page_size < 1 or ori_block_size < 1 or ori_block_size % page_size:
        expected = f"a multiple of the page size {page_size}"
        raise call.error("ori_block_size", expected, ori_block_size)
    if value_cache.ndim != 4 + asm_layout or value_cache.shape[0] != pages:
        expected = f"{4 + asm_layout} axes and key_cache's {pages} pages"
        raise call.error(value_cache.name, expected, list(value_cache.shape))
    if asm_layout:
        if value_cache.shape[2] != 1:
            expected = f"pages of x = {value_cache.shape[4]} tokens, with asm_layout"
            raise call.error(value_cache.name, expected, list(value_cache.shape))
        value_cache = value_cache.select(2, 0)
    joined = int(ori_block_size // page_size)
    keys, values = (one.split_axis(0, pages // joined, joined) for one in (key_cache, value_cache))
    cache = CacheArguments(
        keys,
        values,
        "BNHDnd,BNHDn",
        0,
        _own_dtype(call, key_cache),
        k_dequant_scales,
        v_dequant_scales,
    )
    _plan_block_quant(call, key, value, slot_mapping, cache, heads, asm_layout)


def _plan_block_quant(
    call: Call,
    key: Operand,
    value: Operand,
    slots: Operand,
    cache: CacheArguments,
    heads: Int,
    asm_layout: bool,
) -> None:
    """The cache's scales are still as AITER shapes them."""
    pages = cache.key_cache.shape[0]

    def by_page(scale: Operand) -> Operand:
        expected = (pages, heads) if asm_layout else (heads, pages)
        if scale.shape != expected:
            raise call.error(scale.name, f"shape {list(expected)}", list(scale.shape))
        return (scale if asm_layout else scale.permute(1, 0)).unsqueeze(1)

    for rows in (key, value):
        if rows.ndim != 4 or rows.shape[:2] != key.shape[:2]:
            expected = "shape [batch, sequence, heads, width], the first two as key's"
            raise call.error(rows.name, expected, list(rows.shape))
    batch, length = key.shape[:2]
    key_gap, value_gap = (rows.strides[0] - length * rows.strides[1] for rows in (key, value))
    key, value = (rows.select(0, 0).narrow(0, 0, batch * length) for rows in (key, value))
    key_scale, value_scale = (one and by_page(one) for one in (cache.key_scale, cache.value_scale))
    cache = replace(cache, key_scale=key_scale, value_scale=value_scale)
    plan_write_quantized(call, key, value, slots, cache, batch=(length, key_gap, value_gap))


def _latent_cache(
    call: Call, cache: Operand, kv_cache_dtype: str, scale: Operand | None
) -> CacheArguments:
    is_latent = kv_cache_dtype in FORMATS and FORMATS[kv_cache_dtype].is_latent
    held = kv_cache_dtype if is_latent else held_dtype(call, cache, kv_cache_dtype)
    scale = None if is_latent or held is None else scale
    return CacheArguments(cache, None, "BN(2D)", 0, held, scale, scale)


def _packed(
    call: Call, key_cache: Operand, value_cache: Operand, shuffled: bool
) -> tuple[Operand, str]:
    """V, and the layout of K in groups of x dims beside a transposed or shuffled V."""
    if key_cache.ndim != 5:
        expected = "shape [pages, heads, head_size / x, page_size, x]"
        raise call.error("key_cache", expected, list(key_cache.shape))
    if not shuffled:
        return value_cache, "BHDNd,BHDN"
    if value_cache.ndim == 4:
        # Its shape says [pages, heads, width, page_size], but each head's bytes are shuffled.
        x, step = key_cache.shape[4], value_cache.itemsize
        *outer, width, page_size = value_cache.shape
        if x == 0 or page_size % x or value_cache.strides[2:] != (page_size * step, step):
            expected = (
                f"dense last two axes and a page size that is a multiple of {x}, or five axes"
            )
            got = f"shape {list(value_cache.shape)}, byte strides {list(value_cache.strides)}"
            raise call.error("value_cache", expected, got)
        shape = (*outer, page_size // x, width, x)
        strides = (*value_cache.strides[:2], width * x * step, x * step, step)
        value_cache = replace(value_cache, shape=shape, strides=strides)
    return value_cache, "BHDNd,BHNDn"


def held_dtype(call: Call, cache: Operand, kv_cache_dtype: str) -> str | None:
    """The cache_dtype that the owners' string means, or None where it means no scales."""
    fitting = _FP8_NAMES.get(cache.dtype, ())
    if cache.dtype != torch.uint8:
        fitting += _UNSCALED
    if kv_cache_dtype not in fitting:
        expected = f"{' or '.join(fitting)} for a {cache.dtype} cache"
        raise call.error("kv_cache_dtype", expected, repr(kv_cache_dtype))
    if kv_cache_dtype in _UNSCALED:
        return None
    if cache.dtype != torch.uint8:
        return dtype_name(cache.dtype)
    if kv_cache_dtype == "fp8_e5m2":
        return "float8_e5m2"
    call.run_on(cache.device)
    return "float8_e4m3fnuz" if call.target.arch == "gfx942" else "float8_e4m3fn"


def _flat(scale: Operand | None) -> Operand | None:
    """vLLM counts a scale's elements, whatever its shape."""
    return scale and scale.permute(*(axis for axis, size in enumerate(scale.shape) if size != 1))


def _own_dtype(call: Call, cache: Operand) -> str | None:
    return held_dtype(call, cache, "fp8") if cache.dtype == torch.uint8 else None
