"""Turns the axes of a source page and a target page into one loop nest over both."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...layout import Axis
from ..arguments.views import ACCESS_BYTES

# One less than templates/copies/pages.h has room for, since staging makes a loop of the tile.
MAX_LOOPS = 7

Offsets = tuple[int, int]  # in the source and in the target


class Loop(NamedTuple):
    size: int
    src_stride: int
    dst_stride: int


class Nest(NamedTuple):
    """The loops, innermost first, visit units. A unit is `width` bytes, or a square tile whose rows
    have `width` bytes and lie `tile`'s strides apart, and which is transposed on the way."""

    width: int
    loops: tuple[Loop, ...]
    tile: Loop = Loop(1, 0, 0)

    def words(self) -> list[int]:
        """As the struct of the same name."""
        padding = [Loop(1, 0, 0)] * (MAX_LOOPS + 1 - len(self.loops))
        return [self.width, len(self.loops), *itertools.chain(self.tile, *self.loops, *padding)]


def offset_of(axis: Axis, index: int) -> int:
    outer, inner = divmod(index, axis.inner)
    return outer * int(axis.stride) + inner * int(axis.inner_stride)


@functools.lru_cache(maxsize=256)
def plan_nest(
    src: tuple[Axis, ...],
    dst: tuple[Axis, ...],
    item_size: int,
    alignment: int,
    follow_source: bool,
    may_tile: bool,
) -> tuple[Nest, list[Offsets]]:
    """A nest for pages with these axes, and the offsets in the pages at which to run it.

    `alignment` divides the address of every page. Neighbouring units are neighbours in the source
    if `follow_source`, else in the target.
    """
    matched = [_match(*axes) for axes in zip(src, dst, strict=True)]
    loops = [loop for axis_loops, _ in matched for loop in axis_loops]
    run, *outer = _merge([Loop(item_size, 1, 1), *loops], follow_source)
    repeats = [offsets for _, offsets in matched]
    while len(outer) >= MAX_LOOPS:
        size, src_stride, dst_stride = outer.pop(outer.index(min(outer)))
        repeats.append([(i * src_stride, i * dst_stride) for i in range(size)])
    starts = [
        (sum(src for src, _ in choice), sum(dst for _, dst in choice))
        for choice in itertools.product(*repeats)
    ]
    alignment = math.gcd(alignment, *itertools.chain(*starts))
    if (
        may_tile
        and run.size == item_size
        and (nest := _tile(outer, item_size, alignment, follow_source))
    ):
        return nest, starts
    width = math.gcd(ACCESS_BYTES, alignment, run.size, *_strides(outer))
    inner = [Loop(run.size // width, width, width)] if run.size > width or not outer else []
    return Nest(width, (*inner, *outer)), starts


def _match(src: Axis, dst: Axis) -> tuple[list[Loop], list[Offsets]]:
    def offsets(index: int) -> Offsets:
        return offset_of(src, index), offset_of(dst, index)

    def loops(*steps: int) -> list[Loop]:
        return [Loop(end // step, *offsets(step)) for step, end in itertools.pairwise(steps)]

    run, period = math.gcd(src.inner, dst.inner), math.lcm(src.inner, dst.inner)
    if period in (src.inner, dst.inner):
        return loops(1, run, period, src.size), [(0, 0)]
    # Splits such as 2 and 3 do not nest, but their pattern repeats.
    return loops(1, run) + loops(period, src.size), [offsets(i) for i in range(0, period, run)]


def _merge(loops: Sequence[Loop], follow_source: bool) -> list[Loop]:
    """Keeps the first loop first, sorts the others, and joins those that continue each other."""
    others = (loop for loop in loops[1:] if loop.size > 1)
    merged = [loops[0]]
    for loop in sorted(others, key=lambda loop: loop[1 if follow_source else 2]):
        size, src_stride, dst_stride = merged[-1]
        if loop[1:] == (size * src_stride, size * dst_stride):
            merged[-1] = Loop(size * loop.size, src_stride, dst_stride)
        else:
            merged.append(loop)
    return merged


def _strides(loops: Sequence[Loop]) -> list[int]:
    return [stride for loop in loops for stride in loop[1:]]


def _tile(loops: list[Loop], item_size: int, alignment: int, follow_source: bool) -> Nest | None:
    """For pages that are dense along different axes: wide accesses on both sides."""
    side = {1: 8, 2: 8, 4: 4}.get(item_size)
    across = next((loop for loop in loops if loop.src_stride == item_size), None)
    down = next((loop for loop in loops if loop.dst_stride == item_size), None)
    if side is None or across is None or down is None or across.size % side or down.size % side:
        return None
    width, tile = side * item_size, Loop(side, down.src_stride, across.dst_stride)
    outer = [
        Loop(loop.size // side, loop.src_stride * side, loop.dst_stride * side)
        if loop is across or loop is down
        else loop
        for loop in loops
    ]
    if math.gcd(alignment, *_strides([tile, *outer])) % width:
        return None
    first, *others = _merge([Loop(1, width, width), *outer], follow_source)
    return Nest(width, tuple(others if others and first.size == 1 else [first, *others]), tile)
