"""Trees of draft tokens: their positions and mask, and keeping one path of them."""

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .append import Plan
from .entries import int64_array, ranges
from .indices import StepBuilder, TreeRows
from .sequences import Sequences
from .storage import Storage
from .tiers import Tiers

Indices = Sequence[int] | Tensor | np.ndarray
MAX_DRAFTS = 64  # the bits of a mask

ops = torch.ops.jitkv


class Draft(NamedTuple):
    start: int  # the sequence's length without the tree
    parents: tuple[int, ...]


def _integers(call: str, what: str, values: Indices) -> tuple[int, ...]:
    listed = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    try:
        return tuple(map(operator.index, listed))
    except TypeError:
        raise ValueError(f"{call}: {what} must be a list of integers, got {values!r}") from None


@functools.lru_cache(maxsize=256)
def _depths_and_masks(parents: tuple[int, ...]) -> np.ndarray | None:
    """`[2, drafts]`, or None if a parent does not come before its child."""
    masks: list[int] = []
    for index, parent in enumerate(parents):
        if not -1 <= parent < index:
            return None
        masks.append(1 << index | (masks[parent] if parent >= 0 else 0))
    return np.array([[mask.bit_count() - 1 for mask in masks], masks], np.uint64).view(np.int64)


def plan_trees(
    names: Sequence[Hashable], plan: Plan, parents: Mapping[Hashable, Indices]
) -> tuple[dict[Hashable, Draft], TreeRows]:
    """Check the trees of a step. Its other sequences are chains. Changes nothing."""
    rows = TreeRows.of_chains(plan)
    requests, drafts = {name: number for number, name in enumerate(names)}, {}
    counts, ends, before = plan.counts.tolist(), plan.counts.cumsum().tolist(), plan.before.tolist()
    for name, given in parents.items():
        if name not in requests:
            raise ValueError(f"begin_step: parents must name sequences of the step, got {name!r}")
        request, what = requests[name], f"the parents of {name!r}"
        tree = _integers("begin_step", what, given)
        if len(tree) != counts[request] or len(tree) > MAX_DRAFTS:
            raise ValueError(
                f"begin_step: {what} must be one for each of its {counts[request]} tokens, and at "
                f"most {MAX_DRAFTS}, got {len(tree)}"
            )
        if (shape := _depths_and_masks(tree)) is None:
            raise ValueError(
                f"begin_step: {what} must each be -1 or an earlier token's index, got {list(tree)}"
            )
        own = slice(ends[request] - len(tree), ends[request])
        rows.depths[own], rows.masks[own] = shape
        drafts[name] = Draft(before[request], tree)
    return drafts, rows


def check_paths(
    sequences: Sequences, paths: Mapping[Hashable, Indices]
) -> dict[Hashable, tuple[int, ...]]:
    checked = {}
    for name, given in paths.items():
        sequences.row("accept", name)
        if name not in sequences.drafts:
            raise ValueError(f"accept: sequence {name!r} does not end in a tree of drafts")
        parents = sequences.drafts[name].parents
        checked[name] = path = _integers("accept", f"the path of {name!r}", given)
        for parent, child in zip((-1, *path), path, strict=False):
            if not 0 <= child < len(parents) or parents[child] != parent:
                raise ValueError(
                    f"accept: the path of {name!r} must lead from a root of {list(parents)} from "
                    f"parent to child, got {list(path)}"
                )
    return checked


def accept(
    paths: Mapping[Hashable, tuple[int, ...]],
    sequences: Sequences,
    storage: Storage,
    tiers: list[Tiers],
    builder: StepBuilder,
) -> None:
    """Move each path's tokens to where its tree began, and drop the other drafts."""
    size = sequences.page_size
    # A token is numbered by its table entry and its place in that page.
    firsts, counts, listed = [], [], list[int]()
    for name, path in paths.items():
        if path and path[-1] >= len(path):
            start = int(sequences.entries.starts[sequences.rows[name]]) * size
            start += sequences.drafts[name].start
            firsts.append(start - start % size)
            counts.append(start % size + len(path))
            listed += [*range(firsts[-1], start), *(start + index for index in path)]

    def slots(tokens: np.ndarray) -> np.ndarray:
        return sequences.entries.values[:, tokens // size] * size + tokens % size

    if listed:
        sources, targets = int64_array(listed), ranges(np.array(firsts), np.array(counts))
        entries = targets[targets % size == 0] // size
        if all(each.device.available >= len(entries) for each in tiers):
            # One token's place may be another's source, so they all go to new pages, in one launch.
            old_slots = slots(sources)
            for table, each in zip(sequences.tables, tiers, strict=True):
                old, new = table.values[entries], table.allocator.allocate(len(entries))
                table.assign(entries, new)
                table.allocator.release(old)
                each.before_writing(new)
            _copy_tokens(storage, builder, old_slots, slots(targets))
        else:  # in place, a token of each sequence at a time
            turns = targets - np.repeat(firsts, counts)
            for turn in np.unique(turns[sources != targets]):
                moved = (turns == turn) & (sources != targets)
                _copy_tokens(storage, builder, slots(sources[moved]), slots(targets[moved]))
    for name, path in paths.items():
        sequences.cut(name, sequences.drafts[name].start + len(path))


def _copy_tokens(
    storage: Storage, builder: StepBuilder, sources: np.ndarray, targets: np.ndarray
) -> None:
    """Copy between slots, `[tables, tokens]`, in every layer of every pool, scales included."""
    if storage.device.type == "meta":
        return
    size, tasks = storage.blueprint.page_size, []
    for strides, pair in zip(storage.token_strides, np.stack([sources, targets], 1), strict=True):
        address, page_stride, token_stride = strides[:, :, None]
        pages, offsets = np.divmod(pair, size)
        # Neighbours on both sides are one task.
        breaks = ((np.diff(pair, prepend=-2) != 1) | (offsets == 0)).any(0)
        firsts = np.flatnonzero(breaks)
        ends = (
            address + pages[:, None, firsts] * page_stride + offsets[:, None, firsts] * token_stride
        )
        nbytes = np.diff(firsts, append=len(breaks)) * token_stride
        tasks.append(np.concatenate([ends, nbytes[None]]).reshape(3, -1))
    ops.batched_copy(*builder.upload(np.hstack(tasks)), storage.device)
