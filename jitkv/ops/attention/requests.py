"""The page table, lengths and starts of a batch."""

from ...build.params import Params
from ...build.program import Int
from ..arguments.views import TableArguments, index_params, table_params
from ..planning import Call, Operand

# Kernels count tokens, requests and pages in 32 bits, with room for the sum of two.
MAX_COUNT = 1 << 30


def request_params(
    call: Call, table: TableArguments, seq_lens: Operand, starts: Operand | None, page_size: Int
) -> Params:
    """The members that templates/attention/requests.h reads."""
    entries, page_table = table_params(call, table), table.page_table
    lengths = index_params(call, seq_lens)
    requests = seq_lens.shape[0]
    if page_table.shape[0] < requests:
        expected = f"a row for each of {seq_lens.name}'s {requests} requests"
        raise call.error(page_table.name, expected, page_table.shape[0])
    check_count(call, seq_lens.name, "requests", requests)
    longest = call.program.sym(page_table.shape[1] * page_size).min(MAX_COUNT)
    return {
        "table": entries,
        "lengths": lengths,
        "starts": index_params(call, starts, requests + 1) if starts else lengths,
        "requests": call.at_run_time(requests),
        "longest": longest,
    }


def check_count(call: Call, argument: str, what: str, count: Int) -> None:
    if count > MAX_COUNT:
        raise call.error(argument, f"at most {MAX_COUNT} {what}", count)
