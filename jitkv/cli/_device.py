"""The --device option."""

import argparse

import torch

from ..build import target as targets


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the best present)")


def chosen_device(args: argparse.Namespace) -> torch.device:
    if args.device is None:
        return targets.best_device()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if args.device not in present:
        raise ValueError(
            f"--device must be cpu or a GPU that torch finds ({', '.join(present)}), "
            f"got {args.device!r}"
        )
    return torch.empty(0, device=args.device).device


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device}, {torch.cuda.get_device_name(device)}"
    return f"{device}, threads: {torch.get_num_threads()}"
