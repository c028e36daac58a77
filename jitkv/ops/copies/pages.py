"""copy_pages: the same pages of many pools, with a change of layout on the way."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from ...build.program import Int
from ..arguments.views import ACCESS_BYTES, check_writable, widest_access
from ..planning import Call, Layouts, Operand, Overlaps, Tensors, Written
from ..registry import op, plans
from .devices import common_params, is_on_host, list_params, run_on_gpu_of
from .nest import Nest, plan_nest
from .pools import Pool, laid_out_pools, plain_pools

_MAX_PAGE_UNITS = (1 << 31) - 1024  # The kernel counts them in 32 bits.


@op(Overlaps(staged=("src_pages", "dst_pages"), pools=("src", "dst")))
def copy_pages(
    src: Tensors,
    dst: Written[Tensors],
    src_pages: Tensor,
    dst_pages: Tensor,
    src_layouts: Layouts = None,
    dst_layouts: Layouts = None,
    max_blocks: int = 0,
) -> None:
    """Copies page `src_pages[i]` of every `src[j]` to page `dst_pages[i]` of `dst[j]`.

    Pools and lists may each be on a GPU or on the host.

    Args:
        src, dst: a pool or a list of pools, of any dtype. Without layouts, axis 0 is the page and
            the other axes match one to one.
        src_pages, dst_pages: int32 or int64 [pairs]. A pair with a negative page is skipped.
            Sources may repeat; targets may neither repeat nor be sources.
        src_layouts, dst_layouts: one for each pool or one for all. Given for `src` or `dst`
            alone, they hold for both.
        max_blocks: caps the thread blocks used; 0 picks.
    """


@plans(copy_pages)
def plan_copy_pages(
    call: Call,
    src: list[Operand],
    dst: list[Operand],
    src_pages: Operand,
    dst_pages: Operand,
    src_layouts: list[str] | None,
    dst_layouts: list[str] | None,
    max_blocks: Int,
) -> None:
    run_on_gpu_of(call, *src, *dst, src_pages, dst_pages)
    if len(dst) != len(src):
        raise call.error("dst", f"as many tensors as src has, {len(src)}", len(dst))
    sources = _one_per_tensor(call, "src_layouts", src_layouts, len(src))
    targets = _one_per_tensor(call, "dst_layouts", dst_layouts, len(dst))
    if sources or targets:
        rows = zip(src, dst, sources or targets, targets or sources, strict=True)
        pairs = [laid_out_pools(call, *row) for row in rows]
    else:
        pairs = [plain_pools(call, *pair) for pair in zip(src, dst, strict=True)]
    launch_page_copy(call, pairs, src_pages, dst_pages, max_blocks)


def _one_per_tensor(call: Call, name: str, layouts: list[str] | None, tensors: int) -> list[str]:
    if layouts is None:
        return []
    if len(layouts) not in (1, tensors):
        raise call.error(name, f"one layout, or one for each of {tensors} tensors", len(layouts))
    return layouts * tensors if len(layouts) == 1 else layouts


def launch_page_copy(
    call: Call,
    pairs: Sequence[tuple[Pool, Pool]],
    src_pages: Operand,
    dst_pages: Operand,
    max_blocks: Int = 0,
) -> None:
    source_list = list_params(call, src_pages)
    count = src_pages.shape[0]
    params = {
        "src_pages": source_list,
        "dst_pages": list_params(call, dst_pages, count),
        **common_params(call, count, max_blocks),
    }
    groups = _group(call, pairs)
    if count == 0 or not groups:
        return
    table: list[Int] = []  # As Group and Pair in templates/copies/pages.h.
    for (nest, *on_host), rows in groups.items():
        table += [*nest.words(), *on_host, len(rows), *(word for row in rows for word in row)]
    sources, targets = zip(*pairs, strict=True)
    params["src_pool_pages"] = _fewest_pages(call, sources)
    params["dst_pool_pages"] = _fewest_pages(call, targets)
    params["groups"] = call.at_run_time(len(groups))
    call.launch("copy_pages", params, table)


def _group(
    call: Call, pairs: Sequence[tuple[Pool, Pool]]
) -> dict[tuple[Nest, bool, bool], list[tuple[Int, ...]]]:
    """The pairs' addresses and page strides, by their nest and by which sides are on the host."""
    groups: dict[tuple[Nest, bool, bool], list[tuple[Int, ...]]] = {}
    for src, dst in pairs:
        if 0 in src.page_shape:
            continue
        check_writable(call, dst.operand)
        src_on_host, dst_on_host = (is_on_host(call, pool.operand) for pool in (src, dst))
        bits = src.operand.address | dst.operand.address | src.page_stride | dst.page_stride
        nest, starts = plan_nest(
            src.axes,
            dst.axes,
            src.operand.itemsize,
            alignment=widest_access(ACCESS_BYTES, ACCESS_BYTES, bits, 1),
            # The link to the host needs long runs; the GPU's cache gathers short ones.
            follow_source=src_on_host and not dst_on_host,
            may_tile=call.target.is_gpu and not (src_on_host and dst_on_host),
        )
        if (units := math.prod(loop.size for loop in nest.loops)) > _MAX_PAGE_UNITS:
            expected = f"pages of under 2^31 pieces of {nest.width} bytes"
            raise call.error(src.operand.name, expected, units)
        groups.setdefault((nest, src_on_host, dst_on_host), []).extend(
            (
                src.operand.address + src_start,
                dst.operand.address + dst_start,
                src.page_stride,
                dst.page_stride,
            )
            for src_start, dst_start in starts
        )
    return groups


def _fewest_pages(call: Call, pools: Sequence[Pool]) -> Int:
    counts = (call.program.sym(pool.pages) for pool in pools)
    return functools.reduce(lambda fewest, count: fewest.min(count), counts)
