"""The checks and the launch that the attention ops share."""

from dataclasses import replace

import torch

from ...build.params import Params, Pointer
from ...build.program import Int
from ...formats import FLOAT_DTYPES
from ...layout import Geometry
from ..arguments.caches import MAX_HEADS
from ..arguments.views import cache_params, check_dtype, check_writable, rows_params
from ..planning import Call, Operand
from . import kernels
from .masks import check_mask, mask_params
from .prefixes import check_prefixes, launch_with_prefixes
from .problem import Cached, Problem, Softmax
from .requests import MAX_COUNT, check_count, lse_params, request_params

MAX_HEAD_SIZE = 2048
_MOST_INVARIANT_DRAFTS = 8
# Kernels hold these, and their quotient, in fp32.
_LARGEST_SCALE, _LARGEST_CAP = 2.0**64, 2.0**32


def check_query(call: Call, query: Operand) -> int:
    """Returns its head size."""
    check_dtype(call, query, FLOAT_DTYPES)
    if query.ndim != 3:
        raise call.error(query.name, "shape [tokens, heads, head size]", list(query.shape))
    return int(query.shape[2])


def check_cache(call: Call, name: str, cache: Geometry) -> None:
    if cache.dtype == torch.uint8:
        raise call.error("cache_dtype", "the name of what the uint8 cache holds", None)
    if cache.head_dim > MAX_HEAD_SIZE:
        raise call.error(name, f"a head size of at most {MAX_HEAD_SIZE}", cache.head_dim)
    check_count(call, name, "pages", cache.pages)


def launch_attention(call: Call, problem: Problem, prefixes: Operand | None = None) -> None:
    batch = problem.batch
    query, out, lse = batch.query, batch.out, batch.lse
    _request_params(call, problem)
    if prefixes:
        check_prefixes(call, prefixes, batch.requests)
    _check_problem(call, problem)
    check_mask(call, problem.mask, query.shape[0])
    _check_softmax(call, problem.softmax, query.shape[1])
    tokens, heads = query.shape[0], int(query.shape[1])
    shape = (tokens, heads, problem.value.head_dim)
    if out is not None:
        _check_result(call, out, shape, query.dtype)
    if lse is not None:
        _check_result(call, lse, shape[:2], torch.float32)
    if out is None:
        out = call.output(shape, query.dtype)
    if tokens == 0:
        return
    problem = replace(problem, batch=replace(batch, out=out))
    if problem.is_invariant and batch.query_starts and call.target.is_gpu:
        # Which kernel serves a request must follow from its own size.
        _launch_by_size(call, problem, _MOST_INVARIANT_DRAFTS, _MOST_INVARIANT_DRAFTS + 1)
    elif prefixes and _gains_from_prefixes(call, problem):
        launch_with_prefixes(call, problem, prefixes, _launch_any_mix)
    else:
        _launch_any_mix(call, problem)


def _launch_any_mix(call: Call, problem: Problem) -> None:
    if kernels.decodes_apart(call, problem):
        # A lone request skips the decode kernel, but at run time, so that any call builds both.
        most = call.program.sym(problem.batch.requests - 1).min(1)
        _launch_by_size(call, problem, most, 2 * most)
    else:
        _launch(call, problem)


def _launch_by_size(
    call: Call, problem: Problem, most_to_decode: Int, least_to_prefill: Int
) -> None:
    _launch(call, replace(problem, most_queries=most_to_decode))
    _launch(call, replace(problem, least_queries=least_to_prefill))


def _gains_from_prefixes(call: Call, problem: Problem) -> bool:
    mask = problem.mask
    if problem.is_invariant or mask.window is not None or mask.chunk is not None:
        return False
    return problem.batch.requests > 1 and kernels.can_prefill(call, problem)


def _request_params(call: Call, problem: Problem) -> Params:
    batch, page_size = problem.batch, problem.key.cache.page_size
    params = request_params(
        call, batch.table, batch.seq_lens, batch.query_starts, page_size, problem.is_sparse
    )
    least = 0 if problem.least_queries is None else problem.least_queries
    most = MAX_COUNT if problem.most_queries is None else problem.most_queries
    return {**params, "least_queries": least, "most_queries": most}


def _launch(call: Call, problem: Problem) -> None:
    batch, cache = problem.batch, problem.key.cache
    query, out = batch.query, batch.out
    assert out

    def constant(value: int) -> Int:
        """GPU kernels size their registers by these."""
        return value if call.target.is_gpu else call.specialise(value)

    kernel = kernels.choose(call, problem)

    def cached_params(part: Cached) -> Params:
        by_block = bool(part.cache.scale_block) and kernel.scales_whole_blocks
        copies = (
            {"is_transposed": part.is_transposed, "copy_bytes": part.copy_bytes or 16}
            if kernel.vector > 1
            else {}
        )
        return {
            **copies,
            "head_dim": constant(part.head_dim),
            "cache": cache_params(call, part.cache, is_tiled=kernel.vector > 1),
            "scale": part.scale.params(call),
            "has_token_scales": constant(part.has_paged_scale or by_block),
        }

    params = {
        **_request_params(call, problem),
        "tokens": call.at_run_time(out.shape[0]),
        "pages": call.at_run_time(cache.pages),
        "page_size": constant(cache.page_size),
        "query_heads": constant(int(query.shape[1])),
        "kv_heads": constant(cache.heads),
        "is_ragged": constant(problem.batch.query_starts is not None),
        "is_latent": constant(problem.is_latent),
        "query": rows_params(call, query, kernel.vector),
        "out": rows_params(call, out, min(kernel.vector, kernel.out_vector)),
        "lse": lse_params(call, batch.lse),
        "key": cached_params(problem.key),
        "rope": cached_params(problem.rope),
        "value": cached_params(problem.value),
        **_prefix_params(call, problem),
        **_softmax_params(call, problem),
        **mask_params(call, problem.mask, kernel.compiles_mask_in and problem.mask.is_usual),
    }
    if kernel.configure:
        params["is_invariant"] = problem.is_invariant
        params["config"] = kernel.configure(problem, call.target).params(call, problem)
    call.launch(kernel.name, params)


def _check_problem(call: Call, problem: Problem) -> None:
    query, kv_heads = problem.batch.query, problem.key.cache.heads
    tokens, heads, width = query.shape
    if heads == 0 or heads % kv_heads or width != problem.key_dim:
        expected = f"shape [tokens, a multiple of the cache's {kv_heads} heads, {problem.key_dim}]"
        raise call.error(query.name, expected, list(query.shape))
    if heads > MAX_HEADS:
        raise call.error(query.name, f"at most {MAX_HEADS} heads", heads)
    check_count(call, query.name, "tokens", tokens)
    requests = problem.batch.requests
    if problem.batch.query_starts is None and tokens != requests:
        expected = f"one token for each of {requests} requests, or query_starts"
        raise call.error(query.name, expected, f"{tokens} tokens")


def _check_softmax(call: Call, softmax: Softmax, heads: Int) -> None:
    scale, cap, sinks = softmax.softmax_scale, softmax.softcap, softmax.sinks
    if scale is not None and not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        raise call.error("softmax_scale", "a number from -2^64 to 2^64", scale)
    if cap and not 1 / _LARGEST_CAP <= cap <= _LARGEST_CAP:
        raise call.error("softcap", "a number from 2^-32 to 2^32, or None or 0 for no cap", cap)
    if sinks is not None:
        check_dtype(call, sinks, FLOAT_DTYPES)
        if sinks.shape != (heads,):
            raise call.error(sinks.name, f"shape [{heads}]", list(sinks.shape))


def _check_result(call: Call, result: Operand, shape: tuple[Int, ...], dtype: torch.dtype) -> None:
    check_dtype(call, result, (dtype,))
    if result.shape != shape:
        raise call.error(result.name, f"shape {list(shape)}", list(result.shape))
    check_writable(call, result)


def _prefix_params(call: Call, problem: Problem) -> Params:
    if not (part := problem.prefix_part):
        return {}
    prefixes = {
        "is_shared": part.is_shared,
        "rows": call.at_run_time(part.own_results.shape[0]),
        "own_results": rows_params(call, part.own_results, 8),
        "own_denominators": Pointer(part.own_denominators),
        **{name: Pointer(one.address) for name, one in part.lists.items()},
    }
    return {"prefixes": prefixes}


def _softmax_params(call: Call, problem: Problem) -> Params:
    """All at run time, so that a model's layers share one binary."""
    scale, sinks = problem.softmax.softmax_scale, problem.softmax.sinks
    return {
        "softmax_scale": problem.key_dim**-0.5 if scale is None else scale,
        "softcap": problem.softmax.softcap or 0.0,
        "sinks": {
            "address": Pointer(sinks.address if sinks else 0),
            "stride": call.at_run_time(sinks.strides[0] if sinks else 0),
            "bytes": call.at_run_time(sinks.itemsize if sinks else 0),
            "is_float16": call.at_run_time(sinks is not None and sinks.dtype == torch.float16),
        },
    }
