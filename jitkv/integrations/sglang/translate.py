"""SGLang's buffers, slot lists and tree masks, in the forms that the ops take."""

import torch
from torch import Tensor

from ...formats import LARGEST
from ..engine import Pages

LAYOUTS = ("nhd", "hnd")
MOST_TREE_TOKENS = 64
_PAD_SLOT = 0


def pages_of(
    key: Tensor,
    value: Tensor,
    page_size: int,
    key_scale: Tensor | float | None = None,
    value_scale: Tensor | float | None = None,
) -> Pages:
    """From buffers of [slots, heads, head size] or [pages, heads, page size, head size]."""
    layout = "BHND"
    if key.ndim == 3:
        layout, pages = "BNHD", len(key) // page_size
        key, value = (one[: pages * page_size].unflatten(0, (pages, -1)) for one in (key, value))
    if key.dtype not in LARGEST:  # a checkpoint's scales are for an 8-bit cache alone
        return Pages(key, value, layout, pad_slot=_PAD_SLOT)
    # A layer's own tensor is kept, so that new weights reach it.
    key_scale, value_scale = (
        torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32, device=key.device)
        for scale in (key_scale, value_scale)
    )
    return Pages(key, value, layout, None, key_scale, value_scale, pad_slot=_PAD_SLOT)


def first_slots(req_to_token: Tensor, rows: Tensor, longest: int, page_size: int) -> Tensor:
    """The first slot of each page of the requests in `rows`, as far as `longest` tokens."""
    return req_to_token[:, :longest:page_size].index_select(0, rows)


def tree_bits(mask: Tensor, old_lengths: Tensor, drafts: int, has_old_keys: bool) -> Tensor:
    """`attend`'s tree, from SGLang's flat mask.

    The mask has a row of booleans for each draft of each request in turn: a column for each old key
    if `has_old_keys`, and then one for each draft.
    """
    if not mask.numel():  # an idle rank replays a graph of padding alone
        mask = mask.new_ones(1)
    old = old_lengths.long() if has_old_keys else torch.zeros_like(old_lengths, dtype=torch.int64)
    row_ends = (old + drafts).repeat_interleave(drafts).cumsum(0)
    columns = torch.arange(drafts, device=mask.device)
    # The requests that pad a graph's batch lie past the mask's end.
    cells = (row_ends[:, None] - drafts + columns).clamp_(max=mask.numel() - 1)
    return (mask.flatten()[cells].long() << columns).sum(1)
