"""Writes and gathers of MLA rows (512 + 64): in bf16, in fp8 and as DeepSeek's 656 bytes."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from jitkv.bench import Call, Case, peers
from jitkv.bench.batches import DENSE_COPY, dense_copy, layer_count, token_counts
from jitkv.bench.case import Contender, count

PAGE_SIZE, LATENT_SIZE, ROW_SIZE = 64, 512, 576
QUERY_SIZE = 192  # of a head before absorption, with its RoPE part last
# By vLLM's name for the format: our `cache_dtype`, and the bytes in a row.
FORMATS = {
    "auto": (None, 2 * ROW_SIZE),
    "fp8": ("float8_e4m3fn", ROW_SIZE),
    "fp8_ds_mla": ("fp8_ds_mla", 656),
}


@functools.cache
def _indices(tokens: int, pages: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Scattered slots, and the table and row bounds of one request."""
    slots = torch.randperm(pages * PAGE_SIZE - 1)[:tokens] + 1  # SGLang skips slot 0.
    table = torch.randperm(pages, dtype=torch.int32)[None]
    starts = torch.tensor([0, tokens], dtype=torch.int32)
    return slots.to(device), table.to(device), starts.to(device)


class Layer:
    def __init__(self, tokens: int, kind: str, device: torch.device) -> None:
        self.kind = kind
        self.cache_dtype, row_bytes = FORMATS[kind]
        pages = 2 * tokens // PAGE_SIZE + 64
        self.rows = torch.randn(tokens, ROW_SIZE, dtype=torch.bfloat16, device=device)
        self.parts = self.rows.split(LATENT_SIZE, dim=1)
        # Bytes under 64 are finite in every format, scales included.
        cache = torch.randint(64, (pages, PAGE_SIZE, row_bytes), dtype=torch.uint8, device=device)
        self.cache = cache.view(torch.bfloat16) if kind == "auto" else cache
        self.slots, self.table, self.starts = _indices(tokens, pages, device)
        self.one = torch.ones(1, device=device)
        self.scale = self.one if kind == "fp8" else None


def _jitkv_write(layer: Layer) -> Call:
    arguments = *layer.parts, layer.cache, None, layer.slots, "BN(2D)", 0, layer.cache_dtype
    return partial(torch.ops.jitkv.write, *arguments, layer.scale, layer.scale)


def _vllm_write(layer: Layer) -> Call:
    write = peers.vllm().concat_and_cache_mla
    return partial(write, *layer.parts, layer.cache, layer.slots, layer.kind, layer.one)


def _rotate_and_write(ops: Callable[[], Any], heads: int, layer: Layer) -> Call:
    tokens, (latent, key) = len(layer.rows), layer.parts
    query = layer.rows.new_empty(tokens, heads, QUERY_SIZE).normal_()[..., -key.shape[1] :]
    positions = torch.arange(tokens, device=key.device)
    angles = torch.rand(tokens, key.shape[1] // 2, device=key.device)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1).bfloat16()
    rotated = positions, query, key, latent, cos_sin, False
    write = ops().concat_and_cache_mla_rope_fused
    return partial(write, *rotated, layer.slots, layer.cache, layer.kind, layer.one)


def _fused_cases(device: torch.device) -> Iterator[Case]:
    for (kind, (_, row_bytes)), heads in product(FORMATS.items(), (16, 128)):
        contenders: dict[str, Contender] = {
            name: partial(_rotate_and_write, ops, heads)
            for name, ops in peers.CACHE_OPS.items()
            if name == "jitkv" or kind != "fp8_ds_mla"  # which vLLM's op does not take
        }
        rope_bytes = 2 * (ROW_SIZE - LATENT_SIZE)
        for tokens in token_counts(device):
            # The RoPE parts of Q and K are read and written back, and their angles read.
            nbytes = tokens * ((2 * heads + 3) * rope_bytes + 2 * LATENT_SIZE + row_bytes)
            yield Case(
                f"rotate and write {kind}, {heads} heads", count(tokens, "token"),
                partial(Layer, tokens, kind, device),
                {**contenders, DENSE_COPY: dense_copy(nbytes, device)},
                layer_count(nbytes, device), nbytes, DENSE_COPY,
            )  # fmt: skip


def _sglang_write(layer: Layer) -> Call:
    write = peers.sglang("set_mla_kv_buffer").set_mla_kv_buffer
    return partial(write, layer.cache.view(-1, ROW_SIZE), layer.slots, *layer.parts)


def _jitkv_gather(layer: Layer) -> Call:
    arguments = layer.cache, None, layer.table, layer.starts, layer.rows, None, "BND"
    return partial(torch.ops.jitkv.gather, *arguments, 0, layer.cache_dtype, 1, 0, layer.scale)


def _vllm_gather(layer: Layer) -> Call:
    ops, tensors = peers.vllm(), (layer.cache, layer.rows, layer.table)
    if layer.kind == "auto":
        return partial(ops.cp_gather_cache, *tensors, layer.starts, 1, None)
    if layer.kind == "fp8_ds_mla":
        gather = ops.cp_gather_and_upconvert_fp8_kv_cache
        optional = [None] * (len(gather.default._schema.arguments) - 5)  # It varies by release.
        return partial(gather, *tensors, layer.starts[:1], 1, *optional)
    requests = torch.zeros_like(layer.slots, dtype=torch.int32)
    rest = layer.starts, requests, len(requests), "fp8", layer.one, None
    return partial(ops.gather_and_maybe_dequant_cache, *tensors, *rest)


def cases(device: torch.device) -> Iterator[Case]:
    jobs: dict[str, dict[str, Contender]] = {
        "write": {"jitkv": _jitkv_write, "vllm": _vllm_write},
        "gather": {"jitkv": _jitkv_gather, "vllm": _vllm_gather},
    }
    for job, contenders in jobs.items():
        for kind, (_, row_bytes) in FORMATS.items():
            sglang = {"sglang": _sglang_write} if (job, kind) == ("write", "auto") else {}
            for tokens in token_counts(device):
                nbytes = tokens * (2 * ROW_SIZE + row_bytes)
                yield Case(
                    group=f"{job} {'bf16' if kind == 'auto' else kind}",
                    size=count(tokens, "token"),
                    setup=partial(Layer, tokens, kind, device),
                    contenders={**contenders, **sglang, DENSE_COPY: dense_copy(nbytes, device)},
                    layers=layer_count(nbytes, device),
                    nbytes=nbytes,
                    ceiling=DENSE_COPY,
                )
    yield from _fused_cases(device)
