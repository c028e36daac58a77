"""find_prefixes, and the launches by which `attend` reads shared pages once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...build.params import Pointer
from ...build.program import Int
from ..arguments.caches import MAX_PAGE_SIZE
from ..arguments.views import TableArguments, check_dtype
from ..planning import Call, Dynamic, Operand
from ..registry import fakes, op, plans
from .problem import Mask, PrefixPart, Problem
from .requests import MAX_COUNT, request_params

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
        "group_rows": requests,  # where each request's queries start in `query_rows`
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
    """Each request's queries attend to its own keys, and then each group's to the shared ones."""
    batch, head_dim = problem.batch, problem.value.head_dim
    assert batch.out
    (tokens, heads, _), itemsize = batch.query.shape, batch.query.itemsize
    lists = _lists(prefixes, batch.requests)
    rows = call.program.sym(tokens).min(batch.requests * _MOST_QUERIES)
    strides = heads * head_dim * itemsize, head_dim * itemsize, itemsize
    scratch = call.scratch(rows * (strides[0] + heads * _DENOMINATOR_BYTES))
    results = replace(batch.out, address=scratch, shape=(rows, heads, head_dim), strides=strides)
    own = PrefixPart(False, results, scratch + rows * strides[0], lists)
    launch(call, replace(problem, prefix_part=own))
    shared = replace(
        problem,
        batch=replace(batch, seq_lens=lists["group_lengths"], query_starts=lists["group_starts"]),
        mask=Mask(causal=False),
        softmax=replace(problem.softmax, sinks=None),
        is_any_mix=True,
        prefix_part=replace(own, is_shared=True),
    )
    launch(call, shared)
