"""Rotation and write in one launch, against the two launches it replaces."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from jitkv.bench import Call, Case, peers
from jitkv.bench.batches import (
    DENSE_COPY,
    HEAD_SIZE,
    QUERIES_PER_HEAD,
    Batch,
    Shape,
    batch_cases,
    dense_copy,
    empty_cache,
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


def _jitkv_computing(formats: str, batch: Batch) -> Call:
    cache = empty_cache(batch.key_cache, formats)
    tensors = batch.query, batch.key, batch.value, cache["key_cache"], cache["value_cache"]
    angles = _angles(batch.shape.tokens, batch.key.device)
    scales = {"key_scale_out": cache["key_scale"], "value_scale_out": cache["value_scale"]}
    return partial(
        torch.ops.jitkv.rotary_write, *tensors, batch.slots, *angles, cache_dtype=formats, **scales
    )


def _write_quantized(formats: str, batch: Batch) -> Call:
    cache = empty_cache(batch.key_cache, formats)
    return partial(
        torch.ops.jitkv.write_quantized, batch.key, batch.value, slots=batch.slots, **cache
    )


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
    # vLLM has no compiled write with these scales, so its rotation is followed by jitkv's.
    for formats, row_bytes in (("float8_e4m3fn", 132), ("int4", 68), ("nvfp4", 72)):
        for shape in shapes:
            (case,) = batch_cases(formats, [shape], lambda _: {}, device, query_bytes)
            nbytes = case.nbytes - shape.elements // HEAD_SIZE * (2 * HEAD_SIZE - row_bytes)
            contenders = {
                "jitkv": partial(_jitkv_computing, formats),
                "vllm + jitkv": partial(_vllm_rotation_then, partial(_write_quantized, formats)),
                DENSE_COPY: dense_copy(nbytes, device),
            }
            yield replace(case, contenders=contenders, nbytes=nbytes)
