"""Resolves an op's cache arguments into the geometries of K and V."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ... import layout as layouts
from ...build.program import Int
from ...formats import CACHE_DTYPES, FORMATS
from ...layout import PACKED, Geometry, LayoutError
from ..planning import Call, Operand
from .views import check_dtype

MAX_HEADS = 1024
MAX_TOKEN_ELEMENTS = 1 << 18  # heads x head size
MAX_PAGE_SIZE = 1 << 24


@dataclass(frozen=True)
class CacheArguments:
    key_cache: Operand
    value_cache: Operand | None = None
    layout: str = "BNHD"
    layer: Int = 0
    cache_dtype: str | None = None
    key_scale: Operand | None = None
    value_scale: Operand | None = None

    @property
    def has_latent_format(self) -> bool:
        return self.cache_dtype in FORMATS and FORMATS[self.cache_dtype].is_latent


def resolve_caches(
    call: Call, cache: CacheArguments, key_dim: Int
) -> tuple[Geometry, Geometry | None]:
    """K, and V if the cache holds one. A (2D) axis splits at `key_dim`.

    Rows of a latent format come as their latent and, if they have one, their RoPE part.
    """
    key_cache, value_cache, layout = cache.key_cache, cache.value_cache, cache.layout
    with _blaming(call, "layout"):
        parsed = layouts.parse(layout)
    key_axes, value_axes = parsed[0], parsed[-1]
    is_joint = any("2" in axes or PACKED in axes for axes in parsed)
    if value_cache is None and len(parsed) == 2:
        raise call.error("value_cache", f"a tensor for layout {layout!r}", None)
    if value_cache is not None and (is_joint or cache.has_latent_format):
        expected = f"None, as {key_cache.name} holds K and V in layout {layout!r}"
        raise call.error(value_cache.name, expected, value_cache.describe())
    if cache.has_latent_format and "2" in key_axes:
        raise call.error(key_cache.name, f"a layout without 2 for {cache.cache_dtype}", layout)
    has_layers = any("L" in axes for axes in parsed)
    has_layers |= any(one and one.ndim == 4 for one in (cache.key_scale, cache.value_scale))
    if not has_layers and cache.layer != 0:
        raise call.error("layer", f"0, as layout {layout!r} has no L", cache.layer)

    found = _geometries(call, cache, key_cache, key_axes)
    if value_cache is not None:
        found += _geometries(call, cache, value_cache, value_axes)
    if PACKED in key_axes and not cache.has_latent_format:
        with _blaming(call, key_cache.name):
            found = _split_packed(found[0], key_dim)
    key, value = found[0], found[1] if len(found) > 1 else None
    if value_cache and value and _sizes(value) != _sizes(key):
        expected = f"{key_cache.name}'s pages, page size and heads {_sizes(key)}"
        raise call.error(value_cache.name, expected, _sizes(value))
    return key, value


def _geometries(
    call: Call, cache: CacheArguments, tensor: Operand, axes: tuple[str, ...]
) -> list[Geometry]:
    held = FORMATS.get(cache.cache_dtype or "")
    check_dtype(call, tensor, (*CACHE_DTYPES, torch.uint8))
    if cache.cache_dtype is not None and held is None:
        raise call.error("cache_dtype", f"one of {', '.join(FORMATS)}", repr(cache.cache_dtype))
    if held and tensor.dtype not in (held.dtype, torch.uint8):
        expected = "uint8" if held.argument else f"uint8 or {held.name}"
        raise call.error(tensor.name, f"{expected}, as cache_dtype says", tensor.dtype)
    with _blaming(call, tensor.name):
        found = layouts.geometries(
            axes, tensor.dtype, tensor.address, tensor.shape, tensor.strides, cache.layer
        )
        one = found[0]
        if not (
            1 <= one.heads <= MAX_HEADS and 1 <= one.heads * one.head_dim <= MAX_TOKEN_ELEMENTS
        ):
            limits = f"1 to {MAX_HEADS} heads, and 1 to {MAX_TOKEN_ELEMENTS} values in all of them"
            raise LayoutError(limits, f"{one.heads} heads of {one.head_dim}")
        if not 1 <= one.page_size <= MAX_PAGE_SIZE:
            raise LayoutError(f"a page size from 1 to {MAX_PAGE_SIZE}", one.page_size)
        return [part for one in found for part in held.parts(one)] if held else found


def _split_packed(both: Geometry, key_dim: Int) -> list[Geometry]:
    width = int(key_dim)
    if not 1 <= width <= both.head_dim:
        raise LayoutError(f"a (2D) axis that holds K's {width} values and then V", both.head_dim)
    if width == both.head_dim:
        return [both]
    return [both.narrow(0, width), both.narrow(width, both.head_dim - width)]


def _sizes(cache: Geometry) -> list[Int]:
    return [cache.pages, cache.page_size, cache.heads]


@contextlib.contextmanager
def _blaming(call: Call, argument: str) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise call.error(argument, error.expected, error.got) from None
