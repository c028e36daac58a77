"""Attention for steps in which some sequence has many new tokens: gather, then torch's SDPA."""

import contextlib

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .pools import Options, Pool, Requests
from .step import Run, Step

# Bounds a mask, and the keys outside the window that a query is multiplied with.
_QUERIES_PER_MASK = 1024
# Not cuDNN, which builds a plan for every new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Causal SDPA gives NaN for a scale that is zero or less in fp32.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-32, 2.0**32


def suits_sdpa(options: Options) -> bool:
    """`decode` serves the other options, or refuses them."""
    scale = options.softmax_scale
    has_usual_scale = scale is None or _LEAST_SCALE <= scale <= _LARGEST_SCALE
    return has_usual_scale and not options.softcap and options.sinks is None


def attend_runs(step: Step, pool: Pool, index: int, query: Tensor, options: Options) -> Tensor:
    assert step._runs
    out = query.new_empty(*query.shape[:2], pool.value_size)
    with sdpa_kernel(_BACKENDS) if query.is_cuda else contextlib.nullcontext():
        for run in step._runs:
            table = step._tables[pool.table][run.requests]
            if run.shape is None:
                requests = Requests(table, *_decode_indices(step, run))
                out[run.rows] = pool.decode(index, query[run.rows], requests, options)
            else:
                _prefill(out[run.rows], run, pool, index, query[run.rows], table, options)
    if step._runs[-1].rows.stop < len(out):
        out[step._runs[-1].rows.stop :] = 0
    return out


def _decode_indices(step: Step, run: Run) -> tuple[Tensor, ...]:
    if None not in run.indices:
        starts = step.starts[run.requests.start : run.requests.stop + 1] - run.rows.start
        run.indices[None] = (step.seq_lens[run.requests], starts)
    return run.indices[None]


def _span_indices(run: Run, span: range, table: Tensor) -> tuple[Tensor, ...]:
    """`gather`'s `starts` and `first`, for the same positions of each sequence."""
    if span not in run.indices:
        end = (len(table) + 1) * len(span)
        starts = torch.arange(0, end, len(span), dtype=table.dtype, device=table.device)
        run.indices[span] = (starts, table.new_full((len(table),), span.start))
    return run.indices[span]


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _visible(queries: range, options: Options) -> list[range]:
    """The positions that any of the queries can see."""
    first = 0 if options.window is None else queries.start + 1 - options.window
    if first <= options.sink_tokens:
        return [range(queries.stop)]
    return [span for span in (range(options.sink_tokens), range(first, queries.stop)) if span]


def _prefill(
    out: Tensor, run: Run, pool: Pool, index: int, query: Tensor, table: Tensor, options: Options
) -> None:
    assert run.shape is not None
    count, length = run.shape

    def by_head(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (len(table), -1)).transpose(1, 2)

    def read(queries: range) -> tuple[Tensor, Tensor, list[range]]:
        spans = _visible(queries, options)
        keys, values = [], []
        for span in spans:
            starts, first = _span_indices(run, span, table)
            key, value = pool.gather(index, table, starts, first, len(table) * len(span), query)
            keys.append(by_head(key))
            values.append(by_head(value))
        return _join(keys, 2), _join(values, 2), spans

    out, query = by_head(out), by_head(query)
    # Flash attention takes grouped heads and chunks, but no mask.
    flash = query.is_cuda and query.itemsize == 2 and pool.key_size == pool.value_size <= 256

    def attend(rows: slice, key: Tensor, value: Tensor, mask: Tensor | None, fused: bool) -> None:
        if query.is_cuda and not fused:
            key, value = (_repeat_heads(x, query.shape[1]) for x in (key, value))
        out[:, :, rows] = scaled_dot_product_attention(
            query[:, :, rows],
            key,
            value,
            mask,
            is_causal=mask is None,
            scale=options.softmax_scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )[..., : pool.value_size]

    past = length - count
    windowed = options.window is not None and length > options.window
    if not windowed and (flash or not past):
        key, value, _ = read(range(past, length))
        attend(slice(None), key, value, _causal_at_end(count, length) if past else None, flash)
        return

    if not windowed:
        everything = read(range(past, length))
    for start in range(0, count, _QUERIES_PER_MASK):
        queries = range(past + start, min(length, past + start + _QUERIES_PER_MASK))
        key, value, spans = read(queries) if windowed else everything
        mask = _mask(queries, spans, options, query.device)
        attend(slice(start, start + len(queries)), key, value, mask, fused=False)


def _causal_at_end(queries: int, keys: int) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right  # imports the whole compiler

    return causal_lower_right(queries, keys)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    """One head for each query head. A single head is not copied."""
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _mask(queries: range, spans: list[range], options: Options, device: torch.device) -> Tensor:
    query = torch.arange(queries.start, queries.stop, device=device)[:, None]
    key = _join([torch.arange(span.start, span.stop, device=device) for span in spans], 0)
    visible = key <= query
    if options.window is not None:
        visible &= (key > query - options.window) | (key < options.sink_tokens)
    return visible
