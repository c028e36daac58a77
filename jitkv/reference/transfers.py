"""Page copies."""

import torch
from torch import Tensor

from ..ops.planning import Layouts, Tensors
from .formats import bits
from .pages import arrange, require_below


def _page_major(tensors: Tensors, layouts: Layouts) -> list[Tensor]:
    """Views whose pages list their elements in one order, whatever the layout."""
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    if not layouts:
        return [bits(tensor) for tensor in tensors]
    names = [layouts] if isinstance(layouts, str) else list(layouts)
    if len(names) == 1:
        names *= len(tensors)
    return [arrange(bits(t), name, "BLNnH2Dd") for t, name in zip(tensors, names, strict=True)]


def copy_pages(
    src: Tensors,
    dst: Tensors,
    src_pages: Tensor,
    dst_pages: Tensor,
    src_layouts: Layouts = None,
    dst_layouts: Layouts = None,
    max_blocks: int = 0,
) -> None:
    """Copy page `src_pages[i]` of every `src[j]` to page `dst_pages[i]` of `dst[j]`."""
    pairs = torch.stack([src_pages.cpu().long(), dst_pages.cpu().long()])
    src_pages, dst_pages = pairs[:, (pairs >= 0).all(0)]
    sources = _page_major(src, src_layouts or dst_layouts)
    targets = _page_major(dst, dst_layouts or src_layouts)
    for source, target in zip(sources, targets, strict=True):
        require_below(src_pages, len(source), "source page")
        require_below(dst_pages, len(target), "target page")
    for source, target in zip(sources, targets, strict=True):
        moved = source[src_pages].to(target.device)
        target[dst_pages] = moved.reshape(len(moved), *target.shape[1:])
