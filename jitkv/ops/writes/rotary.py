"""rotary_write: Q and K normalised and rotated, and K and V written, in one launch."""

import math

import torch

from ...build.params import Params
from ...build.program import Float, Int
from ...formats import FLOAT_DTYPES, TILED_ROWS, cache_dtype_name
from ..caches import MAX_HEADS
from ..call import Call
from ..operand import Operand
from ..overlaps import Overlaps
from ..registry import CACHE, op
from ..sides import MAX_HEAD_IN_REGISTERS, Side, both_params, resolve_sides
from ..views import as_rows, check_dtype, check_writable, index_params, rows_params
from .slots import check_enough_rows, slot_params


def rotary_write(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor | None,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: torch.dtype | str | None = None,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    pad_slot: int = -1,
    neox: bool = True,
    query_norm: torch.Tensor | None = None,
    key_norm: torch.Tensor | None = None,
    eps: float = 1e-6,
    key_out: torch.Tensor | None = None,
) -> None:
    """Normalises and rotates `query` in place, does the same for `key`, and writes K and V.

    `cos_sin` is [positions, rotary_size], cosines then sines. `neox` pairs dim i with
    i + rotary_size / 2; otherwise neighbours pair, as in GPT-J. `query_norm` and `key_norm` are the
    [head_size] weights of an RMS norm over each head. `key_out`, which may be `key`, receives the
    rotated keys. Tokens with skipped slots are rotated too.
    """
    torch.ops.jitkv.rotary_write(
        query, key, value, key_cache, value_cache, slots, positions, cos_sin, layout, layer,
        cache_dtype_name(cache_dtype), key_scale, value_scale, pad_slot, neox, query_norm, key_norm,
        eps, key_out,
    )  # fmt: skip


@op(
    "rotary_write(Tensor(a!) query, Tensor key, Tensor? value, Tensor(b!) key_cache, "
    f"Tensor(c!)? value_cache, Tensor slots, Tensor positions, Tensor cos_sin, {CACHE}, "
    "Tensor? key_scale=None, Tensor? value_scale=None, int pad_slot=-1, bool neox=True, "
    "Tensor? query_norm=None, Tensor? key_norm=None, float eps=1e-06, "
    "Tensor(d!)? key_out=None) -> ()",
    overlaps=Overlaps(staged=("slots", "positions", "key", "value"), in_place=("key_out", "key")),
)
def plan_rotary_write(
    call: Call,
    query: Operand,
    key: Operand,
    value: Operand | None,
    key_cache: Operand,
    value_cache: Operand | None,
    slots: Operand,
    positions: Operand,
    cos_sin: Operand,
    layout: str,
    layer: Int,
    cache_dtype: str | None,
    key_scale: Operand | None,
    value_scale: Operand | None,
    pad_slot: Int,
    neox: bool,
    query_norm: Operand | None,
    key_norm: Operand | None,
    eps: Float,
    key_out: Operand | None,
) -> None:
    call.run_on_device_of(
        query, key, value, key_cache, value_cache, slots, positions, cos_sin, key_scale,
        value_scale, query_norm, key_norm, key_out,
    )  # fmt: skip
    if cache_dtype == TILED_ROWS:
        raise call.error(
            "cache_dtype", "a plain format (`write` takes this one)", repr(cache_dtype)
        )
    if not 0 <= eps <= torch.finfo(torch.float32).max:
        raise call.error("eps", "a finite number, 0 or more", eps)
    sides = resolve_sides(
        call, key, value, key_cache, value_cache, layout, layer, cache_dtype, key_scale, value_scale
    )
    check_writable(call, key_cache, value_cache, query, key_out)
    listed = slot_params(call, slots, pad_slot, sides)
    heads, width = sides[0].cache.heads, sides[0].cache.width
    query = as_rows(call, query, _query_heads(call, query), width)
    key_out = key_out and as_rows(call, key_out, heads, width)
    check_dtype(call, query, FLOAT_DTYPES)
    for rows in filter(None, [query, key_out, *(side.rows for side in sides)]):
        check_dtype(call, rows, [query.dtype])
        check_enough_rows(call, rows, slots)
        if rows.shape[2] > MAX_HEAD_IN_REGISTERS:
            expected = f"a head size of at most {MAX_HEAD_IN_REGISTERS}"
            raise call.error(rows.name, expected, rows.shape[2])
    angles = _angles(call, cos_sin, width)
    pairs = int(angles.shape[2])
    vector = math.gcd(pairs, *(side.vector(call) for side in sides))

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
        "angles": rows_params(call, angles, vector),
        "key_out": optional(key_out),
        "query_norm": optional(query_norm and _norm_weight(call, query_norm, width)),
        "key_norm": optional(key_norm and _norm_weight(call, key_norm, width)),
        **both_params([side.params(call, vector, as_bits=False) for side in sides]),
        **_thread_params(call, sides, vector),
    }
    check_enough_rows(call, positions, slots)
    if slots.shape[0]:
        call.launch("rotary_write", params)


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


def _thread_params(call: Call, sides: list[Side], vector: int) -> Params:
    if not call.target.is_gpu:
        return {"max_width": MAX_HEAD_IN_REGISTERS}
    couples = -(-max(side.cache.width for side in sides) // (2 * vector))
    lanes = min(1 << (couples - 1).bit_length(), call.target.wave_size)
    return {"lanes": lanes, "steps": -(-couples // lanes)}
