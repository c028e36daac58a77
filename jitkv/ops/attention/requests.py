"""The page table, lengths and starts of a batch."""

from ...build.params import Params, Pointer
from ...build.program import Int
from ..arguments.views import TableArguments, index_params, table_params
from ..planning import Call, Operand

# Kernels count tokens, requests and pages in 32 bits, with room for the sum of two.
MAX_COUNT = 1 << 30


def request_params(
    call: Call,
    table: TableArguments,
    seq_lens: Operand | None,
    starts: Operand | None,
    page_size: Int,
    is_sparse: bool = False,
) -> Params:
    """The members that templates/attention/requests.h reads."""
    entries, page_table = table_params(call, table), table.page_table
    lengths = index_params(call, seq_lens or page_table.select(1, 0))
    requests = (seq_lens or page_table).shape[0]
    if seq_lens and page_table.shape[0] < requests:
        expected = f"a row for each of {seq_lens.name}'s {requests} requests"
        raise call.error(page_table.name, expected, page_table.shape[0])
    check_count(call, (seq_lens or page_table).name, "requests", requests)
    longest = call.program.sym(page_table.shape[1] * (1 if is_sparse else page_size)).min(MAX_COUNT)
    return {
        "table": entries,
        "lengths": lengths,
        "starts": index_params(call, starts, requests + 1) if starts else lengths,
        "requests": call.at_run_time(requests),
        "longest": longest,
        "has_lengths": call.at_run_time(seq_lens is not None) if is_sparse else True,
        "is_sparse": is_sparse,
        "least_queries": 0,
        "most_queries": MAX_COUNT,
    }


def lse_params(call: Call, lse: Operand | None) -> Params:
    """With a null address if there is none: one binary serves both."""
    token_stride, head_stride = lse.strides if lse else (0, 0)
    return {
        "address": Pointer(lse.address if lse else 0),
        "token_stride": call.at_run_time(token_stride),
        "head_stride": call.at_run_time(head_stride),
        "dim_stride": 0,
    }


def check_count(call: Call, argument: str, what: str, count: Int) -> None:
    if count > MAX_COUNT:
        raise call.error(argument, f"at most {MAX_COUNT} {what}", count)
