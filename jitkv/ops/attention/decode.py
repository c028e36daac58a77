"""decode: paged attention for MHA, GQA and MQA."""

from typing import Any

import torch

from ...build.program import Float, Int
from ...formats import CACHE_DTYPES, TILED_ROWS, cache_dtype_name
from ...layout import PACKED, LayoutError, parse
from ..caches import resolve_caches
from ..call import Call
from ..operand import Operand
from ..registry import CACHE, TABLE, op
from ..scales import Scale, resolve_scale
from .launch import OUT_MAY_BE_QUERY, check_cache, check_query, launch_attention
from .problem import Cached, Problem

_ARGUMENTS = (
    "Tensor query, Tensor key_cache, Tensor? value_cache, Tensor page_table, Tensor seq_lens, "
    f"{CACHE}, {TABLE}, Tensor? key_scale=None, Tensor? value_scale=None, "
    "float? softmax_scale=None, SymInt? window=None, SymInt sink_tokens=0, float? softcap=None, "
    "Tensor? sinks=None, Tensor? query_starts=None"
)


def decode(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: torch.dtype | str | None = None,
    page_scale: int = 1,
    page_offset: int = 0,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    window: int | None = None,
    sink_tokens: int = 0,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    query_starts: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attends from `query`, [requests, heads, head size], to each request's `seq_lens` tokens.

    With `query_starts`, request r has the queries `query_starts[r]:query_starts[r + 1]`, which are
    its last tokens, under a causal mask. `window` counts keys, the query's own included, and the
    first `sink_tokens` keys stay visible. `sinks`, fp32 [heads], is one more logit with no value.
    A table entry e means page `e * page_scale + page_offset`. `softmax_scale` defaults to one over
    the root of the head size. Returns [tokens, heads, value size] in the query's dtype.
    """
    return torch.ops.jitkv.decode(
        query, key_cache, value_cache, page_table, seq_lens, layout, layer,
        cache_dtype_name(cache_dtype), page_scale, page_offset, key_scale, value_scale,
        softmax_scale, window, sink_tokens, softcap, sinks, query_starts,
    )  # fmt: skip


def decode_into(
    out: torch.Tensor,
    lse: torch.Tensor | None,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: torch.dtype | str | None = None,
    page_scale: int = 1,
    page_offset: int = 0,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    window: int | None = None,
    sink_tokens: int = 0,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    query_starts: torch.Tensor | None = None,
) -> None:
    """`decode` into `out`. `lse`, fp32 [tokens, heads], gets the natural log-sum-exp if given."""
    torch.ops.jitkv.decode_into(
        out, lse, query, key_cache, value_cache, page_table, seq_lens, layout, layer,
        cache_dtype_name(cache_dtype), page_scale, page_offset, key_scale, value_scale,
        softmax_scale, window, sink_tokens, softcap, sinks, query_starts,
    )  # fmt: skip


def _fake_decode(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    layout: str,
    layer: int,
    cache_dtype: str | None,
    *others: Any,
) -> torch.Tensor:
    def error(argument: str, expected: str, got: object) -> ValueError:
        return ValueError(f"jitkv.decode: {argument}: expected {expected}, got {got}")

    try:
        axes = parse(layout)[-1]
    except LayoutError as wrong:
        raise error("layout", wrong.expected, wrong.got) from None
    name, cache = ("key_cache", key_cache) if value_cache is None else ("value_cache", value_cache)
    if cache.ndim != len(axes):
        raise error(name, f"{len(axes)} axes for layout {layout!r}", f"shape {list(cache.shape)}")
    width = 1
    for axis, size in zip(axes, cache.shape, strict=True):
        width *= size if axis in ("D", "d", PACKED) else 1
    held = next((d for d in CACHE_DTYPES if cache_dtype_name(d) == cache_dtype), cache.dtype)
    width = width * cache.itemsize // held.itemsize
    if PACKED in axes:
        if width <= query.shape[-1]:
            raise error(name, f"a (2D) axis that holds K's {query.shape[-1]} values and V", width)
        width -= query.shape[-1]
    return query.new_empty(*query.shape[:2], width)


@op(f"decode({_ARGUMENTS}) -> Tensor", _fake_decode)
def plan_decode(call: Call, *arguments: Any) -> None:
    plan_decode_into(call, None, None, *arguments)


@op(f"decode_into(Tensor(a!) out, Tensor(b!)? lse, {_ARGUMENTS}) -> ()", overlaps=OUT_MAY_BE_QUERY)
def plan_decode_into(
    call: Call,
    out: Operand | None,
    lse: Operand | None,
    query: Operand,
    key_cache: Operand,
    value_cache: Operand | None,
    page_table: Operand,
    seq_lens: Operand,
    layout: str,
    layer: Int,
    cache_dtype: str | None,
    page_scale: Int,
    page_offset: Int,
    key_scale: Operand | None,
    value_scale: Operand | None,
    softmax_scale: Float | None,
    window: Int | None,
    sink_tokens: Int,
    softcap: Float | None,
    sinks: Operand | None,
    query_starts: Operand | None,
) -> None:
    call.run_on_device_of(
        query, key_cache, value_cache, page_table, seq_lens, key_scale, value_scale, sinks,
        query_starts, out, lse,
    )  # fmt: skip
    width = check_query(call, query)
    if cache_dtype == TILED_ROWS:
        raise call.error("cache_dtype", "a dtype (decode_mla reads such rows)", repr(cache_dtype))
    keys, values = resolve_caches(
        call, key_cache, value_cache, layout, layer, cache_dtype, width, key_scale, value_scale
    )
    if values is None:
        expected = f"a tensor, as layout {layout!r} with this query leaves no room for V"
        raise call.error("value_cache", expected, None)
    check_cache(call, key_cache.name, keys)
    check_cache(call, (value_cache or key_cache).name, values)
    problem = Problem(
        query,
        Cached(keys, resolve_scale(call, key_scale, keys, layer)),
        Cached(keys.narrow(0, 0), Scale()),
        Cached(values, resolve_scale(call, value_scale, values, layer)),
        page_table, seq_lens, query_starts, page_scale, page_offset,
        keys.width**-0.5 if softmax_scale is None else softmax_scale,
        window, sink_tokens, softcap, sinks,
    )  # fmt: skip
    launch_attention(call, problem, out, lse)
