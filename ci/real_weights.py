"""Checks the transformers integration on real weights, on the CPU. Downloads 270 MB.

In fp32, a left-padded batch must get the same greedy tokens as with transformers' own cache.
Quantised caches must keep their predictions on Python's language reference within bounds.
"""

import contextlib
import math
import sys
from pydoc_data.topics import topics

import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from jitkv import reference
from jitkv.integrations.transformers import paged_cache
from jitkv.integrations.transformers.models import cache_keyword

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Hi!",
    "What is the capital of France, and which river runs through it?",
    "Explain in a few sentences why a language model keeps the keys and values of earlier tokens.",
]
NEW_TOKENS = 32
TOPICS, TOKENS_PER_TOPIC = ("assignment", "objects", "naming", "import"), 512
UNSCALED_FP8 = "fp8, scale 1"
# The largest change of perplexity, and the largest KL divergence in nats.
BOUNDS = {
    "float32": (1e-4, 1e-6),
    "int8": (0.01, 0.001),
    "int8,int4": (0.01, 0.006),
    "float8_e4m3fn": (0.03, 0.01),
    UNSCALED_FP8: (0.03, 0.01),
    "float8_e5m2": (0.1, 0.04),
    "int4": (0.1, 0.04),
    "nvfp4": (0.15, 0.08),
}


def same_greedy_tokens(model, tokenizer) -> bool:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    options = {**inputs, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    expected = model.generate(**options)
    with paged_cache(model, max_tokens=512, max_sequences=len(chats)) as cache:
        tokens = model.generate(**options, **{cache_keyword(model): cache})
    for text in tokenizer.batch_decode(tokens[:, -NEW_TOKENS:], skip_special_tokens=True):
        print(f"  {text!r}")
    same = torch.equal(tokens, expected)
    lengths = inputs["attention_mask"].sum(1).tolist()
    print(f"prompts of {lengths} tokens: {'the same' if same else 'OTHER'} greedy tokens")
    return same


class UnscaledFp8(DynamicCache):
    """fp8 with a scale of 1 for the whole tensor, which is the engines' default."""

    def update(self, key, value, *args, **kwargs):
        rounded = (reference.quantize(x, torch.float8_e4m3fn).float() for x in (key, value))
        return super().update(*rounded, *args, **kwargs)


def new_cache(model, tokens, dtype):
    if dtype == UNSCALED_FP8:
        return contextlib.nullcontext(UnscaledFp8())
    return paged_cache(model, tokens.numel(), dtype, max_sequences=len(tokens))


def predictions_hold(model, tokenizer) -> bool:
    texts = [" ".join(topics[name].split()) for name in TOPICS]
    tokens = torch.tensor([tokenizer(text).input_ids[:TOKENS_PER_TOPIC] for text in texts])
    exact = model(tokens, labels=tokens)
    dense, expected = math.exp(exact.loss), exact.logits.log_softmax(-1).flatten(0, 1)
    print(f"perplexity of {tokens.numel()} tokens with transformers' cache: {dense:.4f}")
    held = True
    for dtype, (most_change, most_divergence) in BOUNDS.items():
        # A prefill reads every key and value back from the cache, its own included.
        with new_cache(model, tokens, dtype) as cache:
            output = model(tokens, labels=tokens, **{cache_keyword(model): cache})
        paged, got = math.exp(output.loss), output.logits.log_softmax(-1).flatten(0, 1)
        change, by_token = (
            paged / dense - 1,
            kl_div(got, expected, reduction="none", log_target=True).sum(-1),
        )
        divergence, error = by_token.mean(), by_token.std() / math.sqrt(len(by_token))
        held &= abs(change) <= most_change and bool(divergence <= most_divergence)
        print(
            f"  {dtype:14} {paged:.4f}  {change:+.2%} (at most {most_change:.2%})"
            f"  KL {divergence:.4f} +- {error:.4f} (at most {most_divergence})"
        )
    return held


@torch.inference_mode()
def main() -> int:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    results = [same_greedy_tokens(model, tokenizer), predictions_hold(model, tokenizer)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
