"""The cache writes of vLLM, AITER and xLLM, with their owners' arguments."""

from dataclasses import replace

import torch

from ...formats import TILED_ROWS, dtype_name
from ..call import Call
from ..operand import Operand
from ..overlaps import Overlaps
from ..registry import op
from .quantized import plan_write_quantized
from .write import plan_write

_TENSORS = "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache"
_GIVEN_SCALES = (
    "Tensor slot_mapping, str kv_cache_dtype, Tensor? k_scale=None, Tensor? v_scale=None"
)
_COMPUTED_SCALES = (
    "Tensor(c!) k_dequant_scales, Tensor(d!) v_dequant_scales, Tensor slot_mapping, "
    "bool asm_layout=False"
)
_STAGES_TOKENS = Overlaps(staged=("slot_mapping", "key", "value"))
_UNSCALED = ("auto", "float16", "bfloat16")
_FP8_NAMES: dict[torch.dtype, tuple[str, ...]] = {
    torch.uint8: ("fp8", "fp8_e4m3", "fp8_e5m2"),
    torch.float8_e4m3fn: ("fp8", "fp8_e4m3"),
    torch.float8_e4m3fnuz: ("fp8", "fp8_e4m3"),
    torch.float8_e5m2: ("fp8_e5m2",),
}


@op(
    f"reshape_and_cache({_TENSORS}, {_GIVEN_SCALES}, "
    "bool asm_layout=False, bool interleaved_v=False) -> ()",
    overlaps=_STAGES_TOKENS,
)
def plan_reshape_and_cache(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    slots: Operand,
    kv_cache_dtype: str,
    key_scale: Operand | None,
    value_scale: Operand | None,
    asm_layout: bool,
    interleaved_v: bool,
) -> None:
    value_cache, layout = _packed(call, key_cache, value_cache, asm_layout or interleaved_v)
    held = _held_dtype(call, key_cache, kv_cache_dtype)
    scales = (key_scale, value_scale) if held else (None, None)
    plan_write(call, key, value, key_cache, value_cache, slots, layout, 0, held, *scales)


@op(f"reshape_and_cache_flash({_TENSORS}, {_GIVEN_SCALES}) -> ()", overlaps=_STAGES_TOKENS)
def plan_reshape_and_cache_flash(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    slots: Operand,
    kv_cache_dtype: str,
    key_scale: Operand | None,
    value_scale: Operand | None,
) -> None:
    held = _held_dtype(call, key_cache, kv_cache_dtype)
    scales = (_flat(key_scale), _flat(value_scale)) if held else (None, None)
    plan_write(call, key, value, key_cache, value_cache, slots, "BNHD", 0, held, *scales)


@op(
    "reshape_paged_cache(Tensor slot_ids, Tensor keys, Tensor values, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache) -> ()",
    overlaps=Overlaps(staged=("slot_ids", "keys", "values")),
)
def plan_reshape_paged_cache(
    call: Call,
    slots: Operand,
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
) -> None:
    plan_write(call, key, value, key_cache, value_cache, slots, "BNHD")


@op(
    "concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor? scale=None, bool skip_scale=False) -> ()",
    overlaps=Overlaps(staged=("slot_mapping", "kv_c", "k_pe")),
)
def plan_concat_and_cache_mla(
    call: Call,
    latent: Operand,
    rotary: Operand,
    cache: Operand,
    slots: Operand,
    kv_cache_dtype: str,
    scale: Operand | None,
    skip_scale: bool,
) -> None:
    held = TILED_ROWS if kv_cache_dtype == TILED_ROWS else _held_dtype(call, cache, kv_cache_dtype)
    if skip_scale or held in (None, TILED_ROWS):
        scale = None
    rotary_scale = None if rotary.shape[-1:] == (0,) else scale
    plan_write(call, latent, rotary, cache, None, slots, "BN(2D)", 0, held, scale, rotary_scale)


@op(
    f"reshape_and_cache_with_pertoken_quant({_TENSORS}, {_COMPUTED_SCALES}) -> ()",
    overlaps=_STAGES_TOKENS,
)
def plan_pertoken_quant(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    key_scale: Operand,
    value_scale: Operand,
    slots: Operand,
    asm_layout: bool,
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

    plan_write_quantized(
        call, key, value, key_cache, value_cache, by_token(key_scale), by_token(value_scale), slots,
        layout, 0, _own_dtype(call, key_cache),
    )  # fmt: skip


@op(
    f"reshape_and_cache_with_block_quant({_TENSORS}, {_COMPUTED_SCALES}) -> ()",
    overlaps=_STAGES_TOKENS,
)
def plan_block_quant(
    call: Call,
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    key_scale: Operand,
    value_scale: Operand,
    slots: Operand,
    asm_layout: bool,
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
    plan_write_quantized(
        call, key, value, key_cache, value_cache, by_page(key_scale), by_page(value_scale), slots,
        layout, 0, _own_dtype(call, key_cache), batch=(length, key_gap, value_gap),
    )  # fmt: skip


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
