"""The ops that append tokens."""

from typing import Any

import torch
from torch import Tensor

import jitkv

from .formats import LARGEST, bits, computed_scale, dequantize, quantize
from .pages import Pages, open_cache, require_below, with_heads
from .twins import twin_of

_SCALES = "key_scale", "value_scale"


def _new_tokens(
    key: Tensor, value: Tensor | None, slots: Tensor, pad_slot: int, **cache: Any
) -> list[tuple[Pages, Tensor, Tensor, Tensor]]:
    """For K and V: the pages, and the page, offset and row of each token that is not skipped."""
    sides = open_cache(key.shape[-1], cache)
    slots = slots.long()
    kept = ((slots >= 0) & (slots != pad_slot)).nonzero()[:, 0]
    slots = slots[kept]
    given = [x for x in (key, value) if x is not None and x.shape[-1]]
    inputs = [bits(with_heads(x))[kept].view(x.dtype) for x in given]
    if sides[0].codec:
        inputs = [sides[0].codec.pack(torch.cat(inputs, -1))]
    tokens = []
    for pages, rows in zip(sides[: len(inputs)], inputs, strict=True):
        require_below(slots, pages.count * pages.size, "slot")
        tokens.append((pages, slots // pages.size, slots % pages.size, rows))
    return tokens


@twin_of(jitkv.write)
def write(**arguments: Any) -> None:
    """Write token `i` to `slots[i]`, with the scales as given."""
    for pages, page, offset, rows in _new_tokens(**arguments):
        pages.write(page, offset, rows)


def _update_page_scales(pages: Pages, page: Tensor, offset: Tensor, needed: Tensor) -> None:
    """Start or raise each touched page's scales, and requantise what it held before."""
    assert pages.scale is not None
    touched, which = page.unique(return_inverse=True)
    first = torch.full_like(touched, pages.size).scatter_reduce(0, which, offset, "amin")
    old = pages.scale[touched, 0]
    new = torch.zeros_like(old).scatter_reduce(0, which[:, None].expand_as(needed), needed, "amax")
    rises = new > old

    offsets = torch.arange(pages.size, device=page.device)
    index, earlier = (offsets < first[:, None]).nonzero(as_tuple=True)
    held = pages.load(touched[index], earlier)
    again = quantize(dequantize(held, old[index, :, None]), held.dtype, new[index, :, None])
    pages.store(touched[index], earlier, bits(again).where(rises[index, :, None], bits(held)))

    pages.scale[touched, 0] = new.where(rises | (first == 0)[:, None], old)


def _compute_scales(
    pages: Pages, page: Tensor, offset: Tensor, rows: Tensor, scale_max: float | None
) -> None:
    assert pages.scale is not None
    if pages.four_bit:  # its scales come with its codes
        return
    needed = computed_scale(rows, scale_max or LARGEST[pages.data.dtype])
    if pages.scale.shape[1] == pages.size:
        pages.scale[page, offset] = needed
    else:
        _update_page_scales(pages, page, offset, needed)


@twin_of(jitkv.write_quantized)
def write_quantized(scale_max: float | None, **arguments: Any) -> None:
    """Compute per-token or per-page scales, then write with them."""
    for pages, page, offset, rows in _new_tokens(**arguments):
        _compute_scales(pages, page, offset, rows, scale_max)
        pages.write(page, offset, rows)


def _norm_and_rotate(
    rows: Tensor, weight: Tensor | None, eps: float, cos_sin: Tensor, neox: bool
) -> Tensor:
    x = rows.to(torch.float32, copy=True)
    if weight is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()
    size = cos_sin.shape[-1]
    cos, sin = cos_sin.float()[:, None].chunk(2, -1)
    if neox:
        a, b = x[..., : size // 2], x[..., size // 2 : size]
    else:
        a, b = x[..., 0:size:2], x[..., 1:size:2]
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return x.to(rows.dtype)


@twin_of(jitkv.rotary_write)
def rotary_write(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    neox: bool,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    key_out: Tensor | None,
    value: Tensor | None,
    key_scale_out: Tensor | None,
    value_scale_out: Tensor | None,
    scale_max: float | None,
    mla: bool,
    **writing: Any,
) -> None:
    """Norm and rotate the first `len(slots)` queries and keys in fp32, round once, and `write`."""
    tokens = len(writing["slots"])
    require_below(positions[:tokens], len(cos_sin), "position")
    angles = cos_sin[positions[:tokens].long()]
    query, key = with_heads(query)[:tokens], with_heads(key)[:tokens]
    key = _norm_and_rotate(key, key_norm, eps, angles, neox)
    outs = key_scale_out, value_scale_out
    scales = [
        writing[name] if out is None else out for name, out in zip(_SCALES, outs, strict=True)
    ]
    order = -1 if mla else 1
    rows: list[Any] = [key, value][::order]
    writing |= dict(zip(_SCALES, scales[::order], strict=True))
    for (pages, page, offset, new), out in zip(_new_tokens(*rows, **writing), outs, strict=False):
        if out is not None:
            _compute_scales(pages, page, offset, new, scale_max)
        pages.write(page, offset, new)
    query.copy_(_norm_and_rotate(query, query_norm, eps, angles, neox))
    if key_out is not None:
        with_heads(key_out)[:tokens] = key
