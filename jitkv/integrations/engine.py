"""What the back ends of serving engines share: a layer's calls of the ops. It imports no engine."""

import importlib
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..build import dispatcher, store, target
from ..cache import groups
from ..ops.attention.prefixes import MAX_REQUESTS, prefixes_size
from ..ops.recording import sources_of

# An overload is called without the search that its packet makes on every call.
_write = torch.ops.jitkv.write.default
_write_quantized = torch.ops.jitkv.write_quantized.default
_rotary_write = torch.ops.jitkv.rotary_write.default
_decode = torch.ops.jitkv.decode_into.default
_attend = torch.ops.jitkv.attend_into.default
_find_prefixes = torch.ops.jitkv.find_prefixes.default

_SAMPLE_REQUESTS = 3
_SAMPLE_WIDTHS = (1, 64)  # queries for each request: an op may choose its kernel by them
_built: set[Hashable] = set()


@dataclass
class Requests:
    """A step's batch, as the attention ops take it. All layers of one page table share it."""

    page_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None = None  # None if each request has one query
    has_prefill: bool = False
    causal: bool = True
    tree: Tensor | None = None
    prefixes: Tensor | None = None


class PrefixFinder:
    """Finds a decode step's shared prefixes, into memory that CUDA graphs can read.

    An engine does not say whether pages are shared, and a graph could not choose by that. So the
    number of requests decides, which is the same at a graph's capture and at each replay.
    """

    def __init__(self, page_size: int, device: torch.device, can_share: bool) -> None:
        self._page_size = page_size
        self._batches = groups.blind_batches(device) if can_share else range(0)
        size = prefixes_size(MAX_REQUESTS) if self._batches else 0
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def update(self, requests: Requests) -> Requests:
        if requests.query_starts is None and requests.seq_lens.shape[0] in self._batches:
            found = _find_prefixes(requests.page_table, requests.seq_lens, self._page_size)
            requests.prefixes = self._buffer[: found.shape[0]].copy_(found)
        return requests


@dataclass(frozen=True)
class Pages:
    """A layer's part of the engine's cache, as the ops take it."""

    key_cache: Tensor
    value_cache: Tensor | None
    layout: str
    cache_dtype: str | None = None
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None
    computes_scales: bool = False
    pad_slot: int = -1
    factors: tuple[Tensor, ...] = ()  # of nvfp4's K and V

    def looks(self) -> tuple[Hashable, ...]:
        """Pages that are equal in this have the same kernels."""
        return tuple(
            (one.dtype, one.shape, one.stride()) if isinstance(one, Tensor) else one
            for name, one in vars(self).items()
            if name != "factors"
        )


@dataclass(frozen=True)
class Shape:
    """What a layer's kernels are compiled for, beside its pages."""

    dtype: torch.dtype
    query_heads: int
    kv_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class PagedAttention:
    """One attention layer. Its methods run in every eager step, so they make no views."""

    shape: Shape
    pages: Pages
    softmax_scale: float | None = None
    window: int | None = None
    softcap: float | None = None

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        p = self.pages
        if p.computes_scales:
            _write_quantized(
                key, value, p.key_cache, p.value_cache, p.key_scale, p.value_scale, slots,
                p.layout, 0, p.cache_dtype, None, p.pad_slot, *p.factors,
            )  # fmt: skip
        else:
            _write(
                key, value, p.key_cache, p.value_cache, slots, p.layout, 0, p.cache_dtype,
                p.key_scale, p.value_scale, p.pad_slot,
            )  # fmt: skip

    def rotary_write(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        slots: Tensor,
        positions: Tensor,
        cos_sin: Tensor,
        neox: bool,
        key_out: Tensor,
    ) -> None:
        p = self.pages
        _rotary_write(
            query, key, value, p.key_cache, p.value_cache, slots, positions, cos_sin, p.layout, 0,
            p.cache_dtype, p.key_scale, p.value_scale, p.pad_slot, neox, key_out=key_out,
        )  # fmt: skip

    def attend(
        self, out: Tensor, query: Tensor, requests: Requests, sinks: Tensor | None = None
    ) -> None:
        """`query` and `out` may end in rows of padding."""
        p, starts = self.pages, requests.query_starts
        if starts is None and query.shape[0] > (count := requests.seq_lens.shape[0]):
            out, query = out[:count], query[:count]
        arguments = (
            out, None, query, p.key_cache, p.value_cache, requests.page_table, requests.seq_lens,
            p.layout, 0, p.cache_dtype, 1, 0, p.key_scale, p.value_scale, self.softmax_scale,
            self.window, 0, self.softcap, sinks, starts,
        )  # fmt: skip
        causal, tree, prefixes = requests.causal, requests.tree, requests.prefixes
        if requests.has_prefill or not causal or tree is not None or prefixes is not None:
            _attend(*arguments, causal, None, tree, prefixes, False, *p.factors)
        else:
            _decode(*arguments, *p.factors)

    def sample_calls(self) -> None:
        """One call of each kind that serving makes, for ops/recording.py."""
        s, device = self.shape, self.pages.key_cache.device

        def rows(tokens: int, heads: int, size: int) -> Tensor:
            return torch.empty(tokens, heads, size, dtype=s.dtype, device=device)

        slots = sample_slots(device)
        key, value = (rows(len(slots), s.kv_heads, size) for size in (s.key_size, s.value_size))
        self.write(key, value, slots)
        steps = sample_steps(device)
        count, decodes = steps[0]
        prefixes = _find_prefixes(decodes.page_table, decodes.seq_lens, 1)
        for tokens, requests in (*steps, (count, replace(decodes, prefixes=prefixes))):
            query, out = (rows(tokens, s.query_heads, size) for size in (s.key_size, s.value_size))
            self.attend(out, query, requests)

    def build_kernels(self) -> None:
        """An engine's warm-up may miss a kind of step, whose first request would then compile."""
        build_once((self.shape, self.pages.looks()), self.sample_calls, self.pages.key_cache.device)


def sample_slots(device: torch.device) -> Tensor:
    return torch.full((_SAMPLE_REQUESTS,), -1, device=device)


def sample_steps(device: torch.device) -> list[tuple[int, Requests]]:
    """Each kind of step, plain decodes first, and its number of tokens."""

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=device)

    table, lengths = zeros(_SAMPLE_REQUESTS, 2), zeros(_SAMPLE_REQUESTS)
    ragged = table, lengths, zeros(_SAMPLE_REQUESTS + 1)
    steps = [(_SAMPLE_REQUESTS, Requests(table, lengths))]
    for tokens in (width * _SAMPLE_REQUESTS for width in _SAMPLE_WIDTHS):
        steps += [
            (tokens, Requests(*ragged)),
            (tokens, Requests(*ragged, has_prefill=True)),
            (tokens, Requests(*ragged, causal=False)),
            (tokens, Requests(*ragged, tree=zeros(tokens))),
        ]
    return steps


def build_once(key: Hashable, calls: Callable[[], object], device: torch.device) -> None:
    """Builds the kernels of `calls` side by side, unless a layer with this key already did."""
    if (key, device) not in _built:
        store.ensure_all(sources_of(calls, target.of_device(device)))
        _built.add((key, device))


def log_fault(log: logging.Logger) -> None:
    """Reports an index that a kernel refused since the last call. It does not wait for the GPU."""
    if message := dispatcher.take_fault():
        log.error("%s; it was skipped, so a result of an earlier step is wrong", message)


def require_version(engine: str, module: str, series: str) -> None:
    """Engines change their interface, and its meaning, between minor versions."""
    found = importlib.import_module(module).__version__
    if found.split(".")[:2] != series.split("."):
        # Not an ImportError, whose words vLLM drops on ROCm.
        raise RuntimeError(
            f"jitkv's back end is for {engine} {series}, but {found} is installed: install "
            f"{module}=={series}.*, or choose another attention back end"
        )
