"""Prefix caching. `Toy` compares every output with a cold run's."""

import numpy as np
import pytest
import torch

from jitkv import AttentionLayer, LatentLayer, OutOfPages, SharedLayer

from .test_steps import CHUNKED, FULL, LATENT, RECURRENT, SINKS, WINDOW
from .toy import Toy


def text(seed, length):
    return [1000 * seed + n for n in range(length)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_hit_serves_every_kind_of_layer_together(real_backend, dtype):
    layers = [FULL, WINDOW, SINKS, CHUNKED, LATENT, SharedLayer(1), RECURRENT]
    toy = Toy(layers, real_backend.device, dtype)
    assert toy.serve(text(1, 32)) == 0
    assert toy.serve(text(1, 32) + text(2, 9)) == 32
    stats = toy.cache.stats()
    assert (stats.hits, stats.misses, stats.hit_tokens, stats.missed_tokens) == (1, 1, 32, 41)
    assert (stats.sequences, stats.used_bytes, toy.cache.sequences) == (0, 0, ())


def test_a_hit_on_deepseek_rows(real_backend):
    toy = Toy([LatentLayer(query_heads=4)], real_backend.device, "fp8_ds_mla", max_tokens=32)
    assert [toy.serve(text(1, n)) for n in (9, 13)] == [0, 8]


def test_a_prompt_that_is_all_cached_leaves_a_token_to_run():
    toy = Toy([FULL, WINDOW])
    assert [toy.serve(text(1, n)) for n in (32, 32, 33, 1)] == [0, 28, 32, 0]


def test_different_salts_share_nothing():
    toy = Toy([FULL])
    salts = ["x", ("x",), None, -1, -2]  # the last two have the same hash
    assert [toy.serve(text(1, 32), salt) for salt in salts] == [0] * 5
    assert [toy.serve(text(1, 32), salt) for salt in salts] == [28] * 5


def test_a_sequence_that_never_matched_has_no_salt_and_a_fork_has_its_sources():
    toy = Toy([FULL])
    toy.feed("plain", text(1, 8), publish=True)
    toy.match("salted", text(2, 8), "x")
    toy.fork("salted", "fork")
    toy.feed("fork", text(2, 8), publish=True)
    hits = [toy.serve(text(n, 9), salt) for n in (1, 2) for salt in (None, "x")]
    assert hits == [8, 0, 0, 8]


@pytest.mark.parametrize("bit", [32, 62, 63])
def test_ids_that_differ_only_in_a_high_bit_end_the_hit(bit):
    toy, other = Toy([FULL]), text(1, 32)
    other[13] += 1 << bit
    assert [toy.serve(tokens) for tokens in (text(1, 32), other, other)] == [0, 12, 28]


@pytest.mark.parametrize(
    "convert", [tuple, torch.tensor, lambda x: torch.tensor(x).int(), lambda x: np.array(x, "u8")]
)
def test_ids_may_be_a_list_or_a_tensor(convert):
    toy = Toy([FULL])
    toy.serve(text(1, 9))
    assert toy.match("a", convert(text(1, 12))) == 8


def test_the_tree_keeps_ids_of_its_own():
    toy, ids = Toy([FULL]), torch.tensor(text(1, 8))
    toy.feed("a", text(1, 8))
    toy.cache.publish("a", ids)
    ids += 1
    assert (toy.serve([*ids.tolist(), 0]), toy.serve(text(1, 9))) == (0, 8)


@pytest.mark.parametrize("layers_written", [0, 1])
@pytest.mark.parametrize("then", ["nothing", "another step", "more tokens", "fork", "swap"])
def test_a_step_that_was_given_up_is_never_published_or_exported(layers_written, then):
    toy = Toy([FULL, FULL])
    cache, name = toy.cache, "a"
    toy.feed("a", text(1, 8))
    step = cache.begin_step({"a": 8})
    for layer in range(layers_written):
        cache.write(step, layer, *torch.zeros(2, 8, 2, 32))
    if then == "another step":
        toy.feed("b", [1])
    elif then == "more tokens":
        step = cache.begin_step({"a": 1})
        for layer in range(2):
            cache.write(step, layer, *torch.zeros(2, 1, 2, 32))
    elif then == "fork":
        toy.fork("a", name := "b")
    elif then == "swap":
        cache.offload("a")
        cache.restore("a")
    for call in (lambda: cache.publish(name, text(1, 16)), lambda: cache.export(name)):
        with pytest.raises(ValueError, match="past its first 8 tokens"):
            call()
    assert toy.match("early", text(1, 17)) == 0
    toy.truncate(name, 8)
    toy.feed(name, text(1, 16)[8:], publish=True)
    assert toy.serve(text(1, 17)) == 16


def test_a_fork_made_before_the_forward_pass_is_written_by_it():
    toy = Toy([FULL])
    step = toy.cache.begin_step({"a": 8})
    toy.cache.fork("a", "b")
    toy.run(step, {"a": text(1, 8)})
    toy.cache.publish("b", text(1, 8))
    assert toy.serve(text(1, 9)) == 8


def test_only_a_step_that_a_graph_may_have_replayed_is_taken_on_trust(monkeypatch):
    toy = Toy([FULL])
    toy.step({}, pad_to=4)
    step = toy.cache.begin_step({}, pad_to=8)
    with monkeypatch.context() as patch:
        patch.setattr(toy.cache._stepper, "capturing", lambda: True)
        toy.run(step, {})
    toy.cache.begin_step({"a": 4}, pad_to=8)
    toy.cache.publish("a", text(1, 4))
    toy.cache.begin_step({"b": 4}, pad_to=4)
    with pytest.raises(ValueError, match="not every layer"):
        toy.cache.publish("b", text(2, 4))


def test_a_recurrent_layer_limits_the_hit_in_every_layer():
    toy = Toy([FULL, RECURRENT])
    toy.feed("a", text(1, 32), publish=True)
    toy.feed("a", text(1, 70)[32:], publish=True)
    assert toy.serve([*text(1, 64), 0]) == 32


def test_a_window_limits_the_hit_in_every_layer():
    toy = Toy([FULL, WINDOW])
    toy.serve(text(1, 32))
    toy.feed("far", text(1, 100), chunk=20)
    # A loaded sequence has all 100 tokens in the full layer, and only the last few in the other.
    toy.cache.load("a", toy.cache.export("far"))
    toy.cache.publish("a", text(1, 100))
    assert toy.serve([*text(1, 64), 0]) == 32


@pytest.mark.parametrize("layers", [[RECURRENT], [FULL, RECURRENT, WINDOW]])
def test_a_recurrent_model_resumes_a_chat_inside_a_page(layers):
    toy = Toy(layers)
    toy.feed("a", text(1, 23), publish=True)
    toy.feed("a", [5])  # in the page that the checkpoint needs
    assert [toy.serve(text(1, 23) + [n] * 6) for n in (6, 7)] == [23, 23]
    assert toy.serve(text(1, 22) + [0] * 6) == 0
    assert toy.cache.stats().checkpoint_bytes == 6 * (15 + 7) * 4


@pytest.mark.parametrize("layer", [WINDOW, SINKS, CHUNKED], ids=["window", "sinks", "chunk"])
def test_a_windowed_model_hits_a_system_prompt_and_the_next_turn(layer):
    """The first request publishes only at its end, long after the window has moved on."""
    toy, system = Toy([FULL, layer]), text(1, 21)
    chat = system + text(2, 50)
    toy.feed("a", chat[:50], chunk=8)
    toy.feed("a", chat[50:], chunk=1)
    toy.publish("a")
    toy.free("a")
    assert toy.serve(system + text(3, 9)) == 20
    assert toy.serve(chat + text(4, 9)) == 68


def test_long_prompts_do_not_flush_a_small_window_pool():
    toy = Toy([FULL, WINDOW], max_tokens=2048, max_sequences=4, max_chunk=8)
    assert toy.cache.stats().pools[1].pages * 4 < 100
    chats = [text(0, 21) + text(n, 200) for n in (1, 2, 3, 4)]
    # The second request shows where prompts part ways.
    assert [toy.serve(chat, chunk=8) for chat in chats[:3]] == [0, 0, 20]
    assert toy.serve([*chats[2], 0], chunk=8) == 220
    assert toy.serve(chats[3], chunk=8) == 20


def test_a_hit_can_be_rolled_back_as_far_as_any_sequence():
    toy = Toy([WINDOW], max_rollback=6)
    toy.serve(text(1, 40))
    assert toy.match("a", text(1, 41)) == 40
    toy.feed("a", [0])
    toy.truncate("a", 34)
    toy.feed("a", [1])


@pytest.mark.parametrize("layers", [[FULL], [FULL, WINDOW]])
def test_prefixes_give_way_least_recently_used_and_leaves_first(layers):
    toy = Toy(layers, max_tokens=48, max_sequences=1)
    for seed in (1, 2, 3):
        toy.serve(text(seed, 16), chunk=4)
    assert toy.cache.stats().cached_bytes == sum(x.bytes for x in toy.cache.stats().pools)
    assert toy.match("used again", text(1, 17)) == 16
    toy.free("used again")
    toy.feed("new", text(4, 24))
    toy.free("new")
    assert toy.cache.stats().evictions == 6 * len(layers)
    hits = []
    for seed in (1, 2, 3):
        hits.append(toy.match("probe", text(seed, 17)))
        toy.free("probe")
    assert hits == [16, 0, 8]


def test_a_prefix_that_two_sequences_computed_at_once_gives_way_after_both_ends():
    toy = Toy([FULL], max_tokens=24, max_sequences=2)
    toy.step({"a": text(1, 8), "b": text(1, 16)})
    for name in "ab":
        toy.publish(name)
    for name in "ab":
        toy.free(name)
    toy.feed("new", text(2, 16))  # three free pages, and the last one of "b"
    assert toy.match("probe", text(1, 17)) == 12


def test_freeing_a_sequence_in_mid_prefill_leaves_the_one_that_shares_its_prefix():
    toy = Toy([FULL, WINDOW], max_tokens=64)
    toy.match("a", text(1, 40))
    toy.feed("a", text(1, 20), publish=True)
    assert toy.match("b", text(1, 30)) == 20
    toy.cache.begin_step({"a": 10})
    toy.free("a")
    toy.feed("filler", text(2, 32))
    toy.feed("b", text(1, 30)[20:])


@pytest.mark.parametrize(("max_tokens", "hit"), [(64, 16), (16, 12)], ids=["copied", "no room"])
def test_a_write_into_a_published_page_never_reaches_the_prefix(max_tokens, hit):
    toy = Toy([FULL], max_tokens=max_tokens, max_sequences=1, max_length=20)
    toy.feed("a", text(1, 16), publish=True)
    toy.truncate("a", 14)
    toy.feed("a", [7])
    toy.free("a")
    assert toy.match("b", text(1, 17)) == hit
    toy.feed("b", [0])


def test_a_page_that_one_fork_has_left_behind_and_another_rewrites_is_not_published():
    toy = Toy([WINDOW])
    toy.feed("a", text(1, 24))
    toy.fork("a", "b")
    toy.truncate("b", 6)
    toy.step({"a": [0], "b": [9, 9]})
    toy.publish("a")
    assert toy.serve(text(1, 9)) == 4


def test_after_new_weights_nothing_old_is_matched_or_published():
    toy = Toy([FULL, WINDOW, RECURRENT], host_bytes=1 << 20)
    toy.serve(text(1, 16))
    toy.feed("running", text(2, 16), publish=True)
    toy.new_weights()
    assert toy.cache.stats().cached_bytes == 0
    toy.fork("running", "fork")
    for name in ("running", "fork"):
        toy.feed(name, [0] * 4, publish=True)
    assert [toy.serve(text(n, 17)) for n in (1, 2)] == [0, 0]
    assert toy.serve(text(1, 18)) == 17


def test_the_tree_does_not_outgrow_what_is_cached():
    toy = Toy([AttentionLayer(1, 2, query_heads=1)], max_tokens=64, max_sequences=1)
    for seed in range(300):
        toy.serve(text(0, 4) + text(seed, 12), salt=seed // 3)
    assert len(toy.cache._prefixes.tree.branches) < 16


def test_a_match_ends_a_step_whose_pages_it_may_take():
    toy = Toy([FULL])
    step = toy.cache.begin_step({"a": 4, "b": 4})
    toy.cache.match("c", [1])
    toy.cache.view(step, 0)
    toy.cache.free("a")
    toy.cache.match("d", [1])
    with pytest.raises(ValueError, match="has ended"):
        toy.cache.view(step, 0)


REFUSALS = [
    (lambda c: c.match("a", [1]), ValueError, "'a' already"),
    (lambda c: c.match("away", [1]), ValueError, "'away' already"),
    (lambda c: c.match("new", []), ValueError, "at least one token"),
    (lambda c: c.match("new", range(10**12)), ValueError, r"max_length\) must be at most 256"),
    (lambda c: c.match("new", [1.0]), ValueError, "64-bit integers"),
    (lambda c: c.match("new", [2**64]), ValueError, "64-bit integers"),
    (lambda c: c.match("new", "text"), ValueError, "got str"),
    (lambda c: c.match("new", 5), ValueError, "got int"),
    (lambda c: c.match("new", torch.ones(4)), ValueError, r"got torch.float32 of shape \[4\]"),
    (lambda c: c.match("new", torch.ones(1, 4).long()), ValueError, r"of shape \[1, 4\]"),
    (lambda c: c.match("new", [1], salt=[]), ValueError, "salt must be hashable"),
    (lambda c: c.match("new", text(1, 9)), OutOfPages, "max_sequences is 1"),
    (lambda c: c.publish("new", [1]), ValueError, "no sequence 'new'"),
    (lambda c: c.publish("away", [1]), ValueError, "'away' is offloaded"),
    (lambda c: c.publish("a", [None] * 8), ValueError, "64-bit integers"),
    (lambda c: c.publish("a", text(2, 8)), ValueError, "must be the tokens of sequence 'a'"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_refusal_changes_nothing(call, error, message):
    toy = Toy([FULL, RECURRENT], max_sequences=1)
    toy.feed("away", [1])
    toy.cache.offload("away")
    toy.feed("a", text(1, 8), publish=True)
    before = toy.cache.stats()
    with pytest.raises(error, match=message):
        call(toy.cache)
    assert (toy.cache.stats(), toy.cache.sequences) == (before, ("a", "away"))
