"""gather: requests' tokens out of their pages into dense rows, dequantised."""

import math

from torch import Tensor

from ..build import settings
from ..build.params import Params
from ..layout import UINT4
from .arguments.caches import CacheArguments
from .arguments.kv import KvOperand, both_params, resolve_operands, token_lanes
from .arguments.views import TableArguments, check_writable, index_params, table_params
from .planning import CacheDtype, Call, Dynamic, Operand, Written
from .registry import op, plans

_LOADS_IN_FLIGHT = 4
_LANES_PER_LINE = 8  # of 16 bytes each


@op()
def gather(
    key_cache: Tensor,
    value_cache: Tensor | None,
    page_table: Tensor,
    starts: Tensor,
    key_out: Written[Tensor],
    value_out: Written[Tensor] | None,
    layout: str = "BNHD",
    layer: Dynamic = 0,
    cache_dtype: CacheDtype = None,
    page_scale: Dynamic = 1,
    page_offset: Dynamic = 0,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    first: Tensor | None = None,
    key_factor: Tensor | None = None,
    value_factor: Tensor | None = None,
) -> None:
    """Reads tokens `first[r]...` of request r into rows `starts[r]:starts[r + 1]` of the outputs.

    Values are multiplied by their scales. A negative table entry reads as zeros.

    Args:
        key_cache, value_cache: the pages, with the axes that `layout` names and any strides.
            `value_cache` is None if `key_cache` holds V too.
        layout, layer: the caches' axes, and the index along an `L` axis.
        cache_dtype: what a uint8 cache holds, such as "int4", or K's and V's as "int8,int4".
        page_table: int32 or int64 [requests, columns].
        page_scale, page_offset: a table entry e means page `e * page_scale + page_offset`.
        starts: int32 or int64 [requests + 1].
        key_out, value_out: [rows, heads, head size], in fp32, fp16, bf16 or the cache's dtype.
            Rows of no request are left alone.
        key_scale, value_scale: fp32, for an 8-bit cache: one element, [heads], [pages, 1, heads]
            or [pages, page_size, heads]. For a 4-bit cache, what `write_quantized` filled.
        first: int32 or int64 [requests]; by default zeros.
        key_factor, value_factor: fp32 of one element, for nvfp4: as given to `write_quantized`.
    """


@plans(gather)
def plan_gather(
    call: Call,
    starts: Operand,
    key_out: Operand,
    value_out: Operand | None,
    first: Operand | None,
    cache: CacheArguments,
    table: TableArguments,
    may_fill_pages: bool = True,
) -> None:
    call.run_on_device_of(cache.key_cache)
    operands = resolve_operands(call, key_out, value_out, cache, value_name="value_out")
    keys, rows = operands[0].cache, key_out.shape[0]
    for kv in operands:
        check_writable(call, kv.rows)
        if kv.rows.shape[0] != rows:
            raise call.error(kv.rows.name, f"key_out's {rows} rows", kv.rows.shape[0])
    entries = table_params(call, table)
    requests = table.page_table.shape[0]
    params = {
        "rows": call.at_run_time(rows),
        "requests": call.at_run_time(requests),
        "pages": call.at_run_time(keys.pages),
        "page_size": call.specialise(keys.page_size),
        "heads": call.specialise(keys.heads),
        "table": entries,
        "starts": index_params(call, starts, requests + 1),
        "may_fill_pages": may_fill_pages,
        "releases_early": call.at_run_time(settings.dependent_launch()),
        "has_first": call.at_run_time(first is not None),
        "first": index_params(call, first, requests) if first else index_params(call, starts),
    }
    if call.debug and starts.tensor is not None and (starts.tensor.diff() < 0).any():
        raise call.error("starts", "numbers that never fall", starts.tensor.tolist())
    if rows and requests:
        call.launch("gather", {**params, **_thread_params(call, operands)})


def _thread_params(call: Call, operands: list[KvOperand]) -> Params:
    """A thread takes several vectors, because three dependent loads come before the first."""
    if not call.target.is_gpu:
        return both_params([kv.params(call, 1) for kv in operands])
    counts = [kv.cache.head_dim // kv.vector(call) for kv in operands]
    most = _LOADS_IN_FLIGHT // len(operands)
    steps = max(n for n in range(1, most + 1) if n == 1 or max(counts) % (n * _LANES_PER_LINE) == 0)
    lanes = max(counts) // steps
    if is_rotated := any(kv.cache.dtype == UINT4 for kv in operands):
        # A row's threads rotate it back together: a power of two of them, in one warp. A token
        # fills whole warps, because the threads of a token that is not read leave early.
        warp = call.target.warp_size
        lanes = min(1 << (lanes - 1).bit_length(), warp)
        lanes = max(lanes, warp // math.gcd(warp, operands[0].cache.heads))
    per_operand = [
        {**kv.params(call, kv.vector(call)), "steps": -(-count // lanes)}
        for kv, count in zip(operands, counts, strict=True)
    ]
    return {
        "token_lanes": token_lanes(operands),
        "lanes": lanes if is_rotated else call.specialise(lanes),
        **both_params(per_operand),
    }
