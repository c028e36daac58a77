"""swap_blocks and copy_blocks, with the arguments of vLLM and AITER."""

import math
from dataclasses import replace

import torch

from ...build.program import Int
from ..copies.devices import run_on_gpu_of
from ..copies.pages import launch_page_copy
from ..copies.pools import plain_pools
from ..planning import Call, Operand, Overlaps, Written
from ..registry import drop_in

_SWAP = Overlaps(staged=("block_mapping",), pools=("src", "dst"))


@drop_in(_SWAP)
def swap_blocks(
    call: Call,
    src: Operand,
    dst: Written[Operand],
    block_size_in_bytes: Int,
    block_mapping: Operand,
) -> None:
    block_bytes = block_size_in_bytes
    run_on_gpu_of(call, src, dst, block_mapping)
    if block_bytes <= 0:
        raise call.error("block_size_in_bytes", "a positive number", block_bytes)
    if _is_contiguous(src) and _is_contiguous(dst):
        src, dst = _as_blocks(src, block_bytes), _as_blocks(dst, block_bytes)
    elif not any(_has_pages_of(operand, block_bytes) for operand in (src, dst)):
        expected = f"the size or stride of a page of the strided tensors {src.describe()}"
        raise call.error("block_size_in_bytes", expected, block_bytes)
    launch_page_copy(call, [plain_pools(call, src, dst)], *_columns(call, block_mapping))


@drop_in(_SWAP, "swap_blocks.aiter")
def swap_blocks_aiter(
    call: Call, src: Operand, dst: Written[Operand], block_mapping: Operand
) -> None:
    run_on_gpu_of(call, src, dst, block_mapping)
    launch_page_copy(call, [plain_pools(call, src, dst)], *_columns(call, block_mapping))


@drop_in(Overlaps(staged=("block_mapping",), pools=("key_caches", "value_caches")))
def copy_blocks(
    call: Call,
    key_caches: Written[list[Operand]],
    value_caches: Written[list[Operand]],
    block_mapping: Operand,
) -> None:
    caches = [*key_caches, *value_caches]
    run_on_gpu_of(call, *caches, block_mapping)
    if len(value_caches) != len(key_caches):
        expected = f"as many tensors as key_caches has, {len(key_caches)}"
        raise call.error("value_caches", expected, len(value_caches))
    pairs = [plain_pools(call, cache, cache) for cache in caches]
    launch_page_copy(call, pairs, *_columns(call, block_mapping))


def _columns(call: Call, mapping: Operand) -> tuple[Operand, Operand]:
    if mapping.shape == (0,):  # what torch.tensor([]) makes of a list with no pairs
        empty = replace(mapping, dtype=torch.int64)
        return empty, empty
    if mapping.ndim != 2 or mapping.shape[1] != 2:
        raise call.error(mapping.name, "shape [pairs, 2]", f"shape {list(mapping.shape)}")
    return mapping.select(1, 0), mapping.select(1, 1)


def _is_contiguous(operand: Operand) -> bool:
    expected: Int = operand.itemsize
    for size, stride in zip(reversed(operand.shape), reversed(operand.strides), strict=True):
        if stride != expected and size != 1:
            return False
        expected = expected * size
    return True


def _as_blocks(operand: Operand, block_bytes: Int) -> Operand:
    blocks = math.prod(operand.shape, start=operand.itemsize) // block_bytes
    return replace(
        operand, dtype=torch.uint8, shape=(blocks, block_bytes), strides=(block_bytes, 1)
    )


def _has_pages_of(operand: Operand, block_bytes: Int) -> bool:
    page_bytes = math.prod(operand.shape[1:], start=operand.itemsize)
    return block_bytes in (page_bytes, *operand.strides[:1])
