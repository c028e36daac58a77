"""Finds the other libraries' kernels. None of them is a dependency."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

PACKAGES = ("vllm", "sglang", "flashinfer")


@functools.cache
def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def can_run(contender: str, device: torch.device) -> bool:
    packages = [word for word in contender.split() if word in PACKAGES]
    return all(device.type == "cuda" and installed(package) for package in packages)


def vllm(namespace: str = "_C_cache_ops") -> Any:
    """A namespace of vLLM's torch ops."""
    importlib.import_module("vllm._C_stable_libtorch")
    return getattr(torch.ops, namespace)


# For the drop-ins, which take the same arguments in both. Each gives a namespace of ops.
CACHE_OPS: dict[str, Callable[[], Any]] = {"jitkv": lambda: torch.ops.jitkv, "vllm": vllm}


def sglang(module: str) -> Any:
    """A module of SGLang's KV-cache kernels."""
    return importlib.import_module(f"sglang.kernels.ops.kvcache.{module}")


def flashinfer(module: str) -> Any:
    return importlib.import_module(f"flashinfer.{module}")
