"""gather: requests' tokens out of their pages into dense rows, dequantised."""

import torch

from ..build.params import Params
from ..build.program import Int
from ..formats import cache_dtype_name
from .call import Call
from .operand import Operand
from .registry import CACHE, TABLE, op
from .sides import Side, both_params, resolve_sides, token_lanes
from .views import check_writable, index_params, table_params

_LOADS_IN_FLIGHT = 4
_LANES_PER_LINE = 8  # of 16 bytes each


def gather(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    page_table: torch.Tensor,
    starts: torch.Tensor,
    key_out: torch.Tensor,
    value_out: torch.Tensor | None,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: torch.dtype | str | None = None,
    page_scale: int = 1,
    page_offset: int = 0,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    first: torch.Tensor | None = None,
) -> None:
    """Reads tokens `first[r]...` of request r into rows `starts[r]:starts[r + 1]` of the outputs.

    Values are multiplied by their scales. An entry e of `page_table` means page
    `e * page_scale + page_offset`; a negative one reads as zeros. Other rows are left alone.
    """
    torch.ops.jitkv.gather(
        key_cache, value_cache, page_table, starts, key_out, value_out, layout, layer,
        cache_dtype_name(cache_dtype), page_scale, page_offset, key_scale, value_scale, first,
    )  # fmt: skip


@op(
    "gather(Tensor key_cache, Tensor? value_cache, Tensor page_table, Tensor starts, "
    f"Tensor(a!) key_out, Tensor(b!)? value_out, {CACHE}, {TABLE}, Tensor? key_scale=None, "
    "Tensor? value_scale=None, Tensor? first=None) -> ()"
)
def plan_gather(
    call: Call,
    key_cache: Operand,
    value_cache: Operand | None,
    page_table: Operand,
    starts: Operand,
    key_out: Operand,
    value_out: Operand | None,
    layout: str,
    layer: Int,
    cache_dtype: str | None,
    page_scale: Int,
    page_offset: Int,
    key_scale: Operand | None,
    value_scale: Operand | None,
    first: Operand | None,
) -> None:
    call.run_on_device_of(
        key_cache,
        value_cache,
        page_table,
        starts,
        key_out,
        value_out,
        key_scale,
        value_scale,
        first,
    )
    sides = resolve_sides(
        call, key_out, value_out, key_cache, value_cache, layout, layer, cache_dtype,
        key_scale, value_scale, value_name="value_out",
    )  # fmt: skip
    cache, rows = sides[0].cache, key_out.shape[0]
    for side in sides:
        check_writable(call, side.rows)
        if side.rows.shape[0] != rows:
            raise call.error(side.rows.name, f"key_out's {rows} rows", side.rows.shape[0])
    table = table_params(call, page_table, page_scale, page_offset)
    requests = page_table.shape[0]
    params = {
        "rows": call.at_run_time(rows),
        "requests": call.at_run_time(requests),
        "pages": call.at_run_time(cache.pages),
        "page_size": call.specialise(cache.page_size),
        "heads": call.specialise(cache.heads),
        "table": table,
        "starts": index_params(call, starts, requests + 1),
        "has_first": call.at_run_time(first is not None),
        "first": index_params(call, first, requests) if first else index_params(call, starts),
    }
    if call.debug and starts.tensor is not None and (starts.tensor.diff() < 0).any():
        raise call.error("starts", "numbers that never fall", starts.tensor.tolist())
    if rows and requests:
        call.launch("gather", {**params, **_thread_params(call, sides)})


def _thread_params(call: Call, sides: list[Side]) -> Params:
    """A thread takes several vectors, because three dependent loads come before the first."""
    if not call.target.is_gpu:
        return both_params([side.params(call, 1) for side in sides])
    counts = [side.cache.width // side.vector(call) for side in sides]
    most = _LOADS_IN_FLIGHT // len(sides)
    steps = max(n for n in range(1, most + 1) if n == 1 or max(counts) % (n * _LANES_PER_LINE) == 0)
    lanes = max(counts) // steps
    per_side = [
        {**side.params(call, side.vector(call)), "steps": -(-count // lanes)}
        for side, count in zip(sides, counts, strict=True)
    ]
    return {
        "token_lanes": token_lanes(sides),
        "lanes": call.specialise(lanes),
        **both_params(per_side),
    }
