"""write: K and V into their slots, as they are, cast, or divided by given scales."""

import math

from torch import Tensor

from ...build import settings
from ...build.params import Params
from ...build.program import Int
from ..arguments.caches import CacheArguments, refuse_four_bit
from ..arguments.kv import KvOperand, Scaling, both_params, resolve_operands, token_lanes
from ..arguments.views import check_writable, widest_access
from ..planning import CacheDtype, Call, Dynamic, Operand, Overlaps, Written
from ..registry import op, plans
from .slots import slot_params

STAGES_TOKENS = Overlaps(staged=("slots", "key", "value"))
_BLOCK_THREADS = 256
# Of a thread, in a 4-bit write: an nvfp4 block, and enough that an int4 row's shuffles are few.
_FOUR_BIT_DIMS = 16


@op(STAGES_TOKENS)
def write(
    key: Tensor,
    value: Tensor | None,
    key_cache: Written[Tensor],
    value_cache: Written[Tensor] | None,
    slots: Tensor,
    layout: str = "BNHD",
    layer: Dynamic = 0,
    cache_dtype: CacheDtype = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    pad_slot: int = -1,
) -> None:
    """Writes row i of `key` and `value` to slot `slots[i]`, divided by any scales.

    Args:
        key, value: fp32, fp16 or bf16 [tokens, heads, head size]. `value` may be None.
        slots: int32 or int64 [tokens], each `page * page_size + offset`. A negative slot, or
            `pad_slot`, is skipped.
        key_cache, value_cache: the pages, with the axes that `layout` names and any strides.
            `value_cache` is None if `key_cache` holds V too.
        layout, layer: the caches' axes, and the index along an `L` axis.
        cache_dtype: what a uint8 cache holds.
        key_scale, value_scale: fp32, for an 8-bit cache: one element, [heads], [pages, 1, heads]
            or [pages, page_size, heads].
    """


@plans(write)
def plan_write(
    call: Call,
    key: Operand,
    value: Operand | None,
    slots: Operand,
    cache: CacheArguments,
    pad_slot: Int = -1,
) -> None:
    call.run_on_device_of(key)
    refuse_four_bit(call, cache, "`write_quantized` takes this one")
    operands = resolve_operands(call, key, value, cache)
    check_writable(call, cache.key_cache, cache.value_cache)
    launch_write(call, operands, slot_params(call, slots, pad_slot, operands))


def launch_write(call: Call, operands: list[KvOperand], slots: Params) -> None:
    if slots["tokens"] == 0:
        return
    params = {**slots, "heads": call.specialise(operands[0].cache.heads)}
    if call.target.is_gpu:
        params |= _thread_params(call, operands)
        params["releases_early"] = call.at_run_time(settings.dependent_launch())
    else:
        params |= both_params([kv.params(call, 1) for kv in operands])
    call.launch("write", params)


def _thread_params(call: Call, operands: list[KvOperand]) -> Params:
    tokens = token_lanes(operands)
    lanes = row_lanes(call, operands, tokens)
    return {
        "token_lanes": tokens,
        "lanes": call.specialise(lanes),
        **both_params([writer_params(call, kv, lanes, tokens) for kv in operands]),
    }


def _vector(call: Call, kv: KvOperand) -> int:
    return math.gcd(_FOUR_BIT_DIMS, kv.cache.head_dim) if kv.is_four_bit else kv.vector(call)


def row_lanes(call: Call, operands: list[KvOperand], tokens: int = 1) -> int:
    """How many threads share a row, where neighbouring threads take `tokens` tokens."""
    if any(kv.is_four_bit for kv in operands):
        lanes = -(-max(kv.cache.head_dim for kv in operands) // _FOUR_BIT_DIMS)
    else:
        lanes = max(kv.cache.head_dim // _vector(call, kv) for kv in operands)
    if all(kv.scaling is not Scaling.PER_TOKEN for kv in operands):
        return lanes
    # A row's threads find its largest value together: a power of two of them, in one block.
    sharing_a_row = call.target.warp_size if tokens == 1 else _BLOCK_THREADS // tokens
    return min(1 << (lanes - 1).bit_length(), sharing_a_row)


def writer_params(call: Call, kv: KvOperand, lanes: int, tokens: int = 1) -> Params:
    """For templates/write/operand_writer.gpu.h: each of `lanes` threads takes `steps` vectors."""
    cache, itemsize, vector = kv.cache, kv.cache.dtype.itemsize, _vector(call, kv)
    run, alignment = cache.token.run(itemsize), cache.alignment(along=cache.token)
    sharing = {Scaling.PER_TOKEN: lanes, Scaling.PER_BLOCK: cache.scale_block // vector}
    return {
        **kv.params(call, vector),
        "steps": -(-cache.head_dim // (vector * lanes)),
        "scale_lanes": sharing.get(kv.scaling, 0),
        "transposes": 1 < vector <= tokens
        and widest_access(vector, run, alignment, itemsize) == vector,
    }
