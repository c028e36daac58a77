"""Prefills, mixed steps, and the masks that only `attend` has."""

import contextlib
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from jitkv import reference
from tests import simulator
from tests.attention.batches import (
    BF16,
    E4M3,
    E5M2,
    FNUZ,
    FP16,
    FP32,
    Model,
    assert_close,
    check,
    run,
)
from tests.attention.test_cases import counting_caches
from tests.oracle import moved

MODEL = Model()
TOKEN, PAGE, HEAD, TENSOR = "token", "page", "head", "tensor"
# A prefill, an empty request, a chunk, a decode, drafts, a short prefill, and one with no keys.
LENGTHS, QUERIES = [150, 0, 333, 77, 140, 9, 2], [150, 0, 70, 1, 5, 9, 4]
EVERYWHERE = {
    "64 wide": MODEL,
    "192/128, pages of 1": Model(2, 2, 192, 128, page_size=1, dtype=FP16, layout="BHD"),
    "e4m3 by token, pages of 48": Model(6, 2, 128, page_size=48, cache=E4M3, scales=(TOKEN, PAGE)),
    "40 wide, 71 heads": Model(71, 1, 40, page_size=7),
}
ON_A_GPU = {
    "llama": Model(32, 8, 128),
    "pages of 64, vLLM's layout": Model(32, 8, 128, page_size=64, layout="BHN(2D)"),
    "pages of 256, fp16": Model(7, 1, 128, page_size=256, dtype=FP16, layout="B2HND"),
    "pages of 24": Model(8, 8, 128, page_size=24),
    "256 wide": Model(8, 4, 256),
    "192/128": Model(4, 4, 192, 128, layout="BHN(2D)"),
    "192/128, pages of 48": Model(4, 4, 192, 128, page_size=48),
    "96 wide": Model(4, 4, 96),
    "32 wide": Model(4, 2, 32),
    "e4m3": Model(32, 8, 128, cache=E4M3, scales=(TENSOR, HEAD)),
    "e5m2, 256 wide": Model(4, 1, 256, cache=E5M2, dtype=FP16, scales=(PAGE, TOKEN)),
    "int8, 64 wide": Model(cache=torch.int8, scales=(TOKEN, TOKEN), page_size=1, layout="BHD"),
    "fnuz": Model(cache=FNUZ, scales=(HEAD, None)),
    "fp32": Model(dtype=FP32),
}


def attend(model, lengths, queries, **options):
    return model.call(lengths, queries, "attend", **options)


def random_trees(queries, generator):
    """Each draft has an earlier draft for its parent, or none."""
    words = []
    for count in queries:
        ancestors = []
        for draft in range(count):
            parent = generator.randrange(-1, draft)
            ancestors.append((ancestors[parent] if parent >= 0 else 0) | 1 << draft % 64)
        words += ancestors
    return torch.tensor([word - (word >> 63 << 64) for word in words], dtype=torch.int64)


@pytest.mark.parametrize("cache", [None, "fp8_ds_mla"])
def test_a_tree_of_drafts_on_latent_rows(backend, cache):
    queries = [5, 1, 9]
    model = Model(32, 1, 576, 512, cache=cache, layout="BND")
    tree = random_trees(queries, random.Random(0))
    check(backend, *model.call([70, 20, 9], queries, tree=tree))


def check_model(backend, model, lengths, queries):
    check(backend, *attend(model, lengths, queries, page_scale=2, page_offset=1))
    extras = {"sink_tokens": 3, "softcap": 2.0, "sinks": torch.randn(model.heads)}
    check(backend, *attend(model, lengths, queries, window=70, **extras))


@pytest.mark.parametrize("name", EVERYWHERE)
def test_mixed_step(backend, name):
    few_rows = backend.is_simulated and EVERYWHERE[name].heads > 8
    check_model(backend, EVERYWHERE[name], LENGTHS, [min(q, 5 if few_rows else q) for q in QUERIES])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["64 wide", "e4m3 by token, pages of 48"])
def test_mixed_step_on_the_simulated_sm_90(sm_90, name):
    check(sm_90, *attend(EVERYWHERE[name], [*LENGTHS, 2000], [*QUERIES, 3]))


@pytest.mark.parametrize("processors", [1, 304])
def test_mixed_step_on_an_amd_chip_of_another_size(gfx942, processors):
    with simulator.chip(processors, seed=processors):
        check(gfx942, *attend(MODEL, [*LENGTHS, 2000], [*QUERIES, 3]))
        check(gfx942, *MODEL.call([*LENGTHS, 9000]))


@pytest.mark.parametrize(
    "chip",
    [pytest.param("sm_90", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_what_shared_memory_held_does_not_reach_a_split_of_narrow_heads(request, chip):
    """A tile of V has room for 128 dims. On a real chip, a first call leaves huge values there."""
    backend = request.getfixturevalue(chip)
    if not backend.is_simulated:
        op, (query, keys, values, *indices), options = attend(
            ON_A_GPU["pages of 24"], [9000], [300]
        )
        run(backend, op, (query, keys, values.fill_(1e30), *indices), options)
    with simulator.chip(processors=40) if backend.is_simulated else contextlib.nullcontext():
        check(backend, *attend(ON_A_GPU["96 wide"], [3000], [33]))


@pytest.mark.parametrize("name", [*EVERYWHERE, *ON_A_GPU])
def test_long_mixed_step(gpu, name):
    lengths, queries = [*LENGTHS, 4999, 700, 3000], [*QUERIES, 33, 600, 1]
    check_model(gpu, (EVERYWHERE | ON_A_GPU)[name], lengths, queries)


@settings(max_examples=16)
@given(
    requests=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 70)), min_size=1, max_size=4),
    options=st.fixed_dictionaries(
        {},
        optional={
            "window": st.sampled_from([1, 3, 40, 150]),
            "chunk": st.sampled_from([4, 32, 100]),
            "sink_tokens": st.integers(1, 4),
        },
    ),
    kind=st.sampled_from(["causal", "non-causal", "tree"]),
)
def test_any_mask(addressing_backend, requests, options, kind):
    lengths, queries = map(list, zip(*requests, strict=True))
    if kind == "tree":
        options["tree"] = random_trees(queries, random.Random(sum(lengths)))
    options |= {"causal": kind != "non-causal", "sinks": torch.randn(8)}
    check(addressing_backend, *attend(MODEL, lengths, queries, **options))


@pytest.mark.parametrize("kind", [{"chunk": 24}, {"causal": False}, {"tree": torch.tensor([1, 0])}])
def test_one_query_for_each_request(addressing_backend, kind):
    check(addressing_backend, *attend(MODEL, [70, 33], None, **kind))


def mean_of_visible(backend, length, queries, **options):
    """With K = 1, V[t] = t and a query of zeros."""
    query, table = torch.zeros(queries, 8, 64, dtype=BF16), torch.arange(8)[None]
    args = [query, *counting_caches(length), table, torch.tensor([length])]
    out, lse = run(backend, "attend", args, options | {"query_starts": torch.tensor([0, queries])})
    return out[:, 0, 0].tolist(), lse[:, 0].exp().round().tolist()


@pytest.mark.parametrize("queries", [1, 40])
def test_a_chunk_hides_the_chunks_before_it(addressing_backend, queries):
    assert mean_of_visible(addressing_backend, 40, queries, chunk=32)[0][-1] == 35.5


def test_sibling_drafts_do_not_see_each_other_and_share_a_position(addressing_backend):
    """A window of 2 at position 20 holds key 19 and the draft itself."""
    means, counts = mean_of_visible(addressing_backend, 22, 2, tree=torch.tensor([1, 2]), window=2)
    assert (means, counts) == ([19.5, 20], [2, 2])


def test_a_tree_of_64_drafts_and_a_longer_request_beside_it(addressing_backend):
    tree = random_trees([64, 65], random.Random(0))
    check(addressing_backend, *attend(MODEL, [200, 100], [64, 65], tree=tree))


def test_non_causal_window(real_backend):
    op, args, options = attend(MODEL, [4096], [300], window=334, causal=False)
    check(real_backend, op, args, options)
    _, lse = run(real_backend, op, [torch.zeros_like(args[0]), *args[1:]], options)
    assert lse[:, 0].exp().round().tolist() == [333 + 300 - query for query in range(300)]


@pytest.mark.parametrize(("length", "queries", "window"), [(300, 40, 200), (400, 260, 30)])
def test_window_edges_of_a_continued_prefill(addressing_backend, length, queries, window):
    check(addressing_backend, *attend(MODEL, [length], [queries], window=window))


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("logit", [-1e30, 3e9])
def test_equal_huge_logits_give_the_mean(addressing_backend, queries, logit):
    query, table = (
        torch.full((queries, 8, 64), 2.0**50).to(BF16),
        torch.arange(8)[None].repeat(1, 3),
    )
    args = [query, *counting_caches(128), table, torch.tensor([384])]
    options = {"softmax_scale": logit / 2.0**56, "query_starts": torch.tensor([0, queries])}
    out, _ = run(addressing_backend, "attend", args, options)
    means = (torch.arange(384) % 128).double().cumsum(0) / torch.arange(1, 385)
    assert_close(out, means[-queries:, None, None].expand_as(out))


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_softmax_scale_that_is_not_positive(addressing_backend, scale):
    check(addressing_backend, *attend(MODEL, [200], [50], softmax_scale=scale))


def test_logits_that_keep_rising(addressing_backend):
    op, args, options = attend(MODEL, [400], [40])
    args[0].fill_(1)
    ramp = torch.linspace(-30, 30, 400).view(25, 16, 1, 1)
    args[1][args[3][0, :25].long()] = ramp.to(BF16).expand(-1, -1, 2, 64)
    check(addressing_backend, op, args, options)


def test_long_context_in_several_splits(addressing_backend):
    options = {"sinks": torch.randn(8), "window": 2500, "sink_tokens": 5}
    check(addressing_backend, *attend(MODEL, [3000, 1500], [20, 1], **options))


def test_rows_of_no_request_read_as_empty(addressing_backend):
    op, args, options = attend(MODEL, [40, 90, 0], [30, 20, 0])
    args[0] = torch.cat([torch.full((1, 8, 64), torch.nan), args[0], torch.ones(3, 8, 64)]).to(BF16)
    options["query_starts"] += 1
    out, _ = check(addressing_backend, op, args, options)
    assert (out[[0, 51, 52, 53]] == 0).all()


def test_more_requests_than_a_block_has_threads(real_backend):
    lengths = torch.randint(100, (1500,)).tolist()
    check(real_backend, *attend(MODEL, lengths, [length % 7 * (length % 5) for length in lengths]))


def test_out_may_be_the_query(addressing_backend):
    _, *call = attend(MODEL, [300, 0, 2000], [100, 0, 20])
    (query, *others), options = moved(call, addressing_backend.device)
    expected = jitkv.attend(query, *others, **options)
    jitkv.attend_into(query, None, query, *others, **options)
    assert torch.equal(query, expected)


@pytest.mark.parametrize(("entry", "message"), [(8, "page 8 "), (-1, "page is missing")])
def test_a_bad_page_is_reported_and_its_keys_skipped(addressing_backend, entry, message):
    args = [torch.zeros(40, 8, 64, dtype=BF16), *counting_caches(48)]
    args += [torch.tensor([[0, entry, 2]]), torch.tensor([48])]
    with addressing_backend.faulting(f"attend_into.*{message}"):
        out, _ = run(addressing_backend, "attend", args, {"query_starts": torch.tensor([0, 40])})
    if addressing_backend.name != "cpu":
        assert out[-1, 0, 0] == 23.5


@pytest.mark.parametrize("starts", [[0, 30, 60], [0, 40, 20], [-1, 30, 50]])
def test_bad_query_starts_are_reported(addressing_backend, starts):
    op, args, options = attend(MODEL, [40, 90], [30, 20])
    with addressing_backend.faulting("start"):
        run(addressing_backend, op, args, options | {"query_starts": torch.tensor(starts)})


@pytest.mark.parametrize(
    ("blamed", "options"),
    [
        ("chunk", {"chunk": 0}),
        ("sink_tokens", {"chunk": 4, "window": 2, "sink_tokens": 5}),
        ("tree", {"tree": torch.ones(5, dtype=torch.int32)}),
        ("tree", {"tree": torch.ones(4, dtype=torch.int64)}),
        ("causal", {"tree": torch.ones(5, dtype=torch.int64), "causal": False}),
    ],
)
def test_bad_mask_is_named(blamed, options):
    _, args, usual = attend(MODEL, [20], [5])
    with pytest.raises(ValueError, match=f"jitkv.attend: {blamed}: expected"):
        jitkv.attend(*args, **usual | options)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_error_is_within_twice_that_of_sdpa(real_backend, dtype):
    op, args, options = attend(Model(4, 2, 128, dtype=dtype), [1024], [1024])
    out, _ = run(real_backend, op, args, options)
    expected, _ = reference.attend_float64(*args, **options)
    query, keys, values, table, _ = moved(args, real_backend.device)
    dense = (query, *(x[table[0, :64].long()].flatten(0, 1) for x in (keys, values)))
    sdpa = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1)[None] for x in dense), is_causal=True, enable_gqa=True
    )
    for rows in (slice(0, 16), slice(16, None)):
        ours, theirs = ((x.cpu() - expected)[rows].norm() for x in (out, sdpa[0].transpose(0, 1)))
        assert ours <= 2 * theirs


def test_opcheck(real_backend):
    _, *call = attend(
        MODEL, [20, 50], [1, 40], chunk=32, tree=random_trees([1, 40], random.Random(0))
    )
    args, options = moved(call, real_backend.device)
    args = [arg.nan_to_num() for arg in args]
    torch.library.opcheck(torch.ops.jitkv.attend.default, args, options)
    results = torch.zeros_like(args[0]), args[0].new_zeros(41, 8).float()
    torch.library.opcheck(torch.ops.jitkv.attend_into.default, [*results, *args], options)


def test_one_captured_graph_serves_any_mix(gpu):
    _, *call = attend(MODEL, [3000] * 4, [100] * 4)
    (*args, lengths), options = moved(call, gpu.device)
    jitkv.attend(*args, lengths, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = jitkv.attend(*args, lengths, **options)
    for new, starts in [
        ([3000, 0, 0, 0], [0, 400, 400, 400, 400]),
        ([1, 3000, 0, 17], [0, 1, 2, 2, 3]),
        ([0, 0, 0, 0], [0, 0, 0, 0, 0]),
        ([2999, 300, 2000, 3000], [0, 1, 301, 309, 400]),
    ]:
        lengths.copy_(torch.tensor(new)), options["query_starts"].copy_(torch.tensor(starts))
        graph.replay()
        assert_close(out.cpu(), reference.attend_float64(*args, lengths, **options)[0].cpu())


def test_two_streams_at_once_give_the_same_bits(gpu):
    steps = ([9000, 400], [30, 300]), ([300, 7000], [200, 1])
    calls = [moved(attend(MODEL, *step)[1:], gpu.device) for step in steps]
    alone = [jitkv.attend(*args, **options) for args, options in calls]
    streams, outs = [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    torch.cuda.synchronize()
    for _ in range(30):
        for stream, (args, options), results in zip(streams, calls, outs, strict=True):
            with torch.cuda.stream(stream):
                results.append(jitkv.attend(*args, **options))
    torch.cuda.synchronize()
    for expected, results in zip(alone, outs, strict=True):
        assert all(torch.equal(out, expected) for out in results)


@pytest.mark.parametrize("queries", [None, [30, 2]], ids=["decode", "prefill"])
def test_graphs_of_one_stream_replay_side_by_side(gpu, queries):
    """More graphs than one batch of counters serves, and then as many on their counters."""
    args, options = moved(MODEL.call([9000, 400], queries, "attend")[1:], gpu.device)
    expected, streams = jitkv.attend(*args, **options), [torch.cuda.Stream() for _ in range(4)]
    for _ in range(2):
        graphs, outs = [torch.cuda.CUDAGraph() for _ in range(40)], []
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            for graph in graphs:
                graph.capture_begin()
                outs.append(jitkv.attend(*args, **options))
                graph.capture_end()
        for index, graph in enumerate(graphs * 3):
            with torch.cuda.stream(streams[index % 4]):
                outs[index % 40].zero_()
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(out, expected) for out in outs)
