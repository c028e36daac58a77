import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from tests.oracle import assert_matches_reference, marked, moved, randn, storage_bytes
from tests.writes.layouts import CONTRACT_LAYOUTS, layouts, make_caches, strided

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def filled(cache):
    """Random bytes that are finite in every format."""
    if cache is not None:
        storage_bytes(cache).random_(0, 0x78)
    return cache


@pytest.mark.parametrize("layout", CONTRACT_LAYOUTS)
def test_every_layout(addressing_backend, layout):
    caches, _, heads = make_caches(layout, BF16, pages=64)
    table, starts = torch.randint(-1, 30, (4, 40)), torch.tensor([2, 20, 20, 21, 45])
    out = marked(50, 2, heads, 64)
    assert_matches_reference(
        addressing_backend, "gather", *map(filled, caches), table, starts, *out.unbind(1), layout,
        int("L" in layout), page_scale=2, page_offset=1, first=torch.tensor([5, 0, 39, 16]),
    )  # fmt: skip


@pytest.mark.parametrize("layout", ["B2HND", "BHDNd,BHNDn"])
@pytest.mark.parametrize("shape", [None, (1,), (2,), (8, 1, 2), (8, 16, 2)])
def test_every_scale_kind(addressing_backend, layout, shape):
    caches, _, _ = make_caches(layout, FP8, split=16)
    scales = [shape and torch.rand(shape) for _ in "kv"]
    assert_matches_reference(
        addressing_backend, "gather", *map(filled, caches), torch.tensor([[3, -1, 0]]),
        torch.tensor([0, 45]), *marked(2, 45, 2, 64), layout, 0, None, 2, 1, *scales,
    )  # fmt: skip


@settings(max_examples=15)
@given(data=st.data())
def test_any_layout_strides_and_offsets(addressing_backend, data):
    make, layout = functools.partial(strided, data.draw), data.draw(layouts())
    caches, _, heads = make_caches(layout, BF16, 9, 8, 2, 24, 4, make)
    table = make(2, 12, dtype=torch.int32).random_(-1, 9)
    outs = [make(20, heads, 24, dtype=BF16) for _ in "kv"]
    with addressing_backend.sharing_binaries():
        assert_matches_reference(
            addressing_backend, "gather", *map(filled, caches), table, torch.tensor([1, 12, 19]),
            *outs, layout, int("L" in layout),
        )  # fmt: skip


def test_a_missing_page_reads_as_zeros(addressing_backend):
    cache, out = torch.full((8, 16, 576), torch.nan, dtype=BF16), marked(3, 576)
    table, starts = torch.tensor([[-1]]), torch.tensor([0, 3])
    after = assert_matches_reference(
        addressing_backend, "gather", cache, None, table, starts, out, None, "BND"
    )
    assert (after[4] == 0).all()


@pytest.mark.parametrize("requests", [0, 70000])
def test_no_requests_and_many(addressing_backend, requests):
    table, starts = torch.randint(0, 8, (requests, 1)), torch.arange(requests + 1)
    out = marked(requests + 1, 8)
    assert_matches_reference(
        addressing_backend, "gather", randn(8, 16, 8), None, table, starts, out, None, "BND"
    )


@pytest.mark.parametrize(
    ("entry", "end", "first", "words"),
    [
        (4, 1, 0, "page 8 "),
        (2**63 - 1, 1, 0, "page 9223372036854775807 "),
        (0, 1, 16, "position 16 "),
        (0, 1, -1, "position -1 "),
        (0, 5, 0, "start 5 "),
    ],
)
def test_bad_indices(addressing_backend, entry, end, first, words):
    cache, table, starts, out, first = moved(
        (
            randn(8, 16, 8),
            torch.tensor([[entry]]),
            torch.tensor([0, end]),
            marked(8, 8),
            torch.tensor([first]),
        ),
        addressing_backend.device,
    )
    with addressing_backend.faulting(f"jitkv.gather: {words}"):
        jitkv.gather(cache, None, table, starts, out[:4], None, "BND", page_scale=2, first=first)
    assert torch.equal(out.cpu(), marked(8, 8))
