"""What the integration cannot do as transformers would is refused by name, and harms nothing."""

import copy

import pytest
import torch
from transformers import masking_utils

from jitkv.integrations.transformers import paged_cache

from .models import LENGTHS, assert_same, generate, left_padded, small_model, snapshot


def altered(model_type, change):
    def make():
        model = small_model(model_type)
        change(model)
        return model

    return make


def wrap_up_projection(model):
    attention = model.model.layers[0].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)


def scale_expansion(model):
    attention = model.model.layers[0].self_attn

    class Scaling(type(attention)):
        def expand_kv(self, latent, rotary):
            return super().expand_kv(2 * latent, rotary)

    attention.__class__ = Scaling


def widen_window(model):
    model.model.layers[0].self_attn.sliding_window = 13


REFUSED = {
    "attention code of its own": lambda: small_model("bloom"),
    r"works on them itself \(repeat\)": lambda: small_model("jetmoe"),
    "state of layer 1 of minimax": lambda: small_model("minimax"),
    "got cross-attention": lambda: small_model("gpt2", add_cross_attention=True),
    "got bidirectional$": lambda: small_model("gemma3_text", use_bidirectional_attention=True),
    "got bidirectional_mask_function": lambda: small_model("bert", is_decoder=False),
    "got alibi": lambda: small_model("falcon", alibi=True),
    "must have no bias": lambda: small_model("lfm2", conv_bias=True),
    "on one device": altered("llama", lambda model: model.lm_head.to("meta")),
    "layer 1 did not use it": altered("llama", lambda model: model.model.layers.pop(1)),
    "layer 1 in place of layer 0": altered("llama", lambda model: model.model.layers.pop(0)),
    "plain Linear": altered("deepseek_v3", wrap_up_projection),
    "expand_kv must only": altered("deepseek_v3", scale_expansion),
    "got sliding_window=13": altered("qwen3", widen_window),
    "argument dropout": lambda: small_model("llama", attention_dropout=0.1).train(),
    "but it got a causal mask$": lambda: small_model("moshi"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_models_that_jitkv_does_not_understand(message):
    model = REFUSED[message]()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message), paged_cache(model, 64) as cache:
        model(**left_padded([9]), past_key_values=cache)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "argument",
    [
        {"position_bias": torch.ones(1)},
        {"cu_seq_lens_q": torch.tensor([0, 4, 9])},
        {"output_attentions": True},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_arguments_that_attention_would_drop(argument):
    model = small_model("llama")
    with paged_cache(model, 64) as cache:
        with pytest.raises(ValueError, match=f"argument {next(iter(argument))}"):
            model(**left_padded([9]), past_key_values=cache, **argument)
        assert cache.get_seq_length() == 0


def test_a_mask_function_of_the_users_own():
    def even_keys(row, head, query, key):
        return key % 2 == 0

    model = small_model("llama")
    with paged_cache(model, 64) as cache, pytest.raises(ValueError, match=r"got .*even_keys"):
        masking_utils.create_causal_mask(
            model.config, torch.zeros(1, 4, 64), None, cache, and_mask_function=even_keys
        )


@pytest.mark.parametrize("setting", [{"assistant_early_exit": 1}, {"guidance_scale": 2.0}])
@pytest.mark.parametrize("is_default", [False, True])
def test_ways_to_generate_that_need_a_second_cache(setting, is_default):
    model, inputs = small_model("llama"), left_padded([9])
    expected, before = generate(model, inputs), snapshot(model)
    model.generation_config.update(**setting if is_default else {})
    with paged_cache(model, 64) as cache, pytest.raises(ValueError, match=next(iter(setting))):
        generate(model, inputs, past_key_values=cache, **{} if is_default else setting)
    model.generation_config.update(**dict.fromkeys(setting))
    assert snapshot(model) == before
    assert_same(generate(model, inputs), expected)


@pytest.mark.parametrize("model_type", ["mistral", "llama4_text"])
@torch.no_grad()
def test_padding_between_tokens_is_refused_once_a_window_or_chunk_would_count_it(model_type):
    model, tokens = small_model(model_type), left_padded([13])["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, 4] = 0
    expected = model(tokens[:, :12], mask[:, :12]).logits[:, -1]
    with paged_cache(model, 64) as cache:
        logits = model(tokens[:, :12], mask[:, :12], past_key_values=cache).logits[:, -1]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        with pytest.raises(ValueError, match=r"padding between its tokens.* of 12"):
            model(tokens[:, 12:], mask, past_key_values=cache)


def test_a_copy_of_the_model_would_run_the_original():
    model = small_model("llama")
    with paged_cache(model, 64), pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)


def test_no_mask_would_show_cached_padding():
    model, inputs = small_model("llama"), left_padded([9, 5])
    with paged_cache(model, 64) as cache:
        model(**inputs, past_key_values=cache)
        with pytest.raises(ValueError, match="must stay as it was, got none"):
            model(inputs["input_ids"][:, -1:], past_key_values=cache)


def test_recurrent_layers_cannot_go_back():
    model, inputs = small_model("qwen3_next"), left_padded([9])
    expected = generate(model, inputs)
    with paged_cache(model, 64) as cache:
        with pytest.raises(ValueError, match="assisted"):
            generate(model, inputs, past_key_values=cache, prompt_lookup_num_tokens=2)
        model(inputs["input_ids"][:, :5], past_key_values=cache)
        with pytest.raises(ValueError, match="recurrent layers hold the state"):
            cache.crop(-1)
        with (
            model.model.layers[0].register_forward_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            model(inputs["input_ids"][:, 5:], past_key_values=cache)
        with pytest.raises(
            ValueError, match=r"has 5 tokens, but its sequence in cache.paged has 0"
        ):
            model(inputs["input_ids"][:, 5:], past_key_values=cache)
        assert_same(generate(model, inputs, past_key_values=cache), expected)


def test_generating_with_use_cache_off_is_refused():
    model = small_model("llama", use_cache=False)
    with paged_cache(model, 64) as cache, pytest.raises(ValueError, match="use_cache=True"):
        generate(model, left_padded([9]), past_key_values=cache)


@pytest.mark.parametrize(
    ("lengths", "row", "column"), [([9, 9], 0, 4), ([9, 5], 0, 4), ([9, 5], 1, 3)]
)
def test_the_mask_of_cached_columns_cannot_change(lengths, row, column):
    model, inputs = small_model("llama"), left_padded(lengths)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    mask[row, column] ^= 1
    with paged_cache(model, 64, page_size=4) as cache:
        model(**inputs, past_key_values=cache)
        with pytest.raises(ValueError, match="9 cached columns must stay"):
            model(inputs["input_ids"][:, -1:], attention_mask=mask, past_key_values=cache)


def test_the_cache_of_a_deeper_model_is_refused():
    draft, target = small_model("llama", num_hidden_layers=1), small_model("llama")
    with (
        paged_cache(draft, 64),
        paged_cache(target, 64) as cache,
        pytest.raises(ValueError, match="model's 1 layers, got 2"),
    ):
        draft(**left_padded([9]), past_key_values=cache)


def test_leaving_the_block_restores_the_model():
    model, inputs = small_model("deepseek_v3"), left_padded(LENGTHS)
    expected = generate(model, inputs)
    attributes = [set(vars(module)) for module in model.modules()]
    with (
        pytest.raises(ValueError, match="must be given the cache"),
        paged_cache(model, 64) as cache,
    ):
        generate(model, inputs)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.config._attn_implementation == "eager"
    assert_same(generate(model, inputs), expected)
    with pytest.raises(ValueError, match="only inside its `with` block"):
        generate(model, inputs, past_key_values=cache)


def test_leaving_the_block_rolls_a_failed_pass_back():
    model, inputs = small_model("llama"), left_padded([9])
    with (
        pytest.raises(ZeroDivisionError),
        paged_cache(model, 64, page_size=4) as cache,
        model.model.layers[0].register_forward_hook(lambda *_: 1 / 0),
    ):
        model(**inputs, past_key_values=cache)
    assert cache.stats().used_bytes == 0
    with pytest.raises(ValueError, match="only inside its `with` block"):
        model(**inputs, past_key_values=cache)


def test_masks_that_are_not_causal_are_refused():
    model, inputs = small_model("gemma3"), left_padded([6])
    with paged_cache(model, 64) as cache:
        with pytest.raises(ValueError, match="must be causal"):
            model(
                **inputs, token_type_ids=torch.tensor([[0, 1, 1, 0, 0, 0]]), past_key_values=cache
            )
        with pytest.raises(ValueError, match="2-D attention mask"):
            model(inputs["input_ids"], attention_mask=torch.ones(1, 1, 6, 6), past_key_values=cache)
        model(**inputs, token_type_ids=torch.zeros(1, 6).long(), past_key_values=cache)
