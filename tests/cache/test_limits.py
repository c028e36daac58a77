"""Limits are met when a cache is made, and cost nothing until then."""

import sys
import tracemalloc

import pytest
import torch

from jitkv import AttentionLayer, LatentLayer, PagedKVCache, RecurrentLayer
from jitkv.cache import indices

from .dense import Twin
from .test_steps import FULL, WINDOW

TINY = [AttentionLayer(1, 2), AttentionLayer(1, 2, window=64)]


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (AttentionLayer(1, 4096), {}, "layer 0's head_size must be at most 2048, got 4096"),
        (AttentionLayer(1, 64, value_size=2049), {}, "value_size must be at most 2048"),
        (LatentLayer(2048, 64), {}, r"latent_size \+ rotary_size must be at most 2048"),
        (AttentionLayer(1025, 8), {}, "heads must be at most 1024"),
        (AttentionLayer(1, 8, query_heads=1025), {}, "query_heads must be at most 1024"),
        (LatentLayer(query_heads=1025), {}, "query_heads must be at most 1024"),
        (AttentionLayer(256, 2048), {}, "heads x head_size must be at most 262144"),
        (AttentionLayer(1, 8, window=2**63), {}, "window must be at most"),
        (FULL, {"page_size": 2**24 + 1}, "page_size must be at most 16777216"),
        (FULL, {"max_length": 2**30 + 1}, "max_length.* must be at most 1073741824"),
        (FULL, {"max_sequences": 2**30 + 1}, "max_sequences must be at most 1073741824"),
        (FULL, {"max_tokens": 2**36, "max_length": 2**30}, "pages for max_tokens must be at most"),
        (AttentionLayer(8, 256), {"page_size": 2**24}, r"bytes of a page of layers \[0\]"),
        (RecurrentLayer([(2**17, 2**17)]), {}, "bytes of a state of layer 0"),
    ],
)
def test_a_limit_of_the_ops_is_met_before_anything_is_allocated(layer, options, message):
    with pytest.raises(ValueError, match=message):
        PagedKVCache([layer], **{"max_tokens": 16, **options})


def test_a_layer_at_the_limits_decodes():
    layers = [AttentionLayer(1, 2048), AttentionLayer(1, 8, sys.maxsize, sys.maxsize, None, 1024)]
    twin = Twin(layers, max_tokens=8, max_rollback=sys.maxsize)
    twin.step({"a": 3})
    twin.step({"a": 1})


def exercise(cache, pad_to=None):
    names = range(32)
    cache.begin_step(dict.fromkeys(names, 400))
    for _ in range(20):
        cache.begin_step(dict.fromkeys(names, 1), pad_to)
    cache.reorder({name: 31 - name for name in names})
    cache.free(0)
    cache.fork(1, 0)
    cache.truncate(2, 419)
    cache.offload(3)
    cache.restore(3)
    cache.length(3)
    cache.warm()
    return cache.stats()


def test_no_call_takes_memory_that_follows_the_limits():
    def measure(max_tokens, max_length):
        cache = PagedKVCache(TINY, max_tokens, 32, max_length)
        before = cache.stats()
        tracemalloc.start()
        stats = exercise(cache)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak, stats.index_bytes, stats.host_index_bytes - before.host_index_bytes

    measure(2**14, 8192)  # builds the kernels and the plans
    (small_peak, *small), (large_peak, *large) = measure(2**14, 8192), measure(2**22, 2**22)
    assert large == small
    assert large_peak < 1.2 * small_peak


def test_stats_count_the_index_memory_and_a_padded_steps_full_table():
    cache = PagedKVCache(TINY, 2**20, max_sequences=2560)
    plain, padded = exercise(cache), cache.begin_step({0: 1}, pad_to=8)
    tables = [cache.view(padded, layer).page_table for layer in (0, 1)]
    assert tables[0].shape == (8, 2**16)
    table_bytes, stats = sum(table.nbytes for table in tables), cache.stats()
    assert table_bytes <= stats.index_bytes - plain.index_bytes < 1.1 * table_bytes
    assert stats.bytes == stats.index_bytes + sum(pool.bytes for pool in stats.pools)


@pytest.mark.parametrize("pad_to", [None, 400])
def test_tables_grow_with_their_sequences_and_hold_no_stale_entry(
    real_backend, pad_to, monkeypatch
):
    monkeypatch.setattr(indices, "_LEAST_WIDTH", 4)
    twin = Twin([FULL, WINDOW], real_backend.device, max_tokens=2048, page_size=2)
    steps = [{"a": 3, "b": 30}, {"b": 9, "a": 70, "c": 1}, {"c": 1, "a": 1}, {"c": 300}, {"b": 1}]
    for tokens in steps * 2:
        step = twin.step(tokens, pad_to)
        held = (twin.cache.view(step, 0).page_table >= 0).sum(1)
        assert held.tolist() == ((step.seq_lens + 1) // 2).tolist()
        if len(tokens) == 3:
            twin.reorder({"a": "b", "b": "a"})


def test_a_step_whose_indices_cannot_be_allocated_changes_nothing(monkeypatch):
    twin = Twin([FULL])
    step = twin.cache.begin_step({"a": 3})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch, "full", lambda *_, **__: 1 / 0)
        twin.cache.begin_step({"a": 1, "new": 1}, pad_to=4096)
    assert "new" not in twin.cache
    twin.run(step, {"a": 3})


def test_capturing_a_step_whose_tables_may_move_is_refused(monkeypatch):
    cache = PagedKVCache([FULL], 2**14)
    for pad_to in (1, None):
        step = cache.begin_step({"a": 1}, pad_to)
        with monkeypatch.context() as patch:
            patch.setattr(cache._stepper, "capturing", lambda: True)
            if pad_to:
                cache.view(step, 0)
            else:
                with pytest.raises(ValueError, match="needs pad_to"):
                    cache.view(step, 0)
