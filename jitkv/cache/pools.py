"""The memory of equal layers on one table, and the op calls that reach it.

A pool is `[pages, layers, ...]`, so a page of all its layers moves as one piece. The ops get the
whole pool and a layer index, the form that torch.compile keeps in place.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import FORMATS, dtype_name
from .layers import AttentionLayer, LatentLayer, PagedLayer
from .step import keep_in_place

ops = torch.ops.jitkv


class Options(NamedTuple):
    """How to attend, under the op's names."""

    softmax_scale: float | None = None
    window: int | None = None
    sink_tokens: int = 0
    softcap: float | None = None
    sinks: Tensor | None = None
    chunk: int | None = None


class Requests(NamedTuple):
    page_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    tree: Tensor | None


class Memory(NamedTuple):
    table: int
    pages: int
    page_size: int
    dtype: torch.dtype | str
    device: torch.device


def pool_kind(layer: PagedLayer) -> PagedLayer:
    """Layers of one table share a pool if this is equal."""
    if isinstance(layer, LatentLayer):
        return LatentLayer(layer.latent_size, layer.rotary_size)
    value_size = layer.value_size or layer.head_size
    return AttentionLayer(layer.heads, layer.head_size, value_size=value_size)


class Pool(ABC):
    heads: int
    key_size: int
    value_size: int
    layout: str  # of one layer
    cache_dtype: str | None = None

    def __init__(self, layers: tuple[int, ...], memory: Memory) -> None:
        self.layers, self.table, self._memory = layers, memory.table, memory
        self.caches: tuple[Tensor, ...] = ()
        self.scales: tuple[Tensor, ...] = ()  # [layers, pages, tokens, heads], as the ops want

    def _allocate(self, token_shapes: list[tuple[int, ...]], dtype: torch.dtype) -> None:
        _, pages, page_size, _, device = self._memory
        shapes = [(pages, len(self.layers), page_size, *shape) for shape in token_shapes]
        # Zeros, because other kernels may read past a sequence's end and mask by multiplying.
        self.caches = tuple(
            keep_in_place(torch.zeros(shape, dtype=dtype, device=device)) for shape in shapes
        )
        if dtype.itemsize == 1 and self.cache_dtype is None:
            shape = (*shapes[0][:3], self.heads)
            self.scales = tuple(
                keep_in_place(torch.ones(shape, dtype=torch.float32, device=device).transpose(0, 1))
                for _ in shapes
            )

    def page_tensors(self) -> list[Tensor]:
        """Everything that belongs to a page, with the page as axis 0."""
        return [*self.caches, *(scale.transpose(0, 1) for scale in self.scales)]

    def check(self, query: Tensor, rows: int, options: Options) -> None:
        """The op would take more rows than the step has, and knows nothing of layers."""
        fits = query.dim() == 3 and query.shape[0] == rows and query.shape[2] == self.key_size
        if not fits or query.shape[1] % self.heads:
            raise ValueError(
                f"attend: query must be [{rows}, a multiple of {self.heads}, {self.key_size}], "
                f"got {list(query.shape)}"
            )

    @abstractmethod
    def write(self, index: int, key: Tensor, value: Tensor | None, slots: Tensor) -> None: ...

    @abstractmethod
    def attend(self, index: int, query: Tensor, requests: Requests, options: Options) -> Tensor: ...


class AttentionPool(Pool):
    layout = "BNHD"

    def __init__(self, kind: AttentionLayer, layers: tuple[int, ...], memory: Memory) -> None:
        super().__init__(layers, memory)
        dtype = memory.dtype
        if isinstance(dtype, str):
            raise ValueError(f"PagedKVCache: dtype {dtype!r} is only for latent layers, got {kind}")
        self.heads, self.key_size = kind.heads, kind.head_size
        self.value_size = kind.value_size or kind.head_size
        self._allocate([(self.heads, self.key_size), (self.heads, self.value_size)], dtype)

    def write(self, index: int, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
        if value is None:
            raise ValueError("write: an attention layer needs a value, got None")
        if self.scales:
            ops.write_quantized(key, value, *self.caches, *self.scales, slots, "BLNHD", index)
        else:
            ops.write(key, value, *self.caches, slots, "BLNHD", index)

    def attend(self, index: int, query: Tensor, requests: Requests, options: Options) -> Tensor:
        table, seq_lens, query_starts, tree = requests
        cache = ("BLNHD", index, None, 1, 0, *(self.scales or (None, None)))
        *softmax, chunk = options
        mask = (query_starts, True, chunk, tree)
        return ops.attend(query, *self.caches, table, seq_lens, *cache, *softmax, *mask)


class LatentPool(Pool):
    layout = "BND"

    def __init__(self, kind: LatentLayer, layers: tuple[int, ...], memory: Memory) -> None:
        super().__init__(layers, memory)
        dtype = memory.dtype
        self.heads, self.value_size = 1, kind.latent_size
        self.key_size = kind.latent_size + kind.rotary_size
        format = FORMATS[dtype_name(dtype)]
        self.cache_dtype, dtype = format.argument, format.dtype
        width = format.row_size(kind.latent_size, kind.rotary_size)
        self._allocate([(width,)], dtype)

    def check(self, query: Tensor, rows: int, options: Options) -> None:
        super().check(query, rows, options)
        if options.softmax_scale is None:
            raise ValueError(
                "attend: a latent layer needs softmax_scale, which depends on the model's head "
                "size before absorption, got None"
            )
        if options.window or options.softcap or options.sinks is not None:
            raise ValueError("attend: a latent layer takes no window, softcap or sinks")

    def write(self, index: int, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
        if value is None and key.shape[-1] == self.key_size:
            key, value = key[..., : self.value_size], key[..., self.value_size :]
        widths = (key.shape[-1], 0 if value is None else value.shape[-1])
        if value is None or widths != (self.value_size, self.key_size - self.value_size):
            raise ValueError(
                f"write: a latent layer takes a key {self.value_size} wide and a value "
                f"{self.key_size - self.value_size} wide, or whole rows and no value, got {widths}"
            )
        (cache,) = self.caches
        if self.scales:  # one scale for the whole row, as `decode_mla` reads it
            rows = torch.cat([key, value], -1)
            ops.write_quantized(rows, None, cache, None, *self.scales, None, slots, "BLND", index)
        elif widths[1] or self.cache_dtype:
            ops.write(key, value, cache, None, slots, "BLN(2D)", index, self.cache_dtype)
        else:
            ops.write(key, None, cache, None, slots, "BLND", index)

    def attend(self, index: int, query: Tensor, requests: Requests, options: Options) -> Tensor:
        table, seq_lens, query_starts, tree = requests
        sizes = (options.softmax_scale, self.value_size)
        cache = ("BLND", index, self.cache_dtype, 1, 0, *(self.scales or (None,)))
        return ops.decode_mla(
            query, *self.caches, table, seq_lens, *sizes, *cache, query_starts, tree=tree
        )


def new_pool(kind: PagedLayer, layers: tuple[int, ...], memory: Memory) -> Pool:
    if isinstance(kind, LatentLayer):
        return LatentPool(kind, layers, memory)
    return AttentionPool(kind, layers, memory)
