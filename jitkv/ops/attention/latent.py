"""decode_mla: attention over latent rows, which are key and value at once."""

from dataclasses import replace

from torch import Tensor

from ...build.program import Int
from ...formats import parse_formats
from ...layout import Geometry
from ..arguments.caches import CacheArguments, resolve_caches
from ..arguments.scales import resolve_scale
from ..planning import CacheDtype, Call, Dynamic, Operand
from ..registry import fakes, op, op_into, plans
from .launch import check_cache, check_query, launch_attention
from .problem import Batch, Cached, Mask, Problem, Softmax


@op()
def decode_mla(
    query: Tensor,
    cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    softmax_scale: float,
    latent_size: int = 512,
    layout: str = "BND",
    layer: Dynamic = 0,
    cache_dtype: CacheDtype = None,
    page_scale: Dynamic = 1,
    page_offset: Dynamic = 0,
    scale: Tensor | None = None,
    query_starts: Tensor | None = None,
    tree: Tensor | None = None,
) -> Tensor:
    """`decode` where a key is a whole row of `cache`, and its value the first `latent_size` of it.

    Args:
        query: fp32, fp16 or bf16 [tokens, heads, row size], already absorbed and rotated.
        cache: the pages, with the axes that `layout` names and any strides.
        layout, layer: the cache's axes, and the index along an `L` axis.
        cache_dtype: what a uint8 cache holds, such as "fp8_ds_mla" for DeepSeek's 656-byte rows.
        page_table: int32 or int64 [requests, columns].
        page_scale, page_offset: a table entry e means page `e * page_scale + page_offset`.
        seq_lens: int32 or int64 [requests], the lengths with the queries' own tokens.
        softmax_scale: from the head size before absorption.
        scale: fp32, for an 8-bit cache, in any shape that `decode` takes.
        query_starts: int32 or int64 [requests + 1], as for `decode`.
        tree: int64 [tokens], which of its request's new tokens each query sees, as for `attend`.

    Returns:
        [tokens, heads, latent_size] in the query's dtype.
    """


decode_mla_into = op_into(decode_mla)


@fakes(decode_mla)
def _fake_decode_mla(query: Tensor, latent_size: int) -> Tensor:
    return query.new_empty(*query.shape[:2], latent_size)


@plans(decode_mla, decode_mla_into)
def plan_decode_mla(
    call: Call,
    batch: Batch,
    mask: Mask,
    softmax: Softmax,
    cache: Operand,
    latent_size: Int,
    layout: str,
    layer: Int,
    cache_dtype: str | None,
    scale: Operand | None,
) -> None:
    call.run_on_device_of(batch.query)
    width = check_query(call, batch.query)
    if (formats := parse_formats(cache_dtype)) and formats[0].bits == 4:
        raise call.error("cache_dtype", "a format of 8 bits or more", repr(cache_dtype))
    arguments = CacheArguments(cache, None, layout, layer, cache_dtype, scale)
    rows, rest = resolve_caches(call, arguments, width)
    check_cache(call, cache.name, rows)
    scaled = resolve_scale(call, scale, rows, layer)
    if arguments.has_latent_format:
        if latent_size != rows.head_dim:
            raise call.error("latent_size", f"{rows.head_dim} for {cache_dtype} rows", latent_size)
        # As with gather, a query without a RoPE part ignores the room that rows keep for one.
        has_rope = rest is not None and width != rows.head_dim
        rope = rest if rest and has_rope else replace(rows.narrow(0, 0), scale_block=0)
    elif rest is not None:
        raise call.error("layout", f"whole rows as wide as the query's {width}", repr(layout))
    else:
        rows, rope = _split_row(call, rows, int(latent_size))
    latent = Cached(rows, scaled)
    launch_attention(call, Problem(batch, latent, Cached(rope, scaled), latent, mask, softmax))


def _split_row(call: Call, rows: Geometry, latent_size: int) -> tuple[Geometry, Geometry]:
    step = rows.dim.inner
    if not 1 <= latent_size <= rows.head_dim or latent_size % step:
        multiple = f", and a multiple of d = {step}" if step > 1 else ""
        raise call.error("latent_size", f"1 to the rows' {rows.head_dim}{multiple}", latent_size)
    return rows.narrow(0, latent_size), rows.narrow(latent_size, rows.head_dim - latent_size)
