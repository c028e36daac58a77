import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from tests.oracle import assert_matches_reference, marked, moved

I32, I64 = torch.int32, torch.int64


def small_call(device, **changes):
    """Two requests on pages of 4: the first appends tokens 3 to 5, the second token 0."""
    arguments = {
        "page_table": [[7, 2], [5, -1]],
        "starts": [0, 3, 4],
        "seq_lens": [6, 1],
        "slots": [9] * 6,
        "positions": [9] * 6,
    } | changes
    return {"page_size": 4} | {
        name: torch.as_tensor(value, device=device) if not isinstance(value, int) else value
        for name, value in arguments.items()
    }


def test_slots_follow_the_scaled_table_and_padding_is_marked(addressing_backend):
    call = small_call(addressing_backend.device, page_scale=3, page_offset=1)
    jitkv.compute_slots(**call)
    assert call["slots"].tolist() == [91, 28, 29, 64, -1, -1]
    assert call["positions"].tolist() == [3, 4, 5, 0, 0, 0]


@settings(max_examples=25)
@given(
    requests=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 150)), max_size=6),
    page_size=st.integers(1, 20),
    padding=st.integers(0, 3),
    dtypes=st.lists(st.sampled_from([I32, I64]), min_size=5, max_size=5),
)
def test_strided_indices_of_either_type(addressing_backend, requests, page_size, padding, dtypes):
    def spread(values, dtype):
        return torch.as_tensor(values, dtype=dtype).repeat_interleave(2)[::2]

    table = torch.randint(1000, (200, len(requests)), dtype=dtypes[0]).T
    starts = spread(torch.tensor([0, *(new for _, new in requests)]).cumsum(0), dtypes[1])
    lengths = spread([sum(request) for request in requests], dtypes[2])
    rows = int(starts[-1]) + padding
    slots, positions = (marked(rows + 1, 3, dtype=dtype)[:rows, 1] for dtype in dtypes[3:])
    arguments = table, starts, lengths, slots, page_size, 2, 5, positions
    assert_matches_reference(addressing_backend, "compute_slots", *arguments)


def test_more_requests_than_a_grid_axis_holds(real_backend):
    count = 70_000
    table, slots = torch.randperm(count)[:, None], torch.zeros(count, dtype=I32)
    arguments = table, torch.arange(count + 1), torch.full((count,), 3), slots, 16
    assert_matches_reference(real_backend, "compute_slots", *arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": [[7, -1], [5, -1]]}, "page is missing"),
        ({"seq_lens": [9, 1]}, "length 9"),
        ({"seq_lens": [2, 1]}, "position -1"),
        ({"starts": [0, 3, 7], "seq_lens": [6, 4]}, "start 7"),
        ({"starts": [0, 3, 2]}, "start 2"),
        (
            {"page_table": [[7, 1 << 29], [5, 0]], "slots": torch.full((6,), 9, dtype=I32)},
            "page 5368",
        ),
    ],
)
def test_bad_index_is_reported(addressing_backend, changes, message):
    call = moved(small_call("cpu", **changes), addressing_backend.device)
    with addressing_backend.faulting(f"compute_slots.*{message}"):
        jitkv.compute_slots(**call)
    if addressing_backend.name == "cpu":
        assert call["slots"].tolist() == [9] * 6


@pytest.mark.parametrize(
    "changes",
    [
        {"page_size": 0},
        {"starts": [0, 4]},
        {"page_table": [[7, 2]]},
        {"positions": [0]},
        {"slots": [0.0] * 6},
        {"page_scale": 0},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_bad_argument_is_named(changes):
    with pytest.raises(ValueError, match=f"jitkv.compute_slots: {next(iter(changes))}: expected"):
        jitkv.compute_slots(**small_call("cpu", **changes))


@pytest.mark.parametrize(
    ("result", "other"),
    [("positions", "slots"), ("positions", "seq_lens"), ("slots", "starts")],
)
def test_result_that_overlaps_an_argument_is_refused(result, other):
    call = small_call("cpu")
    jitkv.compute_slots(**call)
    size = len(call[other])
    both = torch.cat([call[other], call[result]])
    jitkv.compute_slots(**call | {other: both[:size], result: both[size:]})
    with pytest.raises(ValueError, match=f"{result}: expected other memory than {other}'s"):
        jitkv.compute_slots(**call | {other: both[:size], result: both[size - 1 : -1]})


def test_slots_and_positions_may_interleave():
    both = torch.zeros(6, 2, dtype=I64)
    jitkv.compute_slots(**small_call("cpu", slots=both[:, 0], positions=both[:, 1]))
    assert both.T.tolist() == [[31, 8, 9, 20, -1, -1], [3, 4, 5, 0, 0, 0]]


def test_opcheck(real_backend):
    torch.library.opcheck(
        torch.ops.jitkv.compute_slots.default, (), small_call(real_backend.device)
    )
