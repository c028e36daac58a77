"""A prefill rank hands a request's KV cache to a decode rank that uses another layout.

    torchrun --nproc-per-node 2 examples/disaggregated.py

Uses NCCL where there are two GPUs, and gloo on the CPU otherwise. Exits with 0 if the decode rank
ends up with the bytes that the prefill rank wrote.
"""

import math
import os

import torch
import torch.distributed as dist

import jitkv

LAYERS, HEADS, HEAD_SIZE, PAGE_SIZE, POOL_PAGES = 4, 8, 128, 16, 64
PROMPT_TOKENS = 150
REQUEST_PAGES = math.ceil(PROMPT_TOKENS / PAGE_SIZE)
DTYPE = torch.bfloat16
PREFILL_RANK, DECODE_RANK = 0, 1


def keys_and_values(layer: int) -> torch.Tensor:
    """Stands in for the model. Seeded, so that the decode rank can check what it received."""
    generator = torch.Generator("cpu").manual_seed(layer)
    shape = 2, PROMPT_TOKENS, HEADS, HEAD_SIZE
    return torch.randn(shape, generator=generator, device="cpu").to(DTYPE)


def new_message() -> tuple[torch.Tensor, list[torch.Tensor]]:
    """One dense buffer for the request, and a view of it for K and for V of each layer."""
    message = torch.empty(REQUEST_PAGES, 2 * LAYERS, PAGE_SIZE, HEADS, HEAD_SIZE, dtype=DTYPE)
    return message, list(message.unbind(1))


def prefill() -> None:
    caches = [
        torch.zeros(POOL_PAGES, PAGE_SIZE, HEADS, HEAD_SIZE, dtype=DTYPE) for _ in range(2 * LAYERS)
    ]
    pages = torch.randperm(POOL_PAGES)[:REQUEST_PAGES]
    positions = torch.arange(PROMPT_TOKENS)
    slots = pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    for layer in range(LAYERS):
        key, value = keys_and_values(layer).to(slots.device)
        jitkv.write(key, value, caches[2 * layer], caches[2 * layer + 1], slots)

    message, parts = new_message()
    jitkv.copy_pages(caches, parts, pages, torch.arange(REQUEST_PAGES))
    dist.send(message, DECODE_RANK)


def decode() -> None:
    # AITER's layout: K packed in groups of 8 values, V transposed.
    layouts = ["BHDNd", "BHDN"]
    shapes = [(HEADS, HEAD_SIZE // 8, PAGE_SIZE, 8), (HEADS, HEAD_SIZE, PAGE_SIZE)]
    caches = [torch.zeros(POOL_PAGES, *shape, dtype=DTYPE) for shape in shapes * LAYERS]
    pages = torch.randperm(POOL_PAGES)[:REQUEST_PAGES]

    message, parts = new_message()
    dist.recv(message, PREFILL_RANK)
    jitkv.copy_pages(parts, caches, torch.arange(REQUEST_PAGES), pages, "BNHD", layouts * LAYERS)

    received = torch.empty(2, PROMPT_TOKENS, HEADS, HEAD_SIZE, dtype=DTYPE)
    starts = torch.tensor([0, PROMPT_TOKENS])
    for layer in range(LAYERS):
        pair = caches[2 * layer : 2 * layer + 2]
        jitkv.gather(*pair, pages[None], starts, *received, layout=",".join(layouts))
        if not torch.equal(received.cpu(), keys_and_values(layer)):
            raise SystemExit(f"layer {layer} arrived changed")
    print(f"received {PROMPT_TOKENS} tokens of {LAYERS} layers intact, on {pages.device}")


def main() -> None:
    if os.environ.get("WORLD_SIZE") != "2":
        raise SystemExit(f"run this as: torchrun --nproc-per-node 2 {__file__}")
    on_gpus = torch.cuda.device_count() >= 2
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        prefill() if dist.get_rank() == PREFILL_RANK else decode()
        dist.barrier()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
