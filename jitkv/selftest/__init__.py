"""Runs every op beside its reference."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import reference
from ..build import store
from ..build import target as targets
from ..build.errors import BuildError
from ..ops.planning import faults
from ..ops.recording import sources_of
from .checks import Check, all_checks

__all__ = ["all_checks", "build_ahead", "failure_of"]


def build_ahead(checks: Sequence[Check], device: torch.device) -> None:
    """Side by side, to save time. Whatever fails here fails again in its own check."""
    target, sources = targets.of_device(device), []
    for check in checks:
        with contextlib.suppress(ValueError):
            call = functools.partial(_run, check, _copied(check.arguments, device))
            sources += sources_of(call, target)
    with contextlib.suppress(BuildError):
        store.ensure_all(sources)


def failure_of(check: Check, device: torch.device) -> str | None:
    """What went wrong, or None."""
    got, expected = _copied(check.arguments, device), _copied(check.arguments, torch.device("cpu"))
    expected_result = (check.expect or getattr(reference, check.op))(*expected)
    try:
        result = _run(check, got)
        faults.check()
    except (RuntimeError, ValueError, IndexError) as error:
        return f"{type(error).__name__}: {error}"
    named = [(f"argument {i}", *pair) for i, pair in enumerate(zip(got, expected, strict=True))]
    for name, ours, theirs in [*named, ("the result", result, expected_result)]:
        for left, right in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
            if isinstance(left, torch.Tensor) and (
                how := _difference(left, right, check.tolerance)
            ):
                return f"{name}: {how}"
    return None


def _run(check: Check, arguments: Sequence[Any]) -> torch.Tensor | None:
    return (check.run or operator.attrgetter(check.op)(torch.ops.jitkv))(*arguments)


def _copied(arguments: Sequence[Any], device: torch.device) -> Sequence[Any]:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), arguments)


def _difference(got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    got = got.cpu()
    if tolerance:
        wrong = ~torch.isclose(got.double(), expected.double(), tolerance, tolerance)
    else:
        ours, theirs = (one.flatten().contiguous().view(torch.uint8) for one in (got, expected))
        wrong = (ours != theirs).view(*got.shape, -1).any(-1)
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} values differ; at {list(first)} it has "
        f"{got[first].item()}, not {expected[first].item()}"
    )
