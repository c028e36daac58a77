"""Writes into fp8: with a given scale, and with one computed per token or per page."""

from collections.abc import Iterator
from functools import partial

import torch

from jitkv.bench import Call, Case, peers
from jitkv.bench.batches import (
    HEAD_SIZE,
    PAGE_SIZE,
    SHUFFLED_V,
    X_PACKED,
    Batch,
    Shape,
    batch_cases,
    token_counts,
    vllm_write,
)
from jitkv.bench.case import Contender

FP8 = torch.float8_e4m3fn


def _jitkv_given(batch: Batch) -> Call:
    scales = torch.ones(2, 1, device=batch.key.device)
    arguments = batch.key, batch.value, *batch.caches, batch.slots, batch.shape.layout
    return partial(torch.ops.jitkv.write, *arguments, 0, None, *scales)


def _sglang_given(batch: Batch) -> Call:
    write = peers.sglang("fused_fp8_qkv_kv_cache").fused_fp8_qkv_kv_cache
    one = torch.ones(1, device=batch.key.device)
    return partial(write, None, *batch.as_rows(), batch.slots, one, one)


def _jitkv_computed(scales_per_page: int, batch: Batch) -> Call:
    shape = batch.shape
    scales = torch.ones(2, shape.pages, scales_per_page, shape.heads, device=batch.key.device)
    arguments = batch.key, batch.value, *batch.caches, *scales, batch.slots, shape.layout
    return partial(torch.ops.jitkv.write_quantized, *arguments)


def _inline_scales(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """FlashInfer's rows, for K and V: the values, then the scale, padded to 16 bytes."""
    sizes = 2, batch.shape.pages, PAGE_SIZE, batch.shape.heads, HEAD_SIZE + 16
    rows = torch.empty(sizes, dtype=torch.uint8, device=batch.key.device)
    return rows, rows.view(torch.float32)[..., HEAD_SIZE // 4]


def _jitkv_inline(batch: Batch) -> Call:
    rows, scales = _inline_scales(batch)
    caches = rows[..., :HEAD_SIZE].view(FP8)
    arguments = batch.key, batch.value, *caches, *scales, batch.slots
    return partial(torch.ops.jitkv.write_quantized, *arguments)


def _flashinfer_inline(batch: Batch) -> Call:
    rows, scales = _inline_scales(batch)
    page = peers.flashinfer("page")
    write = page.fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping
    return partial(write, batch.key, batch.value, batch.slots, tuple(rows), tuple(scales))


def _for_asm_pa(batch: Batch) -> Call:
    """AITER's write, in which eight pages share a scale."""
    shape, device = batch.shape, batch.key.device
    scales = torch.ones(2, shape.pages // 8, shape.heads, device=device)
    # As in `Batch`, a short batch is a decode step, in which each token has a scale of its own.
    slots = torch.arange(shape.tokens, device=device) * (
        128 if 8 * shape.tokens <= shape.pages else 1
    )
    write = torch.ops.jitkv.reshape_and_cache_with_block_quant_for_asm_pa
    return partial(write, batch.key[None], batch.value[None], *batch.caches, *scales, slots, True)


def _given(shape: Shape) -> dict[str, Contender]:
    sglang = {"sglang": _sglang_given} if shape.layout == "NHD" else {}
    return {"jitkv": _jitkv_given, "vllm": vllm_write, **sglang}


def _per_token(shape: Shape) -> dict[str, Contender]:
    inline = {"jitkv inline": _jitkv_inline, "flashinfer": _flashinfer_inline}
    ours = partial(_jitkv_computed, PAGE_SIZE)
    return {"jitkv": ours, **(inline if shape.layout == "NHD" else {})}


def _per_page(shape: Shape) -> dict[str, Contender]:
    return {"jitkv": partial(_jitkv_computed, 1)}


def cases(device: torch.device) -> Iterator[Case]:
    def shapes(*layouts: str) -> list[Shape]:
        return [Shape(n, 8, layout, FP8) for layout in layouts for n in token_counts(device)]

    yield from batch_cases("given scale", shapes("NHD", X_PACKED), _given, device)
    yield from batch_cases("per token", shapes("NHD", SHUFFLED_V), _per_token, device)
    yield from batch_cases("per page", shapes("NHD", SHUFFLED_V), _per_page, device)
    yield from batch_cases(
        "per 128 tokens", shapes(SHUFFLED_V), lambda _: {"jitkv": _for_asm_pa}, device
    )
