"""Decode attention: GQA in bf16 and fp8, MLA, a ragged batch and a sliding window."""

import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkv import reference
from jitkv.bench import Call, Case, peers
from jitkv.bench.batches import DENSE_COPY, dense_copy
from jitkv.bench.case import Contender

BF16, FP8, I32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32
LATENT_SIZE, ROTARY_SIZE, MLA_SOFTMAX_SCALE = 512, 64, 192**-0.5
_GPU_SIZES = ((1, 1024), (1, 32768), (32, 1024), (64, 4096))
_CPU_SIZES = ((1, 1024), (8, 512))
_ROTATED_BYTES = 200 << 20  # four times an H100's L2


@dataclass(frozen=True)
class Model:
    heads: int
    kv_heads: int
    width: int
    page_size: int = 16
    dtype: torch.dtype = BF16
    window: int | None = None

    @property
    def is_latent(self) -> bool:
        return self.width > LATENT_SIZE

    def page_shape(self) -> tuple[int, ...]:
        if self.is_latent:
            return self.page_size, 1, self.width
        return 2, self.page_size, self.kv_heads, self.width

    def bytes_read(self, lengths: tuple[int, ...]) -> int:
        tokens = sum(min(length, self.window or length) for length in lengths)
        return (
            tokens * torch.Size(self.page_shape()).numel() // self.page_size * self.dtype.itemsize
        )


_FEW_KV_HEADS = {
    "decode fp8, 64 heads on 4": (Model(64, 4, 128, dtype=FP8), ((64, 4096), (256, 1024))),
    "decode fp8, 8 heads on 1": (Model(8, 1, 128, dtype=FP8), ((16, 4096), (64, 2048))),
    "decode bf16, 8 heads on 1": (Model(8, 1, 128), ((16, 4096), (64, 2048))),
}


class Batch:
    """What the layers share: the indices, and the peers' plans."""

    def __init__(self, model: Model, lengths: tuple[int, ...], device: torch.device) -> None:
        self.model, self.longest = model, max(lengths)
        counts = torch.tensor(lengths) // model.page_size
        order = torch.randperm(int(counts.sum()), dtype=I32)
        table = torch.nn.utils.rnn.pad_sequence(list(order.split(counts.tolist())), True)
        self.table, self.pages = table.to(device), order.to(device)
        self.page_starts = torch.tensor([0, *counts.cumsum(0)], dtype=I32, device=device)
        self.lengths = torch.tensor(lengths, dtype=I32, device=device)
        self.query_starts = torch.arange(len(lengths) + 1, dtype=I32, device=device)

    def workspace(self) -> Tensor:
        return torch.zeros(256 << 20, dtype=torch.uint8, device=self.table.device)

    @functools.cached_property
    def xqa_workspace(self) -> Tensor:
        return self.workspace()

    @functools.cached_property
    def flashinfer_plan(self) -> Any:
        model, table = self.model, (self.page_starts, self.pages)
        if model.is_latent:
            plan = peers.flashinfer("mla").BatchMLAPagedAttentionWrapper(
                self.workspace(), backend="fa3"
            )
            sizes = model.heads, LATENT_SIZE, ROTARY_SIZE, model.page_size
            plan.plan(
                self.query_starts,
                *table,
                self.lengths,
                *sizes,
                False,
                MLA_SOFTMAX_SCALE,
                BF16,
                BF16,
            )
            return plan
        wrapper = peers.flashinfer("decode").BatchDecodeWithPagedKVCacheWrapper
        plan = wrapper(self.workspace(), use_tensor_cores=True)
        plan.plan(
            *table, torch.full_like(self.lengths, model.page_size), model.heads, model.kv_heads,
            model.width, model.page_size, window_left=(model.window or 0) - 1, q_data_type=BF16,
            kv_data_type=model.dtype,
        )  # fmt: skip
        return plan


_batch = functools.lru_cache(maxsize=1)(Batch)


class Layer:
    def __init__(self, model: Model, lengths: tuple[int, ...], device: torch.device) -> None:
        self.model, self.batch = model, _batch(model, lengths, device)
        shape = len(self.batch.pages), *model.page_shape()
        self.cache = torch.randn(shape, dtype=BF16, device=device).to(model.dtype)
        self.query = torch.randn(len(lengths), model.heads, model.width, dtype=BF16, device=device)


def _jitkv(layer: Layer, per_token: bool = False, invariant: bool = False) -> partial[Tensor]:
    model, cache = layer.model, layer.cache
    indices = layer.batch.table, layer.batch.lengths
    if model.is_latent:
        return partial(
            torch.ops.jitkv.decode_mla,
            layer.query,
            cache[:, :, 0],
            *indices,
            MLA_SOFTMAX_SCALE,
            invariant=invariant,
        )
    scales: list[Tensor | None] = [None, None]
    if model.dtype == FP8:
        shape = (len(cache), model.page_size, model.kv_heads) if per_token else (1,)
        scales = list(torch.ones(2, *shape, device=cache.device))
    arguments = layer.query, cache, None, *indices, "B2NHD", 0, None, 1, 0, *scales
    if invariant:
        return partial(torch.ops.jitkv.attend, *arguments, None, model.window, invariant=True)
    return partial(torch.ops.jitkv.decode, *arguments, None, model.window)


def _exact(layer: Layer) -> Tensor:
    exact = reference.decode_mla_float64 if layer.model.is_latent else reference.decode_float64
    return exact(*_jitkv(layer).args)[0]


def _flashinfer(layer: Layer) -> Call:
    run = layer.batch.flashinfer_plan.run
    if layer.model.is_latent:
        return partial(
            run, *layer.query.split(LATENT_SIZE, -1), *layer.cache[:, :, 0].split(LATENT_SIZE, -1)
        )
    return partial(run, layer.query, layer.cache)


def _xqa(layer: Layer) -> Call:
    batch, run = layer.batch, peers.flashinfer("decode").xqa_batch_decode_with_kv_cache
    arguments = (
        layer.query,
        layer.cache,
        batch.xqa_workspace,
        batch.table,
        batch.lengths,
        batch.longest,
    )
    return partial(
        run, *arguments, layer.model.width**-0.5, window_left=(layer.model.window or 0) - 1
    )


def _flash_attention(layer: Layer) -> Call:
    flash = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
    model, batch = layer.model, layer.batch
    window = (model.window - 1, 0) if model.window else (-1, -1)
    if model.is_latent:
        latent, query = layer.query.split(LATENT_SIZE, -1)
        value, key = layer.cache.split(LATENT_SIZE, -1)
        options = {"q_v": latent, "softmax_scale": MLA_SOFTMAX_SCALE}
    else:
        query, (key, value), options = layer.query.to(model.dtype), layer.cache.unbind(1), {}
    plan = flash.get_scheduler_metadata(
        len(query), 1, batch.longest, model.heads, model.kv_heads, key.shape[-1], batch.lengths,
        model.dtype, value.shape[-1], batch.query_starts, page_size=model.page_size,
        window_size=window,
    )  # fmt: skip
    return partial(
        flash.flash_attn_varlen_func, query, key, value, max_seqlen_q=1,
        cu_seqlens_q=batch.query_starts, max_seqlen_k=batch.longest, seqused_k=batch.lengths,
        block_table=batch.table, window_size=window, fa_version=3, scheduler_metadata=plan,
        **options,
    )  # fmt: skip


def _contenders(model: Model) -> dict[str, Contender]:
    """On an fp8 cache, XQA and FlashAttention-3 round the query to fp8; the others do not."""
    note = " (fp8 query)" if model.dtype == FP8 else ""
    found: dict[str, Contender] = {
        "jitkv": _jitkv,
        "jitkv invariant": partial(_jitkv, invariant=True),
    }
    if model.dtype == FP8:
        found["jitkv per-token scales"] = partial(_jitkv, per_token=True)
    found |= {"flashinfer": _flashinfer, f"vllm FA3{note}": _flash_attention}
    return found if model.is_latent else found | {f"flashinfer XQA{note}": _xqa}


def _case(group: str, model: Model, lengths: tuple[int, ...], device: torch.device) -> Case:
    nbytes = model.bytes_read(lengths)
    runs = {length: lengths.count(length) for length in lengths}
    return Case(
        group=group,
        size=" + ".join(f"{requests} x {length}" for length, requests in runs.items()),
        setup=partial(Layer, model, lengths, device),
        contenders={**_contenders(model), DENSE_COPY: dense_copy(nbytes, device)},
        layers=min(max(_ROTATED_BYTES // nbytes, 6), 32) if device.type == "cuda" else 1,
        nbytes=nbytes,
        ceiling=DENSE_COPY,
        exact=_exact,
    )


def cases(device: torch.device) -> Iterator[Case]:
    gqa, mla = Model(32, 8, 128), Model(16, 1, LATENT_SIZE + ROTARY_SIZE, page_size=64)
    models = {
        "decode bf16": gqa,
        "decode fp8": replace(gqa, dtype=FP8),
        "decode MLA, 16 heads": mla,
        "decode MLA, 128 heads": replace(mla, heads=128),
        "decode Gemma 3 1B": Model(4, 1, 256, window=512),
    }
    is_gpu = device.type != "cpu"
    for group, model in models.items():
        for requests, length in _GPU_SIZES if is_gpu else _CPU_SIZES:
            yield _case(group, model, (length,) * requests, device)
    for group, (model, sizes) in _FEW_KV_HEADS.items() if is_gpu else ():
        for requests, length in sizes:
            yield _case(group, model, (length,) * requests, device)
    yield _case("decode ragged", gqa, (32768 if is_gpu else 2048,) + (512,) * 31, device)
