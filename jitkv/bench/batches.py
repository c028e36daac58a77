"""The inputs of the write suites: a batch of Llama-3-8B's K and V, and a cache to put it in."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkv.bench import peers
from jitkv.bench.case import Case, Contender, count
from jitkv.bench.timing import Call
from jitkv.formats import formats_named

PAGE_SIZE = 16
HEAD_SIZE = 128
QUERIES_PER_HEAD = 4
DENSE_COPY = "dense copy"
X_PACKED, SHUFFLED_V = "BHDNd,BHDN", "BHDNd,BHNDn"
LAYOUT_NAMES = {X_PACKED: "x-packed", SHUFFLED_V: "shuffled V"}
# Up to here a batch is a decode step, with each token on a page of its own.
_MOST_SCATTERED = 256


@dataclass(frozen=True)
class Shape:
    tokens: int
    heads: int = 8
    layout: str = "NHD"
    dtype: torch.dtype = torch.bfloat16
    first_offset: int = 0  # Where a prefill starts in its first page.

    @property
    def pages(self) -> int:
        return 2 * self.tokens // PAGE_SIZE + 2 * _MOST_SCATTERED

    @property
    def elements(self) -> int:
        return 2 * self.tokens * self.heads * HEAD_SIZE


class Batch:
    """One layer. Q, K and V are slices of a fused projection."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        heads = (QUERIES_PER_HEAD * shape.heads, shape.heads, shape.heads)
        fused = torch.randn(
            shape.tokens, sum(heads), HEAD_SIZE, dtype=torch.bfloat16, device=device
        )
        self.query, self.key, self.value = fused.split(heads, dim=1)
        self.slots = _slots(shape.tokens, shape.pages, shape.first_offset, device)
        self.key_cache, self.value_cache = _caches(shape, device)

    @property
    def caches(self) -> tuple[Tensor, Tensor | None]:
        return self.key_cache, self.value_cache

    def caches_as_nhd(self) -> tuple[Tensor, ...]:
        """Views `[B, N, H, D]` of K and V, for the layouts that have them."""
        if self.value_cache is None:
            return self.key_cache.transpose(1, 2).chunk(2, dim=-1)
        pair = self.key_cache, self.value_cache
        return (
            tuple(cache.transpose(1, 2) for cache in pair) if self.shape.layout == "HND" else pair
        )

    def as_rows(self) -> tuple[Tensor, ...]:
        """K, V and their NHD caches with one row per token, as SGLang takes them."""
        caches = (cache.view(-1, self.shape.heads * HEAD_SIZE) for cache in self.caches_as_nhd())
        return self.key.flatten(1), self.value.flatten(1), *caches


@functools.cache
def _slots(tokens: int, pages: int, first_offset: int, device: torch.device) -> Tensor:
    shuffled = torch.randperm(pages - 1) + 1  # SGLang skips slot 0.
    index = torch.arange(tokens) + first_offset
    page = shuffled[:tokens] if tokens <= _MOST_SCATTERED else shuffled[index // PAGE_SIZE]
    return (page * PAGE_SIZE + index % PAGE_SIZE).to(device)


def _caches(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor | None]:
    heads, x = shape.heads, 16 // shape.dtype.itemsize
    if shape.layout == "BHN(2D)":
        sizes = shape.pages, heads, PAGE_SIZE, 2 * HEAD_SIZE
        return torch.empty(sizes, dtype=shape.dtype, device=device), None
    packed_key = heads, HEAD_SIZE // x, PAGE_SIZE, x
    pages: dict[str, list[tuple[int, ...]]] = {
        "NHD": [(PAGE_SIZE, heads, HEAD_SIZE)] * 2,
        "HND": [(heads, PAGE_SIZE, HEAD_SIZE)] * 2,
        X_PACKED: [packed_key, (heads, HEAD_SIZE, PAGE_SIZE)],
        SHUFFLED_V: [packed_key, (heads, PAGE_SIZE // x, HEAD_SIZE, x)],
    }
    key_page, value_page = pages[shape.layout]
    pool = torch.empty(2, shape.pages, math.prod(key_page), dtype=shape.dtype, device=device)
    return pool[0].view(-1, *key_page), pool[1].view(-1, *value_page)


def empty_cache(like: Tensor, formats: str, layout: str = "NHD") -> dict[str, Any]:
    """The ops' keywords for a cache of the shape of `like`, [pages, page size, heads, width]."""
    pages, page_size, heads, width = like.shape

    def new(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Indexed as NHD, whichever way it lies."""
        if layout == "NHD":
            return like.new_zeros(pages, page_size, heads, *shape, dtype=dtype)
        return like.new_zeros(pages, heads, page_size, *shape, dtype=dtype).transpose(1, 2)

    cache: dict[str, Any] = {"cache_dtype": formats}
    for name, held in zip(("key", "value"), formats_named("formats", formats), strict=True):
        cache[f"{name}_cache"] = new((held.row_size(width),), held.dtype)
        cache[f"{name}_scale"] = new(*held.token_scale(width))
    return cache


def token_counts(device: torch.device) -> tuple[int, ...]:
    return (1, 32, 256, 2048, 16384) if device.type == "cuda" else (1, 256, 2048)


def layer_count(nbytes: int, device: torch.device) -> int:
    if device.type == "cpu":
        return 4
    return 8 if nbytes > 32 << 20 else 32


def dense_copy(nbytes: int, device: torch.device) -> Contender:
    """The ceiling: a contiguous copy that reads and writes `nbytes` in all."""

    def contender(_: object) -> Call:
        source, target = torch.empty(2, nbytes // 4, dtype=torch.bfloat16, device=device)
        return partial(target.copy_, source.normal_())

    return contender


def batch_cases(
    kind: str,
    shapes: list[Shape],
    contenders: Callable[[Shape], Mapping[str, Contender]],
    device: torch.device,
    other_bytes_per_element: int = 0,
) -> Iterator[Case]:
    for shape in shapes:
        layout = LAYOUT_NAMES.get(shape.layout, shape.layout)
        unaligned = " unaligned" if shape.first_offset else ""
        nbytes = shape.elements * (2 + shape.dtype.itemsize + other_bytes_per_element)
        yield Case(
            group=f"{kind} {layout}{unaligned}, {count(shape.heads, 'head')}",
            size=count(shape.tokens, "token"),
            setup=partial(Batch, shape, device),
            contenders={**contenders(shape), DENSE_COPY: dense_copy(nbytes, device)},
            layers=layer_count(nbytes, device),
            nbytes=nbytes,
            ceiling=DENSE_COPY,
        )


def vllm_write(batch: Batch) -> Call:
    shape, one = batch.shape, torch.ones(1, device=batch.key.device)
    tail = batch.slots, "fp8" if shape.dtype.itemsize == 1 else "auto", one, one
    if shape.layout not in (X_PACKED, SHUFFLED_V):
        write = peers.vllm().reshape_and_cache_flash
        return partial(write, batch.key, batch.value, *batch.caches_as_nhd(), *tail)
    assert batch.value_cache is not None
    caches = batch.key_cache, batch.value_cache.view(-1, shape.heads, HEAD_SIZE, PAGE_SIZE)
    write = peers.vllm().reshape_and_cache
    return partial(write, batch.key, batch.value, *caches, *tail, shape.layout == SHUFFLED_V)


def sglang_write(batch: Batch) -> Call:
    return partial(peers.sglang("kvcache").store_cache, *batch.as_rows(), batch.slots)
