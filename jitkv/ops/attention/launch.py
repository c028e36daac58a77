"""The checks and the launch that decode and decode_mla share."""

import dataclasses

import torch

from ...build.params import Params, Pointer
from ...build.program import Int
from ...formats import FLOAT_DTYPES
from ...layout import Geometry
from ..caches import MAX_HEADS
from ..call import Call
from ..operand import Operand
from ..overlaps import Overlaps
from ..views import cache_params, check_dtype, check_writable, rows_params
from . import tiling
from .problem import Cached, Problem
from .requests import MAX_COUNT, check_count, request_params

MAX_HEAD_SIZE = 2048
# Every kernel has finished with a row of the query before it stores that row's result.
OUT_MAY_BE_QUERY = Overlaps(in_place=("out", "query"))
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
    if cache.width > MAX_HEAD_SIZE:
        raise call.error(name, f"a head size of at most {MAX_HEAD_SIZE}", cache.width)
    check_count(call, name, "pages", cache.pages)


def launch_attention(
    call: Call, problem: Problem, out: Operand | None, lse: Operand | None
) -> None:
    """Without `out`, the op returns a new tensor."""
    query, cache = problem.query, problem.key.cache
    batch = request_params(
        call, problem.page_table, problem.seq_lens, problem.query_starts, cache.page_size,
        problem.page_scale, problem.page_offset,
    )  # fmt: skip
    _check_problem(call, problem)
    tokens, heads = query.shape[0], int(query.shape[1])
    shape = (tokens, heads, problem.value.width)
    if out is not None:
        _check_result(call, out, shape, query.dtype)
    if lse is not None:
        _check_result(call, lse, shape[:2], torch.float32)
    if out is None:
        out = call.output(shape, query.dtype)
    if tokens == 0:
        return

    def constant(value: int) -> Int:
        """GPU kernels size their registers by these."""
        return value if call.target.is_gpu else call.specialise(value)

    kernel, chosen = "decode", None
    if call.target.is_gpu:
        kernel, chosen = tiling.choose(problem, call.target)

    def cached_params(part: Cached) -> Params:
        # The plain kernel applies a row's tile scales as it reads.
        by_tile = part.cache.has_tile_scales and kernel == "decode"
        return {
            "width": constant(part.width),
            "cache": cache_params(call, part.cache),
            "scale": part.scale.params(call),
            "has_tile_scales": part.cache.has_tile_scales,
            "has_token_scales": constant(part.has_paged_scale or by_tile),
        }

    vector = 8 if chosen and kernel != "decode_plain" else 1
    params = {
        **batch,
        "tokens": call.at_run_time(tokens),
        "pages": call.at_run_time(cache.pages),
        "page_size": constant(cache.page_size),
        "query_heads": constant(heads),
        "kv_heads": constant(cache.heads),
        "is_ragged": constant(problem.query_starts is not None),
        "is_latent": constant(problem.is_latent),
        "query": rows_params(call, query, vector),
        "out": rows_params(call, out, min(vector, 4)),
        "lse": _lse_params(call, lse),
        "key": cached_params(problem.key),
        "tail": cached_params(problem.tail),
        "value": cached_params(problem.value),
        **_softmax_params(call, problem),
    }
    if chosen:
        fields = dataclasses.asdict(chosen)
        late = {
            name: call.at_run_time(fields[name])
            for name in ("occupancy", "pass_cost", "least_chunk")
        }
        params["tiling"] = fields | late
    call.launch(kernel, params)


def _check_problem(call: Call, problem: Problem) -> None:
    query, kv_heads = problem.query, problem.key.cache.heads
    tokens, heads, width = query.shape
    key_width = problem.key.width + problem.tail.width
    if heads == 0 or heads % kv_heads or width != key_width:
        expected = f"shape [tokens, a multiple of the cache's {kv_heads} heads, {key_width}]"
        raise call.error(query.name, expected, list(query.shape))
    if heads > MAX_HEADS:
        raise call.error(query.name, f"at most {MAX_HEADS} heads", heads)
    check_count(call, query.name, "tokens", tokens)
    requests = problem.seq_lens.shape[0]
    if problem.query_starts is None and tokens != requests:
        expected = f"one token for each of {requests} requests, or query_starts"
        raise call.error(query.name, expected, f"{tokens} tokens")
    if not -_LARGEST_SCALE <= problem.softmax_scale <= _LARGEST_SCALE:
        raise call.error("softmax_scale", "a number from -2^64 to 2^64", problem.softmax_scale)
    if problem.window is not None and problem.window < 1:
        raise call.error("window", "None or at least 1", problem.window)
    if problem.sink_tokens < 0:
        raise call.error("sink_tokens", "at least 0", problem.sink_tokens)
    if problem.softcap and not 1 / _LARGEST_CAP <= problem.softcap <= _LARGEST_CAP:
        expected = "a number from 2^-32 to 2^32, or None or 0 for no cap"
        raise call.error("softcap", expected, problem.softcap)
    if problem.sinks is not None:
        check_dtype(call, problem.sinks, (torch.float32,))
        if problem.sinks.shape != (heads,):
            raise call.error(problem.sinks.name, f"shape [{heads}]", list(problem.sinks.shape))


def _check_result(call: Call, result: Operand, shape: tuple[Int, ...], dtype: torch.dtype) -> None:
    check_dtype(call, result, (dtype,))
    if result.shape != shape:
        raise call.error(result.name, f"shape {list(shape)}", list(result.shape))
    check_writable(call, result)


def _lse_params(call: Call, lse: Operand | None) -> Params:
    """With a null address if there is none: one binary serves both."""
    token_stride, head_stride = lse.strides if lse else (0, 0)
    return {
        "address": Pointer(lse.address if lse else 0),
        "token_stride": call.at_run_time(token_stride),
        "head_stride": call.at_run_time(head_stride),
        "dim_stride": 0,
    }


def _softmax_params(call: Call, problem: Problem) -> Params:
    """All at run time, so that a model's layers share one binary."""
    window, sinks = MAX_COUNT if problem.window is None else problem.window, problem.sinks
    return {
        "softmax_scale": problem.softmax_scale,
        "softcap": problem.softcap or 0.0,
        "window": call.program.sym(window).min(MAX_COUNT),
        "sink_tokens": call.program.sym(problem.sink_tokens).min(MAX_COUNT),
        "sinks": {
            "address": Pointer(sinks.address if sinks else 0),
            "stride": call.at_run_time(sinks.strides[0] if sinks else 0),
        },
    }
