"""compute_slots: where the tokens that requests append go."""

import torch
from torch import Tensor

from ...build.params import Pointer
from ...build.program import Int
from ..arguments.caches import MAX_PAGE_SIZE
from ..arguments.views import TableArguments, check_writable, index_params
from ..planning import Call, Dynamic, Operand, Written
from ..registry import op, plans
from .requests import request_params


@op()
def compute_slots(
    page_table: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    slots: Written[Tensor],
    page_size: int,
    page_scale: Dynamic = 1,
    page_offset: Dynamic = 0,
    positions: Written[Tensor] | None = None,
) -> None:
    """Fills `slots`, and `positions` if given, for the tokens that each request appends.

    Args:
        page_table: int32 or int64 [requests, columns].
        page_scale, page_offset: a table entry e means page `e * page_scale + page_offset`.
        starts: int32 or int64 [requests + 1]. Request r appends rows `starts[r]:starts[r + 1]`.
        seq_lens: int32 or int64 [requests], the lengths with those tokens.
        slots, positions: int32 or int64 [rows]. Rows of no request get slot -1 and position 0.
        page_size: the tokens in a page.
    """


@plans(compute_slots)
def plan_compute_slots(
    call: Call,
    starts: Operand,
    seq_lens: Operand,
    slots: Operand,
    page_size: Int,
    positions: Operand | None,
    table: TableArguments,
) -> None:
    call.run_on_device_of(table.page_table)
    if page_size < 1 or page_size > MAX_PAGE_SIZE:
        raise call.error("page_size", f"a number from 1 to {MAX_PAGE_SIZE}", page_size)
    listed = index_params(call, slots)
    rows = slots.shape[0]
    params = {
        **request_params(call, table, seq_lens, starts, page_size),
        "rows": call.at_run_time(rows),
        "page_size": call.at_run_time(page_size),
        # There is no cache to bound the pages, but a slot must fit its type.
        "pages": call.at_run_time(torch.iinfo(slots.dtype).max // page_size),
        "slots": listed,
        "positions": index_params(call, positions, rows)
        if positions
        else {**listed, "address": Pointer(0)},
    }
    check_writable(call, slots, positions)
    if rows != 0:
        call.launch("compute_slots", params)
