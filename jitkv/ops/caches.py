"""Resolves an op's cache arguments into the geometries of K and V."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from .. import layout as layouts
from ..build.program import Int
from ..formats import (
    CACHE_DTYPES,
    LATENT_WIDTH,
    ROTARY_WIDTH,
    TILED_LATENT_BYTES,
    TILED_ROW_BYTES,
    TILED_ROWS,
    dtype_name,
)
from ..layout import PACKED, Geometry, LayoutError
from .call import Call
from .operand import Operand
from .views import check_dtype

MAX_HEADS = 1024
MAX_TOKEN_ELEMENTS = 1 << 18  # heads x head size
MAX_PAGE_SIZE = 1 << 24
_DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in CACHE_DTYPES}


def resolve_caches(
    call: Call,
    key_cache: Operand,
    value_cache: Operand | None,
    layout: str,
    layer: Int,
    cache_dtype: str | None,
    key_width: Int,
    *scales: Operand | None,
) -> tuple[Geometry, Geometry | None]:
    """K, and V if the cache holds one. A (2D) axis splits at `key_width`.

    DeepSeek's rows always come as their latent part and, if they have one, their rotary part.
    """
    with _blaming(call, "layout"):
        parsed = layouts.parse(layout)
    key_axes, value_axes = parsed[0], parsed[-1]
    is_joint = any("2" in axes or PACKED in axes for axes in parsed)
    if value_cache is None and len(parsed) == 2:
        raise call.error("value_cache", f"a tensor for layout {layout!r}", None)
    if value_cache is not None and (is_joint or cache_dtype == TILED_ROWS):
        expected = f"None, as {key_cache.name} holds K and V in layout {layout!r}"
        raise call.error(value_cache.name, expected, value_cache.describe())
    has_layers = any("L" in axes for axes in parsed) or any(s and s.ndim == 4 for s in scales)
    if not has_layers and layer != 0:
        raise call.error("layer", f"0, as layout {layout!r} has no L", layer)

    found = _geometries(call, key_cache, key_axes, layer, cache_dtype)
    if value_cache is not None:
        found += _geometries(call, value_cache, value_axes, layer, cache_dtype)
    with _blaming(call, key_cache.name):
        if cache_dtype == TILED_ROWS:
            found = _split_tiled(found)
        elif PACKED in key_axes:
            found = _split_packed(found[0], key_width)
    key, value = found[0], found[1] if len(found) > 1 else None
    if value_cache and value and _sizes(value) != _sizes(key):
        expected = f"{key_cache.name}'s pages, page size and heads {_sizes(key)}"
        raise call.error(value_cache.name, expected, _sizes(value))
    return key, value


def _geometries(
    call: Call, cache: Operand, axes: tuple[str, ...], layer: Int, cache_dtype: str | None
) -> list[Geometry]:
    check_dtype(
        call, cache, (torch.uint8,) if cache_dtype == TILED_ROWS else (*CACHE_DTYPES, torch.uint8)
    )
    held = cache.dtype
    if cache_dtype not in (None, TILED_ROWS):
        if cache_dtype not in _DTYPES_BY_NAME:
            names = ", ".join([*_DTYPES_BY_NAME, TILED_ROWS])
            raise call.error("cache_dtype", f"one of {names}", repr(cache_dtype))
        held = _DTYPES_BY_NAME[cache_dtype]
        if cache.dtype not in (held, torch.uint8):
            raise call.error(
                cache.name, f"uint8 or {cache_dtype}, as cache_dtype says", cache.dtype
            )
    with _blaming(call, cache.name):
        found = layouts.geometries(
            axes, cache.dtype, cache.address, cache.shape, cache.strides, layer
        )
        one = found[0]
        if not (1 <= one.heads <= MAX_HEADS and 1 <= one.heads * one.width <= MAX_TOKEN_ELEMENTS):
            limits = f"1 to {MAX_HEADS} heads, and 1 to {MAX_TOKEN_ELEMENTS} values in all of them"
            raise LayoutError(limits, f"{one.heads} heads of {one.width}")
        if not 1 <= one.page_size <= MAX_PAGE_SIZE:
            raise LayoutError(f"a page size from 1 to {MAX_PAGE_SIZE}", one.page_size)
        return found if held == cache.dtype else [one.reinterpret(held) for one in found]


def _split_packed(both: Geometry, key_width: Int) -> list[Geometry]:
    width = int(key_width)
    if not 1 <= width <= both.width:
        raise LayoutError(f"a (2D) axis that holds K's {width} values and then V", both.width)
    if width == both.width:
        return [both]
    return [both.narrow(0, width), both.narrow(width, both.width - width)]


def _split_tiled(found: list[Geometry]) -> list[Geometry]:
    rows = found[0]
    if (
        len(found) > 1
        or rows.dim.run(1) not in (TILED_LATENT_BYTES, TILED_ROW_BYTES)
        or rows.dim.inner > 1
    ):
        expected = f"rows of {TILED_ROW_BYTES} or {TILED_LATENT_BYTES} adjacent bytes"
        raise LayoutError(expected, f"{rows.width} with stride {rows.dim.stride}")
    rows.reinterpret(torch.float32)  # checks the scales' alignment
    latent = replace(rows.narrow(0, LATENT_WIDTH), dtype=torch.float8_e4m3fn, has_tile_scales=True)
    if rows.width == TILED_LATENT_BYTES:
        return [latent]
    return [latent, rows.narrow(TILED_LATENT_BYTES, 2 * ROTARY_WIDTH).reinterpret(torch.bfloat16)]


def _sizes(cache: Geometry) -> list[Int]:
    return [cache.pages, cache.page_size, cache.heads]


@contextlib.contextmanager
def _blaming(call: Call, argument: str) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise call.error(argument, error.expected, error.got) from None
