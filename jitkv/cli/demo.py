"""Write a Llama-3-8B batch into a strided paged cache, check it, and time it."""

import argparse
import functools
import time

import torch

from .. import reference, write
from ..bench.timing import BACK_TO_BACK, synchronize
from ..build import target as targets
from ._device import add_device_argument, chosen_device, describe

_QUERY_HEADS, _HEADS, _HEAD_SIZE, _PAGE_SIZE, _LAYERS = 32, 8, 128, 16, 4
_MAX_TOKENS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--tokens", type=int, default=8192, help="in the batch (default: 8192)")


def run(args: argparse.Namespace) -> int:
    tokens = args.tokens
    if not 1 <= tokens <= _MAX_TOKENS:
        raise ValueError(f"--tokens must be from 1 to {_MAX_TOKENS}, got {tokens}")
    device = chosen_device(args)
    # Timing captures a graph, which the default stream cannot do.
    with torch.cuda.stream(torch.cuda.Stream(device) if device.type == "cuda" else None):
        return _demonstrate(tokens, device)


def _demonstrate(tokens: int, device: torch.device) -> int:
    print(f"device      {describe(device)} (target {targets.of_device(device).arch})")

    torch.manual_seed(0)
    heads, pages = (_QUERY_HEADS, _HEADS, _HEADS), tokens // _PAGE_SIZE * 5 // 4 + 1
    shape = (pages, _LAYERS, 2, _PAGE_SIZE, _HEADS, _HEAD_SIZE)
    pool = torch.full(shape, -1, dtype=torch.bfloat16, device=device)
    expected = pool.clone()
    batches = [
        pool.new_empty(tokens, sum(heads), _HEAD_SIZE).uniform_().split(heads, dim=1)[1:]
        for _ in range(_LAYERS)
    ]
    shuffled = torch.randperm(pages)[:, None] * _PAGE_SIZE + torch.arange(_PAGE_SIZE)
    slots = shuffled.flatten()[:tokens].to(device)
    print(f"batch       {tokens} tokens, {_HEADS} KV heads of {_HEAD_SIZE}, bf16, sliced from QKV")
    print(f"cache       pool[:, layer, 0] and pool[:, layer, 1] of {list(shape)}", flush=True)

    calls = []
    for layer, (key, value) in enumerate(batches):
        reference.write(key, value, expected[:, layer, 0], expected[:, layer, 1], slots)
        key_cache, value_cache = pool[:, layer].unbind(1)
        calls.append(functools.partial(write, key, value, key_cache, value_cache, slots))
    synchronize(device)
    start = time.perf_counter()
    calls[0]()
    synchronize(device)
    print(f"first call  {time.perf_counter() - start:.2f} s, with any build")
    for call in calls[1:]:
        call()
    if not torch.equal(pool, expected):
        print(
            f"check       FAILED: {int((pool != expected).sum())} values differ from the reference"
        )
        return 1
    print("check       the whole pool equals the reference")

    microseconds = BACK_TO_BACK.measure(calls, device)
    rate = 2 * sum(tensor.nbytes for tensor in batches[0]) / microseconds / 1e3
    print(f"warm call   {microseconds:.1f} us, {rate:.1f} GB/s read and written")
    return 0
