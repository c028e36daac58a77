"""Shared prefixes: finding them, and attending with them."""

import contextlib
import random

import pytest
import torch

import jitkv
from tests.attention.batches import E4M3, INT4, Model, assert_close, check, run
from tests.attention.test_attend import random_trees
from tests.conftest import needs_gpu, using
from tests.oracle import moved

MODEL = Model()
# Each request's family, the keys that it has in common with its family, its length and its queries.
REQUESTS = [
    ("a", 1056, 1100, 1), ("b", 608, 700, 3), (None, 0, 300, 1), ("a", 1056, 1057, 1),
    ("b", 608, 650, 1), ("a", 1056, 1200, 40), (None, 0, 0, 0), ("b", 608, 616, 8),
]  # fmt: skip
SHARED = [1056, 608, 0, 1056, 608, 0, 0, 608]


def family_call(model, requests, is_ragged=True, **options):
    _, _, lengths, queries = map(list, zip(*requests, strict=True))
    op, args, options = model.call(lengths, queries if is_ragged else None, "attend", **options)
    firsts = {}
    for row, (family, common, *_) in enumerate(requests):
        columns = common // model.page_size
        args[3][row, :columns] = args[3][firsts.setdefault(family, row), :columns].clone()
    return op, args, options


def find(backend, table, lengths, starts=None, page_size=16):
    table, lengths, starts = moved((table, lengths, starts), backend.device)
    return jitkv.find_prefixes(table, lengths, page_size, starts).cpu()


def check_with_prefixes(backend, model, requests, shared, **options):
    op, args, options = family_call(model, requests, **options)
    prefixes = find(backend, *args[3:], options.get("query_starts"), model.page_size)
    if backend.name != "cpu":
        assert prefixes[: len(requests)].tolist() == shared
    check(backend, op, args, options | {"prefixes": prefixes})


def test_groups_in_any_order_beside_loners_and_a_prefill(addressing_backend):
    options = {"sinks": torch.randn(8), "softcap": 5.0, "sink_tokens": 4, "page_scale": 2}
    check_with_prefixes(addressing_backend, MODEL, REQUESTS, SHARED, **options)


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        Model(32, 8, 128),
        Model(8, 1, 128, page_size=1, cache=E4M3, layout="BHD"),
        Model(cache=INT4),
    ],
)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_models(gpu, model, is_ragged):
    decodes = [(family, common, length, 1) for family, common, length, _ in REQUESTS]
    shared = SHARED if is_ragged else [common for _, common, *_ in REQUESTS]
    check_with_prefixes(gpu, model, REQUESTS if is_ragged else decodes, shared, is_ragged=is_ragged)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_members_whose_own_keys_are_split(gpu, is_ragged):
    requests = [("a", 1056, 4000, 1), (None, 0, 3000, 1), ("a", 1056, 2500, 1)]
    check_with_prefixes(gpu, MODEL, requests, [1056, 0, 1056], is_ragged=is_ragged)


def test_other_masks(gpu):
    tree = random_trees([queries for *_, queries in REQUESTS], random.Random(0))
    for options in ({"tree": tree}, {"causal": False}, {"window": 2000}, {"invariant": True}):
        check_with_prefixes(gpu, MODEL, REQUESTS, SHARED, **options)


def test_the_shared_pages_are_read_through_one_row_of_the_table(gpu):
    op, args, options = family_call(MODEL, REQUESTS)
    options["prefixes"] = find(gpu, *args[3:], options["query_starts"])
    expected, _ = check(gpu, op, args, options)
    args[3][3, :66] = args[3][4, :38] = -1
    assert torch.equal(run(gpu, op, args, options)[0], expected)


def test_out_may_be_the_query(gpu):
    _, args, options = family_call(MODEL, REQUESTS)
    options["prefixes"] = find(gpu, *args[3:], options["query_starts"])
    (query, *others), options = moved((args, options), gpu.device)
    expected = jitkv.attend(query, *others, **options)
    jitkv.attend_into(query, None, query, *others, **options)
    assert torch.equal(query, expected)


@needs_gpu
@pytest.mark.parametrize("common", [0, 608])
def test_a_captured_chain_of_layers_waits_for_each_result(gpu, common):
    """The launch for the shared keys starts without waiting, and with no groups it does nothing."""
    requests = [("a", common, 700, 1)] * 39 + [(None, 0, 20000, 1)]
    _, args, options = family_call(Model(32, 8, 128), requests, is_ragged=False)
    options["prefixes"] = find(gpu, *args[3:])
    (query, *others), options = moved((args, options), gpu.device)

    def layers(after_each):
        out = query
        for _ in range(6):
            out = jitkv.attend(out, *others, **options)
            after_each()
        return out

    expected = layers(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layers(lambda: None)
    for _ in range(20):
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, expected)


def shared_keys(backend, table):
    lengths = torch.full((len(table),), table.shape[1] * 16)
    return find(backend, table, lengths)[: len(table)].tolist()


@pytest.fixture(params=["gfx942", pytest.param("cuda", marks=pytest.mark.gpu)])
def finder(request):
    with using(request.param, request.config) as backend:
        yield backend


def test_the_longer_prefix_wins_where_it_saves_more(finder):
    """Six requests have one system prompt of 256, and four of them one question."""
    table = torch.arange(6 * 200).view(6, 200)
    table[:, :16], table[:4, :150] = table[0, :16].clone(), table[0, :150].clone()
    assert shared_keys(finder, table) == [2400] * 4 + [256] * 2


def test_rows_that_part_and_meet_again_share_nothing_beyond_the_gap(finder):
    table = torch.arange(200).repeat(2, 1)
    table[1, 77] = 999
    assert shared_keys(finder, table)[1] <= 77 * 16


def test_missing_pages_are_not_shared(finder):
    assert shared_keys(finder, torch.full((3, 200), -1)) == [0] * 3


@pytest.mark.parametrize("count", [300, 600])
def test_hundreds_of_requests(gpu, count):
    requests = [(n % 5 or None, 256 * (n % 5 > 0), 257 + n % 40, 1) for n in range(count)]
    check_with_prefixes(gpu, MODEL, requests, [common for _, common, *_ in requests])


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
@pytest.mark.parametrize("common", [128, 1056], ids=["whole", "split"])
def test_the_own_keys_are_joined_to_either_kind_of_tile(request, chip, common):
    with using(chip, request.config) as backend:
        requests = [("a", common, common + 30, 1)] * 9
        check_with_prefixes(backend, MODEL, requests, [common] * 9, is_ragged=False)


@pytest.mark.parametrize("high", [3, 60, 2000, 2**31 - 1])
def test_stale_prefixes_read_nothing_out_of_bounds(gpu, high):
    op, args, options = family_call(MODEL, REQUESTS)
    expected, _ = check(gpu, op, args, options)
    prefixes = find(gpu, *args[3:], options["query_starts"])
    run(gpu, op, args, options | {"prefixes": torch.randint_like(prefixes, -high // 8, high)})
    with contextlib.suppress(IndexError):
        jitkv.check()
    assert_close(run(gpu, op, args, options | {"prefixes": prefixes})[0], expected.double())


def test_bad_arguments_are_named():
    _, args, options = family_call(MODEL, REQUESTS)
    with pytest.raises(ValueError, match=r"attend: prefixes: expected .* for 8 requests"):
        jitkv.attend(*args, **options, prefixes=jitkv.find_prefixes(args[3], args[4][:7], 16))
    with pytest.raises(ValueError, match="find_prefixes: page_size: expected"):
        jitkv.find_prefixes(*args[3:], 0)
    with pytest.raises(ValueError, match="find_prefixes: seq_lens: expected at most 4096"):
        jitkv.find_prefixes(torch.zeros(4097, 1).int(), torch.zeros(4097).int(), 16)


def test_opcheck(real_backend):
    _, (*_, table, lengths), _ = moved(family_call(MODEL, REQUESTS), real_backend.device)
    torch.library.opcheck(torch.ops.jitkv.find_prefixes.default, (table, lengths, 16))
