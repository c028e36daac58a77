"""find_prefixes, and the launches by which `attend` reads shared pages once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...build.params import Pointer
from ...build.program import Int
from ..arguments.caches import MAX_PAGE_SIZE
from ..arguments.views import TableArguments, check_dtype, rows_params
from ..planning import Call, Dynamic, Operand
from ..registry import fakes, op, plans
from .problem import Mask, PrefixPart, Problem
from .requests import MAX_COUNT, lse_params, request_params

MAX_REQUESTS = 4096  # every pair of them is compared
_MOST_QUERIES = 8  # of a request that joins a group
_LEAST_SHARED_KEYS, _LEAST_SAVED_KEYS = 128, 1024
_DENOMINATOR_BYTES = 8


@op()
def find_prefixes(
    page_table: Tensor, seq_lens: Tensor, page_size: Dynamic, query_starts: Tensor | None = None
) -> Tensor:
    """Groups the requests that start with the same pages, for `attend(prefixes=...)`.

    One call serves all layers of a step. Requests with more than 8 queries join no group.

    Args:
        page_table: int32 or int64 [requests, columns], for at most 4,096 requests.
        seq_lens: int32 or int64 [requests], the lengths with the queries' own tokens.
        page_size: the tokens in a page.
        query_starts: int32 or int64 [requests + 1], as for `attend`.

    Returns:
        int32, of a size that follows from the number of requests alone. Its content is private.
    """


def _sections(requests: Any) -> dict[str, Any]:
    """The lists within `prefixes`, and their sizes. The groups are a batch of their own."""
    return {
        "shared_keys": requests,  # of each request
        "table_rows": requests,  # whose pages each group reads
        "group_lengths": requests,
        "group_starts": requests + 1,  # in `query_rows`
        "query_rows": requests * _MOST_QUERIES,
    }


def prefixes_size(requests: Any) -> Any:
    return sum(_sections(requests).values())


def _lists(prefixes: Operand, requests: Int) -> dict[str, Operand]:
    lists: dict[str, Operand] = {}
    start: Int = 0
    for name, size in _sections(requests).items():
        lists[name], start = prefixes.narrow(0, start, size), start + size
    return lists


@fakes(find_prefixes)
def _fake_find_prefixes(seq_lens: Tensor) -> Tensor:
    return seq_lens.new_empty(prefixes_size(seq_lens.numel()), dtype=torch.int32)


@plans(find_prefixes)
def plan_find_prefixes(
    call: Call, page_table: Operand, seq_lens: Operand, page_size: Int, query_starts: Operand | None
) -> None:
    call.run_on_device_of(page_table)
    if page_size < 1 or page_size > MAX_PAGE_SIZE:
        raise call.error("page_size", f"a number from 1 to {MAX_PAGE_SIZE}", page_size)
    table = TableArguments(page_table, 1, 0)
    params = request_params(call, table, seq_lens, query_starts, page_size)
    requests = seq_lens.shape[0]
    if requests > MAX_REQUESTS:
        raise call.error(seq_lens.name, f"at most {MAX_REQUESTS} requests", requests)
    prefixes = call.output([prefixes_size(requests)], torch.int32)
    if requests == 0:
        return
    call.launch(
        "find_prefixes",
        {
            **params,
            **{name: Pointer(part.address) for name, part in _lists(prefixes, requests).items()},
            "size": call.at_run_time(prefixes.shape[0]),
            "tokens": MAX_COUNT,
            "page_size": call.at_run_time(page_size),
            "is_ragged": call.at_run_time(query_starts is not None),
            "most_shared_queries": _MOST_QUERIES,
            "least_shared_keys": _LEAST_SHARED_KEYS,
            "least_saved_keys": _LEAST_SAVED_KEYS,
        },
    )


def check_prefixes(call: Call, prefixes: Operand, requests: Int) -> None:
    check_dtype(call, prefixes, (torch.int32,))
    if prefixes.shape != (prefixes_size(requests),) or prefixes.strides[0] != prefixes.itemsize:
        expected = f"what find_prefixes returns for {requests} requests"
        raise call.error(prefixes.name, expected, prefixes.describe())


def launch_with_prefixes(
    call: Call, problem: Problem, prefixes: Operand, launch: Callable[[Call, Problem], None]
) -> None:
    """Each group's queries attend to its pages, each request's to the rest, and a merge follows."""
    batch, head_dim = problem.batch, problem.value.head_dim
    assert batch.out
    (tokens, heads, _), requests = batch.query.shape, batch.requests
    lists = _lists(prefixes, requests)
    rows = call.program.sym(tokens).min(requests * _MOST_QUERIES)
    head_bytes, row_denominators = head_dim * batch.query.itemsize, heads * _DENOMINATOR_BYTES
    scratch = call.scratch(rows * heads * head_bytes + (rows + tokens) * row_denominators)
    strides = heads * head_bytes, head_bytes, batch.query.itemsize
    shared = dataclasses.replace(
        batch.out, address=scratch, shape=(rows, heads, head_dim), strides=strides
    )
    shared_denominators = scratch + rows * strides[0]
    own_denominators = shared_denominators + rows * row_denominators

    groups = dataclasses.replace(
        batch,
        seq_lens=lists["group_lengths"],
        query_starts=lists["group_starts"],
        out=shared,
        lse=None,
    )
    first = dataclasses.replace(
        problem,
        batch=groups,
        mask=Mask(causal=False),
        softmax=dataclasses.replace(problem.softmax, sinks=None),
        is_any_mix=True,
        prefix_part=PrefixPart(True, shared_denominators, lists),
    )
    launch(call, first)
    launch(
        call, dataclasses.replace(problem, prefix_part=PrefixPart(False, own_denominators, lists))
    )
    call.launch(
        "merge_prefixes",
        {
            "tokens": call.at_run_time(tokens),
            "rows": rows,
            "query_heads": int(heads),
            "head_dim": head_dim,
            "listed": Pointer(lists["group_starts"].select(0, requests).address),
            "query_rows": Pointer(lists["query_rows"].address),
            "shared": rows_params(call, shared, 8),
            "shared_denominators": Pointer(shared_denominators),
            "own_denominators": Pointer(own_denominators),
            "out": rows_params(call, batch.out, 8),
            "lse": lse_params(call, batch.lse),
        },
    )
