"""The calls that serving a model makes, on meta tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from .. import layout as layouts
from ..cache import AttentionLayer, LatentLayer, PagedKVCache
from ..formats import CacheFormat, formats_named, pair_argument
from .config import Model

SCALE_KINDS = ("tensor", "head", "page", "token", "none")

# None of these is compiled in. They differ from each other and from 1, as real sizes do.
_PAGES, _REQUESTS, _LAYERS = 64, 3, 2
_SPLIT_BYTES = 16  # of the inner part of a split axis

_Pair = Sequence[Tensor | None]  # for K and for V


def cache_object_calls(
    model: Model, dtype: torch.dtype, cache_dtype: torch.dtype | str, page_size: int
) -> None:
    cache = PagedKVCache(
        model.layers, _PAGES * page_size, _REQUESTS, None, 0, page_size, cache_dtype, "meta"
    )
    cache.warm(dtype, trees=True)


def _meta(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _per_request() -> Tensor:
    return _meta(_REQUESTS)


def _starts() -> Tensor:
    return _meta(_REQUESTS + 1)


def _tree() -> Tensor:
    return _meta(_REQUESTS, dtype=torch.int64)


def _table() -> Tensor:
    return _meta(_REQUESTS, _PAGES)


@dataclass(frozen=True)
class Engine:
    """A serving engine that owns dense caches in one layout and calls the ops itself."""

    model: Model
    dtype: torch.dtype
    cache_dtype: torch.dtype | str
    page_size: int
    layout: str
    scales: str
    attends: bool = False  # whether it also has prefills, trees and shared prefixes

    @property
    def formats(self) -> tuple[CacheFormat, CacheFormat]:
        return formats_named("cache_dtype", self.cache_dtype)

    @property
    def _argument(self) -> str | None:
        return pair_argument(*self.formats)

    @property
    def _has_four_bits(self) -> bool:
        return any(format.bits == 4 for format in self.formats)

    def calls(self) -> None:
        self._check_layer_axis()
        for layer in dict.fromkeys(self.model.layers):
            if isinstance(layer, LatentLayer):
                self._latent_calls(layer)
            else:
                self._attention_calls(layer)
        # One binary of each of these serves every call.
        ops, slots, words = torch.ops.jitkv, _per_request(), torch.zeros(1, dtype=torch.int64)
        ops.compute_slots(_table(), _starts(), _per_request(), slots, self.page_size)
        ops.copy_pages([slots], [slots], slots, slots)
        ops.batched_copy(words, words, words, words.device)

    def _check_layer_axis(self) -> None:
        """Strides within a page are compiled in, so they must not span the layers."""
        for axes in layouts.parse(self.layout):
            if "L" in axes and set(axes[axes.index("B") : axes.index("L")]) - {"B", "2"}:
                raise ValueError(
                    f"the kernels of layout {self.layout!r} depend on a pool's number of layers: "
                    "give jitkv.warm a function that makes the calls"
                )

    def _attention_calls(self, layer: AttentionLayer) -> None:
        if self.formats[0].is_latent:
            raise ValueError(f"cache_dtype {self._argument} is only for latent layers, got {layer}")
        if self._computes_scales() and not all(format.takes_scales for format in self.formats):
            raise ValueError(
                f"no one op computes the scales of {self._argument} and writes it: "
                "give jitkv.warm a function that makes the calls"
            )
        widths = (layer.head_size, layer.value_size or layer.head_size)
        caches = self._caches(layer.heads, widths)
        scales = [
            self._scale(layer.heads, *each) for each in zip(self.formats, widths, strict=True)
        ]
        rows = [self._rows(layer.heads, width) for width in widths]
        query = self._rows(layer.query_heads or layer.heads, layer.head_size)
        scaled: dict[str, object] = {"layout": self.layout, "cache_dtype": self._argument}
        scaled |= {"key_scale": scales[0], "value_scale": scales[1]}
        self._write_and_gather(rows, caches, scales, self.layout)
        if not self._computes_scales():
            self._rotary_calls(query, rows, caches, scaled)
        elif self.scales != "page":
            computed = {name.replace("_scale", "_scale_out"): one for name, one in scaled.items()}
            self._rotary_calls(query, rows, caches, computed)
        ops, read = torch.ops.jitkv, (query, *caches, _table(), _per_request())
        for starts in (None, _starts()):
            ops.decode(*read, query_starts=starts, **scaled)
        if self.attends:
            ops.attend(*read, prefixes=ops.find_prefixes(*read[-2:], self.page_size), **scaled)
            for starts, tree in product((None, _starts()), (None, _tree())):
                ops.attend(*read, query_starts=starts, tree=tree, **scaled)

    def _latent_calls(self, layer: LatentLayer) -> None:
        """One tensor is both "BND" and "BN(2D)": rows come whole, or as latent and rotary part."""
        axes, *others = layouts.parse(self.layout)
        if others or "2" in axes:
            raise ValueError(
                f"latent layers need a layout of whole rows, such as BND, got {self.layout!r}"
            )
        whole = "".join(axes).replace(layouts.PACKED, "D")
        widths = (layer.latent_size, layer.rotary_size)
        width = sum(widths)
        format, other = self.formats
        if format != other or self._has_four_bits:
            raise ValueError(f"cache_dtype {self._argument} is not for latent layers, got {layer}")
        cache = self._cache(axes, 1, format.row_size(*widths), format.dtype)
        scale = self._scale(1, format, width)
        # decode_mla reads one scale for a row, so only a whole row can have it computed.
        if layer.rotary_size and "d" not in axes and not self._computes_scales():
            parts = [self._rows(1, part) for part in widths]
            packed = whole.replace("D", layouts.PACKED)
            self._write_and_gather(parts, (cache, None), (scale, scale), packed)
        self._write_and_gather((self._rows(1, width), None), (cache, None), (scale, None), whole)
        query = self._rows(layer.query_heads or 1, width)
        for starts, tree in [(None, None), (_starts(), None)] + [
            (_starts(), _tree())
        ] * self.attends:
            torch.ops.jitkv.decode_mla(
                query, cache, _table(), _per_request(), 1.0, layer.latent_size, whole,
                cache_dtype=self._argument, scale=scale, query_starts=starts, tree=tree,
            )  # fmt: skip
        for counts in (None, _per_request()) if self.model.is_sparse else ():
            torch.ops.jitkv.decode_mla_sparse(
                query, cache, _table(), 1.0, layer.latent_size, whole,
                cache_dtype=self._argument, scale=scale, counts=counts,
            )  # fmt: skip

    def _write_and_gather(self, rows: _Pair, caches: _Pair, scales: _Pair, layout: str) -> None:
        ops, where = torch.ops.jitkv, {"layout": layout, "cache_dtype": self._argument}
        scaled = where | {"key_scale": scales[0], "value_scale": scales[1]}
        if self._computes_scales():
            ops.write_quantized(*rows, *caches, *scales, _per_request(), **where)
        else:
            ops.write(*rows, *caches, _per_request(), **scaled)
        ops.gather(*caches, _table(), _starts(), *rows, **scaled)

    def _rotary_calls(
        self, query: Tensor, rows: _Pair, caches: _Pair, scaled: Mapping[str, object]
    ) -> None:
        head_size, slots = query.shape[2], _per_request()
        sizes = [int(head_size * part) // 2 * 2 for part in self.model.rotary_fractions]
        # Tables, and weights such as Gemma's 1 + w, are often kept in float32.
        dtypes = (self.dtype, torch.float32)
        tables = [_meta(_PAGES, size, dtype=dtype) for size in sizes if size for dtype in dtypes]
        weights = [_meta(head_size, dtype=dtype) for dtype in reversed(dtypes)]
        norms: Sequence[Tensor | None] = weights if self.model.norms_heads else [None]
        for norm, cos_sin, key_out in product(norms, tables, (None, rows[0])):
            torch.ops.jitkv.rotary_write(
                query, *rows, *caches, slots, slots, cos_sin,
                query_norm=norm, key_norm=norm, key_out=key_out, **scaled,
            )  # fmt: skip

    def _rows(self, heads: int, width: int) -> Tensor:
        return _meta(_REQUESTS, heads, width, dtype=self.dtype)

    def _computes_scales(self) -> bool:
        takes_scales = any(format.takes_scales for format in self.formats)
        return self._has_four_bits or (takes_scales and self.scales in ("page", "token"))

    def _scale(self, heads: int, format: CacheFormat, width: int) -> Tensor | None:
        if format.bits == 4 or (self._has_four_bits and self.scales != "page"):
            shape, dtype = format.token_scale(width)
            return _meta(_PAGES, self.page_size, heads, *shape, dtype=dtype)
        if not format.takes_scales or self.scales == "none":
            return None
        shapes = [(1,), (heads,), (_PAGES, 1, heads), (_PAGES, self.page_size, heads)]
        return _meta(*shapes[SCALE_KINDS.index(self.scales)], dtype=torch.float32)

    def _caches(self, heads: int, widths: tuple[int, int]) -> tuple[Tensor, Tensor | None]:
        parsed = layouts.parse(self.layout)
        dtypes = [format.dtype for format in self.formats]
        sizes = [format.row_size(n) for format, n in zip(self.formats, widths, strict=True)]
        if dtypes[0] != dtypes[1] and {"2", layouts.PACKED} & set(parsed[0]):
            sizes = [size * dtype.itemsize for size, dtype in zip(sizes, dtypes, strict=True)]
            dtypes = [torch.uint8] * 2
        if layouts.PACKED in parsed[0]:
            return self._cache(parsed[0], heads, sum(sizes), dtypes[0]), None
        if "2" in parsed[0] and widths[0] != widths[1]:
            raise ValueError(f"layout {self.layout!r} needs K and V equally wide, got {widths}")
        key = self._cache(parsed[0], heads, sizes[0], dtypes[0])
        return key, None if "2" in parsed[0] else self._cache(
            parsed[-1], heads, sizes[1], dtypes[1]
        )

    def _cache(self, axes: Sequence[str], heads: int, width: int, dtype: torch.dtype) -> Tensor:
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
