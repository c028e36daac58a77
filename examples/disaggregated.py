"""A prefill rank hands sequences to a decode rank, whose cache has another page size.

    torchrun --nproc-per-node 2 examples/disaggregated.py [MODEL]

Each request must get the tokens that transformers gives it alone. Needs jitkv[transformers], and
downloads 270 MB.
"""

import os
from collections.abc import Callable

import safetensors.torch
import torch
import torch.distributed as dist
from stock_model import check, greedy_step, is_finished, load
from transformers import PreTrainedModel

import jitkv
from jitkv.integrations.transformers import layers_of, ragged_steps

PREFILL_RANK, DECODE_RANK = 0, 1


def new_cache(model: PreTrainedModel, page_size: int) -> jitkv.PagedKVCache:
    options = {"page_size": page_size, "dtype": model.dtype, "device": model.device}
    return jitkv.PagedKVCache(layers_of(model.config), max_tokens=1024, **options)


def prefill(run_step: Callable, cache: jitkv.PagedKVCache, prompts: dict) -> None:
    for name, prompt in prompts.items():
        hit = cache.match(name, prompt)
        token = greedy_step(run_step, {name: prompt[hit:]})[name]
        cache.publish(name, prompt)
        message = [name, [*prompt, token], safetensors.torch.save(cache.export(name))]
        dist.send_object_list(message, DECODE_RANK)
        cache.free(name)


def decode(
    model: PreTrainedModel, run_step: Callable, cache: jitkv.PagedKVCache, prompts: dict
) -> dict:
    """Each request joins the batch when it arrives. Returns each one's prompt and answer."""
    texts = {}
    while len(texts) < len(prompts) or cache.sequences:
        if len(texts) < len(prompts):
            message = [None] * 3
            dist.recv_object_list(message, PREFILL_RANK)
            name, texts[name], data = message
            cache.load(name, safetensors.torch.load(data))
        for name in cache.sequences:
            if is_finished(model, prompts[name], texts[name]):
                cache.free(name)
        if tokens := {name: texts[name][-1:] for name in cache.sequences}:
            for name, token in greedy_step(run_step, tokens).items():
                texts[name].append(token)
    return texts


def main() -> None:
    if os.environ.get("WORLD_SIZE") != "2":
        raise SystemExit(f"run this as: torchrun --nproc-per-node 2 {__file__}")
    dist.init_process_group("gloo")  # an export is in host memory
    try:
        rank, gpus = dist.get_rank(), torch.cuda.device_count()
        model, prompts = load(f"cuda:{rank % gpus}" if gpus else "cpu")
        cache = new_cache(model, page_size=16 if rank == PREFILL_RANK else 64)
        with ragged_steps(model, cache) as run_step:
            if rank == PREFILL_RANK:
                prefill(run_step, cache, prompts)
            else:
                texts = decode(model, run_step, cache, prompts)
        if rank == DECODE_RANK:
            check(model, prompts, texts)
            print(f"{len(prompts)} requests changed ranks: the same tokens as transformers")
        dist.barrier()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
