"""The inputs of the suites with several queries, and FlashAttention-3's call on them."""

import copy
import importlib
import itertools
import random
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

BF16, FP8, I32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32


@dataclass(frozen=True)
class Step:
    """Requests of Llama-3-8B's shapes, unless told otherwise, in shuffled pages."""

    requests: tuple[tuple[int, int], ...]  # each one's queries and keys
    page_size: int = 16
    heads: int = 32
    kv_heads: int = 8
    key_dim: int = 128
    value_dim: int = 128
    window: int | None = None
    # A request longer than this has its first keys in the same pages as one of so many groups.
    shared_keys: int = 0
    groups: int = 1
    is_ragged: bool = True  # whether jitkv is given query_starts

    @property
    def flops(self) -> int:
        def seen(keys: int) -> int:
            """By the queries at all positions below `keys`."""
            rising = min(keys, self.window or keys)
            return rising * (rising + 1) // 2 + (keys - rising) * rising

        pairs = sum(seen(keys) - seen(keys - queries) for queries, keys in self.requests)
        return 2 * pairs * self.heads * (self.key_dim + self.value_dim)

    @property
    def nbytes(self) -> int:
        own = (keys - self.shared_keys * (keys > self.shared_keys) for _, keys in self.requests)
        keys = self.groups * self.shared_keys + sum(own)
        return keys * self.kv_heads * (self.key_dim + self.value_dim) * 2

    @property
    def layers(self) -> int:
        """Enough that a call does not find its keys in L2."""
        return min(max((200 << 20) // self.nbytes, 3), 12)


class Layer:
    def __init__(self, step: Step, device: torch.device) -> None:
        requests = (
            random.sample(step.requests, len(step.requests)) if step.groups > 1 else step.requests
        )
        shared = [step.shared_keys // step.page_size] * step.groups
        joins = [keys > step.shared_keys for _, keys in requests]
        counts = [
            -(-(keys - step.shared_keys * is_in) // step.page_size)
            for (_, keys), is_in in zip(requests, joins, strict=True)
        ]
        runs = torch.randperm(sum(shared + counts), dtype=I32).split(shared + counts)
        prefixes = itertools.cycle(runs[: step.groups])
        rows = [
            torch.cat([next(prefixes), own]) if is_in else own
            for own, is_in in zip(runs[step.groups :], joins, strict=True)
        ]
        table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
        self._index(replace(step, requests=tuple(requests)), table)
        normal = partial(torch.randn, dtype=BF16, device=device)
        pages = sum(shared + counts), step.page_size, step.kv_heads
        self.keys, self.values = normal(*pages, step.key_dim), normal(*pages, step.value_dim)
        self.query = normal(sum(queries for queries, _ in requests), step.heads, step.key_dim)

    def _index(self, step: Step, table: Tensor) -> None:
        queries, keys = torch.tensor(step.requests).T
        self.step, self.table, self.lengths = step, table, keys.to(table.device, I32)
        self.starts = torch.cat([queries.new_zeros(1), queries.cumsum(0)]).to(table.device, I32)

    def viewed(
        self, requests: tuple[tuple[int, int], ...], query: Tensor, table: Tensor
    ) -> "Layer":
        """The same pages, as other requests."""
        other = copy.copy(self)
        other.query = query
        other._index(replace(self.step, requests=requests), table.contiguous())
        return other


def attend(layer: Layer, **options: object) -> partial[Tensor]:
    arguments = layer.query, layer.keys, layer.values, layer.table, layer.lengths
    usual = {
        "window": layer.step.window,
        "query_starts": layer.starts if layer.step.is_ragged else None,
    }
    return partial(torch.ops.jitkv.attend, *arguments, **usual | options)


def flash_attention(layer: Layer, splits: int = 0, causal: bool = True) -> partial[Tensor]:
    """Its plan is made here, and so is not timed. With 0 splits it chooses their number."""
    flash = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
    step, (queries, keys) = layer.step, map(max, zip(*layer.step.requests, strict=True))
    options = {"causal": causal, "window_size": (step.window - 1, 0) if step.window else (-1, -1)}
    plan = flash.get_scheduler_metadata(
        len(step.requests), queries, keys, step.heads, step.kv_heads, step.key_dim, layer.lengths,
        BF16, step.value_dim, layer.starts, page_size=step.page_size, num_splits=splits, **options,
    )  # fmt: skip
    return partial(
        flash.flash_attn_varlen_func, layer.query, layer.keys, layer.values, max_seqlen_q=queries,
        cu_seqlens_q=layer.starts, max_seqlen_k=keys, seqused_k=layer.lengths,
        block_table=layer.table, fa_version=3, scheduler_metadata=plan, num_splits=splits,
        **options,
    )  # fmt: skip
