"""Caches in any layout, cut out of a larger marked storage."""

import math

import torch
from hypothesis import strategies as st

from jitkv.layout import parse
from tests.oracle import marked

CONTRACT_LAYOUTS = [
    *("BNHD", "NHD", "HND", "BHD", "B2NHD", "B2HND", "BL2HND", "BHN(2D)", "BNH(2D)"),
    *("BHDNd,BHDN", "BHDNd,BHNDn", "BN(2D)", "BND", "2LBNHD", "LHBN(2D)"),
]
LAYERS = 3


def cache_shape(axes, pages, page_size, heads, width, split):
    sizes = {"B": pages, "H": heads, "L": LAYERS, "2": 2, "n": split, "d": split}
    sizes["N"] = page_size // split if "n" in axes else page_size
    sizes["D"] = width // split if "d" in axes else width
    sizes["(2D)"] = 2 * sizes["D"]
    return [sizes[axis] for axis in axes]


def make_caches(layout, dtype, pages=8, page_size=16, heads=2, width=64, split=8, make=marked):
    """The two cache arguments, and the page size and heads that the layout leaves."""
    parsed = parse(layout)
    page_size, heads = (page_size if "N" in parsed[0] else 1), (heads if "H" in parsed[0] else 1)
    is_joint = "2" in parsed[0] or "(2D)" in parsed[0]
    caches = [
        make(*cache_shape(axes, pages, page_size, heads, width, split), dtype=dtype)
        for axes in ([parsed[0]] if is_joint else [parsed[0], parsed[-1]])
    ]
    return [*caches, None][:2], page_size, heads


def strided(draw, *shape, dtype):
    """A marked view whose axes lie in any order in memory, with gaps and an offset."""
    order = draw(st.permutations(range(len(shape))) | st.just(list(range(len(shape)))))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in reversed(order):
        strides[axis] = step
        step = step * max(shape[axis], 1) + draw(st.sampled_from([0, 0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 3, 16]))
    return marked(step + offset + 8, dtype=dtype).as_strided(shape, strides, offset)


@st.composite
def layouts(draw):
    """A layout from the contract, or any order of any legal choice of axes."""

    def one(extra):
        axes = ["B", *extra, *draw(st.sets(st.sampled_from("NHLd")).map(sorted))]
        if "N" in axes and draw(st.booleans()):
            axes.append("n")
        return "".join(draw(st.permutations(axes)))

    if draw(st.booleans()):
        return draw(st.sampled_from(CONTRACT_LAYOUTS))
    return one(draw(st.sampled_from([["D"], ["D", "2"], ["(2D)"]])))


def mixed_slots(pages, page_size, tokens):
    """Distinct slots: a run from a page's start, one from its middle, and some padding."""
    slots = (torch.randperm(pages)[:, None] * page_size + torch.arange(page_size)).flatten()
    skip = page_size * math.ceil(tokens / 2 / page_size) + page_size // 3
    slots = torch.cat([slots[: tokens // 2], slots[skip:]])[: max(tokens - 2, 0)]
    return torch.cat([slots, torch.full((tokens - len(slots),), -1)])
