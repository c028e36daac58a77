"""A layout string and a tensor's sizes and strides -> one Geometry, whatever the layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from .build.program import Int

PACKED = "(2D)"
# Elements that lie two to a byte, the even one in the low half.
UINT4: torch.dtype = torch.uint4  # type: ignore[attr-defined]
E2M1 = torch.float4_e2m1fn_x2
FOUR_BIT_DTYPES = (UINT4, E2M1)
_SHORTHANDS = {"NHD": "BNHD", "HND": "BHND"}


class LayoutError(ValueError):
    """What was expected and what came. The planner adds the op and the argument."""

    def __init__(self, expected: str, got: object) -> None:
        super().__init__(f"expected {expected}, got {got}")
        self.expected, self.got = expected, got


def parse(layout: str) -> tuple[tuple[str, ...], ...]:
    """The axes of one tensor, or of K's and V's."""
    parts = layout.split(",")
    if len(parts) > 2:
        raise LayoutError('one layout, or two as "K,V"', repr(layout))
    return tuple(_parse_one(part.strip()) for part in parts)


def _parse_one(layout: str) -> tuple[str, ...]:
    text = _SHORTHANDS.get(layout, layout)
    axes = tuple(re.findall(r"\(2D\)|[BNHDL2nd]", text))
    if "".join(axes) != text or len(set(axes)) != len(axes):
        raise LayoutError(
            "the axes B, N, H, D, 2, L, n, d and (2D), each at most once", repr(layout)
        )
    if "B" not in axes or ("D" in axes) == (PACKED in axes):
        raise LayoutError("a layout with B, and with either D or (2D)", repr(layout))
    if "2" in axes and PACKED in axes:
        raise LayoutError("a layout with 2 or (2D), not both", repr(layout))
    if "n" in axes and "N" not in axes:
        raise LayoutError("N in a layout that has n", repr(layout))
    return axes


@dataclass(frozen=True)
class Axis:
    """Index i lies at i // inner * stride + i % inner * inner_stride bytes."""

    size: int
    stride: Int
    inner: int = 1
    inner_stride: Int = 0

    @staticmethod
    def of(outer: tuple[Int, Int], inner: tuple[Int, Int]) -> "Axis":
        """From the (size, stride) of two parts, joined where one stride describes both."""
        (outer_size, stride), (inner_size, inner_stride) = outer, inner
        size, inner_size = int(outer_size) * int(inner_size), int(inner_size)
        if size <= 1:
            return Axis(size, 0)
        if inner_size == 1:
            return Axis(size, stride)
        if size == inner_size or stride == inner_stride * inner_size:
            return Axis(size, inner_stride)
        return Axis(size, stride, inner_size, inner_stride)

    def run(self, itemsize: int) -> int:
        """The length of its runs of neighbouring elements."""
        if self.inner > 1:
            return self.inner if self.inner_stride == itemsize else 1
        return self.size if self.stride == itemsize else 1

    def strides_between_runs(self, itemsize: int) -> Int:
        """Their bitwise or, which shows their common alignment."""
        if self.run(itemsize) == 1:
            return self.stride | self.inner_stride
        return self.stride if self.inner > 1 else 0


@dataclass(frozen=True)
class Geometry:
    """K or V of one layer. Strides are in bytes."""

    dtype: torch.dtype
    address: Int
    pages: Int
    page_stride: Int
    token: Axis
    head: Axis
    dim: Axis  # for a 4-bit dtype it counts bytes
    scale_block: int = 0  # if not 0, the values are followed by an fp32 scale for this many of them

    @property
    def page_size(self) -> int:
        return self.token.size

    @property
    def heads(self) -> int:
        return self.head.size

    @property
    def packing(self) -> int:
        """The values at one index of `dim`."""
        return 2 if self.dtype in FOUR_BIT_DTYPES else 1

    @property
    def head_dim(self) -> int:
        return self.dim.size * self.packing

    def narrow(self, start: int, width: int) -> "Geometry":
        """To these indices of `dim`."""
        dim = self.dim
        if start % dim.inner or width % dim.inner:
            raise LayoutError(f"widths that are multiples of d = {dim.inner}", f"{start}, {width}")
        address = self.address + start // dim.inner * dim.stride
        return replace(self, address=address, dim=replace(dim, size=width))

    def reinterpret(self, dtype: torch.dtype) -> "Geometry":
        """Reads a geometry of bytes as `dtype`."""
        size, dim = dtype.itemsize, self.dim
        if size == 1:
            return replace(self, dtype=dtype)
        bits = self.alignment(along=dim)
        if dim.run(1) % size or bits & (size - 1):
            expected = f"rows of adjacent bytes, aligned to {size}, to hold {dtype}"
            got = f"runs of {dim.run(1)} bytes, aligned to {bits & (0 - bits)}"
            raise LayoutError(expected, got)
        if dim.inner > 1:
            dim = Axis.of((dim.size // dim.inner, dim.stride), (dim.inner // size, size))
        else:
            dim = Axis(dim.size // size, size)
        return replace(self, dtype=dtype, dim=dim)

    def alignment(self, along: Axis) -> Int:
        """A number as aligned as the start of every run of the axis `along`."""
        bits = self.address | self.page_stride | along.strides_between_runs(self.dtype.itemsize)
        for axis in (self.token, self.head, self.dim):
            if axis is not along:
                bits = bits | axis.stride | axis.inner_stride
        return bits


def geometries(
    axes: Sequence[str],
    dtype: torch.dtype,
    address: Int,
    shape: Sequence[Int],
    strides: Sequence[Int],
    layer: Int,
) -> list[Geometry]:
    """One geometry, or K's and V's for a layout with 2. `strides` are in bytes."""
    if len(shape) != len(axes):
        raise LayoutError(f"{len(axes)} axes for layout {''.join(axes)}", f"shape {list(shape)}")
    found = dict(zip(axes, zip(shape, strides, strict=True), strict=True))
    absent = (1, 0)
    if "L" in found:
        layers, stride = found["L"]
        if layer < 0 or layer >= layers:
            raise LayoutError(f"a layer from 0 to {layers - 1}", f"layer {layer}")
        address = address + layer * stride
    first = Geometry(
        dtype,
        address,
        *found["B"],
        token=Axis.of(found.get("N", absent), found.get("n", absent)),
        head=Axis.of(found.get("H", absent), absent),
        dim=Axis.of(found.get("D") or found[PACKED], found.get("d", absent)),
    )
    if "2" not in found:
        return [first]
    count, stride = found["2"]
    if count != 2:
        raise LayoutError("size 2 on the K-or-V axis", f"shape {list(shape)}")
    return [first, replace(first, address=address + stride)]
