"""The ops that only follow a page table."""

import torch
from torch import Tensor

from .formats import bits
from .pages import CacheDtype, open_cache, require_below, with_heads


def look_up(
    page_table: Tensor,
    request: Tensor | int,
    position: Tensor,
    page_size: int,
    page_scale: int,
    page_offset: int,
) -> tuple[Tensor, Tensor]:
    """The page of each position, -1 where it has none, and its offset there."""
    require_below(position, page_table.shape[1] * page_size, "position")
    entry = page_table[request, position // page_size].long()
    return (entry * page_scale + page_offset).where(entry >= 0, -1), position % page_size


def _ragged_rows(starts: Tensor) -> tuple[Tensor, Tensor]:
    """The rows from `starts[0]` to `starts[-1]`, and the request that owns each."""
    rows = torch.arange(int(starts[0]), int(starts[-1]), device=starts.device)
    return rows, torch.repeat_interleave(starts.long().diff())


def gather(
    key_cache: Tensor,
    value_cache: Tensor | None,
    page_table: Tensor,
    starts: Tensor,
    key_out: Tensor,
    value_out: Tensor | None,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: CacheDtype = None,
    page_scale: int = 1,
    page_offset: int = 0,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    first: Tensor | None = None,
) -> None:
    """Read tokens `first[r]...` of request `r` into rows `starts[r]:starts[r + 1]`."""
    caches, scales = (key_cache, value_cache), (key_scale, value_scale)
    sides = open_cache(caches, scales, layout, layer, cache_dtype, key_out.shape[-1])
    rows, request = _ragged_rows(starts)
    position = rows - starts[request] + (0 if first is None else first[request])
    page, offset = look_up(page_table, request, position, sides[0].size, page_scale, page_offset)
    present = page >= 0
    for side, out in enumerate((key_out, value_out)):
        if out is None:
            continue
        pages = sides[0 if sides[0].ds_mla else side]
        values = pages.read(page[present], offset[present], out.dtype)
        start = key_out.shape[-1] if pages.ds_mla and side else 0
        target = bits(with_heads(out))
        target[rows] = 0
        target[rows[present]] = bits(values[..., start : start + out.shape[-1]])


def compute_slots(
    page_table: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    slots: Tensor,
    page_size: int,
    page_scale: int = 1,
    page_offset: int = 0,
    positions: Tensor | None = None,
) -> None:
    """The slot and position of each appended row; -1 and 0 for the other rows."""
    rows, request = _ragged_rows(starts)
    position = rows - starts[request + 1] + seq_lens[request]
    page, offset = look_up(page_table, request, position, page_size, page_scale, page_offset)
    if (page < 0).any():
        raise IndexError(f"position {int(position[page < 0][0])} has no page")
    slots.fill_(-1)
    slots[rows] = (page * page_size + offset).to(slots.dtype)
    if positions is not None:
        positions.zero_()
        positions[rows] = position.to(positions.dtype)
