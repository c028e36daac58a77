"""The checks that every write shares."""

import torch

from ...build.params import Params
from ...build.program import Int
from ..arguments.kv import KvOperand
from ..arguments.views import index_params
from ..planning import Call, Operand


def slot_params(call: Call, slots: Operand, pad_slot: Int, operands: list[KvOperand]) -> Params:
    """The members `tokens`, `page_size` and `slots`."""
    listed = index_params(call, slots)
    tokens, cache = slots.shape[0], operands[0].cache
    for kv in operands:
        check_enough_rows(call, kv.rows, slots)
    if call.debug:
        _check_distinct(call, slots, int(pad_slot))
    limit = call.at_run_time(cache.pages * cache.page_size)
    return {
        "tokens": call.at_run_time(tokens),
        "page_size": call.specialise(cache.page_size),
        "slots": {**listed, "pad": call.at_run_time(pad_slot), "limit": limit},
    }


def check_enough_rows(call: Call, rows: Operand, slots: Operand) -> None:
    if rows.shape[0] < slots.shape[0]:
        raise call.error(rows.name, f"a row for each of {slots.shape[0]} slots", rows.shape[0])


def written_slots(slots: Operand, pad_slot: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For debug checks: the rows that are written, and their slots."""
    assert slots.tensor is not None
    listed = slots.tensor.cpu().long()
    rows = ((listed >= 0) & (listed != pad_slot)).nonzero().flatten()
    return rows, listed[rows]


def _check_distinct(call: Call, slots: Operand, pad_slot: int) -> None:
    values, counts = written_slots(slots, pad_slot)[1].unique(return_counts=True)
    if (counts > 1).any():
        raise call.error(slots.name, "distinct slots", f"slot {values[counts > 1][0]} twice")
