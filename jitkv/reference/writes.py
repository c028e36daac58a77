"""The ops that append tokens."""

import torch
from torch import Tensor

from .formats import LARGEST, bits, computed_scale, dequantize, pack_ds_mla, quantize
from .pages import CacheDtype, Pages, open_cache, require_below, with_heads


def _new_tokens(
    sides: list[Pages], key: Tensor, value: Tensor | None, slots: Tensor, pad_slot: int
) -> list[tuple[Pages, Tensor, Tensor, Tensor]]:
    """For K and V: the pages, and the page, offset and row of each token that is not skipped."""
    slots = slots.long()
    kept = ((slots >= 0) & (slots != pad_slot)).nonzero()[:, 0]
    slots = slots[kept]
    given = [x for x in (key, value) if x is not None and x.shape[-1]]
    inputs = [bits(with_heads(x))[kept].view(x.dtype) for x in given]
    if sides[0].ds_mla:
        inputs = [pack_ds_mla(torch.cat(inputs, -1))]
    tokens = []
    for pages, rows in zip(sides[: len(inputs)], inputs, strict=True):
        require_below(slots, pages.count * pages.size, "slot")
        tokens.append((pages, slots // pages.size, slots % pages.size, rows))
    return tokens


def write(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: CacheDtype = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    pad_slot: int = -1,
) -> None:
    """Write token `i` to `slots[i]`, with the scales as given."""
    caches, scales = (key_cache, value_cache), (key_scale, value_scale)
    sides = open_cache(caches, scales, layout, layer, cache_dtype, key.shape[-1])
    for pages, page, offset, rows in _new_tokens(sides, key, value, slots, pad_slot):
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


def write_quantized(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    key_scale: Tensor,
    value_scale: Tensor | None,
    slots: Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: CacheDtype = None,
    scale_max: float | None = None,
    pad_slot: int = -1,
) -> None:
    """Compute per-token or per-page scales, then write with them."""
    caches, scales = (key_cache, value_cache), (key_scale, value_scale)
    sides = open_cache(caches, scales, layout, layer, cache_dtype, key.shape[-1])
    for pages, page, offset, rows in _new_tokens(sides, key, value, slots, pad_slot):
        assert pages.scale is not None
        needed = computed_scale(rows, scale_max or LARGEST[pages.data.dtype])
        if pages.scale.shape[1] == pages.size:
            pages.scale[page, offset] = needed
        else:
            _update_page_scales(pages, page, offset, needed)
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


def rotary_write(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: CacheDtype = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    pad_slot: int = -1,
    neox: bool = True,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 1e-6,
    key_out: Tensor | None = None,
) -> None:
    """Norm and rotate the first `len(slots)` queries and keys in fp32, round once, and `write`."""
    tokens = len(slots)
    require_below(positions[:tokens], len(cos_sin), "position")
    angles = cos_sin[positions[:tokens].long()]
    query, key = with_heads(query)[:tokens], with_heads(key)[:tokens]
    key = _norm_and_rotate(key, key_norm, eps, angles, neox)
    cache = (layout, layer, cache_dtype)
    write(key, value, key_cache, value_cache, slots, *cache, key_scale, value_scale, pad_slot)
    query.copy_(_norm_and_rotate(query, query_norm, eps, angles, neox))
    if key_out is not None:
        with_heads(key_out)[:tokens] = key
