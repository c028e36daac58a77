"""Ragged steps of stock models, against each text alone without a cache."""

import pytest
import torch

from jitkv import OutOfPages, PagedKVCache
from jitkv.integrations.transformers import layers_of, paged_cache, ragged_steps

from .models import VOCABULARY, long_rope_model, small_model, snapshot


def new_cache(model, max_tokens=128):
    options = {"page_size": 4, "dtype": model.dtype, "device": model.device}
    return PagedKVCache(layers_of(model.config), max_tokens, 4, **options)


@torch.no_grad()
def alone(model, text):
    return model(torch.as_tensor(text, device=model.device)[None], use_cache=False).logits[0]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "gpt_oss", "llama4_text", "gemma4_text", "deepseek_v3", "qwen3_next", "nemotron_h"],
)
def test_decodes_chunks_and_prefills_share_a_step(real_backend, model_type):
    model = small_model(model_type, real_backend.device)
    a, b, c, d = (torch.randint(VOCABULARY, (length,)) for length in (27, 9, 20, 15))
    expected, before = [alone(model, text) for text in (a, b, c, d)], snapshot(model)
    with ragged_steps(model, cache := new_cache(model)) as run_step:
        first = run_step({"c": c[:5], "a": a[:-1].tolist(), "b": b[:-1]}, all_logits=True)
        second = run_step({"a": a[-1:], "b": b[-1:], "c": c[5:], "d": d})
    assert_close(first, torch.cat([expected[2][:5], expected[0][:-1], expected[1][:-1]]))
    assert_close(second, torch.stack([logits[-1] for logits in expected]))
    assert cache.stats().steps == 2 and snapshot(model) == before


def test_a_tree_of_drafts_on_the_cache_of_paged_cache():
    model, text = small_model("llama"), list(range(3, 20))
    expected = [alone(model, text + path)[-1] for path in ([7], [7, 8], [7, 9], [7, 9, 4])]
    with paged_cache(model, 64) as cache, ragged_steps(model, cache.paged) as run_step:
        run_step({"a": text})
        logits = run_step({"a": [7, 8, 9]}, parents={"a": [-1, 0, 0]}, all_logits=True)
        cache.paged.accept("a", [0, 2])
        assert_close(torch.cat([logits, run_step({"a": [4]})]), torch.stack(expected))


def test_a_step_that_is_refused_or_fails_changes_no_sequence():
    model, text = small_model("llama"), list(range(3, 20))
    expected = alone(model, text)[-1:]
    with ragged_steps(model, cache := new_cache(model, 32)) as run_step:
        run_step({"a": text[:9]})
        for tokens, error, message in [
            ({}, ValueError, "at least one sequence"),
            ({"a": [1], "b": []}, ValueError, "token count of 'b'"),
            ({"a": [VOCABULARY]}, ValueError, "from 0 to 127, got 128"),
            ({"a": [1.5]}, ValueError, "64-bit integers"),
            ({"a": text, "b": text, "c": text}, OutOfPages, "more pages"),
        ]:
            with pytest.raises(error, match=message):
                run_step(tokens)
        with (
            model.model.layers[0].register_forward_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            run_step({"a": [1, 2], "b": [3]})
        assert cache.sequences == ("a",)
        assert_close(run_step({"a": text[9:]}), expected)
    with pytest.raises(ValueError, match="only inside its `with` block"):
        run_step({"a": [1]})


def test_a_failed_step_frees_sequences_whose_recurrent_state_has_moved():
    model = small_model("qwen3_next")
    with ragged_steps(model, cache := new_cache(model)) as run_step:
        run_step({"a": [1, 2], "b": [3]})
        with (
            model.model.layers[0].register_forward_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            run_step({"a": [4]})
    assert cache.sequences == ("b",)


@pytest.mark.parametrize(
    ("make_model", "make_cache", "message"),
    [
        (long_rope_model, new_cache, "would pass 16 tokens"),
        (lambda: small_model("opt"), new_cache, "uses the cache's length"),
        (lambda: small_model("llama").model, new_cache, "return logits"),
        (lambda: small_model("llama"), lambda _: new_cache(small_model("gpt2")), "layers_of"),
    ],
    ids=["LongRoPE", "length", "no head", "other cache"],
)
def test_what_cannot_run_ragged_is_refused(make_model, make_cache, message):
    cache = make_cache(model := make_model())
    with pytest.raises(ValueError, match=message), ragged_steps(model, cache) as run_step:
        run_step({"a": [1, 2], "b": list(range(17))})
    assert not cache.sequences
