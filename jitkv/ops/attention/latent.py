"""decode_mla: attention over latent rows, which are key and value at once."""

from dataclasses import replace
from typing import Any

import torch

from ...build.program import Float, Int
from ...formats import TILED_ROWS, cache_dtype_name
from ...layout import Geometry
from ..caches import resolve_caches
from ..call import Call
from ..operand import Operand
from ..registry import TABLE, op
from ..scales import resolve_scale
from .launch import OUT_MAY_BE_QUERY, check_cache, check_query, launch_attention
from .problem import Cached, Problem

_ARGUMENTS = (
    "Tensor query, Tensor cache, Tensor page_table, Tensor seq_lens, float softmax_scale, "
    'int latent_size=512, str layout="BND", SymInt layer=0, str? cache_dtype=None, '
    f"{TABLE}, Tensor? scale=None, Tensor? query_starts=None"
)


def decode_mla(
    query: torch.Tensor,
    cache: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    softmax_scale: float,
    latent_size: int = 512,
    layout: str = "BND",
    layer: int = 0,
    cache_dtype: torch.dtype | str | None = None,
    page_scale: int = 1,
    page_offset: int = 0,
    scale: torch.Tensor | None = None,
    query_starts: torch.Tensor | None = None,
) -> torch.Tensor:
    """`decode` where a key is a whole row of `cache`, and its value the first `latent_size` of it.

    `query` is [tokens, heads, row width], already absorbed and rotated. `cache_dtype="fp8_ds_mla"`
    reads DeepSeek's 656-byte rows. Returns [tokens, heads, latent_size] in the query's dtype.
    """
    return torch.ops.jitkv.decode_mla(
        query, cache, page_table, seq_lens, softmax_scale, latent_size, layout, layer,
        cache_dtype_name(cache_dtype), page_scale, page_offset, scale, query_starts,
    )  # fmt: skip


def decode_mla_into(
    out: torch.Tensor,
    lse: torch.Tensor | None,
    query: torch.Tensor,
    cache: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    softmax_scale: float,
    latent_size: int = 512,
    layout: str = "BND",
    layer: int = 0,
    cache_dtype: torch.dtype | str | None = None,
    page_scale: int = 1,
    page_offset: int = 0,
    scale: torch.Tensor | None = None,
    query_starts: torch.Tensor | None = None,
) -> None:
    """`decode_mla` into `out`. `lse`, fp32 [tokens, heads], gets the natural log-sum-exp."""
    torch.ops.jitkv.decode_mla_into(
        out, lse, query, cache, page_table, seq_lens, softmax_scale, latent_size, layout, layer,
        cache_dtype_name(cache_dtype), page_scale, page_offset, scale, query_starts,
    )  # fmt: skip


def _fake_decode_mla(query: torch.Tensor, *others: Any) -> torch.Tensor:
    _cache, _page_table, _seq_lens, _softmax_scale, latent_size, *_ = others
    return query.new_empty(*query.shape[:2], latent_size)


@op(f"decode_mla({_ARGUMENTS}) -> Tensor", _fake_decode_mla)
def plan_decode_mla(call: Call, *arguments: Any) -> None:
    plan_decode_mla_into(call, None, None, *arguments)


@op(
    f"decode_mla_into(Tensor(a!) out, Tensor(b!)? lse, {_ARGUMENTS}) -> ()",
    overlaps=OUT_MAY_BE_QUERY,
)
def plan_decode_mla_into(
    call: Call,
    out: Operand | None,
    lse: Operand | None,
    query: Operand,
    cache: Operand,
    page_table: Operand,
    seq_lens: Operand,
    softmax_scale: Float,
    latent_size: Int,
    layout: str,
    layer: Int,
    cache_dtype: str | None,
    page_scale: Int,
    page_offset: Int,
    scale: Operand | None,
    query_starts: Operand | None,
) -> None:
    call.run_on_device_of(query, cache, page_table, seq_lens, scale, query_starts, out, lse)
    width = check_query(call, query)
    rows, rest = resolve_caches(call, cache, None, layout, layer, cache_dtype, width, scale)
    check_cache(call, cache.name, rows)
    scaled = resolve_scale(call, scale, rows, layer)
    if cache_dtype == TILED_ROWS:
        if latent_size != rows.width:
            raise call.error("latent_size", f"{rows.width} for {TILED_ROWS} rows", latent_size)
        # As with gather, a query without a rotary part ignores the room that rows keep for one.
        has_rotary = rest is not None and width != rows.width
        tail = rest if rest and has_rotary else replace(rows.narrow(0, 0), has_tile_scales=False)
    elif rest is not None:
        raise call.error("layout", f"whole rows as wide as the query's {width}", repr(layout))
    else:
        rows, tail = _split_row(call, rows, int(latent_size))
    latent = Cached(rows, scaled)
    problem = Problem(
        query, latent, Cached(tail, scaled), latent, page_table, seq_lens, query_starts,
        page_scale, page_offset, softmax_scale,
    )  # fmt: skip
    launch_attention(call, problem, out, lse)


def _split_row(call: Call, rows: Geometry, latent_size: int) -> tuple[Geometry, Geometry]:
    step = rows.dim.inner
    if not 1 <= latent_size <= rows.width or latent_size % step:
        multiple = f", and a multiple of d = {step}" if step > 1 else ""
        raise call.error("latent_size", f"1 to the rows' {rows.width}{multiple}", latent_size)
    return rows.narrow(0, latent_size), rows.narrow(latent_size, rows.width - latent_size)
