"""What both examples share: a stock model from transformers, its prompts, and a check."""

import sys
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

NEW_TOKENS = 32
SYSTEM_PROMPT = (
    "You are a patient teacher who answers questions from curious children. Use short sentences "
    "and simple words, give one example from everyday life, and never make anything up."
)
QUESTIONS = [
    "Why is the sky blue?",
    "What is the capital of France, and which river runs through it?",
    "How do bees make honey?",
    "Why does ice float on water, although a stone of the same size sinks to the bottom?",
    "What makes a rainbow?",
    "Where does the sun go at night?",
]


def load(device: str) -> tuple[PreTrainedModel, dict[str, list[int]]]:
    """The model named on the command line, in fp32, and the token ids of each question's chat."""
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, prompts = AutoTokenizer.from_pretrained(name), {}
    for question in QUESTIONS:
        chat = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        prompts[question] = encoded["input_ids"]
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device), prompts


def greedy_step(run_step: Callable, tokens: dict) -> dict:
    """Append the ids `tokens[name]` to each sequence. Returns the greedy choice after each."""
    return dict(zip(tokens, run_step(tokens).argmax(-1).tolist(), strict=True))


def is_finished(model: PreTrainedModel, prompt: list[int], text: list[int]) -> bool:
    return len(text) == len(prompt) + NEW_TOKENS or text[-1] == model.config.eos_token_id


def check(model: PreTrainedModel, prompts: dict, texts: dict) -> None:
    """Exit with an error unless each text is what `generate` makes of its prompt."""
    for name, prompt in prompts.items():
        ids = torch.tensor([prompt], device=model.device)
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        if texts[name] != expected[0].tolist():
            raise SystemExit(f"{name!r} got other tokens than from transformers alone")
