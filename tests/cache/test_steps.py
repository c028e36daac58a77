"""Steps against the dense model."""

import pytest
import torch

import jitkv
from jitkv import AttentionLayer, LatentLayer, PagedKVCache, RecurrentLayer, SharedLayer, reference
from jitkv.build import target
from jitkv.ops.recording import sources_of

from .dense import SCALE, Twin
from .toy import Toy

FULL = AttentionLayer(2, 32, query_heads=4)
WINDOW = AttentionLayer(2, 32, window=10, query_heads=4)
SINKS = AttentionLayer(2, 32, window=7, sink_tokens=3, query_heads=4)
CHUNKED = AttentionLayer(2, 32, chunk=6, query_heads=4)
LATENT = LatentLayer(32, 16, query_heads=4)
RECURRENT = RecurrentLayer([(3, 5), (7,)])

RAGGED_STEPS = [
    {"a": 37, "b": 1, "c": 12, "d": 12},
    {"b": 1, "a": 1, "c": 1},
    {"d": 3, "a": 20, "c": 8, "b": 1, "e": 9},
    {"e": 2, "a": 5},
    {"b": 30},
]


def test_ragged_steps_of_a_hybrid_match_the_dense_model(real_backend):
    twin = Twin([WINDOW, RECURRENT, FULL, SINKS, LATENT, WINDOW], real_backend.device)
    for tokens in RAGGED_STEPS:
        twin.step(tokens)
    stats = twin.cache.stats()
    assert (stats.steps, stats.tables_prepared) == (5, 15)
    assert [(pool.layers, pool.table) for pool in stats.pools] == [
        ((0, 5), 0), ((2,), 1), ((3,), 2), ((4,), 1), ((1,), None),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("dtype", "input_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float8_e4m3fn, torch.bfloat16),
        (torch.int8, torch.float32),
    ],
    ids=str,
)
def test_dtypes_keep_their_scales_through_forks_and_offloads(real_backend, dtype, input_dtype):
    twin = Twin([WINDOW, FULL, FULL, LATENT], real_backend.device, dtype, input_dtype)
    twin.step({"a": 21, "b": 2})
    twin.fork("a", "c")
    twin.cache.offload("a")
    twin.step({"c": 1, "b": 1})
    twin.cache.restore("a")
    twin.step({"a": 11, "c": 2})


def test_deepseek_rows(real_backend):
    layers = [LatentLayer(query_heads=4)] * 2
    twin = Twin(layers, real_backend.device, "fp8_ds_mla", torch.bfloat16, max_tokens=64)
    twin.random = lambda *shape: torch.randn(shape).bfloat16() / 2
    twin.step({"a": 13})
    twin.step({"a": 1})
    pool = twin.cache.stats().pools[0]
    assert pool.used_bytes == 4 * 4 * 2 * 656


def test_values_may_be_narrower_than_keys(real_backend):
    twin = Twin([AttentionLayer(2, 32, value_size=16, query_heads=4)], real_backend.device)
    for tokens in RAGGED_STEPS:
        twin.step(tokens)


@pytest.mark.parametrize("option", ["softcap", "sinks", "window"])
def test_options_hold_in_prefill_and_decode(real_backend, option):
    values = {"softcap": 1.5, "sinks": torch.randn(4, device=real_backend.device), "window": 5}
    twin = Twin([FULL, SINKS], real_backend.device)
    for tokens in RAGGED_STEPS[:3]:
        twin.step(tokens, **{option: values[option]})


@pytest.mark.parametrize("scale", [0.0, 1e-50, -0.3])
def test_a_prefill_takes_every_scale_that_decode_does(real_backend, scale):
    twin = Twin([FULL, WINDOW, LATENT], real_backend.device)
    for tokens in RAGGED_STEPS[:3]:
        twin.step(tokens, softmax_scale=scale)


def test_padded_steps(real_backend):
    twin = Twin([FULL, RECURRENT, WINDOW], real_backend.device)
    twin.step({"a": 13, "b": 2}, pad_to=20)
    twin.step({"a": 3, "b": 2}, pad_to=8)
    twin.step({"b": 1}, pad_to=8)  # more rows than max_sequences
    twin.step({}, pad_to=4)
    twin.step({})
    step = twin.step({"b": 1, "a": 1}, pad_to=4)
    assert step.starts.tolist() == [0, 1, 2, 2, 2]
    assert step.positions.tolist() == [5, 16, 0, 0]
    assert twin.cache.view(step, 0).slots[2:].tolist() == [-1, -1]


def test_a_uniform_model_prepares_one_table_a_step():
    cache = PagedKVCache([FULL] * 32, max_tokens=64, device="meta")
    for _ in range(3):
        step = cache.begin_step({"a": 1, "b": 2})
    assert cache.stats().tables_prepared == 3
    assert all(cache.view(step, n).slots is cache.view(step, 0).slots for n in range(32))


def test_a_model_of_recurrent_layers_takes_no_pages():
    twin = Twin([RECURRENT, RecurrentLayer([(2,)], torch.bfloat16)])
    step = twin.step({"a": 300, "b": 1})
    assert step.positions[-2:].tolist() == [299, 0]
    assert twin.cache.stats().tables_prepared == 0
    twin.free("a")
    twin.step({"c": 1, "b": 1})  # in a's row, from zero


@pytest.mark.parametrize("contiguous", [False, True])
def test_layers_on_one_table_with_different_page_index_scales(real_backend, contiguous):
    """Three small layers share a pool and a large one has its own. Another kernel reads them."""
    large = AttentionLayer(4, 32)
    twin = Twin([FULL, large, FULL, FULL], real_backend.device, torch.int8, torch.float32)
    twin.step({"a": 9, "b": 14})
    step = twin.step({"b": 1, "a": 1})
    assert twin.cache.stats().tables_prepared == 2

    views = [twin.cache.view(step, layer, contiguous) for layer in range(4)]
    scales = [(view.page_scale, view.page_offset) for view in views]
    assert scales == ([(3, 0), (1, 0), (3, 1), (3, 2)] if contiguous else [(1, 0)] * 4)
    for layer, view in enumerate(views):
        assert view.page_table is views[0].page_table
        assert view.key_cache.is_contiguous() or not contiguous
        query = torch.randn(2, 4, 32, device=real_backend.device)
        cache = (view.layout, 0, view.cache_dtype, view.page_scale, view.page_offset)
        expected = reference.decode(
            query, view.key_cache, view.value_cache, view.page_table, view.seq_lens, *cache,
            view.key_scale, view.value_scale, SCALE,
        )  # fmt: skip
        torch.testing.assert_close(twin.cache.attend(step, layer, query, SCALE), expected)
        where = (view.slots // 4, view.slots % 4)
        newest = view.key_cache[where] * view.key_scale[where][..., None]
        stored = torch.stack([twin.dense[name][layer][0][-1] for name in step.sequences])
        torch.testing.assert_close(newest.cpu(), stored)


def test_gemma_3_1b_holds_a_fifth_of_full_length_pages_at_32768_tokens():
    layers = [AttentionLayer(1, 256, window=None if n % 6 == 5 else 512) for n in range(26)]
    cache = PagedKVCache(layers, 32768, max_sequences=1, max_chunk=1024, device="meta")
    for _ in range(32):
        cache.begin_step({"a": 1024})
    full_length = 32768 * 26 * 2 * 256 * 2
    stats = cache.stats()
    assert cache.length("a") == 32768
    assert 4 / 26 * full_length < stats.used_bytes <= stats.bytes <= 0.2 * full_length


def test_warm_builds_every_kernel_and_changes_nothing(real_backend, monkeypatch):
    layers = [WINDOW, RECURRENT, FULL, LATENT, CHUNKED]
    twin = Twin(layers, real_backend.device, torch.bfloat16)
    twin.step({"a": 3})
    warmed, load = set(), jitkv.build.store.load
    jitkv.build.dispatcher.forget_plans()
    monkeypatch.setattr(jitkv.build.store, "load", lambda spec: warmed.add(spec) or load(spec))
    twin.cache.warm()
    built = set(warmed)
    assert built

    jitkv.build.dispatcher.forget_plans()
    for tokens in RAGGED_STEPS:
        twin.step(tokens)
    twin.fork("a", "f")
    twin.cache.offload("a")
    twin.cache.restore("a")
    twin.cache.view(twin.step({"a": 1, "f": 1}, pad_to=4), 0, contiguous=True)
    assert warmed == built


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("layer", [FULL, LATENT], ids=["full", "latent"])
def test_warm_builds_the_kernels_for_trees_when_asked(arch, layer):
    cache, chip = PagedKVCache([layer], 64, device="meta"), target.Target("cuda", arch, 13)
    rows = torch.empty(2, 4, 32 if layer is FULL else 48, dtype=torch.bfloat16, device="meta")
    step = cache.begin_step({"a": 2}, parents={"a": [-1, -1]})
    needed = set(sources_of(lambda: cache.attend(step, 0, rows, 1.0), chip))
    assert needed <= set(sources_of(lambda: cache.warm(trees=True), chip))
    takes_any_mask = arch == "sm_90" and layer is FULL  # the prefill kernel does
    assert (needed <= set(sources_of(cache.warm, chip))) == takes_any_mask


def test_a_shared_layer_reads_its_sources_keys_and_has_none(real_backend):
    layers = [WINDOW, LATENT, SharedLayer(0), SharedLayer(1), SharedLayer(2)]
    toy = Toy(layers, real_backend.device)
    toy.feed("a", range(21), chunk=10)
    assert [pool.layers for pool in toy.cache.stats().pools] == [(0,), (1,)]
    with pytest.raises(ValueError, match=r"keys of its own, got 2 \(SharedLayer"):
        toy.cache.write(toy.step({"a": [0]}), 2, *torch.zeros(2, 1, 2, 32))


def test_a_chunked_layer_gives_back_the_pages_behind_its_chunk(real_backend):
    toy = Toy([CHUNKED], real_backend.device, max_sequences=1, max_chunk=2)
    used = []
    for token in range(20):
        toy.feed("a", [token])
        used.append(toy.cache.stats().pools[0].used_pages)
    assert used == [1, 1, 1, 1, 2, 2, 1, 1, 2, 2, 2, 2, 1, 1, 1, 1, 2, 2, 1, 1]
    assert toy.cache.stats().pools[0].pages == 3
    with pytest.raises(ValueError, match="chunk of 6 has given back"):
        toy.truncate("a", 17)
    toy.truncate("a", 18)
    toy.feed("a", range(2))
