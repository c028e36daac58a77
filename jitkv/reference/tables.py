"""The ops that only follow a page table."""

from typing import Any

import torch
from torch import Tensor

import jitkv

from .formats import bits
from .pages import open_cache, require_below, with_heads
from .twins import twin_of


def look_up(
    request: Tensor | int, position: Tensor, page_size: int, arguments: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The page of each position, -1 where it has none, and its offset there."""
    page_table, scale, offset = (arguments[f"page_{name}"] for name in ("table", "scale", "offset"))
    require_below(position, page_table.shape[1] * page_size, "position")
    entry = page_table[request, position // page_size].long()
    return (entry * scale + offset).where(entry >= 0, -1), position % page_size


def _ragged_rows(starts: Tensor) -> tuple[Tensor, Tensor]:
    """The rows from `starts[0]` to `starts[-1]`, and the request that owns each."""
    rows = torch.arange(int(starts[0]), int(starts[-1]), device=starts.device)
    return rows, torch.repeat_interleave(starts.long().diff())


@twin_of(jitkv.gather)
def gather(
    starts: Tensor, key_out: Tensor, value_out: Tensor | None, first: Tensor | None, **others: Any
) -> None:
    """Read tokens `first[r]...` of request `r` into rows `starts[r]:starts[r + 1]`."""
    sides = open_cache(key_out.shape[-1], others)
    rows, request = _ragged_rows(starts)
    position = rows - starts[request] + (0 if first is None else first[request])
    page, offset = look_up(request, position, sides[0].size, others)
    present = page >= 0
    for side, out in enumerate((key_out, value_out)):
        if out is None:
            continue
        pages = sides[0 if sides[0].codec else side]
        values = pages.read(page[present], offset[present], out.dtype)
        start = key_out.shape[-1] if pages.codec and side else 0
        target = bits(with_heads(out))
        target[rows] = 0
        target[rows[present]] = bits(values[..., start : start + out.shape[-1]])


@twin_of(jitkv.compute_slots)
def compute_slots(
    starts: Tensor,
    seq_lens: Tensor,
    slots: Tensor,
    page_size: int,
    positions: Tensor | None,
    **table: Any,
) -> None:
    """The slot and position of each appended row; -1 and 0 for the other rows."""
    rows, request = _ragged_rows(starts)
    position = rows - starts[request + 1] + seq_lens[request]
    page, offset = look_up(request, position, page_size, table)
    if (page < 0).any():
        raise IndexError(f"position {int(position[page < 0][0])} has no page")
    slots.fill_(-1)
    slots[rows] = (page * page_size + offset).to(slots.dtype)
    if positions is not None:
        positions.zero_()
        positions[rows] = position.to(positions.dtype)
