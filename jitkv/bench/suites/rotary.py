"""Rotation and write in one launch, against the two launches it replaces."""

import functools
from collections.abc import Iterator
from functools import partial

import torch

from jitkv.bench import Call, Case, peers
from jitkv.bench.batches import (
    HEAD_SIZE,
    QUERIES_PER_HEAD,
    Batch,
    Shape,
    batch_cases,
    sglang_write,
    token_counts,
    vllm_write,
)
from jitkv.bench.case import Contender


@functools.cache
def _angles(tokens: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions, and the table of cosines and sines."""
    positions = torch.arange(tokens, device=device)
    exponents = torch.arange(0, HEAD_SIZE, 2, device=device) / HEAD_SIZE
    angles = torch.outer(positions.float(), 500_000.0**-exponents)
    return positions, torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16()


def _jitkv(batch: Batch) -> Call:
    tensors = batch.query, batch.key, batch.value, *batch.caches, batch.slots
    angles = _angles(batch.shape.tokens, batch.key.device)
    return partial(torch.ops.jitkv.rotary_write, *tensors, *angles)


def _vllm_rotation_then(writer: Contender, batch: Batch) -> Call:
    positions, cos_sin = _angles(batch.shape.tokens, batch.key.device)
    query, key = batch.query.flatten(1), batch.key.flatten(1)
    rotate, write = peers.vllm("_C").rotary_embedding, writer(batch)

    def call() -> None:
        rotate(positions, query, key, HEAD_SIZE, cos_sin, True)
        write()

    return call


def cases(device: torch.device) -> Iterator[Case]:
    contenders: dict[str, Contender] = {
        "jitkv": _jitkv,
        "vllm": partial(_vllm_rotation_then, vllm_write),
        "vllm + sglang": partial(_vllm_rotation_then, sglang_write),
    }
    shapes = [Shape(tokens) for tokens in token_counts(device)]
    # Q is read and written, and has this many elements for every two of K and V.
    query_bytes = 4 * QUERIES_PER_HEAD // 2
    yield from batch_cases("bf16", shapes, lambda _: contenders, device, query_bytes)
