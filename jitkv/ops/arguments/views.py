"""Checks operands, and describes them as the structs that templates/common/address.h reads."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from ...build.params import Params, Pointer
from ...build.program import Int
from ...formats import Format, dtype_name
from ...layout import Axis, Geometry
from ..planning import Call, Operand

ACCESS_BYTES = 16
_INDEX_DTYPES = (torch.int32, torch.int64)
_LARGEST_PAGE = 1 << 62


def check_dtype(call: Call, operand: Operand, allowed: Collection[torch.dtype]) -> None:
    if operand.dtype not in allowed:
        raise call.error(operand.name, " or ".join(map(dtype_name, allowed)), operand.dtype)
    if operand.address & (operand.itemsize - 1):
        raise call.error(operand.name, f"an address aligned to {operand.itemsize}", operand.address)


def check_writable(call: Call, *operands: Operand | None) -> None:
    """Refuses a view in which two elements are one, as after `expand` or `unfold`."""
    for operand in filter(None, operands):
        _check_distinct(call, operand)


def _check_distinct(call: Call, operand: Operand) -> None:
    axes = zip(operand.strides, operand.shape, strict=True)
    ordered = sorted((axis for axis in axes if axis[1] != 1), key=lambda axis: axis[0])
    inner_stride: Int = 1
    inner_end: Int = 1
    for stride, size in ordered:
        if stride < inner_end and stride % inner_stride == 0 and 0 not in operand.shape:
            got = f"shape {list(operand.shape)} with byte strides {list(operand.strides)}"
            raise call.error(operand.name, "a tensor whose elements are distinct", got)
        inner_stride, inner_end = stride or 1, stride * size


def as_rows(call: Call, operand: Operand, heads: int, width: int) -> Operand:
    """The operand as [tokens, heads, width]. With one head it may come as [tokens, width]."""
    rows = operand.unsqueeze(1) if operand.ndim == 2 and heads == 1 else operand
    if rows.ndim != 3 or rows.shape[1:] != (heads, width):
        raise call.error(operand.name, f"shape [tokens, {heads}, {width}]", list(operand.shape))
    return rows


def widest_access(limit: int, run: int, alignment: Int, itemsize: int) -> int:
    """The most elements, up to the power of two `limit`, that one load or store can move."""
    access = min(limit, ACCESS_BYTES // itemsize)
    while access > 1 and (run % access or alignment & (access * itemsize - 1)):
        access //= 2
    return access


def rows_params(
    call: Call, rows: Operand, vector: int = 1, format: Format | None = None, other_stride: Int = 0
) -> Params:
    """A [tokens, heads, width] tensor, read or written `vector` elements at a time."""
    token_stride, head_stride, dim_stride = rows.strides
    if rows.shape[1] == 1:
        head_stride = 0
    is_dense = dim_stride == rows.itemsize
    alignment = rows.address | token_stride | head_stride | other_stride
    return {
        "address": Pointer(rows.address),
        "format": format or Format(rows.dtype),
        "access": widest_access(vector, vector if is_dense else 1, alignment, rows.itemsize),
        "token_stride": call.at_run_time(token_stride),
        "head_stride": _stride(call, head_stride, token_stride),
        "dim_stride": call.specialise(dim_stride) if is_dense else call.at_run_time(dim_stride),
    }


def cache_params(
    call: Call,
    cache: Geometry,
    vector: int = 1,
    format: Format | None = None,
    is_tiled: bool = False,
) -> Params:
    """K or V of one layer, read or written `vector` dims at a time.

    A kernel that reads it in tiles needs the inner sizes of its axes as constants.
    """

    def axis_params(axis: Axis) -> Params:
        return {
            "stride": _stride(call, axis.stride, cache.page_stride),
            "inner": int(axis.inner) if is_tiled else call.specialise(axis.inner),
            "inner_stride": _stride(call, axis.inner_stride, cache.page_stride),
        }

    itemsize, packing = cache.dtype.itemsize, cache.packing
    return {
        "address": Pointer(cache.address),
        "format": format or Format(cache.dtype),
        "scale_block": cache.scale_block,
        "scale_offset": cache.head_dim * itemsize if cache.scale_block else 0,
        "access": packing
        * widest_access(
            max(vector // packing, 1), cache.dim.run(itemsize), cache.alignment(cache.dim), itemsize
        ),
        "page_stride": call.at_run_time(cache.page_stride),
        "head_stride": _stride(call, cache.head.stride, cache.page_stride),
        "token": axis_params(cache.token),
        "dim": axis_params(cache.dim),
    }


def index_params(call: Call, indices: Operand, length: Int | None = None) -> Params:
    """A list of int32 or int64, of the given length if there is one."""
    check_dtype(call, indices, _INDEX_DTYPES)
    if indices.ndim != 1 or (length is not None and indices.shape[0] != length):
        expected = "one axis" if length is None else f"shape [{length}]"
        raise call.error(indices.name, expected, f"shape {list(indices.shape)}")
    return {
        "address": Pointer(indices.address),
        "stride": call.at_run_time(indices.strides[0]),
        "bytes": call.at_run_time(indices.itemsize),
    }


@dataclass(frozen=True)
class TableArguments:
    """A [requests, columns] page table, and how its entries become pages."""

    page_table: Operand
    page_scale: Int
    page_offset: Int


def table_params(call: Call, given: TableArguments) -> Params:
    table, page_scale, page_offset = given.page_table, given.page_scale, given.page_offset
    check_dtype(call, table, _INDEX_DTYPES)
    if table.ndim != 2:
        raise call.error(table.name, "shape [requests, pages]", list(table.shape))
    if page_scale < 1 or page_scale >= 1 << 31:
        raise call.error("page_scale", "a number from 1 to 2^31 - 1", page_scale)
    if page_offset < 0 or page_offset >= _LARGEST_PAGE:
        raise call.error("page_offset", "a number from 0 to 2^62 - 1", page_offset)
    return {
        "address": Pointer(table.address),
        "row_stride": call.at_run_time(table.strides[0]),
        "column_stride": call.at_run_time(table.strides[1]),
        "bytes": call.at_run_time(table.itemsize),
        "columns": call.at_run_time(table.shape[1]),
        "page_scale": call.at_run_time(page_scale),
        "page_offset": call.at_run_time(page_offset),
        "largest_entry": call.at_run_time(_LARGEST_PAGE // page_scale),
    }


def _stride(call: Call, stride: Int, outer_stride: Int) -> Int:
    # Strides beyond the page's or the token's grow with the pool or the batch.
    if stride == 0 or stride < outer_stride:
        return call.specialise(stride)
    return call.at_run_time(stride)
