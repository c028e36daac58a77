"""A causal prefill on the CPU, against torch's SDPA."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from jitkv.bench import Call, Case
from jitkv.bench.case import Contender, count
from jitkv.bench.timing import Method

PAGE_SIZE, LATENT_SIZE, MLA_SOFTMAX_SCALE = 16, 512, 192**-0.5
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_REPEATS = 3


@dataclass(frozen=True)
class Model:
    heads: int
    kv_heads: int
    head_dim: int


MODELS = {"Llama-3-8B": Model(32, 8, 128), "SmolLM2": Model(9, 3, 64)}
MLA = Model(16, 1, 576)


class Prompt:
    def __init__(self, model: Model, dtype: torch.dtype, tokens: int) -> None:
        pages = tokens // PAGE_SIZE
        self.query = torch.randn(tokens, model.heads, model.head_dim, dtype=dtype)
        self.caches = torch.randn(2, pages, PAGE_SIZE, model.kv_heads, model.head_dim, dtype=dtype)
        self.table = torch.randperm(pages)[None]
        self.lengths, self.starts = torch.tensor([tokens]), torch.tensor([0, tokens])


def _by_head(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]


def _jitkv(prompt: Prompt) -> Call:
    arguments = prompt.query, *prompt.caches, prompt.table, prompt.lengths
    return partial(torch.ops.jitkv.attend, *arguments, query_starts=prompt.starts)


def _dense_sdpa(prompt: Prompt) -> Call:
    rows = prompt.query, *prompt.caches[:, prompt.table[0]].flatten(1, 2)
    query, key, value = (_by_head(one).contiguous() for one in rows)
    return partial(scaled_dot_product_attention, query, key, value, is_causal=True, enable_gqa=True)


def _jitkv_mla(prompt: Prompt) -> Call:
    arguments = prompt.query, prompt.caches[0, :, :, 0], prompt.table, prompt.lengths
    decode = torch.ops.jitkv.decode_mla
    return partial(decode, *arguments, MLA_SOFTMAX_SCALE, query_starts=prompt.starts)


def _gather_and_sdpa(prompt: Prompt) -> Call:
    def call() -> Tensor:
        rows = _by_head(prompt.caches[0, prompt.table[0]].flatten(0, 1))
        # SDPA's fused kernel needs a V as wide as K.
        out = scaled_dot_product_attention(
            _by_head(prompt.query),
            rows,
            rows,
            is_causal=True,
            scale=MLA_SOFTMAX_SCALE,
            enable_gqa=True,
        )
        return out[..., :LATENT_SIZE]

    return call


def _fastest_us(threads: int, calls: Sequence[Call], device: torch.device) -> float:
    """One thread is timed by its CPU time, which leaves out the machine's other work."""
    clock = time.thread_time if threads == 1 else time.perf_counter
    previous, seconds = torch.get_num_threads(), []
    torch.set_num_threads(threads)
    try:
        for call in [*calls] * _REPEATS:
            start = clock()
            call()
            seconds.append(clock() - start)
    finally:
        torch.set_num_threads(previous)
    return min(seconds) * 1e6


def cases(device: torch.device) -> Iterator[Case]:
    if device.type != "cpu":
        return
    methods = tuple(Method(count(n, "thread"), partial(_fastest_us, n)) for n in (1, 2))
    grouped: dict[str, Contender] = {"jitkv": _jitkv, "SDPA": _dense_sdpa}
    latent: dict[str, Contender] = {"jitkv": _jitkv_mla, "gather + SDPA": _gather_and_sdpa}
    for name, model in {**MODELS, "MLA, 16 heads": MLA}.items():
        for dtype_name, dtype in DTYPES.items():
            for tokens in (1024, 2048) if model is MLA else (1024, 4096):
                yield Case(
                    group=f"{name}, {dtype_name}",
                    size=count(tokens, "token"),
                    setup=partial(Prompt, model, dtype, tokens),
                    contenders=latent if model is MLA else grouped,
                    methods=methods,
                )
