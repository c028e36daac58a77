"""A cache that is used again gives what a new one would, and runs only what it has not seen."""

import copy
import pickle
import random

import pytest
import torch
import transformers

from jitkv.integrations.transformers import paged_cache
from jitkv.integrations.transformers.models import cache_keyword

from .models import (
    LENGTHS,
    VOCABULARY,
    assert_same,
    generate,
    left_padded,
    long_rope_model,
    small_model,
    word_tokenizer,
)


def batch_of(texts):
    width = max(map(len, texts))
    mask = [[0] * (width - len(text)) + [1] * len(text) for text in texts]
    ids = [[0] * (width - len(text)) + text for text in texts]
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def random_text(length):
    return torch.randint(1, VOCABULARY, (length,)).tolist()


def columns_run(model, cache, inputs, stock, **options):
    """Checks a generation against that of a `stock` copy. Returns the columns of its prefill."""
    widths = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: widths.append(ids[0].shape[1])
    ):
        result = generate(model, inputs, past_key_values=cache, **options)
    assert_same(result, generate(stock, inputs, **options))
    return widths[0], result.sequences


def twins(model_type="llama"):
    return small_model(model_type), small_model(model_type)


def test_a_pipeline_answers_each_prompt_and_shares_their_start():
    model, tokenizer = small_model("llama"), word_tokenizer(pad_token="w0")
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    short, long = (" ".join(f"w{n}" for n in random_text(length)) for length in (9, 30))
    prompts, options = [short, long, f"{short} w5 w6"], {"max_new_tokens": 4, "do_sample": False}
    expected = pipeline(prompts, **options)
    with paged_cache(model, 128, page_size=4) as cache:
        assert pipeline(prompts, **options, **{cache_keyword(model): cache}) == expected
    assert cache.stats().hit_tokens == 8


@pytest.mark.parametrize(
    ("model_type", "runs"),
    [("llama", [22, 6, 12, 3]), ("gpt_oss", [22, 6, 12, 3]), ("qwen3_next", [22, 5, 20, 7])],
)
def test_only_what_differs_is_run(model_type, runs):
    """Pages hold 4 tokens. A recurrent state is kept only where a text ended."""
    (model, stock), text = twins(model_type), random_text(22)
    with paged_cache(model, 256, page_size=4) as cache:
        first, answer = columns_run(model, cache, batch_of([text]), stock)
        later = [answer[0].tolist() + random_text(4), text[:10] + random_text(10), text[:7]]
        found = [columns_run(model, cache, batch_of([each]), stock)[0] for each in later]
    assert [first, *found] == runs


def test_rows_resume_at_the_first_column_that_one_of_them_lacks():
    (model, stock), text = twins(), random_text(24)
    with paged_cache(model, 256, page_size=4) as cache:
        columns_run(model, cache, batch_of([text]), stock)
        texts = [text, text[:12] + random_text(6), random_text(3)]
        assert columns_run(model, cache, batch_of(texts), stock)[0] == 6


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text", "llama4_text", "qwen3_next"])
def test_any_series_of_related_prompts(model_type):
    (model, stock), rng, texts = twins(model_type), random.Random(0), [random_text(30)]
    ways = [{}, {}, {"num_beams": 2}, {"prefill_chunk_size": 16}]
    with paged_cache(model, 256, page_size=4, max_chunk=64, max_sequences=6) as cache:
        for _ in range(10):
            olds = rng.choices(texts, k=rng.randint(1, 3))
            ends = [rng.choice([40, rng.randint(0, 30)]) for _ in olds]
            rows = [
                old[:end] + random_text(rng.randint(1, 5))
                for old, end in zip(olds, ends, strict=True)
            ]
            options = {"max_new_tokens": 3, **rng.choice(ways)}
            answers = columns_run(model, cache, batch_of(rows), stock, **options)[1]
            texts = [row + new for row, new in zip(rows, answers[:, -3:].tolist(), strict=True)]
    assert cache.stats().hit_tokens


def test_the_result_of_a_beam_search_can_be_continued():
    model, stock = twins()
    with paged_cache(model, 256, page_size=4) as cache:
        for _ in range(4):
            best = columns_run(model, cache, batch_of([random_text(12)]), stock, num_beams=3)[1]
            longer = batch_of([best[0].tolist() + random_text(4)])
            assert columns_run(model, cache, longer, stock)[0] <= 12


@pytest.mark.parametrize("model_type", ["llama", "qwen3_next"])
def test_a_padded_conversation_continues_in_the_cache_and_in_its_copies(model_type):
    (model, stock), first, more = twins(model_type), left_padded(LENGTHS), left_padded([2, 12, 5])
    with paged_cache(model, max_tokens=512, page_size=4) as cache:
        so_far = generate(model, first, past_key_values=cache).sequences
        masks = [first["attention_mask"], torch.ones(3, 8).long(), more["attention_mask"]]
        second = {
            "input_ids": torch.cat([so_far, more["input_ids"]], 1),
            "attention_mask": torch.cat(masks, 1),
        }
        for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
            assert columns_run(model, each, second, stock)[0] <= 16


def test_a_wider_mask_marks_the_ids_as_new_tokens():
    (model, stock), inputs = twins(), left_padded([12])
    new = inputs | {"input_ids": inputs["input_ids"][:, 11:]}
    with paged_cache(model, 64) as cache:
        model(inputs["input_ids"][:, :10], past_key_values=cache)
        with pytest.raises(ValueError, match=r"must be \[1, 11\], got \[1, 12\]"):
            generate(model, new, past_key_values=cache)
        model(inputs["input_ids"][:, 10:11], past_key_values=cache)
        logits = generate(model, new, past_key_values=cache).logits
    torch.testing.assert_close(logits, generate(stock, inputs).logits, atol=2e-4, rtol=0)


def test_assisted_decoding_starts_on_what_forward_has_cached():
    (model, stock), inputs = twins(), batch_of([[5, 6, 7, 8, 9] * 3])
    with paged_cache(model, 64, page_size=4) as cache:
        model(inputs["input_ids"][:, :9], past_key_values=cache)
        columns_run(model, cache, inputs, stock, prompt_lookup_num_tokens=2)
    assert cache.stats().hit_tokens == 8


def test_a_generate_that_is_refused_keeps_the_batch():
    model, inputs = small_model("llama"), left_padded([9])
    with paged_cache(model, 64) as cache:
        model(**inputs, past_key_values=cache)
        with pytest.raises(ValueError, match="no_such_option"):
            generate(model, inputs, past_key_values=cache, no_such_option=1)
        assert cache.get_seq_length() == cache.paged.length(0) == 9


def test_reset_forgets_the_keys_of_old_weights():
    (model, stock), inputs = twins(), left_padded([19])
    with paged_cache(model, 64, page_size=4) as cache:
        for _ in range(2):
            generate(model, inputs, past_key_values=cache)
        for each in (model, stock):
            each.model.layers[0].self_attn.v_proj.weight.data *= 2
        cache.reset()
        assert cache.stats().used_bytes == cache.stats().cached_bytes == 0
        assert columns_run(model, cache, inputs, stock)[0] == 19


@pytest.mark.parametrize(
    "extra",
    [{"position_ids": 2 * torch.arange(16)[None]}, {"token_type_ids": torch.zeros(1, 16).long()}],
    ids=["positions", "token types"],
)
def test_keys_that_depend_on_more_than_ids_are_not_shared(extra):
    (model, stock), inputs = twins("gpt2"), left_padded([16])
    with paged_cache(model, 128, page_size=4) as cache:
        columns_run(model, cache, inputs, stock)
        assert columns_run(model, cache, inputs | extra, stock)[0] == 16
        cache.reset()
        columns_run(model, cache, inputs | extra, stock)
        assert (
            columns_run(model, cache, inputs | {k: v + 1 for k, v in extra.items()}, stock)[0] == 16
        )


def test_long_rope_shares_only_keys_of_the_same_frequencies():
    model, stock, text = long_rope_model(), long_rope_model(), random_text(26)
    with paged_cache(model, 256, page_size=4) as cache:
        prompts = [batch_of([text[:length]]) for length in (10, 22, 13, 26)]
        runs = [columns_run(model, cache, each, stock, max_new_tokens=2)[0] for each in prompts]
    assert runs == [10, 22, 5, 6]


def test_dynamic_rope_shares_nothing_past_its_length():
    rope = {
        "max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
    }
    model, stock = (small_model("llama", **copy.deepcopy(rope)) for _ in range(2))
    text = random_text(30)
    with paged_cache(model, 256, page_size=4) as cache:
        prompts = [batch_of([text[:length]]) for length in (10, 22, 30, 13)]
        runs = [columns_run(model, cache, each, stock, max_new_tokens=2)[0] for each in prompts]
    assert runs == [10, 22, 30, 5]


# Changes made through `cache.paged`


def test_a_truncated_sequence_is_not_taken_for_the_whole_row():
    (model, stock), inputs = twins(), left_padded([24])
    tokens = inputs["input_ids"]
    with paged_cache(model, 64, page_size=4) as cache:
        expected = model(tokens, past_key_values=cache).logits[:, 10:]
        cache.paged.truncate(0, 10)
        with pytest.raises(ValueError, match=r"has 24 tokens, but its sequence .* has 10"):
            model(tokens[:, 10:], past_key_values=cache)
        cache.crop(-14)
        logits = model(tokens[:, 10:], past_key_values=cache).logits
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        cache.paged.free(0)
        columns_run(model, cache, inputs, stock)


def test_swapped_sequences_are_not_published_under_the_rows_ids():
    (model, stock), inputs = twins(), left_padded([16, 16])
    with paged_cache(model, 128, page_size=4) as cache:
        model(**inputs, past_key_values=cache)
        cache.paged.reorder({0: 1, 1: 0})
        assert columns_run(model, cache, inputs, stock)[0] == 16


def test_offloading_a_row_and_using_other_sequences_change_nothing():
    (model, stock), inputs = twins(), left_padded([18])
    with paged_cache(model, 128, page_size=4) as cache:
        model(**inputs, past_key_values=cache)
        cache.paged.fork(0, "kept")
        cache.paged.offload(0)
        cache.paged.restore(0)
        assert columns_run(model, cache, inputs, stock)[0] == 2
        assert cache.paged.length("kept") == 18
