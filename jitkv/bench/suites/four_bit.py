"""The 4-bit formats: writes and decode beside fp8, and prefill beside bf16."""

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkv import reference
from jitkv.bench import BACK_TO_BACK, Call, Case, batches, peers
from jitkv.bench.batches import (
    DENSE_COPY,
    HEAD_SIZE,
    PAGE_SIZE,
    Batch,
    Shape,
    dense_copy,
    empty_cache,
)
from jitkv.bench.case import Contender, count
from jitkv.bench.steps import BF16, FP8, I32, Layer, Step, attend

_ROW_BYTES = {"int4": 68, "nvfp4": 72}  # with the scales, for a head of 128
_GPU_DECODES = ((1, 1024), (1, 32768), (32, 1024), (64, 4096))
_CPU_DECODES = ((1, 1024), (8, 512))
_PROMPT = ((4096, 4096),)
_PREFILLS = {
    "4096 on 4096, heads of 64": Step(_PROMPT, key_dim=64, value_dim=64),
    "4096 on 4096": Step(_PROMPT),
    "4096 on 4096, heads of 256": Step(_PROMPT, key_dim=256, value_dim=256),
    "2048 on 8192": Step(((2048, 8192),)),
}
_ROTATED_BYTES = 200 << 20  # four times an H100's L2


def _both(cache: dict[str, Any], part: str) -> tuple[Tensor, Tensor]:
    return cache[f"key_{part}"], cache[f"value_{part}"]


# Writes


def _write(formats: str, batch: Batch) -> Call:
    cache = empty_cache(batch.key_cache, formats)
    tensors = batch.key, batch.value, *_both(cache, "cache"), *_both(cache, "scale"), batch.slots
    return partial(torch.ops.jitkv.write_quantized, *tensors, "NHD", 0, formats)


def _flashinfer_write(batch: Batch) -> Call:
    cache, one = empty_cache(batch.key_cache, "nvfp4"), torch.ones(1, device=batch.key.device)
    write = peers.flashinfer("page").nvfp4_quantize_append_paged_kv_cache_with_slot_mapping
    pools = _both(cache, "cache"), _both(cache, "scale")
    return partial(write, batch.key, batch.value, batch.slots, *pools, one, one)


def _write_cases(device: torch.device) -> Iterator[Case]:
    fp8 = {"jitkv fp8 per token": partial(_write, "float8_e4m3fn")}
    others: dict[str, dict[str, Contender]] = {
        "int4": {"jitkv int8,int4": partial(_write, "int8,int4"), **fp8},
        "nvfp4": {**fp8, "flashinfer": _flashinfer_write},
    }
    for name, contenders in others.items():
        for tokens in batches.token_counts(device):
            shape = Shape(tokens, dtype=FP8)
            nbytes = shape.elements // HEAD_SIZE * (2 * HEAD_SIZE + _ROW_BYTES[name])
            ours = {"jitkv": partial(_write, name)}
            yield Case(
                f"write {name}", count(tokens, "token"), partial(Batch, shape, device),
                {**ours, **contenders, DENSE_COPY: dense_copy(nbytes, device)},
                batches.layer_count(nbytes, device), nbytes, DENSE_COPY,
            )  # fmt: skip


# Attention


def _quantized(layer: Layer, formats: str, layout: str = "NHD") -> dict[str, Any]:
    cache = empty_cache(layer.keys, formats, layout)
    rows = layer.keys.flatten(0, 1), layer.values.flatten(0, 1)
    slots = torch.arange(len(rows[0]), device=layer.keys.device)
    torch.ops.jitkv.write_quantized(*rows, slots=slots, **cache)
    return cache


def _decode_call(layer: Layer, **cache: Any) -> Call:
    indices = {"page_table": layer.table, "seq_lens": layer.lengths}
    return partial(torch.ops.jitkv.decode, layer.query, **indices, **cache)


def _decode(formats: str, layer: Layer, layout: str = "NHD") -> Call:
    return _decode_call(layer, **_quantized(layer, formats, layout))


def _decode_fp8(layer: Layer) -> Call:
    one = torch.ones(1, device=layer.keys.device)
    caches = {"key_cache": layer.keys.to(FP8), "value_cache": layer.values.to(FP8)}
    return _decode_call(layer, **caches, key_scale=one, value_scale=one)


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device=device)


def _flashinfer_decode(layer: Layer) -> Call:
    """Over the bytes that jitkv wrote. Its plan is made here, and so is not timed."""
    step, (requests, columns) = layer.step, layer.table.shape
    wrapper = peers.flashinfer("decode").BatchDecodeWithPagedKVCacheWrapper
    plan = wrapper(_workspace(layer.table.device), "HND", use_tensor_cores=True, backend="fa2")
    page_starts = torch.arange(requests + 1, dtype=I32, device=layer.table.device) * columns
    plan.plan(
        page_starts, layer.table.flatten(), torch.full_like(layer.lengths, PAGE_SIZE), step.heads,
        step.kv_heads, HEAD_SIZE, PAGE_SIZE, q_data_type=BF16, kv_data_type=torch.uint8,
    )  # fmt: skip
    cache = _quantized(layer, "nvfp4", "HND")
    codes, scales = (tuple(x.transpose(1, 2) for x in _both(cache, n)) for n in ("cache", "scale"))
    return partial(plan.run, layer.query, codes, kv_cache_sf=scales)


def _unquantised_result(layer: Layer) -> Tensor:
    """So the error that the bench shows is each format's own."""
    arguments = layer.query, layer.keys, layer.values, layer.table, layer.lengths
    return reference.decode_float64(*arguments)[0]


def _decode_cases(device: torch.device) -> Iterator[Case]:
    others: dict[str, dict[str, Contender]] = {
        "int4": {
            "jitkv int8,int4": partial(_decode, "int8,int4"),
            "jitkv fp8": _decode_fp8,
            "jitkv fp8 per token": partial(_decode, "float8_e4m3fn"),
        },
        "nvfp4": {"flashinfer": _flashinfer_decode},
    }
    is_gpu = device.type == "cuda"
    for name, contenders in others.items():
        ours = {"jitkv": partial(_decode, name), "jitkv HND": partial(_decode, name, layout="HND")}
        for requests, keys in _GPU_DECODES if is_gpu else _CPU_DECODES:
            step = Step(((1, keys),) * requests)
            nbytes = step.nbytes // (2 * HEAD_SIZE) * _ROW_BYTES[name]
            yield Case(
                f"decode {name}", f"{requests} x {keys}", partial(Layer, step, device),
                {**ours, **contenders, DENSE_COPY: dense_copy(nbytes, device)},
                min(max(_ROTATED_BYTES // nbytes, 6), 32) if is_gpu else 1, nbytes, DENSE_COPY,
                exact=_unquantised_result,
            )  # fmt: skip


def _prefill(formats: str, layer: Layer) -> Call:
    indices = {"page_table": layer.table, "seq_lens": layer.lengths, "query_starts": layer.starts}
    return partial(torch.ops.jitkv.attend, layer.query, **indices, **_quantized(layer, formats))


def _prefill_cases(device: torch.device) -> Iterator[Case]:
    contenders: dict[str, Contender] = {
        "jitkv": partial(_prefill, "int4"),
        **{f"jitkv {name}": partial(_prefill, name) for name in ("nvfp4", "int8,int4")},
        "jitkv bf16": attend,
    }
    for size, step in _PREFILLS.items():
        yield Case(
            "prefill int4", size, partial(Layer, step, device), contenders, step.layers,
            methods=(BACK_TO_BACK,), flops=step.flops,
        )  # fmt: skip


def cases(device: torch.device) -> Iterator[Case]:
    yield from _write_cases(device)
    yield from _decode_cases(device)
    if device.type == "cuda":
        yield from _prefill_cases(device)
