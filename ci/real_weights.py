"""Checks the transformers integration on real weights, on the CPU. Downloads 270 MB.

In fp32, a left-padded batch must get the same greedy tokens as with transformers' own cache.
8-bit caches must keep the perplexity, measured on Python's language reference, within a bound.
"""

import math
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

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
LARGEST_CHANGE = {"float32": 1e-4, "float8_e4m3fn": 0.03, "int8": 0.01, "float8_e5m2": 0.1}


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


def perplexities_hold(model, tokenizer) -> bool:
    texts = [" ".join(topics[name].split()) for name in TOPICS]
    tokens = torch.tensor([tokenizer(text).input_ids[:TOKENS_PER_TOPIC] for text in texts])
    dense = math.exp(model(tokens, labels=tokens).loss)
    print(f"perplexity of {tokens.numel()} tokens with transformers' cache: {dense:.4f}")
    held = True
    for dtype, bound in LARGEST_CHANGE.items():
        # A prefill reads every key and value back from the cache, its own included.
        with paged_cache(model, tokens.numel(), dtype, max_sequences=len(tokens)) as cache:
            paged = math.exp(model(tokens, labels=tokens, **{cache_keyword(model): cache}).loss)
        change = paged / dense - 1
        held &= abs(change) <= bound
        print(f"  {dtype:14} {paged:.4f}  {change:+.2%}  (at most {bound:.2%})")
    return held


@torch.inference_mode()
def main() -> int:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    results = [same_greedy_tokens(model, tokenizer), perplexities_hold(model, tokenizer)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
