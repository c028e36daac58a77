"""`attend` on a GPU: prefills, mixed steps, and the range between decode and prefill."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from jitkv import reference
from jitkv.bench import BACK_TO_BACK, Call, Case
from jitkv.bench.case import Contender
from jitkv.bench.steps import FP8, Layer, Step, attend, flash_attention

_PROMPT, _CHUNK, _DECODES = ((4096, 4096),), ((2048, 8192),), ((1, 4096),) * 63
_DOZEN = (30, 2000, 120, 700, 64, 1500, 333, 45, 1024, 250, 90, 512)
MAIN = {
    "4096 on 4096, heads of 64": Step(_PROMPT, key_dim=64, value_dim=64),
    "4096 on 4096": Step(_PROMPT),
    "4096 on 4096, heads of 256": Step(_PROMPT, key_dim=256, value_dim=256),
    "2048 on 8192": Step(_CHUNK),
    "64 on 65536": Step(((64, 65536),)),
    "63 decodes on 4096": Step(_DECODES),
    "those decodes and the 2048": Step(_DECODES + _CHUNK),
}
OTHERS = {
    "a dozen prompts": Step(tuple((size, size) for size in _DOZEN)),
    "window of 1024 on 8192": Step(((8192, 8192),), window=1024),
    "16384 on 16384": Step(((16384, 16384),)),
    "8192 on 8192, 16 heads of 192/128": Step(((8192, 8192),), 16, 16, 16, 192),
    "4096 on 4096, pages of 1": Step(_PROMPT, page_size=1),
}
TREES = ((1, 8192, 32), (32, 4096, 8), (32, 4096, 32))  # requests, keys, drafts
_MOST_EXACT_FLOPS = 3e11  # above this, float64 logits take tens of gigabytes


def _fp8(layer: Layer, per_token: bool = False) -> Call:
    scale = torch.ones(layer.keys.shape[:3] if per_token else 1, device=layer.keys.device)
    query, keys, values, *indices = (call := attend(layer, key_scale=scale, value_scale=scale)).args
    return partial(call.func, query, keys.to(FP8), values.to(FP8), *indices, **call.keywords)


def _decode(layer: Layer) -> Call:
    call = attend(layer)
    return partial(torch.ops.jitkv.decode, *call.args, **call.keywords)


def _tree(layer: Layer) -> Call:
    """A binary one. FlashAttention-3 has no such mask, and attends to a chain."""
    words = [1]
    for draft in range(1, layer.step.requests[0][0]):
        words.append(words[(draft - 1) // 2] | 1 << draft)
    tree = torch.tensor(words * len(layer.step.requests), device=layer.query.device)
    return attend(layer, tree=tree)


def _exact(layer: Layer) -> Tensor:
    call = attend(layer)
    return reference.attend_float64(*call.args, **call.keywords)[0]


def _case(group: str, size: str, step: Step, device: torch.device, **ours: Contender) -> Case:
    is_checked = "jitkv" not in ours and step.page_size == 16 and step.flops < _MOST_EXACT_FLOPS
    contenders: dict[str, Contender] = {
        "jitkv": attend,
        **{name.replace("_", " "): contender for name, contender in ours.items()},
        "vllm FA3": flash_attention,
        "vllm FA3 unsplit": partial(flash_attention, splits=1),
    }
    return Case(
        group, size, partial(Layer, step, device), contenders, step.layers, step.nbytes,
        methods=(BACK_TO_BACK,), exact=_exact if is_checked and group == "prefill" else None,
        flops=step.flops,
    )  # fmt: skip


def cases(device: torch.device) -> Iterator[Case]:
    if device.type == "cpu":
        return
    quantized: dict[str, Contender] = {
        "jitkv_fp8": _fp8,
        "jitkv_fp8_per_token": partial(_fp8, per_token=True),
    }
    for name, step in MAIN.items():
        yield _case("prefill", name, step, device, **quantized)
    for name, step in MAIN.items():
        yield _case("prefill, pages of 64", name, replace(step, page_size=64), device)
    for name, step in OTHERS.items():
        yield _case("other prefills", name, step, device)
    for queries in (2, 4, 8, 16, 32, 64, 128, 256):
        step = Step(((queries, 4096),) * 32)
        yield _case("32 x 4096", f"{queries} queries", step, device, jitkv_decode=_decode)
    for requests, keys, drafts in TREES:
        step = Step(((drafts, keys),) * requests)
        yield _case("tree", f"{requests} x {keys}, {drafts} drafts", step, device, jitkv=_tree)
