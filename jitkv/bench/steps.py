"""The inputs of the suites with several queries, and FlashAttention-3's call on them."""

import importlib
from dataclasses import dataclass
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
    shared_keys: int = 0  # the first ones of every request lie in the same pages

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
        keys = self.shared_keys + sum(keys - self.shared_keys for _, keys in self.requests)
        return keys * self.kv_heads * (self.key_dim + self.value_dim) * 2

    @property
    def layers(self) -> int:
        """Enough that a call does not find its keys in L2."""
        return min(max((200 << 20) // self.nbytes, 3), 12)


class Layer:
    def __init__(self, step: Step, device: torch.device) -> None:
        self.step = step
        queries, keys = torch.tensor(step.requests).T
        shared = step.shared_keys // step.page_size
        counts = (-(-keys // step.page_size) - shared).tolist()
        common, *own = torch.randperm(shared + sum(counts), dtype=I32).split([shared, *counts])
        rows = [torch.cat([common, pages]) for pages in own]
        self.table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
        self.lengths = keys.to(device, I32)
        self.starts = torch.cat([queries.new_zeros(1), queries.cumsum(0)]).to(device, I32)
        random = partial(torch.randn, dtype=BF16, device=device)
        pages = shared + sum(counts), step.page_size, step.kv_heads
        self.keys, self.values = random(*pages, step.key_dim), random(*pages, step.value_dim)
        self.query = random(int(queries.sum()), step.heads, step.key_dim)


def attend(layer: Layer, **options: object) -> partial[Tensor]:
    arguments = layer.query, layer.keys, layer.values, layer.table, layer.lengths
    usual = {"window": layer.step.window, "query_starts": layer.starts}
    return partial(torch.ops.jitkv.attend, *arguments, **usual | options)


def flash_attention(layer: Layer, splits: int = 0) -> partial[Tensor]:
    """Its plan is made here, and so is not timed. With 0 splits it chooses their number."""
    flash = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
    step, (queries, keys) = layer.step, map(max, zip(*layer.step.requests, strict=True))
    options = {"causal": True, "window_size": (step.window - 1, 0) if step.window else (-1, -1)}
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
