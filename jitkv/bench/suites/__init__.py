"""Each module here is a suite, with a function `cases(device)` that yields `Case`s."""

import importlib
import pkgutil

import torch

from jitkv.bench.case import Case


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def load(name: str, device: torch.device) -> list[Case]:
    return list(importlib.import_module(f"{__name__}.{name}").cases(device))
