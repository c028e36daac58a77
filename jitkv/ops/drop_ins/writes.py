"""The cache writes of vLLM, AITER and xLLM, with their owners' arguments."""

from dataclasses import replace

import torch

from ...formats import FORMATS, dtype_name
from ..arguments.caches import CacheArguments
from ..planning import Call, Operand, Overlaps, Written
from ..registry import drop_in
from ..writes.quantized import plan_write_quantized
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
    held = _held_dtype(call, key_cache, kv_cache_dtype)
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
    held = _held_dtype(call, key_cache, kv_cache_dtype)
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
    is_latent = kv_cache_dtype in FORMATS and FORMATS[kv_cache_dtype].is_latent
    held = kv_cache_dtype if is_latent else _held_dtype(call, kv_cache, kv_cache_dtype)
    if skip_scale or is_latent or held is None:
        scale = None
    rope_scale = None if k_pe.shape[-1:] == (0,) else scale
    cache = CacheArguments(kv_cache, None, "BN(2D)", 0, held, scale, rope_scale)
    plan_write(call, kv_c, k_pe, slot_mapping, cache)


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
    pages, heads = key_cache.shape[:2]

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
    scales = by_page(k_dequant_scales), by_page(v_dequant_scales)
    cache = CacheArguments(key_cache, value_cache, layout, 0, _own_dtype(call, key_cache), *scales)
    plan_write_quantized(call, key, value, slot_mapping, cache, batch=(length, key_gap, value_gap))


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


def _held_dtype(call: Call, cache: Operand, kv_cache_dtype: str) -> str | None:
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
    return _held_dtype(call, cache, "fp8") if cache.dtype == torch.uint8 else None
