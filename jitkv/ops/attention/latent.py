"""decode_mla and decode_mla_sparse: attention over latent rows, which are key and value at once."""

from dataclasses import dataclass, replace

from torch import Tensor

from ...build.program import Int
from ...layout import Geometry
from ..arguments.caches import CacheArguments, refuse_four_bit, resolve_caches
from ..arguments.scales import resolve_scale
from ..arguments.views import TableArguments
from ..planning import CacheDtype, Call, Dynamic, Operand
from ..registry import fakes, op, op_into, plans
from .launch import check_cache, check_query, launch_attention
from .problem import Batch, Cached, Mask, Problem, Softmax
from .requests import check_count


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
    invariant: bool = False,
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
        invariant: makes a request's bits independent of the rest of the batch, as for `attend`.
        tree: int64 [tokens], which of its request's new tokens each query sees, as for `attend`.

    Returns:
        [tokens, heads, latent_size] in the query's dtype.
    """


@op()
def decode_mla_sparse(
    query: Tensor,
    cache: Tensor,
    indices: Tensor,
    softmax_scale: float,
    latent_size: int = 512,
    layout: str = "BND",
    layer: Dynamic = 0,
    cache_dtype: CacheDtype = None,
    scale: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    """`decode_mla` where each query attends to a list of slots of its own.

    Args:
        query, cache, scale: as for `decode_mla`.
        indices: int32 or int64 [tokens, k], slots as `write` takes them. A negative one is skipped,
            and one that is listed twice counts twice. An empty list gives zeros.
        counts: int32 or int64 [tokens], how many entries of each list to read at most.

    The other arguments, and the result, are those of `decode_mla`.
    """


decode_mla_into, decode_mla_sparse_into = op_into(decode_mla), op_into(decode_mla_sparse)


@fakes(decode_mla, decode_mla_sparse)
def _fake_decode_mla(query: Tensor, latent_size: int) -> Tensor:
    return query.new_empty(*query.shape[:2], latent_size)


@dataclass(frozen=True)
class LatentCache:
    cache: Operand
    latent_size: Int
    layout: str
    layer: Int
    cache_dtype: str | None
    scale: Operand | None


@plans(decode_mla, decode_mla_into)
def plan_decode_mla(
    call: Call, batch: Batch, mask: Mask, softmax: Softmax, latents: LatentCache, invariant: bool
) -> None:
    problem = _problem(call, batch, mask, softmax, latents)
    launch_attention(call, replace(problem, is_invariant=invariant))


@plans(decode_mla_sparse, decode_mla_sparse_into)
def plan_decode_mla_sparse(
    call: Call,
    query: Operand,
    indices: Operand,
    counts: Operand | None,
    softmax: Softmax,
    latents: LatentCache,
    out: Operand | None = None,
    lse: Operand | None = None,
) -> None:
    batch = Batch(query, counts, None, TableArguments(indices, 1, 0), out, lse)
    problem = _problem(call, batch, Mask(), softmax, latents)
    tokens, rows = query.shape[0], problem.key.cache
    if indices.ndim != 2 or indices.shape[0] != tokens:
        raise call.error(indices.name, f"shape [{tokens}, k]", list(indices.shape))
    if counts and counts.shape != (tokens,):
        raise call.error(counts.name, f"shape [{tokens}]", list(counts.shape))
    check_count(call, latents.cache.name, "slots", rows.pages * rows.page_size)
    launch_attention(call, replace(problem, is_sparse=True))


def _problem(
    call: Call, batch: Batch, mask: Mask, softmax: Softmax, latents: LatentCache
) -> Problem:
    cache, latent_size, layout, layer, cache_dtype, scale = vars(latents).values()
    call.run_on_device_of(batch.query)
    width = check_query(call, batch.query)
    arguments = CacheArguments(cache, None, layout, layer, cache_dtype, scale)
    refuse_four_bit(call, arguments, "4 bits are for separate K and V")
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
    return Problem(batch, latent, Cached(rope, scaled), latent, mask, softmax)


def _split_row(call: Call, rows: Geometry, latent_size: int) -> tuple[Geometry, Geometry]:
    step = rows.dim.inner
    if not 1 <= latent_size <= rows.head_dim or latent_size % step:
        multiple = f", and a multiple of d = {step}" if step > 1 else ""
        raise call.error("latent_size", f"1 to the rows' {rows.head_dim}{multiple}", latent_size)
    return rows.narrow(0, latent_size), rows.narrow(latent_size, rows.head_dim - latent_size)
