"""Resolves a scale argument: its shape picks its kind."""

import enum
from dataclasses import dataclass

import torch

from ...build.params import Params, Pointer
from ...build.program import Int
from ...formats import LARGEST
from ...layout import Geometry
from ..planning import Call, Operand
from .views import check_dtype


class ScaleKind(enum.IntEnum):
    """In the order of templates/common/address.h."""

    NONE = 0
    TENSOR = 1
    HEAD = 2
    PAGE = 3
    TOKEN = 4


@dataclass(frozen=True)
class Scale:
    kind: ScaleKind = ScaleKind.NONE
    address: Int = 0
    page_stride: Int = 0
    token_stride: Int = 0
    head_stride: Int = 0

    def params(self, call: Call) -> Params:
        def stride(value: Int, first_kind: ScaleKind) -> Int:
            return call.at_run_time(value) if self.kind >= first_kind else call.specialise(0)

        return {
            "kind": call.specialise(int(self.kind)),
            "address": Pointer(self.address),
            "page_stride": stride(self.page_stride, ScaleKind.PAGE),
            "token_stride": stride(self.token_stride, ScaleKind.TOKEN),
            "head_stride": stride(self.head_stride, ScaleKind.HEAD),
        }


def resolve_scale(call: Call, given: Operand | None, cache: Geometry | None, layer: Int) -> Scale:
    if given is None:
        return Scale()
    if cache is None or cache.dtype not in LARGEST or cache.scale_block:
        held = "none" if cache is None else "scaled rows" if cache.scale_block else cache.dtype
        raise call.error(
            given.name, "an 8-bit cache to scale, or None", f"a scale for a cache of {held}"
        )
    check_dtype(call, given, (torch.float32,))
    scale = given
    if scale.ndim == 4 and _is_paged(scale.shape[1:], cache):
        if layer < 0 or layer >= scale.shape[0]:
            raise call.error("layer", f"one of {scale.name}'s {scale.shape[0]} layers", layer)
        scale = scale.select(0, layer)
    if scale.ndim == 3 and _is_paged(scale.shape, cache):
        # With pages of one token the two kinds agree, and this is the simpler.
        kind = ScaleKind.TOKEN if scale.shape[1] == cache.page_size else ScaleKind.PAGE
        page_stride, token_stride, head_stride = scale.strides
        token_stride = token_stride if kind is ScaleKind.TOKEN else 0
        return Scale(kind, scale.address, page_stride, token_stride, head_stride)
    if all(size == 1 for size in scale.shape):
        return Scale(ScaleKind.TENSOR, scale.address)
    if scale.shape == (cache.heads,):
        return Scale(ScaleKind.HEAD, scale.address, head_stride=scale.strides[0])
    pages, size, heads = cache.pages, cache.page_size, cache.heads
    expected = (
        f"one element, [{heads}], [{pages}, 1, {heads}] or [{pages}, {size}, {heads}] "
        "(the last two also with a leading layer axis)"
    )
    raise call.error(given.name, expected, list(given.shape))


def _is_paged(shape: tuple[Int, ...], cache: Geometry) -> bool:
    return shape[0] == cache.pages and shape[1] in (1, cache.page_size) and shape[2] == cache.heads
