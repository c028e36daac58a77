"""decode and attend: paged attention for MHA, GQA and MQA."""

from dataclasses import replace

import torch
from torch import Tensor

from ...formats import parse_formats
from ...layout import PACKED, LayoutError, parse
from ..arguments.caches import CacheArguments, resolve_caches
from ..arguments.scales import Scale, resolve_scales
from ..planning import CacheDtype, Call, Dynamic, Operand
from ..registry import fakes, op, op_into, plans
from .launch import check_cache, check_query, launch_attention
from .problem import Batch, Cached, Mask, Problem, Softmax


@op()
def decode(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    page_table: Tensor,
    seq_lens: Tensor,
    layout: str = "BNHD",
    layer: Dynamic = 0,
    cache_dtype: CacheDtype = None,
    page_scale: Dynamic = 1,
    page_offset: Dynamic = 0,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    softmax_scale: float | None = None,
    window: Dynamic | None = None,
    sink_tokens: Dynamic = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    query_starts: Tensor | None = None,
    key_factor: Tensor | None = None,
    value_factor: Tensor | None = None,
) -> Tensor:
    """Attends from each request's last tokens to all of its tokens, under a causal mask.

    Args:
        query: fp32, fp16 or bf16 [tokens, query heads, head size].
        key_cache, value_cache: the pages, with the axes that `layout` names and any strides.
            `value_cache` is None if `key_cache` holds V too.
        layout, layer: the caches' axes, and the index along an `L` axis.
        cache_dtype: what a uint8 cache holds, such as "int4", or K's and V's as "int8,int4".
        page_table: int32 or int64 [requests, columns].
        page_scale, page_offset: a table entry e means page `e * page_scale + page_offset`.
        seq_lens: int32 or int64 [requests], the lengths with the queries' own tokens.
        key_scale, value_scale: fp32, for an 8-bit cache: one element, [heads], [pages, 1, heads]
            or [pages, page_size, heads]. For a 4-bit cache, what `write_quantized` filled.
        softmax_scale: by default one over the root of the head size.
        window: how many keys a query sees, its own included.
        sink_tokens: how many of the first keys stay visible behind the window.
        softcap: a logit x becomes `softcap * tanh(x / softcap)`.
        sinks: fp32, fp16 or bf16 [query heads], one more logit with no value.
        query_starts: int32 or int64 [requests + 1]. Request r has the queries
            `query_starts[r]:query_starts[r + 1]`. Without it, each request has one.
        key_factor, value_factor: fp32 of one element, for nvfp4: as given to `write_quantized`.

    Returns:
        [tokens, query heads, value size] in the query's dtype.
    """


@op()
def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    page_table: Tensor,
    seq_lens: Tensor,
    layout: str = "BNHD",
    layer: Dynamic = 0,
    cache_dtype: CacheDtype = None,
    page_scale: Dynamic = 1,
    page_offset: Dynamic = 0,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    softmax_scale: float | None = None,
    window: Dynamic | None = None,
    sink_tokens: Dynamic = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    query_starts: Tensor | None = None,
    causal: bool = True,
    chunk: Dynamic | None = None,
    tree: Tensor | None = None,
    prefixes: Tensor | None = None,
    invariant: bool = False,
    key_factor: Tensor | None = None,
    value_factor: Tensor | None = None,
) -> Tensor:
    """`decode` for any mix of prefills, chunks, drafts and decodes, and with more kinds of mask.

    Args:
        causal: if False, a query also sees the keys after it. A window still limits it on the left.
        chunk: a query at position p sees only the keys k with `k // chunk == p // chunk`.
        tree: int64 [tokens]. Bit j says that this query sees its request's j-th new token. Its
            position is then the old length plus its set bits minus one. A request with more than
            64 new tokens ignores its entries, and is causal.
        prefixes: what `find_prefixes` returned for this table and these lengths. Requests that
            start with the same pages then read them together, which changes only the rounding.
        invariant: makes a request's bits independent of the rest of the batch, and of where its
            pages lie. It overrides `prefixes`.

    The other arguments, and the result, are those of `decode`.
    """


decode_into, attend_into = op_into(decode), op_into(attend)


@fakes(decode, attend)
def _fake_decode(
    op: str,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    layout: str,
    cache_dtype: str | None,
) -> Tensor:
    def error(argument: str, expected: str, got: object) -> ValueError:
        return ValueError(f"jitkv.{op}: {argument}: expected {expected}, got {got}")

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
    formats, own_bits = parse_formats(cache_dtype), 8 * cache.itemsize
    key_bits, value_bits = (one.bits for one in formats) if formats else (own_bits, own_bits)
    bits = width * own_bits - (query.shape[-1] * key_bits if PACKED in axes else 0)
    if PACKED in axes and bits <= 0:
        raise error(name, f"a (2D) axis that holds K's {query.shape[-1]} values and V", width)
    return query.new_empty(*query.shape[:2], bits // value_bits)


@plans(decode, decode_into, attend, attend_into)
def plan_decode(
    call: Call,
    batch: Batch,
    cache: CacheArguments,
    mask: Mask,
    softmax: Softmax,
    prefixes: Operand | None = None,
    invariant: bool = False,
) -> None:
    call.run_on_device_of(batch.query)
    head_dim = check_query(call, batch.query)
    if cache.has_latent_format:
        expected = "a dtype (decode_mla reads such rows)"
        raise call.error("cache_dtype", expected, repr(cache.cache_dtype))
    keys, values = resolve_caches(call, cache, head_dim)
    if values is None:
        expected = f"a tensor, as layout {cache.layout!r} with this query leaves no room for V"
        raise call.error("value_cache", expected, None)
    check_cache(call, cache.key_cache.name, keys)
    check_cache(call, (cache.value_cache or cache.key_cache).name, values)
    key, value = map(Cached, (keys, values), resolve_scales(call, cache, keys, values))
    # A 4-bit format cannot go without scales, even where it is empty.
    nothing = replace(keys.narrow(0, 0), dtype=torch.int8 if keys.packing > 1 else keys.dtype)
    no_rope = Cached(nothing, Scale())
    is_any_mix = call.op.startswith("attend")
    problem = Problem(batch, key, no_rope, value, mask, softmax, is_any_mix, is_invariant=invariant)
    launch_attention(call, problem, prefixes)
