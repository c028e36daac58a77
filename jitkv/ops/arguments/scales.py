"""Resolves a scale argument: its shape picks its kind."""

import enum
from dataclasses import dataclass, replace

import torch

from ...build.params import Params, Pointer
from ...build.program import Int
from ...formats import LARGEST, NVFP4_BLOCK
from ...layout import E2M1, UINT4, Geometry, geometries
from ..planning import Call, Operand
from .caches import CacheArguments
from .views import cache_params, check_dtype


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
    # The e4m3 scales of nvfp4. The other members then describe the tensor's factor.
    blocks: Geometry | None = None

    def params(self, call: Call) -> Params:
        def stride(value: Int, first_kind: ScaleKind) -> Int:
            return call.at_run_time(value) if self.kind >= first_kind else call.specialise(0)

        params: Params = {
            "kind": call.specialise(int(self.kind)),
            "address": Pointer(self.address),
            "page_stride": stride(self.page_stride, ScaleKind.PAGE),
            "token_stride": stride(self.token_stride, ScaleKind.TOKEN),
            "head_stride": stride(self.head_stride, ScaleKind.HEAD),
        }
        if self.blocks is None:
            return params
        row = self.blocks.head_dim
        blocks = cache_params(call, self.blocks, row & -row)
        # One binary serves calls with a factor and without.
        return {**params, "kind": call.at_run_time(int(self.kind)), "blocks": blocks}


def resolve_scales(
    call: Call, cache: CacheArguments, keys: Geometry, values: Geometry | None
) -> list[Scale]:
    """K's and V's."""
    operands = (
        ("key_scale", cache.key_scale, cache.key_factor, keys),
        ("value_scale", cache.value_scale, cache.value_factor, values),
    )
    scales = []
    for name, given, factor, rows in operands:
        if rows and rows.dtype == E2M1:
            blocks = _nvfp4_blocks(call, name, given, rows, cache.layer)
            scales.append(replace(_factor(call, factor), blocks=blocks))
        elif factor is not None:
            raise call.error(factor.name, "None, as only nvfp4 has a factor", factor.describe())
        elif rows and rows.dtype == UINT4:
            words = _by_token(call, name, given, rows, cache.layer, "int4", ())
            check_dtype(call, words, (torch.float32,))
            page, token, head = words.strides
            scales.append(Scale(ScaleKind.TOKEN, words.address, page, token, head))
        else:
            scales.append(resolve_scale(call, given, rows, cache.layer))
    return scales


def resolve_scale(call: Call, given: Operand | None, cache: Geometry | None, layer: Int) -> Scale:
    """Of a cache of 8 bits or more."""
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
        scale = _select_layer(call, scale, layer)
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


def _select_layer(call: Call, scale: Operand, layer: Int) -> Operand:
    if layer < 0 or layer >= scale.shape[0]:
        raise call.error("layer", f"one of {scale.name}'s {scale.shape[0]} layers", layer)
    return scale.select(0, layer)


def _by_token(
    call: Call,
    name: str,
    given: Operand | None,
    cache: Geometry,
    layer: Int,
    format: str,
    token_shape: tuple[int, ...],
) -> Operand:
    """One layer of the scales that a 4-bit format must have."""
    shape = (cache.pages, cache.page_size, cache.heads, *token_shape)
    if given is not None and given.ndim == len(shape) + 1 and given.shape[1:] == shape:
        return _select_layer(call, given, layer)
    if given is None or given.shape != shape:
        expected = f"shape {list(shape)} for {format}, also with a leading layer axis"
        raise call.error(given.name if given else name, expected, given and list(given.shape))
    return given


def _nvfp4_blocks(
    call: Call, name: str, given: Operand | None, cache: Geometry, layer: Int
) -> Geometry:
    scales = _by_token(call, name, given, cache, layer, "nvfp4", (cache.head_dim // NVFP4_BLOCK,))
    check_dtype(call, scales, (torch.float8_e4m3fn, torch.uint8))
    where = scales.address, scales.shape, scales.strides
    return geometries("BNHD", torch.float8_e4m3fn, *where, layer=0)[0]


def _factor(call: Call, factor: Operand | None) -> Scale:
    if factor is None:
        return Scale()
    check_dtype(call, factor, (torch.float32,))
    if any(size != 1 for size in factor.shape):
        raise call.error(factor.name, "one element", f"shape {list(factor.shape)}")
    return Scale(ScaleKind.TENSOR, factor.address)
