"""Runs a model's own recurrent modules on the states that the cache keeps for each sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from .forward_pass import ForwardPass, spread


class StateLayer(LinearAttentionLayer):
    """Holds a copy of some sequences' states while their module runs, and nothing otherwise.

    A new sequence's states are zeros, which act as no state at all.
    """

    is_compileable = True
    is_croppable = False

    def __init__(self, forward_pass: ForwardPass, number: int) -> None:
        super().__init__()
        self.forward_pass, self.number = forward_pass, number

    def run(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """`forward` is the module's, and `hidden` its input, `[batch, columns, hidden size]`."""
        forward_pass = self.forward_pass
        step, place = forward_pass.enter(self.number)
        states, indices = forward_pass.paged.state(step, place)
        if forward_pass.runs is None:
            out = self._advance(forward, hidden, states, indices)
        else:  # the module knows only rectangles
            parts = []
            for run in forward_pass.runs:
                own = indices[run.sequences]
                rectangle = hidden[0, run.rows].unflatten(0, (len(own), -1))
                parts.append(self._advance(forward, rectangle, states, own).flatten(0, 1))
            out = torch.cat(parts)[None]
        forward_pass.leave()
        return out

    def _advance(
        self,
        forward: Callable[[Tensor], Tensor],
        hidden: Tensor,
        states: tuple[Tensor, ...],
        indices: Tensor,
    ) -> Tensor:
        kept = self.forward_pass.kept_rows
        conv, *recurrent = (spread(state[indices], kept, len(hidden)) for state in states)
        self._hold(conv.to(hidden.dtype), *recurrent)
        try:
            out = forward(hidden)
            held = (self.conv_states[0], self.recurrent_states[0])
        finally:
            self._hold()
        for state, new in zip(states, held, strict=False):
            assert new is not None
            state[indices] = (new if kept is None else new[kept]).detach().to(state.dtype)
        return out

    def _hold(self, conv: Tensor | None = None, recurrent: Tensor | None = None) -> None:
        self.conv_states, self.recurrent_states = {0: conv}, {0: recurrent}
        self.has_previous_state = {0: conv is not None}

    def _require(self, held: Tensor | None, given: Tensor, axes: slice) -> Tensor:
        if held is None or held.shape[axes] != given.shape[axes]:
            raise ValueError(
                f"paged_cache: by its config, layer {self.number} is "
                f"{self.forward_pass.layers[self.number]}, but it stores a state "
                f"{list(given.shape)}. The cache works only inside its `with` block"
            )
        return held

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, *_: Any, **__: Any
    ) -> Tensor:
        """Returns the convolution's earlier inputs and the new ones, `[batch, channels, both]`."""
        earlier = self._require(self.conv_states.get(state_idx), conv_states, slice(-1))
        both = torch.cat([earlier.to(conv_states.dtype), conv_states], -1)
        self.conv_states = {0: both[..., -earlier.shape[-1] :]}
        return both

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Tensor:
        self._require(self.recurrent_states.get(state_idx), recurrent_states, slice(None))
        self.recurrent_states = {0: recurrent_states}
        return recurrent_states

    def increase_count(self, state_idx: int) -> None:
        """The cache counts the tokens."""

    def activate_past_recording(self, *_: Any, **__: Any) -> None:
        raise ValueError(
            "paged_cache: assisted decoding takes tokens back, which recurrent layers cannot do"
        )
