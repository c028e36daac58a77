"""The cache of a sparse model's indexer, with vLLM's arguments and AITER's `preshuffle`.

Although it is shaped [pages, page size, bytes], a page holds all its fp8 keys and then all their
scales. To the core ops, each block of a key that has a scale of its own is a head.
"""

from dataclasses import replace

import torch

from ...build.program import Int
from ...formats import FLOAT_DTYPES, LARGEST
from ..arguments.caches import CacheArguments
from ..arguments.kv import ScaleRule
from ..arguments.views import TableArguments, check_dtype
from ..gather import plan_gather
from ..planning import Call, Operand, Overlaps, Written
from ..registry import drop_in
from ..writes.quantized import plan_write_quantized
from .writes import held_dtype

_SCALE_BYTES = 4
_TILE = 16  # a preshuffled page holds squares of this many tokens and dims
_BYTE_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_RULES = {"ue8m0": ScaleRule.INDEXER_POWER_OF_TWO, "mxfp8": ScaleRule.INDEXER_EXPONENTS}
_FNUZ_SCALE_MAX = 224.0  # vLLM's choice


@drop_in(Overlaps(staged=("slot_mapping", "k")))
def indexer_k_quant_and_cache(
    call: Call,
    k: Operand,
    kv_cache: Written[Operand],
    slot_mapping: Operand,
    quant_block_size: Int,
    kv_cache_dtype: str,
    preshuffle: bool = False,
) -> None:
    check_dtype(call, k, FLOAT_DTYPES)
    width, block = _width(call, k), int(quant_block_size)
    if block < 1 or width % block:
        raise call.error("quant_block_size", f"a divisor of k's width {width}", block)
    heads = width // block
    keys, layout, scales = _open(call, kv_cache, heads, block, heads * _SCALE_BYTES, preshuffle)
    scales = _as_floats(call, scales).select(2, 0)
    held = held_dtype(call, kv_cache, "fp8")
    cache = CacheArguments(keys, None, layout, 0, held, scales)
    scale_max = _FNUZ_SCALE_MAX if held == "float8_e4m3fnuz" else LARGEST[torch.float8_e4m3fn]
    rule = _RULES.get(kv_cache_dtype, ScaleRule.INDEXER)
    rows = k.split_axis(1, heads, block)
    plan_write_quantized(call, rows, None, slot_mapping, cache, scale_max, rule=rule)


@drop_in(Overlaps())
def cp_gather_indexer_k_quant_cache(
    call: Call,
    kv_cache: Operand,
    dst_k: Written[Operand],
    dst_scale: Written[Operand],
    block_table: Operand,
    cu_seq_lens: Operand,
    preshuffle: bool = False,
) -> None:
    check_dtype(call, dst_k, _BYTE_DTYPES)
    check_dtype(call, dst_scale, (torch.uint8, torch.float32))
    scale_bytes = _width(call, dst_scale) * dst_scale.itemsize
    if scale_bytes % _SCALE_BYTES:
        raise call.error(dst_scale.name, "4 bytes for each of a key's scales", scale_bytes)
    keys, layout, scales = _open(call, kv_cache, 1, _width(call, dst_k), scale_bytes, preshuffle)
    if dst_scale.dtype == torch.float32:
        scales = _as_floats(call, scales)
    keys, dst_k = (replace(one, dtype=torch.uint8) for one in (keys, dst_k))
    cache = CacheArguments(keys, scales, f"{layout},BNHD")
    table = TableArguments(block_table, 1, 0)
    plan_gather(call, cu_seq_lens, dst_k, dst_scale, None, cache, table, may_fill_pages=False)


def _width(call: Call, rows: Operand) -> int:
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise call.error(rows.name, "shape [tokens, width]", list(rows.shape))
    return int(rows.shape[1])


def _open(
    call: Call, cache: Operand, heads: int, block: int, scale_bytes: int, preshuffle: bool
) -> tuple[Operand, str, Operand]:
    """The keys and their layout, and the scales as bytes [pages, page size, 1, scale_bytes]."""
    check_dtype(call, cache, _BYTE_DTYPES)
    width = heads * block
    if cache.ndim != 3 or cache.shape[2] < width + scale_bytes:
        expected = f"shape [pages, page size, {width + scale_bytes} or more]"
        raise call.error(cache.name, expected, list(cache.shape))
    pages, page_size, row = cache.shape
    page_stride, token_stride, byte_stride = cache.strides
    if byte_stride != 1 or (page_size > 1 and token_stride != row):
        expected = "dense pages, as each holds all its keys and then all their scales"
        raise call.error(cache.name, expected, f"byte strides {list(cache.strides)}")
    scales = replace(
        cache, dtype=torch.uint8, address=cache.address + page_size * width,
        shape=(pages, page_size, 1, scale_bytes), strides=(page_stride, scale_bytes, 0, 1),
    )  # fmt: skip
    if not preshuffle:
        keys = replace(cache, shape=(pages, page_size, width), strides=(page_stride, width, 1))
        return keys.split_axis(2, heads, block), "BNHD", scales
    if page_size % _TILE or block % _TILE:
        expected = f"a page size and blocks of keys that are multiples of {_TILE}, to preshuffle"
        raise call.error(cache.name, expected, f"{page_size} and {block}")
    shape = pages, page_size // _TILE, heads, block // _TILE, _TILE, _TILE
    strides = page_stride, _TILE * width, _TILE * block, _TILE * _TILE, _TILE, 1
    return replace(cache, shape=shape, strides=strides), "BNHDnd", scales


def _as_floats(call: Call, scales: Operand) -> Operand:
    *shape, width = scales.shape
    if (scales.address | scales.strides[0]) & (_SCALE_BYTES - 1):
        got = f"pages of {scales.strides[0]} bytes with scales at address {scales.address}"
        raise call.error(scales.name, f"scales that are aligned to {_SCALE_BYTES}", got)
    strides = *scales.strides[:-1], _SCALE_BYTES
    return replace(
        scales, dtype=torch.float32, shape=(*shape, width // _SCALE_BYTES), strides=strides
    )
