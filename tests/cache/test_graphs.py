"""Compiled and captured steps, and the side stream."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from jitkv import PagedKVCache
from tests.conftest import needs_gpu

from .dense import SCALE, Twin
from .test_steps import FULL, LATENT, RECURRENT, WINDOW

LAYERS = [FULL, WINDOW, RECURRENT, FULL, LATENT]
ROWS = 4


def forward(cache, step, x):
    """A stand-in model whose every layer feeds the next."""
    for layer in (0, 1, 3):
        cache.write(step, layer, x[:, :2] + step.positions[:, None, None] / 8, x[:, 2:] * 2)
        x = x + cache.attend(step, layer, x, SCALE)
    (state, _), indices = cache.state(step, 2)
    state[indices] = state[indices] / 2 + x[:, :3, :5] * (step.seq_lens > 0)[:, None, None]
    cache.write(step, 4, x[:, 0] * 2, x[:, 1, :16] * 2)
    out = cache.attend(step, 4, torch.cat([x, x[..., :16]], -1), SCALE)
    return out + (state[indices].sum((1, 2)) * (step.seq_lens > 0))[:, None, None]


def check_replays(device, dtype, prepare):
    """`prepare(cache, x)` returns what runs a step on `x`. Sequences come, go and fork."""
    eager, fast = (PagedKVCache(LAYERS, 128, page_size=4, dtype=dtype, device=device) for _ in "ab")
    x = torch.zeros(ROWS, 4, 32, device=device)
    run = prepare(fast, x)
    for turn, names in enumerate(["a", "ab", "ba", *["abc"] * 10, "cd", "dcb", "bacd"]):
        if turn == 13:
            eager.fork("a", "d")
            fast.fork("a", "d")
        x.normal_()
        tokens = dict.fromkeys(names, 1)
        expected = forward(eager, eager.begin_step(tokens, ROWS), x)
        # An 8-bit value may round the other way after a fused operation.
        tolerance = 1e-4 if dtype == torch.float32 else 0.1
        result = run(fast.begin_step(tokens, ROWS))
        torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "compiler"), [(torch.float32, "aot_eager"), (torch.int8, "inductor")], ids=str
)
def test_a_padded_decode_step_compiles_once(real_backend, dtype, compiler):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(forward, backend=counter, fullgraph=True)
    check_replays(
        real_backend.device, dtype, lambda cache, x: lambda step: compiled(cache, step, x)
    )
    assert counter.frame_count == 1


@pytest.mark.parametrize("captured", [False, pytest.param(True, marks=needs_gpu)])
def test_one_graph_serves_padded_prefills_of_any_lengths(captured):
    device = "cuda" if captured else "cpu"
    eager, fast = (PagedKVCache(LAYERS, 128, 4, dtype=torch.float32, device=device) for _ in "ab")
    x = torch.randn(32, 2, 32, device=device)

    def layer(cache, step):
        cache.write(step, 1, x, x)
        return cache.attend(step, 1, x, window=7)

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    run = functools.partial(torch.compile(layer, backend=counter, fullgraph=True), fast)
    if captured:
        fast.warm()
        step, graph = fast.begin_step({"z": 30}, pad_to=32), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer(fast, step)
    for tokens in ({"a": 20, "b": 1}, {"b": 12, "a": 9}, {"a": 1}):
        step = fast.begin_step(tokens, pad_to=32)
        result = (graph.replay() or out) if captured else run(step)
        torch.testing.assert_close(result, layer(eager, eager.begin_step(tokens, pad_to=32)))
    assert counter.frame_count == (0 if captured else 1)


@pytest.mark.parametrize("captured", [False, pytest.param(True, marks=needs_gpu)])
def test_one_graph_serves_any_trees_and_its_steps_can_be_published(captured):
    device = "cuda" if captured else "cpu"
    eager, fast = (PagedKVCache([FULL], 64, 4, None, 0, 4, torch.float32, device) for _ in "ab")
    x = torch.randn(8, 2, 32, device=device)

    def layer(cache, step):
        cache.write(step, 0, x, x)
        return cache.attend(step, 0, x)

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    run = functools.partial(torch.compile(layer, backend=counter, fullgraph=True), fast)
    if captured:
        step, graph = fast.begin_step({}, 8, parents={}), torch.cuda.CUDAGraph()
        layer(fast, step)
        with torch.cuda.graph(graph):
            out = layer(fast, step)
    for parents, path in [([-1, 0, 0, 2], [0, 2, 3]), ([-1, -1, 1], [1, 2])]:
        x.normal_()
        arguments = ({"a": len(parents), "b": 2}, 8, {"a": parents})
        step = fast.begin_step(*arguments)
        result = (graph.replay() or out) if captured else run(step)
        torch.testing.assert_close(result, layer(eager, eager.begin_step(*arguments)))
        for cache in (eager, fast):
            cache.accept("a", path)
    fast.publish("a", range(5))
    assert fast.match("c", range(5)) == 4
    assert counter.frame_count == (0 if captured else 1)


def test_running_a_step_again_does_not_compile_again():
    """As a warm-up before a capture does."""
    torch._dynamo.reset()
    cache, counter = (
        PagedKVCache([FULL], 16, dtype=torch.float32),
        CompileCounterWithBackend("eager"),
    )
    write, x = torch.compile(cache.write, backend=counter, fullgraph=True), torch.ones(1, 2, 32)
    step = cache.begin_step({"a": 1}, pad_to=1)
    for _ in range(2):
        write(step, 0, x, x)
    assert counter.frame_count == 1
    assert cache.export("a")["layers.0.key"].eq(1).all()


def test_a_compiled_step_refuses_a_stale_or_foreign_step():
    torch._dynamo.reset()
    cache, other = (PagedKVCache([FULL], 16, page_size=4, dtype=torch.float32) for _ in "ab")
    write, x = torch.compile(cache.write, backend="eager"), torch.ones(1, 2, 32)
    stale, foreign = cache.begin_step({"a": 1}), other.begin_step({"a": 1})
    write(cache.begin_step({"a": 1}), 0, x, x)
    for step in (foreign, stale):
        with pytest.raises(ValueError, match="current step"):
            write(step, 0, x, x)


def test_decode_steps_of_one_padded_size_keep_their_addresses(real_backend):
    cache = PagedKVCache(LAYERS, 4096, device=real_backend.device)

    def addresses(step):
        view = cache.view(step, 1)
        tensors = (step.positions, step.starts, step.seq_lens, view.page_table, view.slots)
        return [(x.data_ptr(), x.shape) for x in (*tensors, cache.state(step, 2).indices)]

    first = addresses(cache.begin_step({"a": 1}, pad_to=8))
    for count in range(1, 80):
        cache.begin_step({"b": count})
    assert addresses(cache.begin_step({"b": 1, "a": 3}, pad_to=8)) == first


def test_a_padded_decode_step_is_captured_once(gpu):
    def prepare(cache, x):
        step = cache.begin_step({}, pad_to=ROWS)
        forward(cache, step, x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = forward(cache, step, x)
            with pytest.raises(RuntimeError, match="outside the graph"):
                cache.begin_step({"a": 1})
        return lambda step: graph.replay() or out

    check_replays(gpu.device, torch.float32, prepare)


def delay(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)


def offloading_twin(gpu, **limits):
    """Its side stream exists, and its kernels are built."""
    twin = Twin([FULL, RECURRENT], gpu.device, **limits)
    twin.step({"a": 30})
    twin.cache.offload("a")
    twin.cache.restore("a")
    twin.step({"a": 1})
    return twin, twin.cache._transfers.side.stream


def test_an_offload_waits_for_the_models_writes(gpu):
    twin, _ = offloading_twin(gpu)
    ones = torch.ones(1, 2, 32, device=gpu.device)
    step = twin.cache.begin_step({"a": 1})
    delay(torch.cuda.current_stream())
    twin.cache.write(step, 0, ones, ones)
    twin.cache.offload("a")
    twin.dense["a"][0] = tuple(torch.cat([x, ones.cpu()]) for x in twin.dense["a"][0])
    twin.cache.restore("a")
    twin.step({"a": 1})


@needs_gpu
def test_pages_and_states_are_not_reused_while_they_are_copied(gpu):
    twin, side = offloading_twin(gpu, max_tokens=32, max_sequences=1)
    delay(side)
    twin.cache.offload("a")
    twin.step({"b": 32})
    twin.free("b")
    delay(side)
    twin.cache.restore("a")
    twin.step({"a": 1})


@needs_gpu
def test_a_fork_does_not_write_into_a_page_that_is_being_offloaded(gpu):
    twin = Twin([FULL], gpu.device)
    twin.step({"a": 7, "other": 1})
    twin.cache.offload("other")
    twin.fork("a", "b")
    twin.truncate("b", 5)
    delay(twin.cache._transfers.side.stream)
    twin.cache.offload("a")
    twin.step({"b": 2})
    twin.cache.restore("a")
    twin.step({"a": 1})


def test_other_sequences_do_not_wait_for_a_copy(gpu):
    twin, side = offloading_twin(gpu)
    twin.step({"b": 1})
    gate = torch.cuda.Stream()
    for _ in range(10):
        delay(gate)
    side.wait_stream(gate)
    twin.cache.offload("a")
    twin.cache.restore("a")
    twin.step({"b": 1})  # reads its results back
    assert not gate.query()
    twin.step({"a": 1})
