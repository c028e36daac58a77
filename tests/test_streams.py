"""Streams, CUDA graphs and dependent launch."""

import pytest
import torch

import jitkv
from tests.conftest import needs_gpu
from tests.oracle import assert_same_storages, marked, moved, randn

FP8 = torch.float8_e4m3fn


def fresh_call(op):
    key, value, slots = *randn(2, 5, 2, 64), torch.randperm(8)[:5] * 16 + 3
    caches = [marked(8, 16, 2, 64, dtype=FP8) for _ in "kv"]
    given = {"key_scale": torch.rand(1) + 0.1}
    if op == "write":
        return (key, value, *caches, slots), given
    if op == "rotary_write":
        quarter_turns = torch.eye(2).repeat_interleave(32, 1)
        return (randn(5, 4, 64), key, value, *caches, slots, slots // 16 % 2, quarter_turns), given
    if op == "gather":
        caches = [randn(8, 16, 2, 64, dtype=FP8) for _ in "kv"]
        return (*caches, slots[:, None] // 16, torch.arange(6), key, value), given
    return (key, value, *caches, torch.rand(8, 16, 2), torch.rand(8, 1, 2) / 100, slots), {}


@pytest.mark.parametrize("op", ["write", "write_quantized", "rotary_write", "gather"])
def test_a_replay_sees_new_values_slots_and_scales(gpu, op):
    args, kwargs = moved(fresh_call(op), gpu.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no warm-up
        getattr(jitkv, op)(*args, **kwargs)
    for _ in range(2):
        new_args, new_kwargs = fresh_call(op)
        for old, new in zip(
            [*args, *kwargs.values()], [*new_args, *new_kwargs.values()], strict=True
        ):
            old.copy_(new)
        graph.replay()
        getattr(jitkv.reference, op)(*new_args, **new_kwargs)
        assert_same_storages(args, new_args)


def test_a_fault_in_a_replay_is_noted(gpu):
    args, _ = moved(fresh_call("write"), gpu.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        jitkv.write(*args)
        jitkv.write(*args[:4], args[4][:0])
    args[4][2] = 999
    with gpu.faulting("jitkv.write: slot 999 "):
        graph.replay()


def test_the_current_stream_is_used(gpu):
    (key, value, *caches, slots), _ = moved(fresh_call("write"), gpu.device)
    jitkv.write(key, value, *caches, slots)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        key.fill_(7)
        jitkv.write(key, value, *caches, slots)
    torch.cuda.synchronize()
    assert (caches[0].view(128, 2, 64).float()[slots] == 7).all()


def test_slots_written_by_a_kernel_that_released_early(gpu):
    """A write releases the next kernel before it stores; here it stores that kernel's slots."""
    count, device = 1 << 18, gpu.device
    orders = [torch.randperm(count, dtype=torch.int32, device=device) for _ in range(8)]
    slots, rows = torch.zeros_like(orders[0]), torch.arange(count, device=device)
    key = torch.randn(count, 4, device=device)
    caches = torch.zeros(8, count, 4, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for order, cache in zip(orders, caches, strict=True):
            as_floats = [t.view(torch.float32)[:, None] for t in (order, slots)]
            jitkv.write(as_floats[0], None, as_floats[1], None, rows, "BD")
            jitkv.write(key, None, cache, None, slots, "BD")
    graph.replay()
    for order, cache in zip(orders, caches, strict=True):
        assert torch.equal(cache[order], key)


@needs_gpu
def test_a_warm_call_allocates_nothing(gpu):
    args, kwargs = moved(fresh_call("write"), gpu.device)
    jitkv.write(*args, **kwargs)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    jitkv.write(*args, **kwargs)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
