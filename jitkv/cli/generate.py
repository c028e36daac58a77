"""Generate text with a transformers model through jitkv's paged cache.

The text goes to standard output; speed and cache memory go to standard error.
"""

import argparse
import math
import os
import sys
import time
from typing import Any

import torch

from ..cache import CacheStats
from ..formats import FORMAT_CHOICES, FORMATS, formats_named
from ._device import add_device_argument, chosen_device

_PREFILL_CHUNK = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt", help="the text to answer or continue; - reads standard input")
    parser.add_argument("--max-new-tokens", type=int, default=128, metavar="N", help="default: 128")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, greedy")
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument("--raw", action="store_true", help="leave out the model's chat template")
    add_device_argument(parser)
    parser.add_argument(
        "--dtype", choices=[*FORMATS][:3], help="default: the model's own on a GPU, else float32"
    )
    parser.add_argument("--cache-dtype", help=f"{FORMAT_CHOICES} (default: the model's)")
    parser.add_argument("--compile", action="store_true", help="compile the decode step, on a GPU")


def run(args: argparse.Namespace) -> int:
    from jitkv.integrations.transformers import paged_cache  # its error names the extra
    from jitkv.integrations.transformers.models import LengthRules, cache_keyword

    device = _check(args)
    model, tokenizer = _load(args, device)
    prompt = _encode(tokenizer, args).to(device)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    sampling = {"temperature": args.temperature} if args.temperature else {}
    streamer = _timed_streamer(tokenizer)

    max_tokens = prompt.shape[1] + args.max_new_tokens
    # Where rotary frequencies follow the length, a chunk would get those of a shorter text.
    chunk = None if LengthRules.of(model.config).longest_with_fixed_rope else _PREFILL_CHUNK
    limits: dict[str, Any] = {"max_sequences": 1, "max_chunk": chunk}
    with paged_cache(model, max_tokens, args.cache_dtype, **limits) as cache:
        cache.warm()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=args.max_new_tokens,
            prefill_chunk_size=chunk,
            use_cache=True,  # these three override the model's own settings
            cache_implementation=None,
            num_beams=1,
            do_sample=bool(sampling),
            disable_compile=not args.compile,
            streamer=streamer,
            **sampling,
            **{cache_keyword(model): cache},
        )
    print(_report(prompt.shape[1], streamer.stamps, cache.stats(), args.compile), file=sys.stderr)
    return 0


def _check(args: argparse.Namespace) -> torch.device:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens must be at least 1, got {args.max_new_tokens}")
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, got {args.temperature}")
    if args.cache_dtype is not None:
        formats_named("--cache-dtype", args.cache_dtype)
    if args.model.startswith(("/", ".", "~")) and not os.path.isdir(args.model):
        raise ValueError(f"{args.model} is not a folder: give a model's, or its name on the hub")
    device = chosen_device(args)
    if args.compile and device.type == "cpu":
        raise ValueError("--compile needs a GPU")
    return device


def _load(args: argparse.Namespace, device: torch.device) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from jitkv.integrations.transformers import layers_of

    config = AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    layers_of(config)  # refuse before the weights are downloaded
    dtype = args.dtype or ("float32" if device.type == "cpu" else "auto")
    model: Any = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, trust_remote_code=False
    )
    return model.to(device), AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)


def _encode(tokenizer: Any, args: argparse.Namespace) -> torch.Tensor:
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    if tokenizer.chat_template and not args.raw:
        chat = [{"role": "user", "content": text}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(text)
    if not encoded["input_ids"]:
        raise ValueError("the prompt must have at least one token, got none")
    return torch.tensor([encoded["input_ids"]])


def _timed_streamer(tokenizer: Any) -> Any:
    from transformers import TextStreamer

    class TimedStreamer(TextStreamer):
        def __init__(self) -> None:
            super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.stamps: list[float] = []  # of the prompt, then of each new token

        def put(self, value: torch.Tensor) -> None:
            self.stamps.append(time.perf_counter())
            super().put(value)

    return TimedStreamer()


def _report(prompt_tokens: int, stamps: list[float], stats: CacheStats, compiled: bool) -> str:
    speed = f"{prompt_tokens} prompt tokens in {stamps[1] - stamps[0]:.2f} s; {len(stamps) - 1} new"
    steady = stamps[4 if compiled else 1 :]  # the first steps compile and capture
    if len(steady) > 1:
        speed += f" at {(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens/s"
    return (
        f"{speed}\ncache: {stats.used_bytes / 2**20:.2f} MiB used of {stats.bytes / 2**20:.2f} MiB"
    )
