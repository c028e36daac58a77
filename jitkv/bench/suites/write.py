"""Plain writes, in each layout."""

from collections.abc import Iterator
from functools import partial

import torch

from jitkv.bench import HOST_TIME, Call, Case, peers
from jitkv.bench.batches import (
    PAGE_SIZE,
    SHUFFLED_V,
    X_PACKED,
    Batch,
    Shape,
    batch_cases,
    sglang_write,
    token_counts,
    vllm_write,
)
from jitkv.bench.case import Contender


def _jitkv(batch: Batch) -> Call:
    layout = () if batch.shape.layout == "NHD" else (batch.shape.layout,)
    arguments = batch.key, batch.value, *batch.caches, batch.slots, *layout
    return partial(torch.ops.jitkv.write, *arguments)


def _flashinfer(batch: Batch) -> Call:
    # With one request whose table lists every page, a position is a slot.
    positions, pages = batch.slots.int(), batch.shape.pages
    table = torch.arange(pages + 1, dtype=torch.int32, device=positions.device)
    bounds = table[::pages].contiguous()
    return partial(
        peers.flashinfer("page").append_paged_kv_cache,
        *(batch.key, batch.value, torch.zeros_like(positions), positions, batch.caches),
        *(table, bounds, bounds[1:], batch.shape.layout),
    )


def _index_put(batch: Batch) -> Call:
    """What an engine does without a kernel. Splitting the slots is not timed."""
    page, offset = batch.slots // PAGE_SIZE, batch.slots % PAGE_SIZE
    key, value, value_index = batch.key, batch.value, [page, offset]
    if batch.shape.layout in (X_PACKED, SHUFFLED_V):
        assert batch.value_cache is not None
        x = batch.key_cache.shape[-1]
        key, key_cache = key.unflatten(-1, (-1, x)), batch.key_cache.movedim(3, 1)
        if batch.shape.layout == X_PACKED:
            value_cache = batch.value_cache.movedim(3, 1)
        else:
            value_cache = batch.value_cache.permute(0, 2, 4, 1, 3)
            value_index = [page, offset // x, offset % x]
    else:
        key_cache, value_cache = batch.caches_as_nhd()

    def call() -> None:
        key_cache.index_put_((page, offset), key)
        value_cache.index_put_(tuple(value_index), value)

    return call


def cases(device: torch.device) -> Iterator[Case]:
    def contenders(shape: Shape) -> dict[str, Contender]:
        chosen: dict[str, Contender] = {"jitkv": _jitkv, "vllm": vllm_write}
        if shape.layout == "NHD":
            chosen["sglang"] = sglang_write
        if shape.layout in ("NHD", "HND"):
            chosen["flashinfer"] = _flashinfer
        if device.type == "cpu":
            chosen["index_put_"] = _index_put
        return chosen

    layouts = "NHD", "HND", "BHN(2D)", X_PACKED, SHUFFLED_V
    shapes = [
        Shape(tokens, heads, layout)
        for heads in (8, 1)
        for layout in layouts
        for tokens in token_counts(device)
    ]
    shapes += [
        Shape(tokens, 8, layout, first_offset=5)
        for layout in ("NHD", X_PACKED, SHUFFLED_V)
        for tokens in token_counts(device)
        if tokens >= 2048
    ]
    yield from batch_cases("bf16", shapes, contenders, device)

    shape = Shape(16)
    setup = partial(Batch, shape, device)
    yield Case("eager call", "16 tokens", setup, contenders(shape), methods=(HOST_TIME,))
