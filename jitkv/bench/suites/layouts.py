"""Attention over AMD's layouts, and over rows with their scales between them, beside NHD."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from jitkv.bench import BACK_TO_BACK, Call, Case
from jitkv.bench.case import Contender
from jitkv.bench.steps import BF16, FP8, Layer, Step, attend

ROWS = (  # requests, their queries and keys, and the cache's dtype
    (1, 1, 32768, BF16),
    (64, 1, 4096, BF16),
    (64, 1, 4096, FP8),
    (1, 4096, 4096, BF16),
    (1, 2048, 8192, BF16),
    (1, 2048, 8192, FP8),
)


def _arranged(pages: Tensor, axes: str) -> Tensor:
    vector = 16 // pages.itemsize
    if axes == "BHDNd":
        return pages.unflatten(3, (-1, vector)).permute(0, 2, 3, 1, 4).contiguous()
    if axes == "BHNDn":
        return pages.unflatten(1, (-1, vector)).permute(0, 3, 1, 4, 2).contiguous()
    return pages.permute(*map("BNHD".index, axes)).contiguous()


def _call(layer: Layer, caches: list[Tensor], **options: object) -> Call:
    call = attend(layer, **options)
    return partial(call.func, layer.query, *caches, *call.args[3:], **call.keywords)


def _in_layout(layout: str, dtype: torch.dtype, layer: Layer) -> Call:
    operands = zip((layer.keys, layer.values), layout.split(","), strict=True)
    return _call(layer, [_arranged(x.to(dtype), axes) for x, axes in operands], layout=layout)


def _with_scales_between(layer: Layer) -> Call:
    width, scale = layer.keys.shape[-1], torch.ones_like(layer.keys[..., :1], dtype=torch.float32)
    rows = [
        torch.cat([x.to(FP8).view(torch.uint8), scale.view(torch.uint8)], -1)
        for x in (layer.keys, layer.values)
    ]
    key_scale, value_scale = (row.view(torch.float32)[..., -1] for row in rows)
    caches = [row[..., :width].view(FP8) for row in rows]
    return _call(layer, caches, key_scale=key_scale, value_scale=value_scale)


def cases(device: torch.device) -> Iterator[Case]:
    if device.type == "cpu":
        return
    layouts = {"": "BNHD,BNHD", " x-packed": "BHDNd,BHDN", " shuffled": "BHDNd,BHNDn"}
    for requests, queries, keys, dtype in ROWS:
        step = Step(((queries, keys),) * requests, is_ragged=queries > 1)
        contenders: dict[str, Contender] = {
            f"jitkv{name}": partial(_in_layout, layout, dtype) for name, layout in layouts.items()
        }
        if dtype == FP8:
            contenders["jitkv scales between"] = _with_scales_between
        size = f"{queries} on {keys}" if queries > 1 else f"{requests} x {keys}"
        yield Case(
            "prefill by layout" if queries > 1 else "decode by layout",
            size + ", fp8" * (dtype == FP8), partial(Layer, step, device), contenders, step.layers,
            step.nbytes * dtype.itemsize // 2, methods=(BACK_TO_BACK,),
        )  # fmt: skip
