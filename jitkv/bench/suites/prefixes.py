"""Decode where requests start with the same pages."""

import importlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from jitkv.bench import Call, Case
from jitkv.bench.case import Contender
from jitkv.bench.steps import Layer, Step, attend, flash_attention

ROWS = ((8, 32768, 512), (64, 8192, 256), (256, 4096, 128))  # requests, shared keys, own keys


def _find(layer: Layer) -> partial[Tensor]:
    return partial(torch.ops.jitkv.find_prefixes, layer.table, layer.lengths, layer.step.page_size)


def _with_prefixes(layer: Layer) -> Call:
    """They are found once a step, and not once a layer, so that is timed apart."""
    return attend(layer, prefixes=_find(layer)())


def _two_levels(layer: Layer) -> Call:
    """Each group's queries on its prefix, each query on its own keys, and a merge.

    The host knows the groups and sorts the batch by them, with the loners last. That is not timed.
    """
    merge = importlib.import_module("vllm.v1.attention.ops.triton_merge_attn_states")
    shared, columns = layer.step.shared_keys, layer.step.shared_keys // layer.step.page_size
    is_member = layer.lengths > shared
    first_pages = layer.table[:, 0].where(is_member, len(layer.keys))
    order, members = first_pages.argsort(stable=True), int(is_member.sum())
    sizes = first_pages[is_member].unique(return_counts=True)[1]
    query, table = layer.query[order], layer.table[order]
    own_keys = (layer.lengths - shared * is_member)[order].tolist()
    prefixes = table[sizes.cumsum(0) - 1, :columns]
    own_pages = torch.cat([table[:members, columns:], table[members:, :-columns]])
    parts = (
        layer.viewed(tuple((size, shared) for size in sizes.tolist()), query[:members], prefixes),
        layer.viewed(tuple((1, keys) for keys in own_keys), query, own_pages),
    )
    prefix, suffix = (flash_attention(part, causal=False) for part in parts)

    def run() -> Tensor:
        out = torch.empty_like(query)
        results = *prefix(return_softmax_lse=True), *suffix(return_softmax_lse=True)
        merge.merge_attn_states(out, *results, prefill_tokens_with_context=members)
        return out

    return run


def _case(group: str, size: str, step: Step, device: torch.device, **more: Contender) -> Case:
    contenders = {"jitkv": _with_prefixes, "jitkv flat": attend, "vllm FA3": flash_attention} | more
    setup = partial(Layer, step, device)
    return Case(group, size, setup, contenders, step.layers, step.nbytes)


def cases(device: torch.device) -> Iterator[Case]:
    if device.type == "cpu":
        return
    peer: dict[str, Contender] = {"vllm FA3 two levels": _two_levels}
    for requests, shared, own in ROWS:
        step = Step(((1, shared + own),) * requests, shared_keys=shared, is_ragged=False)
        yield _case("shared prefix", f"{requests} x {shared} + {own}", step, device, **peer)
    step = Step(((1, 2304),) * 60 + ((1, 256),) * 4, shared_keys=2048, groups=4, is_ragged=False)
    yield _case("shared prefix", "4 groups of 15 x 2048 + 256, and 4 loners", step, device, **peer)
    for requests, keys in ((32, 1024), (64, 4096)):
        step = Step(((1, keys),) * requests, is_ragged=False)
        yield _case("nothing shared", f"{requests} x {keys}", step, device)
    # Heads of 8 keep the pages, which this does not read, small.
    step = Step(((1, 8192),) * 256, key_dim=8, value_dim=8, shared_keys=4096)
    yield Case("find_prefixes", "256 x 8192", partial(Layer, step, device), {"jitkv": _find})
