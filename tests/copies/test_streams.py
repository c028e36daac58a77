"""Ordering, graphs and the life of host memory. These need a real GPU."""

import gc
from pathlib import Path

import pytest
import torch

import jitkv
from tests.conftest import needs_gpu
from tests.copies.data import noise, same_bytes

pytestmark = needs_gpu
ALL = torch.arange(8)


def delay():
    """Keeps the current stream busy for about 50 ms."""
    torch.cuda._sleep(100_000_000)


def numbered(pages=8, width=1024):
    return torch.arange(pages, dtype=torch.int32, device="cuda")[:, None].repeat(1, width)


@pytest.mark.parametrize("pinned", [True, False])
def test_an_offload_follows_the_work_on_its_stream(pinned):
    pool, host = numbered(), torch.zeros(8, 1024, dtype=torch.int32, pin_memory=pinned)
    jitkv.copy_pages(pool, host, ALL, ALL)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        delay()
        pool.fill_(7)
        jitkv.copy_pages(pool, host, ALL, ALL)
    if pinned:
        side.synchronize()
    assert (host == 7).all()


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("count", [2, 2000])
def test_host_lists_may_be_reused_at_once_and_nothing_waits(count, pinned):
    src, dst = numbered(2 * count, 4) + 1, torch.zeros(2 * count, 4, dtype=torch.int32).cuda()
    pages = torch.full((count,), -1, pin_memory=pinned)
    for _ in range(3):  # the plan, the kernel and the staging buffers
        delay()
        jitkv.copy_pages(src, dst, torch.arange(count), torch.arange(count))
    dst.zero_()
    torch.cuda.synchronize()
    delay()
    for first in (0, count):
        pages.copy_(torch.arange(first, first + count))
        jitkv.copy_pages(src, dst, pages, pages)
    pages.fill_(-1)
    assert not torch.cuda.current_stream().query()
    assert torch.equal(src, dst)


def test_pageable_memory_after_pinned_and_larger_than_the_staging_buffer():
    data, order = noise(80, 2, 1 << 18), torch.randperm(80)
    for host in (data.pin_memory(), data):
        pool, back = torch.zeros_like(data, device="cuda"), torch.zeros_like(data)
        jitkv.copy_pages(host.unbind(1), pool.unbind(1), torch.arange(80), order)
        jitkv.copy_pages(pool.unbind(1), back.unbind(1), order.cuda(), torch.arange(80).cuda())
        assert same_bytes(back, data)


@pytest.mark.parametrize("registered_pages", [16, 8], ids=["whole", "in part"])
def test_registered_memory_sliced_at_an_offset(registered_pages):
    memory = noise(17, 1 << 16, dtype=torch.uint8).flatten()
    host = memory[-memory.data_ptr() % (1 << 16) :][: 16 << 16].view(16, -1)
    runtime, pool = torch.cuda.cudart(), torch.zeros(8, 65_531, dtype=torch.uint8, device="cuda")
    assert int(runtime.cudaHostRegister(host.data_ptr(), registered_pages << 16, 0)) == 0
    try:
        jitkv.copy_pages(host[3:, 5:], pool, ALL, ALL)
        assert same_bytes(pool, host[3:11, 5:])
    finally:
        runtime.cudaHostUnregister(host.data_ptr())


@pytest.mark.parametrize(
    "allocate", [jitkv.pinned_empty, lambda *s: torch.empty(s, pin_memory=True)]
)
def test_pinned_memory_freed_while_its_copy_is_queued(allocate):
    pool, host = torch.zeros(8, 1 << 16, device="cuda"), allocate(8, 1 << 16).fill_(1)
    jitkv.copy_pages(host, pool, ALL, ALL)
    torch.cuda.synchronize()
    host.fill_(2)
    delay()
    jitkv.copy_pages(host[:], pool, ALL, ALL)
    del host
    reused = [allocate(8, 1 << 16).fill_(3) for _ in range(2)]
    assert (pool == 2).all()
    del reused


def test_a_pinned_pool_takes_what_was_asked_and_gives_it_back():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    jitkv.pinned_empty(1)
    gc.collect()
    size, before = int(1.05 * 2**30), resident()
    pool = jitkv.pinned_empty(size, dtype=torch.uint8).zero_()
    assert pool.is_pinned()
    assert resident() - before == pytest.approx(size, rel=0.1)
    del pool
    assert resident() - before < 0.1 * size


def test_a_graph_replays_with_new_pages():
    src, host = numbered(), jitkv.pinned_empty(8, 1024, dtype=torch.int32)
    pages = torch.tensor([[0, 1], [2, 3]], device="cuda")
    jitkv.copy_pages(src, host, *pages)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        jitkv.copy_pages(src, host, *pages)
    host.fill_(-1)
    pages.copy_(torch.tensor([[6, 8], [0, 1]]))
    graph.replay()
    with pytest.raises(IndexError, match="page 8"):
        jitkv.check()
    assert host[:, -1].tolist() == [6, -1, -1, -1, -1, -1, -1, -1]


def test_long_host_lists_are_captured_by_value():
    src, dst, order = numbered(3000, 4), torch.zeros(2, 3000, 4).int().cuda(), torch.randperm(3000)
    addresses = src.data_ptr() + 16 * order, dst[1].data_ptr() + 16 * torch.arange(3000)

    def copy():
        jitkv.copy_pages(src, dst[0], order, torch.arange(3000))
        jitkv.batched_copy(*addresses, torch.tensor([16]), "cuda")

    copy()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        copy()
    expected = src[order] + 1
    for entries in (order, *addresses):
        entries.zero_()
    src += 1
    graph.replay()
    assert torch.equal(dst, expected.expand_as(dst))


def test_pageable_memory_is_refused_under_capture():
    src, host = numbered(), torch.zeros(8, 1024, dtype=torch.int32)
    jitkv.copy_pages(src, host, ALL, ALL)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        src += 1
        with pytest.raises(ValueError, match=r"pageable memory.*pinned_empty"):
            jitkv.copy_pages(src, host, ALL, ALL)


def test_a_copy_sees_the_write_before_it_though_that_releases_early():
    pool = torch.zeros(2, 256, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    keys = torch.randn(20, 2048, 8, 128, device="cuda").bfloat16()
    copies = torch.zeros(20, 128, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    slots, pages = torch.arange(2048, device="cuda"), torch.arange(128, device="cuda").flip(0)
    for _ in range(2):
        delay()
        for key, copy in zip(keys, copies, strict=True):
            jitkv.write(key, key, *pool, slots)
            jitkv.copy_pages(pool[1], copy, pages, pages)
    assert torch.equal(copies.flatten(1, 2), keys)
