"""Reads a pair of tensors as pools of pages whose axes match."""

from dataclasses import dataclass, replace

from ... import layout as layouts
from ...build.program import Int
from ...layout import PACKED, Axis, LayoutError
from ..planning import Call, Operand
from .nest import offset_of

_ABSENT = (1, 0)


@dataclass(frozen=True)
class Pool:
    operand: Operand
    pages: Int
    page_stride: Int
    axes: tuple[Axis, ...]  # of one page, with every number pinned

    @property
    def page_shape(self) -> list[int]:
        return [axis.size for axis in self.axes]


def plain_pools(call: Call, src: Operand, dst: Operand) -> tuple[Pool, Pool]:
    """Axis 0 is the page, and the others match one to one."""

    def pool(operand: Operand) -> Pool:
        if operand.ndim == 0:
            raise call.error(operand.name, "a tensor whose first axis is the page", "a scalar")
        page, *others = zip(operand.shape, operand.strides, strict=True)
        return Pool(operand, *page, tuple(_axis(part) for part in others))

    return _matching(call, pool(src), pool(dst), "pages of shape")


def laid_out_pools(
    call: Call, src: Operand, dst: Operand, src_layout: str, dst_layout: str
) -> tuple[Pool, Pool]:
    parts = _parts(call, src, src_layout), _parts(call, dst, dst_layout)
    has_kv_axis = any("2" in found for found in parts)

    def pool(operand: Operand, found: dict[str, tuple[Int, Int]]) -> Pool:
        layers, kv, heads = (_axis(found.get(letter, _ABSENT)) for letter in "L2H")
        tokens = _axis(found.get("N", _ABSENT), found.get("n", _ABSENT))
        dims = _axis(found.get("D") or found[PACKED], found.get("d", _ABSENT))
        if "2" in found and kv.size != 2:
            raise call.error(operand.name, "size 2 on the K-or-V axis", operand.describe())
        if PACKED in found and has_kv_axis:
            if dims.size % (2 * dims.inner):
                raise call.error(operand.name, "a (2D) axis of two halves", operand.describe())
            half = dims.size // 2
            kv, dims = Axis(2, offset_of(dims, half)), replace(dims, size=half)
        return Pool(operand, *found["B"], (layers, kv, tokens, heads, dims))

    shape_name = "pages of [layers, K or V, tokens, heads, width] ="
    return _matching(call, pool(src, parts[0]), pool(dst, parts[1]), shape_name)


def _parts(call: Call, operand: Operand, layout: str) -> dict[str, tuple[Int, Int]]:
    """The size and stride that go with each letter."""
    try:
        letters, *more = layouts.parse(layout)
        if more:
            raise LayoutError("one layout for each tensor", repr(layout))
    except LayoutError as error:
        raise call.error(f"the layout of {operand.name}", error.expected, error.got) from None
    if len(letters) != operand.ndim:
        expected = f"{len(letters)} axes for layout {layout}"
        raise call.error(operand.name, expected, f"shape {list(operand.shape)}")
    return dict(zip(letters, zip(operand.shape, operand.strides, strict=True), strict=True))


def _axis(outer: tuple[Int, Int], inner: tuple[Int, Int] = _ABSENT) -> Axis:
    axis = Axis.of(outer, inner)
    return Axis(axis.size, int(axis.stride), axis.inner, int(axis.inner_stride))


def _matching(call: Call, src: Pool, dst: Pool, shape_name: str) -> tuple[Pool, Pool]:
    source, target = src.operand, dst.operand
    if target.dtype != source.dtype:
        raise call.error(target.name, f"{source.name}'s dtype {source.dtype}", target.dtype)
    if dst.page_shape != src.page_shape:
        expected = f"{shape_name} {src.page_shape}, as in {source.name}"
        raise call.error(target.name, expected, dst.page_shape)
    return src, dst
