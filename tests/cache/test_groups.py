"""Decode steps read shared pages once, and pay for that only where it can gain."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import jitkv
from jitkv import AttentionLayer, PagedKVCache
from jitkv.build import target
from jitkv.cache import groups
from jitkv.ops.recording import sources_of
from tests.conftest import needs_gpu

LAYERS = [AttentionLayer(2, 64, query_heads=8, window=32), AttentionLayer(2, 64, query_heads=8)]
H100 = target.Target("cuda", "sm_90", 13)
PROMPT = 1024
NAMES = range(40)


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr(groups, "can_group", lambda device: True)


def run(cache, step, rows):
    for layer in range(2):
        cache.write(step, layer, rows[:, :2], rows[:, 2:4])
    return cache.attend(step, 1, rows)


def forked(device, names=NAMES):
    """Sequence 0 has a prompt, and the others are its forks."""
    cache = PagedKVCache(LAYERS, 8192, len(NAMES), 2048, device=device)
    step = cache.begin_step({0: PROMPT})
    for layer in range(2):
        cache.write(step, layer, *torch.randn(2, PROMPT, 2, 64).to(device, torch.bfloat16))
    for name in names[1:]:
        cache.fork(0, name)
    return cache


def flat(cache, step, rows):
    view = cache.view(step, 1)
    return jitkv.decode(rows, view.key_cache, view.value_cache, view.page_table, view.seq_lens)


def queries(device, count):
    return 3 * torch.randn(count, 8, 64).to(device, torch.bfloat16)


@pytest.mark.parametrize(
    ("names", "tokens", "pad_to", "is_grouped"),
    [
        (NAMES, 1, None, True),
        (NAMES[:36], 1, 40, True),
        (NAMES[:3], 1, None, False),  # they would save too little
        (NAMES[:3], 1, 40, False),
        (NAMES, 9, None, False),
    ],
)
def test_the_host_decides_for_an_eager_step(names, tokens, pad_to, is_grouped):
    cache, steps = forked("cpu"), []
    cache.begin_step({0: 1})  # the first step after a fork builds the finder
    found = sources_of(
        lambda: steps.append(cache.begin_step(dict.fromkeys(names, tokens), pad_to)), H100
    )
    rows = queries("cpu", len(steps[0].positions))
    for layer, expected in enumerate([False, is_grouped]):
        used = sources_of(lambda layer=layer: cache.attend(steps[0], layer, rows), H100)
        assert ({"decode", "prefill"} <= {source.name for source in used}) == expected
    assert ("find_prefixes" in {source.name for source in found}) == is_grouped
    assert {*found, *sources_of(lambda: run(cache, steps[0], rows), H100)} <= set(
        sources_of(PagedKVCache(LAYERS, 64, device="meta").warm, H100)
    )


def test_forks_give_what_each_would_alone(real_backend):
    cache, rows = forked(real_backend.device), queries(real_backend.device, len(NAMES))
    for names in (NAMES, NAMES[::-1]):
        step = cache.begin_step(dict.fromkeys(names, 1))
        torch.testing.assert_close(
            run(cache, step, rows), flat(cache, step, rows), atol=0.03, rtol=0.02
        )
    if real_backend.name != "cpu":
        assert step._groups.prefixes[: len(NAMES)].tolist() == [PROMPT] * len(NAMES)


@pytest.mark.parametrize("captured", [False, pytest.param(True, marks=needs_gpu)])
def test_one_graph_serves_steps_with_groups_and_without(captured):
    device, seen = "cuda" if captured else "cpu", []
    cache, rows = forked(device, NAMES[:1]), queries(device, len(NAMES))
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(run, backend=counter, fullgraph=True)
    if captured:
        cache.warm()
        step, graph = cache.begin_step({0: 1}, len(NAMES)), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = run(cache, step, rows)
        graph.replay()

    for turn, names in enumerate([NAMES[:1], NAMES, NAMES[5:], NAMES[:2]]):
        for name in NAMES[1:] if turn == 1 else ():
            cache.fork(0, name)
        step = cache.begin_step(dict.fromkeys(names, 1), len(NAMES))
        seen.append(step._groups.are_found)
        assert step._groups.are_found or not step._groups.prefixes.any()
        if captured:
            graph.replay()
        else:
            out = compiled(cache, step, rows)
            step._groups.prefixes.fill_(1)  # as groups would, which the next step must not keep
        torch.testing.assert_close(out, flat(cache, step, rows), atol=0.03, rtol=0.02)
    assert seen == [False, True, True, False]
    assert counter.frame_count == (not captured)


@pytest.mark.parametrize(("least", "first"), [("", 33), ("8", 8), ("0", 2)])
def test_the_least_batch_can_be_set(monkeypatch, least, first):
    monkeypatch.setenv("JITKV_PREFIX_MIN_BATCH", least)
    assert groups.blind_batches(torch.device("cpu")) == range(first, 4097)
    monkeypatch.setenv("JITKV_PREFIX_MIN_BATCH", "many")
    with pytest.raises(ValueError, match="must be a number of requests, got 'many'"):
        PagedKVCache(LAYERS, 64)
