"""Models, prompts, and transformers as the judge of what an engine made of them."""

import functools
import random

import torch
import transformers

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 8
_STORY = "The lighthouse keeper counted the ships each evening, and wrote their names in a book. "
_TEXTS = [
    "The capital of France is",
    _STORY * 3 + "On Monday",
    "one two three four one two three four one two three four one two",
    _STORY * 3 + "The lighthouse keeper",
]
_TINY = {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}


def text_prompts(model):
    """The last one begins as the second does."""
    return transformers.AutoTokenizer.from_pretrained(model)(_TEXTS)["input_ids"]


def random_prompts(lengths=(5, 45, 18), words=range(3, 256)):
    """And one more, which begins as the second does."""
    draw = random.Random(0).choices
    prompts = [draw(words, k=length) for length in lengths]
    return [*prompts, prompts[1][:-3] + draw(words, k=6)]


def save_tiny(folder, kind, **fields):
    """A random model, with weights so large that a wrong mask moves its log-probabilities."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(_TINY | fields))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 or "sink" in name:
            weight.data.normal_(0, 0.15 if weight.ndim > 1 else 2)
            weight.data.copy_(weight.bfloat16())  # in which SGLang keeps sinks
    model.save_pretrained(folder)
    return str(folder)


@functools.cache
def _judge(model):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(model, dtype=torch.float32, attn_implementation="eager")


def round_to_fp8(rows):
    return rows.to(torch.float8_e4m3fn).float()


class _RoundingCache(transformers.DynamicCache):
    def __init__(self, rounding):
        super().__init__()
        self.rounding = rounding

    def update(self, key, value, *args, **kwargs):
        return super().update(self.rounding(key), self.rounding(value), *args, **kwargs)


@torch.no_grad()
def log_probabilities(model, prompt, tokens, rounding=None):
    """[tokens, vocabulary]: what transformers expects in place of each of `tokens`."""
    cache = rounding and _RoundingCache(rounding)
    logits = _judge(model)(torch.tensor([[*prompt, *tokens]]), past_key_values=cache).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def assert_greedy(model, prompts, results, rounding=None):
    """Each result is the new tokens, and their log-probabilities or None."""
    for prompt, (tokens, reported) in zip(prompts, results, strict=True):
        assert len(tokens) >= NEW_TOKENS
        expected = log_probabilities(model, prompt, tokens, rounding)
        assert list(tokens) == expected.argmax(-1).tolist()
        if reported is not None:
            chosen = expected[range(len(tokens)), list(tokens)]
            torch.testing.assert_close(torch.tensor(reported), chosen, rtol=0, atol=1e-3)
