"""Resolves an op's cache arguments into the geometries of K and V."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ... import layout as layouts
from ...build.program import Int
from ...formats import CACHE_DTYPES, FORMAT_CHOICES, FORMATS, CacheFormat, parse_formats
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
    key_factor: Operand | None = None
    value_factor: Operand | None = None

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
    formats = _formats(call, cache)
    has_layers = any("L" in axes for axes in parsed)
    for scale, held in zip((cache.key_scale, cache.value_scale), formats, strict=True):
        token_axes = len(held.token_scale(0)[0]) if held else 0
        has_layers |= scale is not None and scale.ndim == 4 + token_axes
    if not has_layers and cache.layer != 0:
        raise call.error("layer", f"0, as layout {layout!r} has no L", cache.layer)

    if value_cache is None:
        found = _geometries(call, cache, key_cache, key_axes, formats, key_dim)
    else:
        found = _geometries(call, cache, key_cache, key_axes, formats[:1], key_dim)
        found += _geometries(call, cache, value_cache, value_axes, formats[1:], None)
    if len(found) == 1 and formats[0] != formats[1]:
        raise call.error("cache_dtype", "one format, as there is no V", repr(cache.cache_dtype))
    key, value = found[0], found[1] if len(found) > 1 else None
    if value_cache and value and _sizes(value) != _sizes(key):
        expected = f"{key_cache.name}'s pages, page size and heads {_sizes(key)}"
        raise call.error(value_cache.name, expected, _sizes(value))
    return key, value


def refuse_four_bit(call: Call, cache: CacheArguments, instead: str) -> None:
    if any(held.bits == 4 for held in parse_formats(cache.cache_dtype) or ()):
        expected = f"a format of 8 bits or more ({instead})"
        raise call.error("cache_dtype", expected, repr(cache.cache_dtype))


def _formats(call: Call, cache: CacheArguments) -> Sequence[CacheFormat | None]:
    """K's and V's; None where the tensor's dtype is all that is known."""
    if cache.cache_dtype is None:
        return None, None
    if formats := parse_formats(cache.cache_dtype):
        return formats
    raise call.error("cache_dtype", FORMAT_CHOICES, repr(cache.cache_dtype))


def _geometries(
    call: Call,
    cache: CacheArguments,
    tensor: Operand,
    axes: tuple[str, ...],
    formats: Sequence[CacheFormat | None],
    key_dim: Int | None,
) -> list[Geometry]:
    """What one tensor holds. `formats` are those that it may hold, and `key_dim` is None for V."""
    check_dtype(call, tensor, (*CACHE_DTYPES, torch.uint8))
    for held in formats:
        if held and tensor.dtype not in (held.dtype, torch.uint8):
            expected = "uint8" if held.argument else f"uint8 or {held.name}"
            raise call.error(tensor.name, f"{expected}, as cache_dtype says", tensor.dtype)
    first, last = formats[0], formats[-1]
    with _blaming(call, tensor.name):
        if "2" in axes and first and last and first.bits != last.bits:
            expected = f"a layout with (2D), or two tensors, for {first.name} beside {last.name}"
            raise LayoutError(expected, repr(cache.layout))
        found = layouts.geometries(
            axes, tensor.dtype, tensor.address, tensor.shape, tensor.strides, cache.layer
        )
        _check_limits(found[0])
        if (
            key_dim is not None
            and not cache.has_latent_format
            and (PACKED in axes or (first and first.bits == 4))
        ):
            found = _with_keys_of(int(key_dim), first, found, PACKED in axes)
        return [
            part
            for rows, held in zip(found, formats, strict=False)
            for part in (held.parts(rows) if held else [rows])
        ]


def _check_limits(rows: Geometry) -> None:
    if not (1 <= rows.heads <= MAX_HEADS and 1 <= rows.heads * rows.head_dim <= MAX_TOKEN_ELEMENTS):
        limits = f"1 to {MAX_HEADS} heads, and 1 to {MAX_TOKEN_ELEMENTS} values in all of them"
        raise LayoutError(limits, f"{rows.heads} heads of {rows.head_dim}")
    if not 1 <= rows.page_size <= MAX_PAGE_SIZE:
        raise LayoutError(f"a page size from 1 to {MAX_PAGE_SIZE}", rows.page_size)


def _with_keys_of(
    key_dim: int, held: CacheFormat | None, found: list[Geometry], is_packed: bool
) -> list[Geometry]:
    """Splits packed rows after K, or checks the bytes of K. `found` has the tensor's own dtype."""
    rows = found[0]
    width = held.row_size(key_dim) * held.dtype.itemsize // rows.dtype.itemsize if held else key_dim
    if not is_packed:
        if held and width != rows.head_dim:
            expected = f"rows of {width} bytes, for {held.name} heads of {key_dim}"
            raise LayoutError(expected, rows.head_dim)
        return found
    if not 1 <= width <= rows.head_dim:
        raise LayoutError(f"a (2D) axis that holds K's {key_dim} values and then V", rows.head_dim)
    if width == rows.head_dim:
        return found
    return [rows.narrow(0, width), rows.narrow(width, rows.head_dim - width)]


def _sizes(cache: Geometry) -> list[Int]:
    return [cache.pages, cache.page_size, cache.heads]


@contextlib.contextmanager
def _blaming(call: Call, argument: str) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise call.error(argument, error.expected, error.got) from None
