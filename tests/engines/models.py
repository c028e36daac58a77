"""Models, prompts, and transformers as the judge of what an engine made of them."""

import functools
import random
import statistics

import torch
import transformers

from jitkv import reference
from jitkv.formats import formats_named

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
LATENT = {
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 16, "v_head_dim": 16,
    "q_lora_rank": 32, "num_key_value_heads": 4, "first_k_dense_replace": 2,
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


def stored_as(formats):
    """K's rounding and V's, in formats whose scales are computed."""

    def rounding(format, rows):
        tokens = rows[0].transpose(0, 1)
        count, heads, size = tokens.shape
        cache = torch.zeros(1, count, heads, format.row_size(size), dtype=format.dtype)
        shape, dtype = format.token_scale(size)
        scale, where = torch.zeros(1, count, heads, *shape, dtype=dtype), ("BNHD", 0, format.name)
        reference.write_quantized(
            tokens, None, cache, None, scale, None, torch.arange(count), *where
        )
        out, table, starts = torch.empty_like(tokens), torch.tensor([[0]]), torch.tensor([0, count])
        reference.gather(cache, None, table, starts, out, None, *where, key_scale=scale)
        return out.transpose(0, 1)[None]

    return [functools.partial(rounding, format) for format in formats_named("", formats)]


class _RoundingCache(transformers.DynamicCache):
    def __init__(self, rounding):
        super().__init__()
        self.round_key, self.round_value = [rounding] * 2 if callable(rounding) else rounding

    def update(self, key, value, *args, **kwargs):
        return super().update(self.round_key(key), self.round_value(value), *args, **kwargs)


@torch.no_grad()
def log_probabilities(model, prompt, tokens, rounding=None):
    """[tokens, vocabulary]: what transformers expects in place of each of `tokens`."""
    cache = rounding and _RoundingCache(rounding)
    logits = _judge(model)(torch.tensor([[*prompt, *tokens]]), past_key_values=cache).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def assert_greedy(model, prompts, results, rounding=None):
    """Each result is the new tokens, and their log-probabilities or None."""
    gaps = []
    for prompt, (tokens, reported) in zip(prompts, results, strict=True):
        assert len(tokens) >= NEW_TOKENS
        expected = log_probabilities(model, prompt, tokens, rounding)
        assert list(tokens) == expected.argmax(-1).tolist()
        if reported is not None:
            chosen = expected[range(len(tokens)), list(tokens)]
            gaps += (torch.tensor(reported) - chosen).abs().tolist()
    if gaps:
        # In a quantised cache, a value that lies between two codes may round the other way.
        assert max(gaps) < (0.05 if rounding else 1e-3) and statistics.median(gaps) < 1e-3, gaps
