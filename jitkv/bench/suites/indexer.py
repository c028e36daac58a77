"""The drop-ins for the cache of DeepSeek-V3.2's indexer, beside vLLM's own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from jitkv.bench import Call, Case, peers
from jitkv.bench.batches import DENSE_COPY, dense_copy, layer_count, token_counts
from jitkv.bench.case import count

PAGE_SIZE, WIDTH, ROW_BYTES = 64, 128, 132


class Layer:
    def __init__(self, tokens: int, device: torch.device) -> None:
        pages, new = 2 * tokens // PAGE_SIZE + 64, partial(torch.zeros, device=device)
        self.keys = torch.randn(tokens, WIDTH, dtype=torch.bfloat16, device=device)
        self.cache = new(pages, PAGE_SIZE, ROW_BYTES, dtype=torch.uint8)
        self.slots = torch.randperm(pages * PAGE_SIZE, device=device)[:tokens]
        self.outs = new(tokens, WIDTH, dtype=torch.float8_e4m3fn), new(tokens, 4, dtype=torch.uint8)
        self.table = torch.randperm(pages, dtype=torch.int32, device=device)[None]
        self.starts = torch.tensor([0, tokens], dtype=torch.int32, device=device)


def _write(ops: Callable[[], Any], layer: Layer) -> Call:
    write = ops().indexer_k_quant_and_cache
    return partial(write, layer.keys, layer.cache, layer.slots, WIDTH, "ue8m0")


def _gather(ops: Callable[[], Any], layer: Layer) -> Call:
    gather = ops().cp_gather_indexer_k_quant_cache
    return partial(gather, layer.cache, *layer.outs, layer.table, layer.starts)


def cases(device: torch.device) -> Iterator[Case]:
    jobs = ("write", _write, 2 * WIDTH + ROW_BYTES), ("gather", _gather, 2 * ROW_BYTES)
    for group, job, token_bytes in jobs:
        contenders = {name: partial(job, ops) for name, ops in peers.CACHE_OPS.items()}
        for tokens in token_counts(device):
            nbytes = tokens * token_bytes
            yield Case(
                group, count(tokens, "token"), partial(Layer, tokens, device),
                {**contenders, DENSE_COPY: dense_copy(nbytes, device)},
                layer_count(nbytes, device), nbytes, DENSE_COPY,
            )  # fmt: skip
