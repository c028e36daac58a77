"""Whole models through `paged_cache`, against transformers' own cache and eager attention."""

import pytest
import torch

from jitkv import AttentionLayer, OutOfPages, RecurrentLayer, SharedLayer
from jitkv.integrations.transformers import layers_of, paged_cache

from .models import (
    LENGTHS,
    check_generate,
    gemma_3_1b,
    generate,
    left_padded,
    long_rope_model,
    small_model,
    tiny_config,
)

MODEL_TYPES = [
    "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3", "deepseek_v3",
    "mixtral", "qwen3_moe", "phi3", "glm4", "glm4_moe", "olmo2", "granite", "smollm3", "gpt2",
    "gpt_oss", "llama4_text", "gemma3n_text", "gemma4_text", "qwen3_next", "qwen3_5_text",
    "olmo_hybrid", "bamba", "lfm2",
]  # fmt: skip


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_greedy_decoding_of_a_left_padded_batch(real_backend, model_type):
    model = small_model(model_type, real_backend.device)
    cache = check_generate(model, left_padded(LENGTHS, real_backend.device))
    assert [cache.paged.length(row) for row in range(3)] == [length + 7 for length in LENGTHS]
    assert list(cache.paged.layers) == layers_of(model.config)


def test_layers_of_describes_each_kind_of_layer():
    sliding, full = AttentionLayer(2, 16, 12, query_heads=4), AttentionLayer(2, 16, query_heads=4)
    wide, chunked = (
        AttentionLayer(2, size, query_heads=4, chunk=n) for size, n in [(32, None), (16, 12)]
    )
    shared = [SharedLayer(0, 4), SharedLayer(1, 4)]
    assert layers_of(tiny_config("gemma4_text")) == [sliding, wide, *shared]
    assert layers_of(tiny_config("llama4_text")) == [chunked, full]
    assert layers_of(tiny_config("qwen3_next")) == [RecurrentLayer([(80, 4), (4, 8, 12)]), full]
    assert layers_of(tiny_config("llama", sliding_window=5)) == [full, full]  # it reads no window


@pytest.mark.parametrize("length", [14, 20], ids=["grows past it", "starts past it"])
def test_long_rope_runs_the_text_again_at_its_original_length(length):
    """The reference has no cache, since transformers 5.17 loses the text at that step."""
    model, inputs = long_rope_model(), left_padded([length, 9])
    tokens, mask, expected = inputs["input_ids"], inputs["attention_mask"], []
    for _ in range(8):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        expected.append(model(tokens, mask, positions, use_cache=False).logits[:, -1].detach())
        tokens = torch.cat([tokens, expected[-1].argmax(-1, keepdim=True)], 1)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    with paged_cache(model, 128, page_size=4) as cache:
        logits = generate(model, inputs, past_key_values=cache).logits
    torch.testing.assert_close(logits, tuple(expected), atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_next"])
@torch.no_grad()
def test_right_padding_and_padding_between_tokens(model_type):
    model, tokens = small_model(model_type), left_padded([14, 14])["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, 3:6] = mask[1, 11:] = 0
    expected = model(tokens, mask).logits
    with paged_cache(model, 64) as cache:
        first = model(tokens[:, :9], mask[:, :9], past_key_values=cache).logits
        logits = torch.cat([first, model(tokens[:, 9:], mask, past_key_values=cache).logits], 1)
    torch.testing.assert_close(logits[mask.bool()], expected[mask.bool()], atol=2e-4, rtol=0)


@torch.no_grad()
def test_the_inner_model_and_a_wrapped_one_take_the_cache():
    model, inputs = small_model("gemma2"), left_padded(LENGTHS)
    expected = model.model(**inputs).last_hidden_state[:, -1]
    with paged_cache(torch.nn.Sequential(model), 64) as cache:
        hidden = model.model(**inputs, past_key_values=cache).last_hidden_state[:, -1]
    torch.testing.assert_close(hidden, expected, atol=2e-4, rtol=0)
    assert cache.stats().steps == 1  # for two kinds of mask


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text", "deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}, {"prefill_chunk_size": 9}],
    ids=["sampling", "beams", "chunks"],
)
def test_ways_to_generate(real_backend, model_type, options):
    model = small_model(model_type, real_backend.device)
    check_generate(model, left_padded(LENGTHS, real_backend.device), **options)


def test_speculative_decoding_takes_rejected_tokens_back():
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8, 9] * 4])}
    model, assistant = small_model("gemma3_text"), small_model("llama")
    assistant.generation_config.assistant_confidence_threshold = 0
    check_generate(model, inputs, assistant_model=assistant, max_new_tokens=6)


def test_deepseek_stores_latents():
    cache = check_generate(small_model("deepseek_v3"), left_padded([9]))
    assert cache.stats().used_bytes == 16 * 2 * (32 + 16) * 4


@torch.no_grad()
def logits_of_661_and_32(model, cache, tokens):
    """The logits of the prompt's last token, and of each token decoded."""
    pieces = tokens.split([661] + [1] * 32, 1)
    steps = [model(piece, past_key_values=cache, logits_to_keep=1).logits for piece in pieces]
    return torch.cat(steps, 1)


def variable_window_case(device, windows):
    model = gemma_3_1b(windows[0], device, shrunk=device.type == "cpu")
    tokens = torch.randint(3, model.config.vocab_size, (1, 693), device=device)
    with torch.no_grad():  # no cache at all; 693 tokens fit a window of 1024
        return model, tokens, model(tokens, use_cache=False, logits_to_keep=33).logits


@pytest.mark.parametrize(("windows", "tables"), [([512] * 5 + [1024], 2), ([1024], 1)])
def test_gemma_3_1b_with_variable_windows(real_backend, windows, tables):
    model, tokens, expected = variable_window_case(real_backend.device, windows)
    with paged_cache(model, max_tokens=1024, windows=windows) as cache:
        logits = logits_of_661_and_32(model, cache, tokens)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    assert (cache.stats().steps, cache.stats().tables_prepared) == (33, 33 * tables)


def test_a_layer_that_reads_through_another_groups_table_fails_that_check(monkeypatch):
    windows = [512] * 5 + [1024]
    model, tokens, expected = variable_window_case(torch.device("cpu"), windows)

    def run_with_tables_swapped_in(wrong_layer):
        with paged_cache(model, max_tokens=1024, windows=windows) as cache:
            attend, allocator = cache.paged.attend, cache.paged._sequences.tables[0].allocator
            allocator.release(allocator.allocate(1))  # or both tables would get the same numbers

            def swapping(step, layer, *args):
                tables = step._tables
                step._tables = tables[::-1] if layer == wrong_layer else tables
                out = attend(step, layer, *args)
                step._tables = tables
                return out

            monkeypatch.setattr(cache.paged, "attend", swapping)
            return logits_of_661_and_32(model, cache, tokens)

    assert (run_with_tables_swapped_in(0) - expected).abs().max() > 2e-3
    with pytest.raises(IndexError):  # the window has given back pages that this layer needs
        run_with_tables_swapped_in(5)


@torch.no_grad()
def test_rows_can_be_cropped_repeated_and_selected():
    model, inputs = small_model("llama"), left_padded(LENGTHS)
    tail = {
        "input_ids": inputs["input_ids"][[2, 1, 1], 14:],
        "attention_mask": inputs["attention_mask"][[2, 1, 1]],
    }
    expected = model(**inputs).logits[[2, 1, 1], -3:]
    with paged_cache(model, max_tokens=512) as cache:
        model(**inputs, past_key_values=cache)
        cache.crop(-5)
        assert [cache.paged.length(row) for row in range(3)] == [14, 0, 6]
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([5, 2, 3]))
        logits = model(**tail, past_key_values=cache).logits[:, -3:]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


def test_a_forward_pass_that_fails_leaves_the_cache_usable():
    model, tokens = small_model("llama"), left_padded([12])["input_ids"]
    expected = model(tokens).logits[:, 9:]
    with paged_cache(model, max_tokens=16, max_sequences=1, max_length=64) as cache:
        model(tokens[:, :9], past_key_values=cache)
        with pytest.raises(OutOfPages):
            model(tokens.repeat(1, 2), past_key_values=cache)
        with (
            model.model.layers[0].register_forward_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            model(tokens[:, :5], past_key_values=cache)
        logits = model(tokens[:, 9:], past_key_values=cache).logits
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_next"])
@torch.inference_mode()
def test_a_bf16_model_is_as_close_to_fp32_as_with_its_own_cache(model_type):
    model, tokens = small_model(model_type, initializer_range=0.05), left_padded([20])["input_ids"]
    exact, pieces = model(tokens).logits, tokens.split([17, 1, 1, 1], 1)
    stock = model.bfloat16()(tokens).logits
    with paged_cache(model, 64) as cache:
        logits = torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], 1)
    assert (logits - exact).abs().median() < 2 * (stock - exact).abs().median()
