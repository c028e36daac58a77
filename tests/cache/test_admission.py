"""`fits`, `OutOfPages` and `max_bytes`."""

import gc
import pickle

import pytest
import torch

from jitkv import AttentionLayer, OutOfPages, PagedKVCache
from tests.conftest import needs_gpu

from .test_prefixes import text
from .test_steps import FULL, LATENT, RECURRENT, WINDOW
from .toy import Toy


def test_fits_counts_copies_on_write_and_cached_pages():
    toy = Toy([FULL], max_tokens=15, max_sequences=3, max_length=64)  # six pages
    toy.serve(text(1, 12))
    toy.feed("a", text(2, 10))
    toy.fork("a", "b")
    cache = toy.cache
    assert cache.fits({"a": 10, "b": 2})
    assert not cache.fits({"a": 11, "b": 2})
    with pytest.raises(OutOfPages) as refusal:
        cache.begin_step({"a": 11, "b": 2})
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.needed, error.free, error.table, str(error)) == (4, 3, 0, str(refusal.value))
    toy.step({"a": [0] * 10, "b": [1] * 2})
    assert cache.stats().evictions == 3


def test_fits_is_false_for_any_step_that_is_refused_and_raises_for_a_bad_count():
    cache = PagedKVCache([FULL], 64, max_sequences=2, max_length=8)
    cache.begin_step({"away": 1, "a": 1})
    cache.offload("away")
    assert cache.sequences == ("a", "away")
    assert cache.fits({}) and cache.fits({"a": 7, "new": 8})
    for tokens in ({"a": 8}, {"a": 2**70}, {"away": 1}, {"b": 1, "c": 1}):
        assert not cache.fits(tokens)
    with pytest.raises(OutOfPages) as refusal:
        cache.begin_step({"b": 1, "c": 1})
    assert (refusal.value.needed, refusal.value.free, refusal.value.table) == (2, 1, None)
    for count in (0, 1.0, None):
        with pytest.raises(ValueError, match="fits: the token count of 'a'"):
            cache.fits({"a": count})


def tensor_bytes(root):
    """Of all the storages that can be reached from an object, apart from its pinned staging."""
    storages, seen, stack = {}, set(), [root]
    while stack:
        if id(item := stack.pop()) in seen or isinstance(item, type):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        else:
            stack += gc.get_referents(item)
    return sum(storages.values())


@pytest.mark.parametrize("limits", [{}, {"max_length": 100}, {"max_chunk": 16}])
def test_max_bytes_bounds_all_memory_and_is_used(limits):
    max_bytes = 1 << 20
    cache = PagedKVCache(
        [FULL, WINDOW, RECURRENT, LATENT], max_sequences=8, dtype=torch.int8, max_bytes=max_bytes,
        **limits,
    )  # fmt: skip
    length = min(cache.max_tokens // 8, cache.max_length) - 1
    for start in range(0, length, 16):
        step = cache.begin_step(dict.fromkeys(range(8), min(16, length - start)))
        for layer in range(4):
            (cache.state if layer == 2 else cache.view)(step, layer)
    cache.publish(0, range(length))
    for pad_to in (1, 8, 100):
        cache.begin_step({}, pad_to, parents={})
    cache.reorder(dict.fromkeys(range(8), 0))
    cache.begin_step(dict.fromkeys(range(8), 1))
    stats = cache.stats()
    assert 0.98 * max_bytes < stats.bytes <= max_bytes
    assert tensor_bytes(cache) - cache._stepper.builder.host_nbytes == stats.bytes
    with pytest.raises(ValueError, match="pad_to must be at most"):
        cache.begin_step({}, pad_to=10**6)


@needs_gpu
def test_max_bytes_is_what_the_gpu_allocates(gpu):
    gc.collect()
    before = torch.cuda.memory_allocated()
    cache = PagedKVCache([FULL, WINDOW], max_bytes=1 << 19, max_sequences=4, device=gpu.device)
    cache.begin_step({"a": cache.max_tokens})
    rounding = 16 * 512  # torch's allocator hands out multiples of 512 bytes
    assert 0 <= torch.cuda.memory_allocated() - before - cache.stats().bytes <= rounding


def test_40_gib_hold_about_327_thousand_tokens_of_llama_3_8b():
    cache = PagedKVCache([AttentionLayer(8, 128)] * 32, max_bytes=40 << 30, device="meta")
    assert 0.99 * 327_680 < cache.max_tokens < 327_680
    assert cache.fits({"a": cache.max_tokens})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "max_tokens or max_bytes must be given"),
        ({"max_bytes": 100}, r"max_bytes must be at least \d+ for max_tokens 1 "),
        ({"max_bytes": 1 << 20, "max_tokens": 1 << 20}, "for max_tokens 1048576"),
        ({"max_bytes": 1e9}, "max_bytes must be an integer"),
        ({"max_tokens": 16, "max_checkpoints": 0}, "max_checkpoints must be an integer"),
    ],
)
def test_bad_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        PagedKVCache([FULL], **options)
