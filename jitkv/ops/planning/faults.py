"""Indices that a GPU kernel refused to follow."""

import warnings

import torch

from ...build import dispatcher

_gpus_used: set[torch.device] = set()


def check() -> None:
    """Waits for the GPUs that jitkv has used; raises IndexError if a kernel skipped an index."""
    for device in tuple(_gpus_used):
        torch.cuda.synchronize(device)
    if message := dispatcher.take_fault():
        raise IndexError(message)


def before_plan(device: torch.device) -> None:
    if device.type == "cuda":
        _gpus_used.add(device)
    # A warning, not an error: a rank that throws alone leaves the others waiting for it.
    if message := dispatcher.new_fault():
        advice = "it was skipped in an earlier call; jitkv.check() raises this and clears it"
        warnings.warn(f"{message}; {advice}", RuntimeWarning, stacklevel=2)
