"""The calls that serving a model makes, on meta tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from .. import layout as layouts
from ..cache import AttentionLayer, LatentLayer, PagedKVCache
from ..formats import LARGEST, TILED_ROWS
from .config import Model

SCALE_KINDS = ("tensor", "head", "page", "token")

# None of these is compiled in. They differ from each other and from 1, as real sizes do.
_PAGES, _REQUESTS, _LAYERS = 64, 3, 2
_SPLIT_BYTES = 16  # of the inner part of a split axis
_TILED_ROW_BYTES = 656


def cache_object_calls(
    model: Model, dtype: torch.dtype, cache_dtype: torch.dtype | str, page_size: int
) -> None:
    cache = PagedKVCache(
        model.layers, _PAGES * page_size, _REQUESTS, None, 0, page_size, cache_dtype, "meta"
    )
    cache.warm(dtype)


def _meta(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(frozen=True)
class Engine:
    """A serving engine that owns dense caches in one layout and calls the ops itself."""

    model: Model
    dtype: torch.dtype
    cache_dtype: torch.dtype | str
    page_size: int
    layout: str
    scales: str

    def calls(self) -> None:
        for layer in dict.fromkeys(self.model.layers):
            self._layer_calls(layer)

    def _layer_calls(self, layer: AttentionLayer | LatentLayer) -> None:
        ops = torch.ops.jitkv
        if isinstance(layer, LatentLayer):
            heads, widths = 1, (layer.latent_size, layer.rotary_size)
        else:
            heads, widths = layer.heads, (layer.head_size, layer.value_size or layer.head_size)
        caches = self._caches(heads, widths)
        key, value = (_meta(_REQUESTS, heads, width, dtype=self.dtype) for width in widths)
        slots = _meta(_REQUESTS, dtype=torch.int64)
        table, starts = _meta(_REQUESTS, _PAGES), _meta(_REQUESTS + 1)
        scale = self._scale(heads)
        where = {"layout": self.layout, "cache_dtype": self._tiled()}
        scaled = where | {"key_scale": scale, "value_scale": scale}

        if scale is not None and self.scales in ("page", "token"):
            ops.write_quantized(key, value, *caches, scale, scale, slots, **where)
        else:
            ops.write(key, value, *caches, slots, **scaled)
            if isinstance(layer, AttentionLayer):
                self._rotary_calls(layer, key, value, caches, slots, scaled)
        ops.gather(*caches, table, starts, key, value, **scaled)
        for positions in (None, slots):
            lengths = _meta(_REQUESTS)
            ops.compute_slots(table, starts, lengths, slots, self.page_size, positions=positions)
        for query_starts in (None, starts):
            self._decode_call(layer, caches, table, query_starts, scale)
        ops.copy_pages([key], [key], slots, slots)  # one kernel serves every copy

    def _rotary_calls(
        self,
        layer: AttentionLayer,
        key: Tensor,
        value: Tensor,
        caches: Sequence[Tensor | None],
        slots: Tensor,
        scaled: Mapping[str, object],
    ) -> None:
        query = _meta(
            _REQUESTS, layer.query_heads or layer.heads, layer.head_size, dtype=self.dtype
        )
        sizes = [int(layer.head_size * part) // 2 * 2 for part in self.model.rotary_fractions]
        # Tables, and weights such as Gemma's 1 + w, are often kept in float32.
        dtypes = (self.dtype, torch.float32)
        tables = [_meta(_PAGES, size, dtype=dtype) for size in sizes if size for dtype in dtypes]
        weights = [_meta(layer.head_size, dtype=dtype) for dtype in reversed(dtypes)]
        norms: Sequence[Tensor | None] = weights if self.model.norms_heads else [None]
        for norm, cos_sin, key_out in product(norms, tables, (None, key)):
            torch.ops.jitkv.rotary_write(
                query, key, value, *caches, slots, slots, cos_sin,
                query_norm=norm, key_norm=norm, key_out=key_out, **scaled,
            )  # fmt: skip

    def _decode_call(
        self,
        layer: AttentionLayer | LatentLayer,
        caches: Sequence[Tensor | None],
        table: Tensor,
        query_starts: Tensor | None,
        scale: Tensor | None,
    ) -> None:
        lengths = _meta(_REQUESTS)
        shared = {"layout": self.layout, "cache_dtype": self._tiled(), "query_starts": query_starts}
        if isinstance(layer, LatentLayer):
            width = layer.latent_size + layer.rotary_size
            query = _meta(_REQUESTS, layer.query_heads or 1, width, dtype=self.dtype)
            torch.ops.jitkv.decode_mla(
                query, caches[0], table, lengths, 1.0, layer.latent_size, scale=scale, **shared
            )
            return
        query = _meta(
            _REQUESTS, layer.query_heads or layer.heads, layer.head_size, dtype=self.dtype
        )
        torch.ops.jitkv.decode(
            query, *caches, table, lengths, key_scale=scale, value_scale=scale, **shared
        )

    def _tiled(self) -> str | None:
        return TILED_ROWS if self.cache_dtype == TILED_ROWS else None

    def _scale(self, heads: int) -> Tensor | None:
        if self.cache_dtype not in LARGEST:
            return None
        shapes = [(1,), (heads,), (_PAGES, 1, heads), (_PAGES, self.page_size, heads)]
        return _meta(*shapes[SCALE_KINDS.index(self.scales)], dtype=torch.float32)

    def _caches(self, heads: int, widths: tuple[int, int]) -> tuple[Tensor, Tensor | None]:
        parsed = layouts.parse(self.layout)
        if self._tiled():
            return self._cache(parsed[0], heads, _TILED_ROW_BYTES), None
        if layouts.PACKED in parsed[0]:
            return self._cache(parsed[0], heads, sum(widths)), None
        key = self._cache(parsed[0], heads, widths[0])
        return key, None if "2" in parsed[0] else self._cache(parsed[-1], heads, widths[1])

    def _cache(self, axes: Sequence[str], heads: int, width: int) -> Tensor:
        dtype = self.cache_dtype if isinstance(self.cache_dtype, torch.dtype) else torch.uint8
        inner = _SPLIT_BYTES // dtype.itemsize
        sizes = {"B": _PAGES, "L": _LAYERS, "2": 2, "H": heads, "n": inner, "d": inner}
        for outer, part, size in (("N", "n", self.page_size), ("D", "d", width)):
            if part in axes and size % inner:
                raise ValueError(f"layout {self.layout!r} splits {outer} by {inner}, got {size}")
            sizes[outer] = size // inner if part in axes else size
        sizes[layouts.PACKED] = sizes["D"]
        if "N" not in axes and self.page_size != 1:
            raise ValueError(f"layout {self.layout!r} has a page size of 1, got {self.page_size}")
        if "H" not in axes and heads != 1:
            raise ValueError(f"layout {self.layout!r} has one KV head, but the model has {heads}")
        return _meta(*(sizes[axis] for axis in axes), dtype=dtype)
