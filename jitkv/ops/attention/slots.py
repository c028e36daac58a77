"""compute_slots: where the tokens that requests append go."""

import torch

from ...build.params import Pointer
from ...build.program import Int
from ..caches import MAX_PAGE_SIZE
from ..call import Call
from ..operand import Operand
from ..registry import TABLE, op
from ..views import check_writable, index_params
from .requests import request_params


def compute_slots(
    page_table: torch.Tensor,
    starts: torch.Tensor,
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    page_size: int,
    page_scale: int = 1,
    page_offset: int = 0,
    positions: torch.Tensor | None = None,
) -> None:
    """Fills `slots`, and `positions` if given, for the tokens that each request appends.

    Request r appends rows `starts[r]:starts[r + 1]`, and `seq_lens[r]` is its length after that.
    A table entry e means page `e * page_scale + page_offset`. Rows of no request get slot -1 and
    position 0.
    """
    torch.ops.jitkv.compute_slots(
        page_table, starts, seq_lens, slots, page_size, page_scale, page_offset, positions
    )


@op(
    "compute_slots(Tensor page_table, Tensor starts, Tensor seq_lens, Tensor(a!) slots, "
    f"int page_size, {TABLE}, Tensor(b!)? positions=None) -> ()"
)
def plan_compute_slots(
    call: Call,
    page_table: Operand,
    starts: Operand,
    seq_lens: Operand,
    slots: Operand,
    page_size: Int,
    page_scale: Int,
    page_offset: Int,
    positions: Operand | None,
) -> None:
    call.run_on_device_of(page_table, starts, seq_lens, slots, positions)
    if page_size < 1 or page_size > MAX_PAGE_SIZE:
        raise call.error("page_size", f"a number from 1 to {MAX_PAGE_SIZE}", page_size)
    listed = index_params(call, slots)
    rows = slots.shape[0]
    params = {
        **request_params(call, page_table, seq_lens, starts, page_size, page_scale, page_offset),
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
