"""K or V as an operand of a write or a gather: its dense rows, its cache and its scale."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...build.params import Params
from ...build.program import Float, Int
from ...formats import FLOAT_DTYPES, LARGEST, bits_format
from ...layout import E2M1, UINT4, Geometry
from ..planning import Call, Operand
from .caches import CacheArguments, resolve_caches
from .scales import Scale, resolve_scales
from .views import ACCESS_BYTES, as_rows, cache_params, check_dtype, rows_params

MAX_HEAD_IN_REGISTERS = 4096  # where a kernel needs a whole head at once
_TOKEN_LANES = 16


class Scaling(enum.Enum):
    """Where an operand's scale comes from, as in templates/common/scaling.h."""

    NONE = enum.auto()
    GIVEN = enum.auto()
    PER_TOKEN = enum.auto()
    PER_PAGE = enum.auto()
    PER_BLOCK = enum.auto()


class ScaleRule(enum.Enum):
    """How a token's scale follows from its largest magnitude. See templates/common/scaling.h."""

    PLAIN = enum.auto()
    INDEXER = enum.auto()  # with a floor under the magnitude, not under the scale
    INDEXER_POWER_OF_TWO = enum.auto()
    INDEXER_EXPONENTS = enum.auto()  # that power's exponent, in each of the scale's bytes


@dataclass(frozen=True)
class KvOperand:
    rows: Operand
    cache: Geometry
    scale: Scale
    scaling: Scaling
    scale_max: Float
    batch_gap: Int = 0  # of a [batch, sequence] source: extra bytes between two sequences
    rule: ScaleRule = ScaleRule.PLAIN

    @property
    def is_four_bit(self) -> bool:
        return self.cache.packing > 1

    def vector(self, call: Call) -> int:
        """How many dims a GPU thread moves at once."""
        if not call.target.is_gpu:
            return 1
        widest = ACCESS_BYTES // max(self.rows.itemsize, self.cache.dtype.itemsize)
        return math.gcd(widest, self.cache.head_dim)

    def params(self, call: Call, vector: int, as_bits: bool = True) -> Params:
        """With `as_bits`, plain copies of one width share a binary."""
        is_copy = as_bits and self.rows.dtype == self.cache.dtype
        format = bits_format(self.rows.itemsize) if is_copy else None
        head_dim, is_constant = self.cache.head_dim, self.is_four_bit and call.target.is_gpu
        return {
            "present": True,
            "head_dim": head_dim if is_constant else call.specialise(head_dim),
            "vector": vector,
            "scaling": self.scaling,
            "rule": self.rule,
            "scale_max": self.scale_max,
            "rows": rows_params(call, self.rows, vector, format, self.batch_gap),
            "cache": cache_params(call, self.cache, vector, format),
            "scale": self.scale.params(call),
        }


def both_params(operands: Sequence[Params]) -> Params:
    """An absent V repeats K's members, so that the kernel's types exist."""
    return {
        "key": operands[0],
        "value": operands[1] if operands[1:] else {**operands[0], "present": False},
    }


def token_lanes(operands: list[KvOperand]) -> int:
    """How many neighbouring threads should take neighbouring tokens, not neighbouring dims."""
    if any(kv.is_four_bit for kv in operands):
        return 1
    for cache in (kv.cache for kv in operands):
        token_stride = cache.token.inner_stride if cache.token.inner > 1 else cache.token.stride
        is_dense = cache.dim.run(cache.dtype.itemsize) == cache.head_dim
        if cache.page_size > 1 and not is_dense and token_stride <= ACCESS_BYTES:
            return _TOKEN_LANES
    return 1


def resolve_operands(
    call: Call,
    key: Operand,
    value: Operand | None,
    cache: CacheArguments,
    value_name: str = "value",
) -> list[KvOperand]:
    """K, and V if there is one."""
    if key.ndim not in (2, 3):
        raise call.error(key.name, "shape [tokens, heads, width]", list(key.shape))
    keys, values = resolve_caches(call, cache, key.shape[-1])
    layout = cache.layout
    if cache.has_latent_format:
        if value is None and values and key.shape[-1] == keys.head_dim + values.head_dim:
            last = key.ndim - 1
            value = key.narrow(last, keys.head_dim, values.head_dim)
            key = key.narrow(last, 0, keys.head_dim)
        elif value is None or value.shape[-1:] == (0,):  # a model without a RoPE part
            value = values = None
    elif values is None and value is not None and value.shape[-1:] == (0,):
        value = None
    if value is None and values is not None:
        raise call.error(value_name, f"a tensor for the V of layout {layout!r}", None)
    if value is not None and values is None:
        expected = f"a tensor for {value.name}, as layout {layout!r} leaves no room in key_cache"
        raise call.error("value_cache", expected, None)
    operands = [_operand(call, key, keys, cache.key_scale)]
    if value is not None and values is not None:
        operands.append(_operand(call, value, values, cache.value_scale))
    scales = resolve_scales(call, cache, keys, values)
    return [replace(kv, scale=scale) for kv, scale in zip(operands, scales, strict=False)]


def _operand(call: Call, given: Operand, cache: Geometry, scale: Operand | None) -> KvOperand:
    """Still without its scale."""
    rows = as_rows(call, given, cache.heads, cache.head_dim)
    if cache.dtype == torch.uint8 and rows.dtype != torch.uint8:
        raise call.error("cache_dtype", "the name of what the uint8 cache holds", None)
    copyable = () if cache.scale_block or cache.packing > 1 else (cache.dtype,)
    check_dtype(call, rows, dict.fromkeys([*FLOAT_DTYPES, *copyable]))
    if scale is not None and rows.dtype == cache.dtype:
        raise call.error(scale.name, f"None for a bit copy of {rows.dtype}", scale.describe())
    if cache.packing > 1 and cache.head_dim > MAX_HEAD_IN_REGISTERS:
        expected = f"a head size of at most {MAX_HEAD_IN_REGISTERS}"
        raise call.error(rows.name, expected, cache.head_dim)
    if cache.scale_block or cache.dtype == E2M1:
        scaling = Scaling.PER_BLOCK
    elif cache.dtype == UINT4:
        scaling = Scaling.PER_TOKEN
    elif cache.dtype in LARGEST and rows.dtype != cache.dtype:
        scaling = Scaling.GIVEN
    else:
        scaling = Scaling.NONE
    return KvOperand(rows, cache, Scale(), scaling, LARGEST.get(cache.dtype, 1.0))
