"""Inputs that ids do not describe: images and embeddings."""

import pytest
import torch
import transformers

from jitkv.integrations.transformers import paged_cache

from .models import (
    VOCABULARY,
    assert_same,
    build,
    check_generate,
    generate,
    small_model,
    tiny_config,
)

IMAGE = VOCABULARY - 1
MODEL_TYPES = ["llava", "qwen2_5_vl"]


def vision_model(model_type):
    """An image is four tokens."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
    if model_type == "llava":
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 1, "image_size": 8}
        config = tiny_config(model_type, vision_config=vision, image_token_index=IMAGE)
    else:
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "initializer_range": 0.2}
        config = tiny_config(model_type, vision_config=vision, image_token_id=IMAGE)
        config.text_config.rope_parameters["mrope_section"] = [2, 3, 3]
    model = build(config, auto=transformers.AutoModelForImageTextToText)
    model.generation_config.suppress_tokens = [IMAGE]
    return model


def text_inputs(model_type, ids):
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return inputs | ({} if model_type == "llava" else {"mm_token_type_ids": (ids == IMAGE).int()})


def images(model_type, count):
    if model_type == "llava":
        return {"pixel_values": torch.randn(count, 3, 8, 8)}
    grids = torch.tensor([[1, 4, 4]] * count)
    return {"pixel_values": torch.randn(16 * count, 3 * 2 * 4 * 4), "image_grid_thw": grids}


PROMPTS = torch.tensor([[5, 6, *[IMAGE] * 4, 7, 8, 9, 10], [0, 0, 0, 4, *[IMAGE] * 4, 11, 12]])


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_padded_batch_with_images(model_type):
    inputs = text_inputs(model_type, PROMPTS) | images(model_type, 2)
    check_generate(vision_model(model_type), inputs)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_other_images_under_the_same_ids_get_their_own_answer(model_type):
    model, longer = vision_model(model_type), torch.cat([PROMPTS[:1], PROMPTS[:1, -3:]], 1)
    calls = [text_inputs(model_type, ids) | images(model_type, 1) for ids in (PROMPTS[:1], longer)]
    calls += [text_inputs(model_type, torch.arange(3, 30)[None])] * 2
    expected = [generate(model, inputs, max_new_tokens=1) for inputs in calls]
    with paged_cache(model, 128, page_size=4) as cache:
        for inputs, each in zip(calls, expected, strict=True):
            assert_same(generate(model, inputs, past_key_values=cache, max_new_tokens=1), each)
    assert cache.stats().hit_tokens == 24  # of the text alone


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_chat_about_a_cached_image_goes_on_only_from_the_cached_text(model_type):
    model, image = vision_model(model_type), images(model_type, 1)
    first = text_inputs(model_type, PROMPTS[:1]) | image
    chat = torch.cat([generate(model, first).sequences, torch.tensor([[20, 21, 22]])], 1)
    expected, edited = generate(model, text_inputs(model_type, chat) | image), chat.clone()
    edited[0, 12] += 1
    with paged_cache(model, 128, page_size=4) as cache:
        generate(model, first, past_key_values=cache)
        with pytest.raises(ValueError, match="came with embeddings or images"):
            generate(model, text_inputs(model_type, edited), past_key_values=cache)
        assert_same(generate(model, text_inputs(model_type, chat), past_key_values=cache), expected)


@torch.no_grad()
def test_embeddings_are_the_whole_prompt_and_ids_may_continue_them():
    model, ids = small_model("llama"), torch.arange(3, 23)[None]
    calls = [{"inputs_embeds": torch.randn(1, length, 64)} for length in (5, 30)]
    calls += [{"input_ids": ids}]
    expected = [generate(model, inputs) for inputs in calls]
    with paged_cache(model, 128, page_size=4) as cache:
        for inputs, each in zip(calls[:2], expected, strict=False):
            assert_same(generate(model, inputs, past_key_values=cache), each)
        cache.reset()
        model(inputs_embeds=model.get_input_embeddings()(ids[:, :9]), past_key_values=cache)
        with pytest.raises(ValueError, match="came with embeddings or images"):
            generate(model, {"input_ids": ids[:, :9]}, past_key_values=cache)
        with pytest.raises(ValueError, match="inputs_embeds must be the whole prompt"):
            generate(model, calls[1], past_key_values=cache, attention_mask=torch.ones(1, 39))
        result = generate(model, calls[2], past_key_values=cache, prompt_lookup_num_tokens=2)
    assert_same(result, expected[2])
