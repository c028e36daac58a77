"""Attention over pages, in float64."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import jitkv
from jitkv.ops.attention.prefixes import prefixes_size

from .pages import open_cache
from .tables import look_up
from .twins import twin_of


def visibility(
    length: int,
    queries: int,
    device: torch.device,
    window: int | None = None,
    sink_tokens: int = 0,
    causal: bool = True,
    chunk: int | None = None,
    tree: Tensor | None = None,
) -> Tensor:
    """bool [queries, length]: which keys each of a request's last tokens sees."""
    position, old = torch.arange(length, device=device), length - queries
    visible = (position <= position[old:, None]) | (not causal)
    if tree is not None and queries <= 64:
        visible[:, old:] = (tree[:, None] >> position[:queries]) & 1
        position[old:] = old + visible[:, old:].sum(1).clamp(min=1) - 1
    if window is not None:
        visible &= (position[old:, None] - position < window) | (position < sink_tokens)
    if chunk is not None:
        visible &= position[old:, None] // chunk == position // chunk
    return visible


def _attend(
    query: Tensor,
    read: Callable[[int, Tensor], tuple[Tensor, Tensor]],
    value_size: int,
    seq_lens: Tensor,
    query_starts: Tensor | None,
    softmax_scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    tree: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """`read(request, positions)` gives K and V as `[positions, kv_heads, width]`."""
    mask = {
        name: others[name] for name in others.keys() & {"window", "sink_tokens", "causal", "chunk"}
    }
    query = query.double()
    out = query.new_zeros(*query.shape[:2], value_size)
    lse = query.new_full(query.shape[:2], -torch.inf)
    starts = range(len(seq_lens) + 1) if query_starts is None else query_starts.tolist()
    for request, (start, end) in enumerate(pairwise(starts)):
        length = int(seq_lens[request])
        drafts = tree[start:end] if tree is not None and end - start <= length else None
        start = max(start, end - length)  # a query before the first key sees nothing
        if start >= end:
            continue
        key_position = torch.arange(length, device=query.device)
        visible = visibility(length, end - start, query.device, tree=drafts, **mask)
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
        weights = (logits - total[..., None]).exp().where(visible[:, None, None, used], 0)
        # Where logits are huge, their log-sum-exp has rounded the sum away.
        if sinks is None:
            weights /= weights.sum(-1, keepdim=True).clamp(min=1e-300)
        out[start:end] = torch.einsum("qhgk,khd->qhgd", weights, value).flatten(1, 2)
        lse[start:end] = total.flatten(1)
    return out, lse


@twin_of(jitkv.attend)
def attend_float64(
    query: Tensor, softmax_scale: float | None, **others: Any
) -> tuple[Tensor, Tensor]:
    """`attend`'s output and log-sum-exp, unrounded."""
    keys, values = open_cache(query.shape[-1], others)

    def read(request: int, position: Tensor) -> tuple[Tensor, Tensor]:
        where = look_up(request, position, keys.size, others)
        return keys.read(*where, torch.float64), values.read(*where, torch.float64)

    scale = query.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    out, lse = _attend(query, read, values.width, softmax_scale=scale, **others)
    largest = torch.finfo(query.dtype).max
    return out.clamp(-largest, largest) if values.four_bit else out, lse


@twin_of(jitkv.decode_mla)
def decode_mla_float64(query: Tensor, latent_size: int, **others: Any) -> tuple[Tensor, Tensor]:
    """`decode_mla`'s output and log-sum-exp, unrounded."""
    return _attend_to_latents(query, latent_size, partial(look_up, arguments=others), others)


@twin_of(jitkv.decode_mla_sparse)
def decode_mla_sparse_float64(
    query: Tensor, indices: Tensor, latent_size: int, counts: Tensor | None, **others: Any
) -> tuple[Tensor, Tensor]:
    """`decode_mla_sparse`'s output and log-sum-exp, unrounded."""
    is_read = indices >= 0
    if counts is not None:
        is_read &= torch.arange(indices.shape[1], device=indices.device) < counts[:, None]

    def locate(token: int, position: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
        slots = indices[token, is_read[token]][position].long()
        return slots // page_size, slots % page_size

    batch = {"seq_lens": is_read.sum(1), "query_starts": None}
    return _attend_to_latents(query, latent_size, locate, others | batch)


def _attend_to_latents(
    query: Tensor,
    latent_size: int,
    locate: Callable[[int, Tensor, int], tuple[Tensor, Tensor]],
    arguments: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    width = query.shape[-1]
    as_keys = {"key_cache": arguments["cache"], "key_scale": arguments["scale"]}
    pages = open_cache(width, arguments | as_keys)[0]

    def read(request: int, position: Tensor) -> tuple[Tensor, Tensor]:
        rows = pages.read(*locate(request, position, pages.size), torch.float64)
        return rows[..., :width], rows[..., :latent_size]

    return _attend(query, read, latent_size, **arguments)


@twin_of(jitkv.find_prefixes)
def find_prefixes(seq_lens: Tensor, **others: Any) -> Tensor:
    """No groups, which is always right: they change only the speed of `attend`."""
    return seq_lens.new_zeros(prefixes_size(len(seq_lens)), dtype=torch.int32)


def attend(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The output of `attend_float64`, whose arguments it takes, in the query's dtype."""
    return attend_float64(query, *args, **kwargs)[0].to(query.dtype)


def decode_mla(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The output of `decode_mla_float64`, whose arguments it takes, in the query's dtype."""
    return decode_mla_float64(query, *args, **kwargs)[0].to(query.dtype)


def decode_mla_sparse(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The output of `decode_mla_sparse_float64`, whose arguments it takes, in the query's dtype."""
    return decode_mla_sparse_float64(query, *args, **kwargs)[0].to(query.dtype)


def _fill(out: Tensor, lse: Tensor | None, result: tuple[Tensor, Tensor]) -> None:
    out.copy_(result[0])
    if lse is not None:
        lse.copy_(result[1])


def attend_into(out: Tensor, lse: Tensor | None, *args: Any, **kwargs: Any) -> None:
    """`attend` into `out` and, if given, `lse`."""
    _fill(out, lse, attend_float64(*args, **kwargs))


def decode_mla_into(out: Tensor, lse: Tensor | None, *args: Any, **kwargs: Any) -> None:
    """`decode_mla` into `out` and, if given, `lse`."""
    _fill(out, lse, decode_mla_float64(*args, **kwargs))


def decode_mla_sparse_into(out: Tensor, lse: Tensor | None, *args: Any, **kwargs: Any) -> None:
    """`decode_mla_sparse` into `out` and, if given, `lse`."""
    _fill(out, lse, decode_mla_sparse_float64(*args, **kwargs))


decode, decode_into, decode_float64 = attend, attend_into, attend_float64
