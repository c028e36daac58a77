"""What a forward pass is given."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


def keep_in_place(tensor: Tensor) -> Tensor:
    """Tell torch.compile's CUDA graphs to use this very memory."""
    if tensor.is_cuda:
        torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


class Groups(NamedTuple):
    """Which of a step's sequences start with the same pages of one table."""

    table: int
    prefixes: Tensor
    are_found: bool  # or else `prefixes` has none
    serve_graphs: bool  # which follows from the step's padded size alone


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
    _can_be_captured: bool  # whether later steps of its size have tables of the same width
    _pad_to: int | None
    _groups: Groups | None = None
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
