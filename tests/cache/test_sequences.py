"""Forks, truncation, offloading, and what the cache refuses."""

import numpy as np
import pytest
import torch

from jitkv import AttentionLayer, LatentLayer, OutOfPages, PagedKVCache, RecurrentLayer, SharedLayer
from jitkv.cache import transfers

from .dense import Twin
from .test_steps import FULL, LATENT, RECURRENT, SINKS, WINDOW


def test_a_fork_shares_pages_and_copies_only_the_one_it_writes(real_backend):
    twin = Twin([FULL], real_backend.device)
    twin.step({"a": 10})
    twin.fork("a", "b")
    twin.fork("a", "c")
    assert twin.used_pages() == [3]
    twin.step({"b": 1})
    assert twin.used_pages() == [4]
    twin.step({"a": 1, "c": 1})  # one of the two keeps the page
    assert twin.used_pages() == [5]
    twin.step({"a": 1, "b": 1, "c": 1})


def test_forks_fit_a_pool_with_no_page_to_spare():
    twin = Twin([FULL], max_tokens=8, max_sequences=2, max_length=4)
    twin.step({"a": 3})
    twin.fork("a", "b")
    twin.step({"a": 1, "b": 1})
    assert twin.used_pages() == [twin.cache.stats().pools[0].pages] == [2]


def test_reorder_is_simultaneous(real_backend):
    twin = Twin([FULL, RECURRENT, WINDOW], real_backend.device)
    twin.step({"a": 18, "b": 5, "c": 7})
    twin.reorder({"a": "b", "b": "a", "c": "a"})
    assert [twin.cache.length(name) for name in "abc"] == [5, 18, 18]
    twin.step({"a": 1, "b": 1, "c": 1})


def test_window_pages_go_back_at_the_sequences_next_step():
    twin = Twin([WINDOW, SINKS, FULL])
    twin.step({"a": 40})
    twin.step({"b": 1})
    twin.free("b")
    assert twin.used_pages() == [10, 10, 10]
    twin.step({"a": 1})  # sees 31 to 40; or 0 to 2 and 34 to 40
    assert twin.used_pages() == [4, 4, 11]


@pytest.mark.parametrize(("max_rollback", "shortest"), [(0, 37), (3, 37), (4, 33)])
def test_truncation_reaches_back_to_the_oldest_page_kept(max_rollback, shortest):
    twin = Twin([FULL, WINDOW], max_rollback=max_rollback)
    twin.step({"a": 40})
    twin.step({"a": 5})
    with pytest.raises(ValueError, match="window of 10 has given back"):
        twin.truncate("a", shortest - 1)
    assert twin.cache.length("a") == 45
    twin.truncate("a", shortest)
    twin.step({"a": 3})
    twin.truncate("a", 0)
    assert twin.used_pages() == [0, 0]
    twin.step({"a": 12})


def test_a_window_of_one_cannot_resume_inside_a_page_it_gave_back():
    twin = Twin([AttentionLayer(2, 32, window=1, query_heads=4)])
    twin.step({"a": 20})
    twin.step({"a": 1})
    with pytest.raises(ValueError, match="window of 1 has given back"):
        twin.truncate("a", 6)
    twin.truncate("a", 8)
    twin.step({"a": 1})


def test_an_offloaded_sequence_gives_up_its_pages_and_its_place(real_backend):
    twin = Twin([FULL, RECURRENT, WINDOW], real_backend.device, max_tokens=32, max_sequences=1)
    twin.step({"a": 30})
    twin.step({"a": 1})
    used_bytes = twin.cache.stats().used_bytes
    twin.cache.offload("a")
    stats = twin.cache.stats()
    assert (stats.used_bytes, stats.offloaded_bytes, stats.offloaded_sequences) == (
        0,
        used_bytes,
        1,
    )
    assert twin.cache.length("a") == 31
    twin.step({"b": 32})
    with pytest.raises(OutOfPages, match="max_sequences"):
        twin.cache.restore("a")
    twin.free("b")
    twin.cache.restore("a")
    twin.step({"a": 1})


@pytest.mark.parametrize("call", ["offload", "restore", "fork"])
def test_a_failed_copy_loses_nothing(call, monkeypatch):
    twin = Twin([FULL, RECURRENT])
    twin.step({"a": 9})
    if call == "restore":
        twin.cache.offload("a")
    before = twin.cache.stats()
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.setattr(transfers, "ops", None)
        getattr(twin.cache, call)(*(["a", "b"] if call == "fork" else ["a"]))
    assert twin.cache.stats() == before
    if call == "restore":
        twin.cache.restore("a")
    twin.step({"a": 1})


def test_a_cache_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        twin = Twin([FULL, RECURRENT])
        twin.step({"a": 1})
    twin.step({"a": 1})


@pytest.mark.parametrize("n", [np.int32, np.uint32])
def test_numbers_may_be_numpy_integers(n):
    layer = AttentionLayer(2, 32, window=n(7), sink_tokens=n(3), query_heads=4)
    twin = Twin([FULL, layer], max_tokens=n(64), max_sequences=n(2), page_size=n(4))
    twin.step({"a": n(13), "b": n(1)}, pad_to=n(16))
    twin.truncate("a", n(5))
    assert twin.used_pages() == [3, 3]
    twin.step({"a": n(1)})


def attend(cache, layer, *shape, **options):
    return cache.attend(cache._stepper.step, layer, torch.zeros(shape), **options)


REFUSALS = [
    (lambda c: c.begin_step({"a": 1, "new": 60}), OutOfPages, "need 15 more pages"),
    (lambda c: c.begin_step({"x": 1, "y": 1, "z": 1}), OutOfPages, "max_sequences is 3"),
    (lambda c: c.begin_step({"new": 1, "a": 50}), ValueError, "'a' longer than max_length"),
    (lambda c: c.begin_step({"a": 2**63 - 1}), ValueError, "max_length"),
    (lambda c: c.begin_step({"a": 2**70}), ValueError, "max_length"),
    (lambda c: c.begin_step({"a": 0}), ValueError, "count of 'a' must be an integer of at least 1"),
    (lambda c: c.begin_step({"a": 1.5}), ValueError, "got 1.5"),
    (lambda c: c.begin_step({"a": 3}, pad_to=2), ValueError, "pad_to must be at least"),
    (lambda c: c.begin_step({"new": 1}, pad_to=2**56), ValueError, "pad_to must be at most"),
    (lambda c: c.begin_step({"a": 1, "away": 1}), ValueError, "'away' is offloaded"),
    (lambda c: c.fork("away", "new"), ValueError, "'away' is offloaded"),
    (lambda c: c.fork("a", "away"), ValueError, "already"),
    (lambda c: c.reorder({"new": "a", "a": "nobody"}), ValueError, "no sequence 'nobody'"),
    (lambda c: c.reorder({"away": "a"}), ValueError, "'away' is offloaded"),
    (lambda c: c.truncate("a", 20), ValueError, "recurrent"),
    (lambda c: c.offload("away"), ValueError, "'away' is offloaded"),
    (lambda c: c.restore("a"), ValueError, "no offloaded sequence 'a'"),
    (lambda c: c.free("nobody"), ValueError, "no sequence 'nobody'"),
    (lambda c: c.state(c._stepper.step, 0), ValueError, r"recurrent layer, got 0 \(AttentionLayer"),
    (lambda c: c.view(c._stepper.step, 2), ValueError, r"got 2 \(RecurrentLayer"),
    (lambda c: c.view(c._stepper.step, 4), ValueError, r"got 4 \(there are 4"),
    (lambda c: c.write(c._stepper.step, 0, torch.zeros(22, 2, 32)), ValueError, "21 rows, got 22"),
    (lambda c: c.write(c._stepper.step, 0, torch.zeros(21, 2, 32)), ValueError, "needs a value"),
    (lambda c: c.write(c._stepper.step, 3, torch.zeros(21, 32)), ValueError, r"got \(32, 0\)"),
    (lambda c: attend(c, 0, 21, 3, 32), ValueError, r"\[21, a multiple of 2, 32\]"),
    (lambda c: attend(c, 1, 21, 2, 32, window=11), ValueError, r"own \(10\), got 11"),
    (lambda c: attend(c, 0, 21, 2, 32, window=0), ValueError, "window must be a positive integer"),
    (lambda c: attend(c, 0, 21, 2, 32, window=2.5), ValueError, "got 2.5"),
    (lambda c: attend(c, 0, 21, 2, 32, softmax_scale=torch.nan), ValueError, "scale.*got nan"),
    (lambda c: attend(c, 3, 21, 2, 48, softmax_scale=torch.inf), ValueError, "scale.*got inf"),
    (lambda c: attend(c, 3, 21, 2, 48), ValueError, "needs softmax_scale"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_refusal_changes_nothing(call, error, message):
    twin = Twin([FULL, WINDOW, RECURRENT, LATENT], max_tokens=64, max_sequences=3)
    twin.step({"away": 2})
    twin.cache.offload("away")
    step = twin.cache.begin_step({"a": 21})
    before = twin.cache.stats()
    with pytest.raises(error, match=message):
        call(twin.cache)
    assert twin.cache.stats() == before
    assert "new" not in twin.cache
    twin.run(step, {"a": 21})
    twin.step({"a": 1})


def test_only_the_current_step_is_accepted():
    cache, other = (PagedKVCache([FULL], 16) for _ in range(2))
    old, foreign = cache.begin_step({"a": 1}), other.begin_step({"a": 1})
    cache.begin_step({"a": 1})
    for step in (old, foreign):
        with pytest.raises(ValueError, match="current step"):
            cache.view(step, 0)


@pytest.mark.parametrize(
    ("layers", "call", "ends"),
    [
        ([FULL], lambda c: c.offload("a"), True),
        ([FULL], lambda c: c.fork("a", "c"), False),  # the write reaches both
        ([FULL, RECURRENT], lambda c: c.fork("a", "c"), True),
        ([FULL, RECURRENT], lambda c: c.reorder({"a": "b"}), True),
        ([FULL, RECURRENT], lambda c: c.fork("b", "c"), False),
    ],
)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_copy_that_misses_a_steps_writes_ends_the_step(layers, call, ends, has_run):
    twin = Twin(layers)
    twin.step({"a": 5, "b": 5})
    step = twin.step({"a": 1}) if has_run else twin.cache.begin_step({"a": 1})
    call(twin.cache)
    if ends and not has_run:
        with pytest.raises(ValueError, match="has ended"):
            twin.run(step, {"a": 1})
    else:
        twin.cache.view(step, 0)


def test_a_step_ends_early_when_its_pages_may_be_anothers():
    twin = Twin([FULL])
    twin.step({"a": 5, "b": 5, "c": 5})
    twin.cache.offload("a")
    step = twin.cache.begin_step({"b": 1})
    twin.cache.offload("c")
    twin.cache.restore("a")
    twin.run(step, {"b": 1})
    twin.free("b")
    twin.cache.view(step, 0)
    twin.cache.restore("c")
    with pytest.raises(ValueError, match="current step"):
        twin.cache.view(step, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AttentionLayer(0, 64), "heads must be an integer of at least 1, got 0"),
        (lambda: AttentionLayer(1, 64, window=0), "window must be"),
        (lambda: AttentionLayer(1, 64, sink_tokens=4), "needs a window"),
        (lambda: AttentionLayer(2, 64, query_heads=3), "multiple of heads"),
        (lambda: AttentionLayer(2, 64, chunk=0), "chunk must be"),
        (lambda: AttentionLayer(2, 64, 8, sink_tokens=5, chunk=4), "at most chunk"),
        (lambda: SharedLayer(-1), "source must be an integer"),
        (lambda: PagedKVCache([SharedLayer(1), FULL], 16), "an earlier layer that attends, got 1"),
        (lambda: PagedKVCache([RECURRENT, SharedLayer(0)], 16), "an earlier layer that attends"),
        (lambda: PagedKVCache([FULL, SharedLayer(0, 3)], 16), "multiple of heads"),
        (lambda: RecurrentLayer([(4,)], "float32"), "dtype must be a torch.dtype"),
        (lambda: RecurrentLayer((4, 4)), "list of shapes"),
        (lambda: PagedKVCache([], 16), "at least one"),
        (lambda: PagedKVCache([FULL], 16, page_size=0), "page_size must be"),
        (lambda: PagedKVCache([FULL], 16, dtype=torch.int32), "dtype must be one of"),
        (lambda: PagedKVCache([FULL], 16, dtype="fp8_ds_mla"), "only for latent layers"),
        (lambda: PagedKVCache([LatentLayer(64)], 16, dtype="fp8_ds_mla"), "needs latent_size 512"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
