"""The memory of equal layers on one table, and the op calls that reach it.

A pool is `[pages, layers, ...]`, so a page of all its layers moves as one piece. The ops get the
whole pool and a layer index, the form that torch.compile keeps in place.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import CacheFormat, formats_named, pair_argument
from ..layout import LayoutError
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
    prefixes: Tensor | None = None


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

    def __init__(self, layers: tuple[int, ...], memory: Memory) -> None:
        self.layers, self.table, self._memory = layers, memory.table, memory
        self._formats = formats_named("PagedKVCache: dtype", memory.dtype)
        self.cache_dtype = pair_argument(*self._formats)
        self.caches: tuple[Tensor, ...] = ()
        # For each cache: [layers, pages, tokens, heads, ...] as the ops want, or None.
        self.scales: tuple[Tensor | None, ...] = ()

    def _add_cache(self, format: CacheFormat, heads: tuple[int, ...], *head_dims: int) -> None:
        _, pages, page_size, _, device = self._memory
        tokens = pages, len(self.layers), page_size
        shape = *tokens, *heads, format.row_size(*head_dims)
        # Zeros, because other kernels may read past a sequence's end and mask by multiplying.
        self.caches += (keep_in_place(torch.zeros(shape, dtype=format.dtype, device=device)),)
        scale = None
        if format.takes_scales:
            shape, dtype = format.token_scale(sum(head_dims))
            scale = torch.ones(*tokens, self.heads, *shape, dtype=dtype, device=device)
            scale = keep_in_place(scale.transpose(0, 1))
        self.scales += (scale,)

    def named_tensors(self) -> dict[str, Tensor]:
        """Everything that belongs to a page, with the page as axis 0."""
        named = dict(zip(("key", "value"), self.caches, strict=False))
        scales = zip(("key_scale", "value_scale"), self.scales, strict=False)
        return named | {name: x.transpose(0, 1) for name, x in scales if x is not None}

    def page_tensors(self) -> list[Tensor]:
        return list(self.named_tensors().values())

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
        if self._formats[0].is_latent:
            raise ValueError(
                f"PagedKVCache: dtype {memory.dtype!r} is only for latent layers, got {kind}"
            )
        self.heads, self.key_size = kind.heads, kind.head_size
        self.value_size = kind.value_size or kind.head_size
        try:
            self._add_cache(self._formats[0], (self.heads,), self.key_size)
            self._add_cache(self._formats[1], (self.heads,), self.value_size)
        except LayoutError as error:
            raise ValueError(f"PagedKVCache: layer {layers[0]}: {error}") from None

    def write(self, index: int, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
        if value is None:
            raise ValueError("write: an attention layer needs a value, got None")
        where = slots, "BLNHD", index
        if all(format.takes_scales for format in self._formats):
            ops.write_quantized(key, value, *self.caches, *self.scales, *where, self.cache_dtype)
        elif not any(format.takes_scales for format in self._formats):
            ops.write(key, value, *self.caches, *where)
        else:  # no one op writes such a pair
            operands = zip((key, value), self.caches, self.scales, self._formats, strict=True)
            for rows, cache, scale, format in operands:
                if scale is None:
                    ops.write(rows, None, cache, None, *where)
                else:
                    ops.write_quantized(rows, None, cache, None, scale, None, *where, format.name)

    def attend(self, index: int, query: Tensor, requests: Requests, options: Options) -> Tensor:
        table, seq_lens, query_starts, tree, prefixes = requests
        cache = ("BLNHD", index, self.cache_dtype, 1, 0, *self.scales)
        *softmax, chunk = options
        mask = (query_starts, True, chunk, tree, prefixes)
        return ops.attend(query, *self.caches, table, seq_lens, *cache, *softmax, *mask)


class LatentPool(Pool):
    layout = "BND"

    def __init__(self, kind: LatentLayer, layers: tuple[int, ...], memory: Memory) -> None:
        super().__init__(layers, memory)
        format, other = self._formats
        if format != other or format.bits == 4:
            raise ValueError(
                f"PagedKVCache: dtype {memory.dtype!r} is only for attention layers, got {kind}"
            )
        self.heads, self.value_size = 1, kind.latent_size
        self.key_size = kind.latent_size + kind.rotary_size
        self._add_cache(format, (), kind.latent_size, kind.rotary_size)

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
        if self.scales[0] is not None:  # one scale for the whole row, as `decode_mla` reads it
            rows = torch.cat([key, value], -1)
            ops.write_quantized(rows, None, cache, None, *self.scales, None, slots, "BLND", index)
        elif widths[1] or self.cache_dtype:
            ops.write(key, value, cache, None, slots, "BLN(2D)", index, self.cache_dtype)
        else:
            ops.write(key, None, cache, None, slots, "BLND", index)

    def attend(self, index: int, query: Tensor, requests: Requests, options: Options) -> Tensor:
        table, seq_lens, query_starts, tree, _ = requests
        sizes = (options.softmax_scale, self.value_size)
        cache = ("BLND", index, self.cache_dtype, 1, 0, *self.scales)
        return ops.decode_mla(
            query, *self.caches, table, seq_lens, *sizes, *cache, query_starts, tree=tree
        )


def new_pool(kind: PagedLayer, layers: tuple[int, ...], memory: Memory) -> Pool:
    if isinstance(kind, LatentLayer):
        return LatentPool(kind, layers, memory)
    return AttentionPool(kind, layers, memory)
