"""Attention over pages, in float64."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .pages import CacheDtype, open_cache
from .tables import look_up


def _attend(
    query: Tensor,
    read: Callable[[int, Tensor], tuple[Tensor, Tensor]],
    value_size: int,
    seq_lens: Tensor,
    query_starts: Tensor | None,
    softmax_scale: float,
    window: int | None = None,
    sink_tokens: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`read(request, positions)` gives K and V as `[positions, kv_heads, width]`."""
    query = query.double()
    out = query.new_zeros(*query.shape[:2], value_size)
    lse = query.new_full(query.shape[:2], -torch.inf)
    starts = range(len(seq_lens) + 1) if query_starts is None else query_starts.tolist()
    for request, (start, end) in enumerate(pairwise(starts)):
        length = int(seq_lens[request])
        start = max(start, end - length)  # a query before the first key sees nothing
        if start >= end:
            continue
        key_position = torch.arange(length, device=query.device)
        distance = key_position[start - end :, None] - key_position
        visible = distance >= 0
        if window is not None:
            visible &= (distance < window) | (key_position < sink_tokens)
        used = visible.any(0)
        key, value = read(request, key_position[used])

        grouped = query[start:end].unflatten(1, (key.shape[1], -1))
        logits = torch.einsum("qhgd,khd->qhgk", grouped, key) * softmax_scale
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        logits = logits.masked_fill(~visible[:, None, None, used], -torch.inf)
        total = logits.logsumexp(-1)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.double().reshape(total.shape[1:]))
        weights = (logits - total[..., None]).exp()
        out[start:end] = torch.einsum("qhgk,khd->qhgd", weights, value).flatten(1, 2)
        lse[start:end] = total.flatten(1)
    return out, lse


def decode_float64(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    page_table: Tensor,
    seq_lens: Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: CacheDtype = None,
    page_scale: int = 1,
    page_offset: int = 0,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    softmax_scale: float | None = None,
    window: int | None = None,
    sink_tokens: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    query_starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`decode`'s output and log-sum-exp, unrounded."""
    caches, scales = (key_cache, value_cache), (key_scale, value_scale)
    keys, values = open_cache(caches, scales, layout, layer, cache_dtype, query.shape[-1])

    def read(request: int, position: Tensor) -> tuple[Tensor, Tensor]:
        where = look_up(page_table, request, position, keys.size, page_scale, page_offset)
        return keys.read(*where, torch.float64), values.read(*where, torch.float64)

    if softmax_scale is None:
        softmax_scale = query.shape[-1] ** -0.5
    options = (softmax_scale, window, sink_tokens, softcap, sinks)
    return _attend(query, read, values.width, seq_lens, query_starts, *options)


def decode_mla_float64(
    query: Tensor,
    cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    softmax_scale: float,
    latent_size: int = 512,
    layout: str = "BND",
    layer: int = 0,
    cache_dtype: CacheDtype = None,
    page_scale: int = 1,
    page_offset: int = 0,
    scale: Tensor | None = None,
    query_starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`decode_mla`'s output and log-sum-exp, unrounded."""
    width = query.shape[-1]
    pages = open_cache((cache, None), (scale, None), layout, layer, cache_dtype, width)[0]

    def read(request: int, position: Tensor) -> tuple[Tensor, Tensor]:
        where = look_up(page_table, request, position, pages.size, page_scale, page_offset)
        rows = pages.read(*where, torch.float64)
        return rows[..., :width], rows[..., :latent_size]

    return _attend(query, read, latent_size, seq_lens, query_starts, softmax_scale)


def decode(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The output of `decode_float64`, whose arguments it takes, in the query's dtype."""
    return decode_float64(query, *args, **kwargs)[0].to(query.dtype)


def decode_mla(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The output of `decode_mla_float64`, whose arguments it takes, in the query's dtype."""
    return decode_mla_float64(query, *args, **kwargs)[0].to(query.dtype)


def _fill(out: Tensor, lse: Tensor | None, result: tuple[Tensor, Tensor]) -> None:
    out.copy_(result[0])
    if lse is not None:
        lse.copy_(result[1])


def decode_into(out: Tensor, lse: Tensor | None, *args: Any, **kwargs: Any) -> None:
    """`decode` into `out` and, if given, `lse`."""
    _fill(out, lse, decode_float64(*args, **kwargs))


def decode_mla_into(out: Tensor, lse: Tensor | None, *args: Any, **kwargs: Any) -> None:
    """`decode_mla` into `out` and, if given, `lse`."""
    _fill(out, lse, decode_mla_float64(*args, **kwargs))
