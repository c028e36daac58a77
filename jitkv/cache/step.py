"""What a forward pass is given."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Sequences with more new tokens than this go through gather and SDPA.
MOST_DECODE_QUERIES = 8


def keep_in_place(tensor: Tensor) -> Tensor:
    """Tell torch.compile's CUDA graphs to use this very memory."""
    if tensor.is_cuda:
        torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


@dataclass
class Run:
    """Neighbouring sequences of a step that one call can serve."""

    requests: slice
    rows: slice
    shape: tuple[int, int] | None  # each one's new tokens and length; None if they all decode
    # Index tensors, made by the first layer that needs them.
    indices: dict[Hashable, tuple[Tensor, ...]] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Step:
    """One forward pass. Its tensors are overwritten by the next step.

    Sequence `sequences[r]` has rows `starts[r]:starts[r + 1]` and then `seq_lens[r]` tokens in all.
    `positions` has one entry for each row. Padding has position 0 and length 0. A padded step
    has `min(pad_to, max_sequences)` lengths, and one more start; its last starts are all equal.

    `tree` is None unless the step was begun with `parents`. It is int64 `[rows]`, and bit `j` says
    that the row sees its sequence's `j`-th new token.
    """

    sequences: tuple[Hashable, ...]
    positions: Tensor
    starts: Tensor
    seq_lens: Tensor
    tree: Tensor | None

    _state_rows: Tensor
    _tables: tuple[Tensor, ...]
    _slots: tuple[Tensor, ...]
    _query_starts: Tensor | None  # None when row r is sequence r
    _runs: list[Run] | None  # None when every sequence decodes
    _can_be_captured: bool  # whether later steps of its size have tables of the same width
    _pad_to: int | None
    _written: list[bool]  # per layer, by `write`, `view` or `state`; a replay leaves no trace
    _valid: bool = True
    _is_recorded: bool = False  # into a graph

    def __repr__(self) -> str:
        return f"Step({len(self.sequences)} sequences, {len(self.positions)} rows)"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has ended: it holds the public tensors, and nothing of the cache's memory."""
        tensors = {
            name: getattr(self, name).clone() for name in ("positions", "starts", "seq_lens")
        }
        return {"sequences": self.sequences, **tensors, "tree": None, "_valid": False}


def runs_of(new_tokens: np.ndarray, lengths: np.ndarray) -> list[Run]:
    def shape(sequence: tuple[int, int]) -> tuple[int, int] | None:
        return sequence if sequence[0] > MOST_DECODE_QUERIES else None

    runs, request, row = [], 0, 0
    sequences = zip(new_tokens.tolist(), lengths.tolist(), strict=True)
    for common, members in groupby(sequences, shape):
        counts = [count for count, _ in members]
        requests, rows = slice(request, request + len(counts)), slice(row, row + sum(counts))
        runs.append(Run(requests, rows, common))
        request, row = requests.stop, rows.stop
    return runs
