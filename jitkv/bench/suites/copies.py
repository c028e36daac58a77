"""Copies of shuffled pieces, within a GPU and over its link to the host."""

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkv.bench import EAGER, SELF_TIMED, Call, Case, peers
from jitkv.bench.case import Contender
from jitkv.ops.copies import pinned_empty

KIB, MIB = 1 << 10, 1 << 20
MEMCPY = "one memcpy"
ROUTES = {"D2D": (False, False), "H2D": (True, False), "D2H": (False, True)}
_SGLANG_ROW_BYTES = 2 * KIB
_LINK_BLOCKS = 2
_LAYOUTS = {"NHD": ["BNHD"] * 2, "x-packed": ["BHDNd", "BHDN"]}
_PAGE_SHAPES: dict[str, list[tuple[int, ...]]] = {
    "NHD": [(16, 8, 128)] * 2,
    "x-packed": [(8, 16, 16, 8), (8, 128, 16)],
}


@functools.cache
def _pool(role: str, nbytes: int, on_host: bool, device: torch.device) -> Tensor:
    pool = torch.randint(256, (nbytes,), dtype=torch.uint8, device=device)
    return pinned_empty(nbytes, dtype=torch.uint8).copy_(pool) if on_host else pool


def _pool_bytes(device: torch.device) -> int:
    return 512 * MIB if device.type == "cuda" else 64 * MIB


class Pieces:
    """Two pools of pages, and which pages go where."""

    def __init__(self, route: str, pieces: int, piece_bytes: int, device: torch.device) -> None:
        self.device, self.piece_bytes = device, piece_bytes
        self.touches_host = any(ROUTES[route])
        self.source, self.target = (
            _pool("host" if host else role, _pool_bytes(device), host, device).view(-1, piece_bytes)
            for role, host in zip(("source", "target"), ROUTES[route], strict=True)
        )
        self.pages = [torch.randperm(len(self.source))[:pieces] for _ in range(2)]

    def addresses(self) -> list[Tensor]:
        pools = zip((self.source, self.target), self.pages, strict=True)
        return [pool.data_ptr() + pages * self.piece_bytes for pool, pages in pools]


def _copy_pages(lists: torch.device, pieces: Pieces) -> Call:
    pages = (pages.to(lists) for pages in pieces.pages)
    return partial(torch.ops.jitkv.copy_pages, [pieces.source], [pieces.target], *pages)


def _batched_copy(lists: torch.device, pieces: Pieces, size_on_device: bool = False) -> Call:
    addresses = (addresses.to(lists) for addresses in pieces.addresses())
    size = torch.tensor([pieces.piece_bytes], device=lists if size_on_device else "cpu")
    # Addresses on the device do not tell the host which memory they are in.
    max_blocks = (_LINK_BLOCKS,) if pieces.touches_host and lists.type != "cpu" else ()
    return partial(torch.ops.jitkv.batched_copy, *addresses, size, pieces.device, *max_blocks)


def _memcpy(pieces: Pieces) -> Call:
    length = len(pieces.pages[0])
    start = min(int(pieces.pages[0][0]), len(pieces.source) - length)
    span = slice(start, start + length)
    return partial(pieces.target[span].copy_, pieces.source[span], non_blocking=True)


def _vllm(pieces: Pieces) -> Call:
    sizes = torch.full_like(pieces.pages[0], pieces.piece_bytes)
    return partial(peers.vllm().swap_blocks_batch, *pieces.addresses(), sizes)


def _sglang(pieces: Pieces) -> Call:
    rows = torch.arange(pieces.piece_bytes // _SGLANG_ROW_BYTES, device=pieces.device)
    source, target = (
        (pages.to(pieces.device)[:, None] * len(rows) + rows).flatten() for pages in pieces.pages
    )
    return partial(
        peers.sglang("hicache").transfer_hicache_one_layer_mla,
        *(pieces.target.view(-1, _SGLANG_ROW_BYTES), target),
        *(pieces.source.view(-1, _SGLANG_ROW_BYTES), source),
    )


@functools.cache
def _second_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _us_beside(timed: Call, repeats: int, other: Call, other_repeats: int) -> float:
    """The time of `timed` while `other` keeps a second stream busy."""
    start, end, other_end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    timed()
    other()
    torch.cuda.synchronize()
    with torch.cuda.stream(_second_stream()):
        for _ in range(other_repeats):
            other()
        other_end.record()
    start.record()
    for _ in range(repeats):
        timed()
    end.record()
    torch.cuda.synchronize()
    if other_repeats and end.elapsed_time(other_end) < 0:
        raise RuntimeError("the work on the second stream ended too early")
    return start.elapsed_time(end) * 1e3 / repeats


def _product(device: torch.device) -> Call:
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
    return partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))


def _product_beside(transfer: Contender | None, pieces: Pieces) -> Call:
    product = _product(pieces.device)
    return partial(_us_beside, product, 8, *((transfer(pieces), 8) if transfer else (product, 0)))


def _transfer_beside(transfer: Contender, pieces: Pieces) -> Call:
    return partial(_us_beside, transfer(pieces), 3, _product(pieces.device), 40)


def _layers(layout: str, on_host: bool, device: torch.device) -> tuple[list[Tensor], list[str]]:
    """K and V of 32 layers of Llama-3-8B, with their layouts. A host pool is page-first."""
    role = "host" if on_host else "source" if layout == "NHD" else "target"
    pool = _pool(role, _pool_bytes(device), on_host, device).view(torch.bfloat16)
    page = 16 * 8 * 128
    planes = pool.view(-1, 64, page).unbind(1) if on_host else pool.view(64, -1, page).unbind(0)
    shapes, layouts = _PAGE_SHAPES[layout], _LAYOUTS[layout]
    return [plane.view(-1, *shapes[i % 2]) for i, plane in enumerate(planes)], layouts * 32


def _copy_layers(route: str, layouts: tuple[str, str], device: torch.device, _: object) -> Call:
    (src, src_layouts), (dst, dst_layouts) = (
        _layers(layout, host, device) for layout, host in zip(layouts, ROUTES[route], strict=True)
    )
    pages = torch.randperm(len(src[0])).view(2, -1)
    return partial(torch.ops.jitkv.copy_pages, src, dst, *pages, src_layouts, dst_layouts)


def _size_name(pieces: int, piece_bytes: int) -> str:
    size = f"{piece_bytes // MIB} MiB" if piece_bytes >= MIB else f"{piece_bytes // KIB} KiB"
    return f"{pieces} x {size}"


def _piece_cases(route: str, lists: torch.device, device: torch.device) -> Iterator[Case]:
    """Each peer takes its lists in one place, and is compared with jitkv given the same."""
    on_host = lists.type == "cpu"
    contenders: dict[str, Contender] = {
        "jitkv": partial(_batched_copy, lists),
        "jitkv pages": partial(_copy_pages, lists),
        MEMCPY: _memcpy,
    }
    if not on_host:
        contenders["jitkv device size"] = partial(_batched_copy, lists, size_on_device=True)
        contenders["sglang"] = _sglang
    eager = {**contenders, "vllm": _vllm} if on_host else contenders  # It cannot be captured.

    def case(job: str, pieces: int, size: int, **options: Any) -> Case:
        return Case(
            f"{route} {job}, {'host' if on_host else 'device'} lists",
            _size_name(pieces, size),
            partial(Pieces, route, pieces, size, device),
            nbytes=_passes(route) * pieces * size,
            ceiling=MEMCPY,
            **options,
        )

    for size in (4 * KIB, 32 * KIB, 2 * MIB):
        pieces = _pool_bytes(device) // 2 // size
        yield case("bulk", pieces, size, contenders=eager, methods=(EAGER,))
    for pages in (1, 16, 256):
        yield case("pages", pages, 32 * KIB, contenders=contenders, layers=8)
    for pages in (1, 16, 256) if on_host and device.type == "cuda" else ():
        yield case("eager", pages, 32 * KIB, contenders=eager, layers=8, methods=(EAGER,))


def _layer_cases(route: str, device: torch.device) -> Iterator[Case]:
    total = _pool_bytes(device) // 2
    for layout in _LAYOUTS:
        layouts = (layout, "NHD") if route == "D2H" else ("NHD", layout)
        yield Case(
            f"{route} 32 layers",
            " to ".join(layouts),
            partial(Pieces, route, total // MIB, MIB, device),
            {"jitkv": partial(_copy_layers, route, layouts, device), MEMCPY: _memcpy},
            nbytes=_passes(route) * total,
            ceiling=MEMCPY,
            methods=(EAGER,),
        )


def _overlap_cases(route: str, device: torch.device) -> Iterator[Case]:
    """A transfer of 256 MiB in 32 KiB pages and a product of 8192 cubed, each beside the other."""
    total = _pool_bytes(device) // 2
    setup = partial(Pieces, route, total // (32 * KIB), 32 * KIB, device)
    transfers: dict[str, Contender] = {
        "jitkv": partial(_copy_pages, device),
        "sglang": _sglang,
    }
    products = {name: partial(_product_beside, each) for name, each in transfers.items()}
    products["no copy"] = partial(_product_beside, None)
    yield Case("matrix product", f"beside {route}", setup, products, 3, 0, "no copy", (SELF_TIMED,))
    transfers[MEMCPY] = _memcpy
    timed = {name: partial(_transfer_beside, each) for name, each in transfers.items()}
    yield Case(route, "beside a matrix product", setup, timed, 3, total, MEMCPY, (SELF_TIMED,))


def _passes(route: str) -> int:
    """Within a device, GB/s counts bytes read plus bytes written."""
    return 1 if any(ROUTES[route]) else 2


def cases(device: torch.device) -> Iterator[Case]:
    for route in ROUTES if device.type == "cuda" else ["D2D"]:
        for lists in dict.fromkeys([device, torch.device("cpu")]):
            yield from _piece_cases(route, lists, device)
        yield from _layer_cases(route, device)
        if any(ROUTES[route]):
            yield from _overlap_cases(route, device)
