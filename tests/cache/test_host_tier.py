"""Prefixes and sequences in host memory, and the order of their copies.

On the CPU the side stream's copies run as late as they may. On a GPU `stall` holds a stream back.
"""

import pytest
import torch

from jitkv import PagedKVCache
from jitkv.cache import transfers

from .test_prefixes import text
from .test_steps import FULL, LATENT, RECURRENT, WINDOW
from .toy import Toy, with_late_copies

PAGE_BYTES = 4 * 2 * 2 * 32 * 4  # of FULL


def tiered(device, layers=(FULL,), host_bytes=1 << 20, **limits):
    """Its side stream exists, and its kernels are built."""
    limits = {"max_tokens": 32, "max_sequences": 1, "host_bytes": host_bytes, **limits}
    toy = with_late_copies(Toy(layers, device, **limits))
    toy.feed("warm", text(9, 9))
    toy.cache.offload("warm")
    toy.cache.restore("warm")
    toy.feed("warm", [0])
    toy.free("warm")
    return toy


def stall(toy, stream=None):
    """Hold the side stream, or `stream`, back for about 50 ms."""
    if toy.cache.device.type == "cuda":
        with torch.cuda.stream(stream or toy.cache._transfers.side.stream):
            torch.cuda._sleep(100_000_000)


def flush(toy, tokens=32):
    toy.feed("filler", text(8, tokens))
    toy.free("filler")


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_an_evicted_prefix_comes_back_from_the_host(real_backend, dtype):
    layers = [FULL, WINDOW, LATENT, RECURRENT]
    toy = tiered(real_backend.device, layers, dtype=dtype, max_checkpoints=1)
    toy.serve(text(1, 22))
    cached = toy.cache.stats().cached_bytes
    toy.serve(text(2, 32))
    assert toy.cache.stats().host_cached_bytes == cached
    assert toy.serve(text(1, 30)) == 22


def test_a_step_writes_to_an_evicted_page_only_after_it_is_saved(real_backend):
    toy = tiered(real_backend.device)
    toy.serve(text(1, 24))
    stall(toy)
    flush(toy)
    assert toy.serve(text(1, 25)) == 24


def test_an_eviction_waits_for_the_models_writes(gpu):
    toy = tiered(gpu.device)
    cache, rows = toy.cache, torch.randn(8, 2, 32, device=gpu.device)
    step = cache.begin_step({"a": 8})
    stall(toy, torch.cuda.current_stream())
    cache.write(step, 0, rows, rows)
    cache.publish("a", text(1, 8))
    cache.free("a")
    flush(toy)
    assert cache.match("b", text(1, 9)) == 8
    view = cache.view(cache.begin_step({"b": 1}), 0)
    assert torch.equal(view.key_cache[view.page_table[0, :2]].flatten(0, 1), rows)


@pytest.mark.parametrize("user", ["the match", "a second match", "a fork", "an export"])
def test_whoever_uses_a_returning_prefix_waits_for_it(real_backend, user):
    toy = tiered(real_backend.device, max_sequences=2)
    toy.serve(text(1, 16))
    flush(toy, 32)
    toy.serve(text(2, 32))
    flush(toy, 32)
    assert toy.cache.stats().cached_bytes < 2 * PAGE_BYTES
    stall(toy)
    assert toy.match("a", text(1, 17)) == 16
    if user == "a second match":
        assert toy.match("b", text(1, 17)) == 16
    elif user == "a fork":
        toy.fork("a", "b")
    elif user == "an export":
        toy.cache.load("b", toy.cache.export("a"))
        toy.adopt("b", toy, "a")
    toy.feed("a" if user == "the match" else "b", [0])


def test_pages_on_their_way_back_are_not_given_to_another_sequence_too_early(real_backend):
    toy = tiered(real_backend.device, max_sequences=2)
    toy.serve(text(1, 32))
    flush(toy)
    stall(toy)
    assert toy.match("a", text(1, 32)) == 28
    toy.feed("b", [0])  # so that it has a row of its own
    toy.free("a")
    toy.cache.forget_prefixes()
    toy.feed("b", text(2, 30))
    toy.cache._transfers.side.synchronize()
    toy.feed("b", [0])


def test_a_checkpoint_is_saved_before_it_is_replaced_and_back_before_it_is_used(real_backend):
    toy = tiered(real_backend.device, [RECURRENT], max_checkpoints=1)
    toy.serve(text(1, 5))
    stall(toy)
    toy.serve(text(2, 5))
    stall(toy)
    assert toy.serve(text(1, 6)) == 5


def test_a_checkpoint_waits_for_states_that_are_being_restored(real_backend):
    toy = tiered(real_backend.device, [RECURRENT])
    toy.feed("a", text(1, 5))
    toy.cache.offload("a")
    flush(toy)
    stall(toy)
    toy.cache.restore("a")
    toy.publish("a")
    toy.free("a")
    assert toy.serve(text(1, 6)) == 5


def test_accepted_drafts_move_into_an_evicted_page_only_after_it_is_saved(real_backend):
    toy = tiered(real_backend.device)
    toy.serve(text(1, 28))
    toy.step({"a": text(2, 3)}, parents={"a": [-1, -1, 1]})
    stall(toy)
    toy.accept({"a": [1, 2]})
    toy.free("a")
    assert toy.serve(text(1, 29)) == 28


def test_a_prefix_on_its_way_back_is_not_evicted_by_those_that_make_room_for_it():
    toy = tiered("cpu", host_bytes=4 * PAGE_BYTES)
    toy.serve(text(1, 16))
    toy.serve(text(2, 32))
    assert toy.serve(text(1, 17)) == 16


def is_still_copying(toy, call):
    """Whether `call`, which reads its results back, ends while the side stream is held up."""
    side = toy.cache._transfers.side
    if toy.cache.device.type == "cpu":
        call()
        return bool(side.in_flight)
    for _ in range(20):
        stall(toy)
    call()
    return not side.stream.query()


def test_other_sequences_do_not_wait_for_a_returning_prefix(real_backend):
    toy = tiered(real_backend.device, max_tokens=64, max_sequences=2)
    toy.serve(text(1, 16))
    flush(toy, 64)
    toy.serve(text(3, 64))
    flush(toy, 64)
    toy.feed("other", [0, 0], chunk=1)
    toy.cache._transfers.side.synchronize()

    def call():
        assert toy.match("a", text(1, 17)) == 16
        toy.feed("other", [0])

    assert is_still_copying(toy, call)
    toy.feed("a", [0])


def test_a_step_does_not_wait_for_pages_that_were_saved_ahead(real_backend):
    toy = tiered(real_backend.device, max_tokens=256)
    toy.serve(text(1, 256))
    toy.feed("a", text(2, 4))  # the first eviction, which waits
    toy.feed("a", text(2, 4))
    toy.cache._transfers.side.synchronize()
    assert is_still_copying(toy, lambda: toy.feed("a", text(2, 8)))
    toy.free("a")
    assert toy.serve(text(1, 256)) == 252


def test_the_host_gives_way_least_recently_used_and_leaves_first():
    toy = tiered("cpu", host_bytes=6 * PAGE_BYTES + 100)
    for seed in (1, 2):
        toy.serve(text(seed, 16))
    flush(toy)
    stats = toy.cache.stats()
    assert (stats.cached_bytes, stats.host_cached_bytes) == (0, 6 * PAGE_BYTES)
    assert [toy.serve(text(seed, 17)[:n]) for seed, n in ((1, 12), (2, 17))] == [8, 16]


def test_a_match_brings_back_only_what_there_is_room_for():
    toy = tiered("cpu", max_sequences=2)
    toy.serve(text(1, 32))
    toy.feed("other", text(2, 28))  # seven of nine pages
    assert toy.match("a", text(1, 32)) == 8


def test_a_match_whose_copy_fails_loses_nothing(monkeypatch):
    toy = Toy([FULL], max_tokens=32, max_sequences=1, host_bytes=1 << 20)
    toy.serve(text(1, 16))
    flush(toy)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.setattr(transfers, "ops", None)
        toy.match("a", text(1, 17))
    assert (toy.cache.sequences, toy.cache.stats().used_bytes) == ((), 0)
    assert toy.serve(text(1, 17)) == 16


@pytest.mark.parametrize("host_bytes", [-1, 1.5, PAGE_BYTES // 4])
def test_bad_host_bytes(host_bytes):
    with pytest.raises(ValueError, match="host_bytes must be"):
        PagedKVCache([FULL], 16, page_size=4, host_bytes=host_bytes)


@pytest.mark.parametrize("shared", [400, 401])
@pytest.mark.parametrize("away", [1, 8])
def test_forks_that_are_offloaded_and_restored_share_their_prefix_again(real_backend, shared, away):
    toy = Toy([FULL], real_backend.device, max_tokens=512, max_sequences=8, page_size=16)
    with_late_copies(toy).feed(0, text(1, shared))
    for name in range(1, 8):
        toy.fork(0, name)
    toy.step({name: [name] for name in range(8)})
    before = toy.cache.stats().used_bytes
    for call in (toy.cache.offload, toy.cache.restore):
        for name in range(away):
            call(name)
    assert toy.cache.stats().used_bytes == before
    toy.step({name: [0] for name in range(8)})


def test_a_restored_sequence_does_not_share_a_page_that_has_been_rewritten():
    toy = with_late_copies(Toy([FULL]))
    toy.feed("a", text(1, 8))
    toy.fork("a", "b")
    toy.cache.offload("b")
    toy.truncate("a", 6)
    toy.feed("a", [0])
    toy.cache.restore("b")
    assert toy.cache.stats().pools[0].used_pages == 3
    toy.step({"a": [1], "b": [1]})


def test_offloading_a_fork_before_the_forward_pass_ends_the_step():
    toy = Toy([FULL])
    step = toy.cache.begin_step({"a": 8})
    toy.cache.fork("a", "b")
    toy.cache.offload("b")
    with pytest.raises(ValueError, match="has ended"):
        toy.run(step, {"a": text(1, 8)})
