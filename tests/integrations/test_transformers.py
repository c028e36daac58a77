"""Whole models through `paged_cache`, against transformers' own cache and eager attention."""

import copy

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

from jitkv import OutOfPages
from jitkv.integrations.transformers import models, paged_cache
from tests.conftest import needs_gpu

from .models import MODEL_TYPES, gemma_3_1b, left_padded, small_model

LENGTHS = [19, 3, 11]

# Later releases of transformers also call it `cache`.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def generate(model, inputs, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 8, "disable_compile": True, **options}
    return model.generate(**inputs, return_dict_in_generate=True, output_logits=True, **options)


def assert_same(result, expected):
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits, atol=2e-4, rtol=0)


def check_generate(model, inputs, **options):
    expected = generate(model, inputs, **options)
    with paged_cache(model, max_tokens=512, page_size=4) as cache:
        assert_same(generate(model, inputs, past_key_values=cache, **options), expected)
    return cache


def test_every_supported_model_is_tested():
    assert sorted(MODEL_TYPES) == sorted(models.MODEL_TYPES)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_greedy_decoding_of_a_left_padded_batch(real_backend, model_type):
    model = small_model(model_type, real_backend.device)
    cache = check_generate(model, left_padded(LENGTHS, real_backend.device))
    assert [cache.paged.length(row) for row in range(3)] == [length + 7 for length in LENGTHS]


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "deepseek_v3"])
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


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "deepseek_v3"])
def test_the_decode_step_compiles_once_as_one_graph(real_backend, model_type):
    torch._dynamo.reset()
    dense_only = {"first_k_dense_replace": 2} if model_type == "deepseek_v3" else {}
    model = small_model(model_type, real_backend.device, **dense_only)
    counter = CompileCounterWithBackend("aot_eager")
    config = transformers.CompileConfig(fullgraph=True, backend=lambda *a: counter(*a), mode=None)
    config._compile_all_devices = True
    for lengths in (LENGTHS, [13] * 3):
        inputs = left_padded(lengths, real_backend.device)
        check_generate(
            model, inputs, disable_compile=False, compile_config=config, prefill_chunk_size=10
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize("through_generate", [True, False])
@torch.no_grad()
def test_a_forward_that_the_user_has_compiled(through_generate):
    """Without `generate`, the step begins inside `forward` and breaks its graph."""
    torch._dynamo.reset()
    model, inputs = small_model("llama", num_hidden_layers=1), left_padded([19, 19])
    expected = generate(model, inputs)
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=through_generate)
    with paged_cache(model, max_tokens=512) as cache:
        if through_generate:
            assert_same(generate(model, inputs, past_key_values=cache), expected)
            return
        pieces = expected.sequences[:, :-1].split([19] + [1] * 7, 1)
        logits = tuple(model(piece, past_key_values=cache).logits[:, -1] for piece in pieces)
    torch.testing.assert_close(logits, expected.logits, atol=2e-4, rtol=0)


@needs_gpu
def test_the_default_compiled_step_replays_a_cuda_graph(gpu):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    check_generate(
        small_model("qwen3", gpu.device), left_padded(LENGTHS, gpu.device), disable_compile=False
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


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


def test_a_conversation_continues_and_a_reset_starts_another():
    model, first = small_model("llama"), left_padded(LENGTHS)
    more, other = left_padded([2, 12, 5]), left_padded([4, 6])
    with paged_cache(model, max_tokens=512) as cache:
        so_far = generate(model, first, past_key_values=cache).sequences
        masks = [first["attention_mask"], torch.ones(3, 8).long(), more["attention_mask"]]
        second = {
            "input_ids": torch.cat([so_far, more["input_ids"]], 1),
            "attention_mask": torch.cat(masks, 1),
        }
        results = [
            generate(model, second, past_key_values=each) for each in (copy.deepcopy(cache), cache)
        ]
        with pytest.raises(ValueError, match=r"reset\(\) starts a new batch"):
            generate(model, other, past_key_values=cache)
        with pytest.raises(ValueError, match=r"reset\(\) starts a new batch"):
            generate(model, left_padded([4] * 3), past_key_values=cache)
        cache.reset()
        assert cache.stats().used_bytes == 0
        results.append(generate(model, other, past_key_values=cache))
    for result, inputs in zip(results, (second, second, other), strict=True):
        assert_same(result, generate(model, inputs))


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 4}], ids=["whole", "chunks"])
@pytest.mark.parametrize("new_tokens", [1, 4, 12])
def test_a_prompt_that_the_cache_has_outgrown_is_refused(options, new_tokens):
    """Without padding `generate` drops the mask, whose width would have given it away."""
    model, inputs = small_model("llama"), left_padded([9, 9])
    with paged_cache(model, 64, page_size=4) as cache:
        generate(model, inputs, past_key_values=cache, max_new_tokens=new_tokens)
        with pytest.raises(ValueError, match=r"reset\(\) starts a new batch"):
            generate(model, inputs, past_key_values=cache, **options)
        assert cache.paged.length(0) == 8 + new_tokens


def test_assisted_decoding_never_stores_the_cached_text_twice():
    model, tokens = small_model("llama"), left_padded([12])["input_ids"]
    with paged_cache(model, 64, page_size=4) as cache:
        model(tokens[:, :9], past_key_values=cache)
        with pytest.raises(ValueError, match=r"reset\(\) starts a new batch"):
            generate(
                model, {"input_ids": tokens}, past_key_values=cache, prompt_lookup_num_tokens=2
            )
        result = generate(model, {"input_ids": tokens}, past_key_values=cache)
    assert_same(result, generate(model, {"input_ids": tokens}))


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


def test_unsupported_models_are_refused():
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=8))
    split, wrapped = small_model("llama"), small_model("deepseek_v3")
    split.lm_head.to("meta")
    pruned = small_model("llama")
    del pruned.model.layers[1]
    attention = wrapped.model.layers[0].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)
    for model, message in [
        (gpt2, "one of deepseek_v3, .*got 'gpt2'"),
        (small_model("gemma3_text", use_bidirectional_attention=True), "must be causal"),
        (split, "on one device"),
        (pruned, r"2 layers, in order, got layers \[0\]"),
        (wrapped, "plain Linear"),
    ]:
        with pytest.raises(ValueError, match=message), paged_cache(model, 64):
            pass
