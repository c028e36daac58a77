"""rotary_write: Q and K normalised and rotated, and K and V written, in one launch."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...build import settings
from ...build.params import Params
from ...build.program import Float, Int
from ...formats import FLOAT_DTYPES, parse_formats
from ..arguments.caches import MAX_HEADS, CacheArguments, refuse_four_bit
from ..arguments.kv import MAX_HEAD_IN_REGISTERS, KvOperand, both_params, resolve_operands
from ..arguments.scales import ScaleKind
from ..arguments.views import as_rows, check_dtype, check_writable, index_params, rows_params
from ..planning import CacheDtype, Call, Dynamic, Operand, Overlaps, Written
from ..registry import op, plans
from .quantized import check_scale_max, computing
from .slots import check_enough_rows, slot_params
from .write import row_lanes, writer_params


@op(Overlaps(staged=("slots", "positions", "key", "value"), in_place=("key_out", "key")))
def rotary_write(
    query: Written[Tensor],
    key: Tensor,
    value: Tensor | None,
    key_cache: Written[Tensor],
    value_cache: Written[Tensor] | None,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    layout: str = "BNHD",
    layer: Dynamic = 0,
    cache_dtype: CacheDtype = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    pad_slot: int = -1,
    neox: bool = True,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 1e-6,
    key_out: Written[Tensor] | None = None,
    key_scale_out: Written[Tensor] | None = None,
    value_scale_out: Written[Tensor] | None = None,
    scale_max: float | None = None,
    key_factor: Tensor | None = None,
    value_factor: Tensor | None = None,
    mla: bool = False,
) -> None:
    """Normalises and rotates `query` in place, does the same for `key`, and writes K and V.

    Args:
        query: [tokens, query heads, head size], in the dtype of `key`.
        key, value: fp32, fp16 or bf16 [tokens, heads, head size]. `value` may be None.
        slots: int32 or int64 [tokens], each `page * page_size + offset`. A negative slot, or
            `pad_slot`, is skipped.
        positions: int32 or int64 [tokens]. Tokens with skipped slots are rotated too.
        cos_sin: fp32, fp16 or bf16 [positions, rotary_size], cosines then sines.
        key_cache, value_cache: the pages, with the axes that `layout` names and any strides.
            `value_cache` is None if `key_cache` holds V too.
        layout, layer: the caches' axes, and the index along an `L` axis.
        cache_dtype: what a uint8 cache holds.
        key_scale, value_scale: fp32, for an 8-bit cache: one element, [heads], [pages, 1, heads]
            or [pages, page_size, heads].
        neox: pairs dim i with i + rotary_size / 2. Otherwise neighbours pair, as in GPT-J.
        query_norm, key_norm: fp32, fp16 or bf16 [head size] weights of an RMS norm with `eps`.
        key_out: shaped and typed as `key`, which it may be. It receives the rotated keys.
        key_scale_out, value_scale_out: in place of `key_scale` or `value_scale`, receives a scale
            for each token as in `write_quantized`. It is fp32 [pages, page_size, heads], or for
            nvfp4 float8_e4m3fn or uint8 [pages, page_size, heads, head size / 16].
        scale_max, key_factor, value_factor: as for `write_quantized`.
        mla: `query` and `key` are the RoPE parts of an MLA layer and `value` is its latent, which
            comes first in the cache's rows.
    """


@plans(rotary_write)
def plan_rotary_write(
    call: Call,
    query: Operand,
    key: Operand,
    value: Operand | None,
    slots: Operand,
    positions: Operand,
    cos_sin: Operand,
    cache: CacheArguments,
    pad_slot: Int,
    neox: bool,
    query_norm: Operand | None,
    key_norm: Operand | None,
    eps: Float,
    key_out: Operand | None,
    key_scale_out: Operand | None = None,
    value_scale_out: Operand | None = None,
    scale_max: Float | None = None,
    mla: bool = False,
) -> None:
    call.run_on_device_of(query)
    if cache.has_latent_format and not mla:
        expected = "a plain format (this one needs mla=True)"
        raise call.error("cache_dtype", expected, repr(cache.cache_dtype))
    if not 0 <= eps <= torch.finfo(torch.float32).max:
        raise call.error("eps", "a finite number, 0 or more", eps)
    computed = key_scale_out, value_scale_out
    if mla:
        operands = _mla_operands(call, key, value, cache, key_scale_out or value_scale_out)
    else:
        operands = _operands(call, key, value, cache, computed, scale_max)
    check_scale_max(
        call, scale_max, [kv for kv, out in zip(operands, computed, strict=False) if out]
    )
    check_writable(call, cache.key_cache, cache.value_cache, query, key_out, *computed)
    listed = slot_params(call, slots, pad_slot, operands)
    heads, width = operands[0].cache.heads, operands[0].cache.head_dim
    query = as_rows(call, query, _query_heads(call, query), width)
    key_out = key_out and as_rows(call, key_out, heads, width)
    check_dtype(call, query, FLOAT_DTYPES)
    for rows in filter(None, [query, key_out, *(kv.rows for kv in operands)]):
        check_dtype(call, rows, [query.dtype])
        check_enough_rows(call, rows, slots)
        if rows.shape[2] > MAX_HEAD_IN_REGISTERS:
            expected = f"a head size of at most {MAX_HEAD_IN_REGISTERS}"
            raise call.error(rows.name, expected, rows.shape[2])
    angles = _angles(call, cos_sin, width)
    pairs = int(angles.shape[2])
    uses_writers = call.target.is_gpu and (mla or any(computed))
    own = operands[:1] if uses_writers else operands  # what the rotating threads load
    vector = math.gcd(pairs, *(kv.vector(call) for kv in own))

    def optional(rows: Operand | None) -> Params:
        return {**rows_params(call, rows or query, vector), "present": rows is not None}

    params = {
        **listed,
        "positions": index_params(call, positions),
        "position_limit": call.at_run_time(cos_sin.shape[0]),
        "heads": call.specialise(heads),
        "query_heads": call.specialise(query.shape[1]),
        "pairs": call.specialise(pairs),
        "neox": neox,
        "eps": eps,
        "query": rows_params(call, query, vector),
        "angles": rows_params(call, angles, vector if neox else -(-vector // 2)),
        "key_out": optional(key_out),
        "query_norm": optional(query_norm and _norm_weight(call, query_norm, width)),
        "key_norm": optional(key_norm and _norm_weight(call, key_norm, width)),
        **both_params([kv.params(call, vector, as_bits=False) for kv in own]),
    }
    if call.target.is_gpu:
        couples = -(-max(kv.cache.head_dim for kv in own) // (2 * vector))
        lanes = min(1 << (couples - 1).bit_length(), call.target.warp_size)
        params |= {"lanes": lanes, "steps": -(-couples // lanes), "uses_writers": uses_writers}
        params["releases_early"] = call.at_run_time(settings.dependent_launch())
        params["stages_keys"] = key_scale_out is not None
        if uses_writers:
            params |= _writers_params(call, operands, int(query.shape[1]), lanes)
    else:
        params["max_width"] = MAX_HEAD_IN_REGISTERS
    check_enough_rows(call, positions, slots)
    if slots.shape[0]:
        call.launch("rotary_write", params)


def _operands(
    call: Call,
    key: Operand,
    value: Operand | None,
    cache: CacheArguments,
    computed: tuple[Operand | None, Operand | None],
    scale_max: Float | None,
) -> list[KvOperand]:
    """K and V, each with a given scale or one to compute."""
    names, given = ("key_scale_out", "value_scale_out"), (cache.key_scale, cache.value_scale)
    formats = parse_formats(cache.cache_dtype) or (None, None)
    for name, out, scale, held, rows in zip(
        names, computed, given, formats, (key, value), strict=True
    ):
        if out and scale:
            raise call.error(scale.name, f"None beside {name}", scale.describe())
        if rows and held and held.bits == 4 and not out:
            raise call.error(name, f"a tensor for the scales of {held.name}", None)
    cache = replace(cache, key_scale=computed[0] or given[0], value_scale=computed[1] or given[1])
    operands = resolve_operands(call, key, value, cache)
    for index, (kv, out) in enumerate(zip(operands, computed, strict=False)):
        if out is None:
            continue
        if not kv.is_four_bit and kv.scale.kind is not ScaleKind.TOKEN:
            shape = [kv.cache.pages, kv.cache.page_size, kv.cache.heads]
            raise call.error(out.name, f"shape {shape}, a scale per token", list(out.shape))
        operands[index] = computing(call, kv, out, out.name, scale_max)
    return operands


def _mla_operands(
    call: Call, key: Operand, value: Operand | None, cache: CacheArguments, computed: Operand | None
) -> list[KvOperand]:
    """The RoPE part and the latent."""
    refuse_four_bit(call, cache, "4 bits are for separate K and V")
    if value is None:
        raise call.error("value", "the latent, as mla is set", None)
    if unwanted := cache.value_cache or computed:
        raise call.error(unwanted.name, "None, as mla is set", unwanted.describe())
    swapped = replace(cache, key_scale=cache.value_scale, value_scale=cache.key_scale)
    operands = resolve_operands(call, value, key, swapped)
    if len(operands) == 1:
        raise call.error(key.name, "a RoPE part to rotate", key.describe())
    return operands[::-1]


def _query_heads(call: Call, query: Operand) -> int:
    heads = int(query.shape[1]) if query.ndim == 3 else 1
    if not 1 <= heads <= MAX_HEADS:
        raise call.error("query", f"1 to {MAX_HEADS} heads", heads)
    return heads


def _angles(call: Call, cos_sin: Operand, width: int) -> Operand:
    """As [positions, cosine or sine, pairs]."""
    check_dtype(call, cos_sin, FLOAT_DTYPES)
    if cos_sin.ndim != 2 or cos_sin.shape[1] % 2 or not 2 <= cos_sin.shape[1] <= width:
        expected = f"shape [positions, rotary_size], with an even rotary_size from 2 to {width}"
        raise call.error("cos_sin", expected, list(cos_sin.shape))
    return cos_sin.split_axis(1, 2, cos_sin.shape[1] // 2)


def _norm_weight(call: Call, weight: Operand, width: int) -> Operand:
    check_dtype(call, weight, FLOAT_DTYPES)
    if weight.shape != (width,):
        raise call.error(weight.name, f"shape [{width}]", list(weight.shape))
    return weight.unsqueeze(0).unsqueeze(0)


def _writers_params(call: Call, operands: list[KvOperand], query_heads: int, lanes: int) -> Params:
    """A token gets whole warps for Q and K, and then for V. They count in rows of `lanes`."""
    key, value, warp = operands[0], operands[-1], call.target.warp_size
    value_lanes = row_lanes(call, [value])

    def rows_for(threads: int) -> int:
        return -(-threads // warp) * warp // lanes

    def writer(kv: KvOperand, lanes: int, is_present: bool = True) -> Params:
        return {
            "lanes": lanes,
            "token_lanes": 1,
            "page_size": call.specialise(kv.cache.page_size),
            "operand": {**writer_params(call, kv, lanes), "present": is_present},
        }

    first_value_row = rows_for((query_heads + key.cache.heads) * lanes)
    value_rows = rows_for(value.cache.heads * value_lanes) if value is not key else 0
    return {
        "first_value_row": call.specialise(first_value_row),
        "rows": call.specialise(first_value_row + value_rows),
        "key_writer": writer(key, lanes),
        "value_writer": writer(value, value_lanes, value is not key),
    }
