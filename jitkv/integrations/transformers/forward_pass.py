"""One forward pass: its step, how the model's tensors map onto it, and how far it has come."""

from typing import NamedTuple

from torch import Tensor

from jitkv.cache import PagedKVCache, SharedLayer, Step

from .masks import mask_shape
from .models import Description

OUTSIDE_A_PASS = (
    "paged_cache: the cache works only inside its `with` block, with a 2-D attention mask or none, "
    "and with a model that runs each layer of its config once"
)


class Run(NamedTuple):
    """Neighbouring sequences of a ragged step that have equally many new tokens."""

    sequences: slice
    rows: slice


class ForwardPass:
    """Layers go by the model's numbers. Each must come exactly once, in order.

    The model's tensors are a rectangle of `size` by `columns` tokens, and the step's rows are those
    of them that are not padding. A ragged step is a rectangle of size 1. One object serves every
    pass, so that a compiled graph does too.
    """

    def __init__(self, paged: PagedKVCache, layers: Description) -> None:
        self.paged, self.layers = paged, layers
        self.numbers = [number for number, layer in enumerate(layers) if layer is not None]
        self.places = {number: place for place, number in enumerate(self.numbers)}
        owners = [layers[each.source] if isinstance(each, SharedLayer) else each for each in layers]
        self.mask_shapes = [
            mask_shape(getattr(owner, "window", None), getattr(owner, "chunk", None))
            for owner in owners
        ]
        self.step: Step | None = None
        self.is_open = False  # from `open` until the last layer is done
        self.layers_done = self.size = self.columns = 0
        self.kept_tokens: Tensor | None = None  # of the flattened rectangle; None if all
        self.kept_rows: Tensor | None = None  # the rectangle's rows that have a token; None if all
        self.runs: list[Run] | None = None  # None unless the step is ragged

    def open(self, step: Step, size: int, columns: int) -> None:
        self.step, self.size, self.columns = step, size, columns
        self.kept_tokens = self.kept_rows = self.runs = None
        self.is_open, self.layers_done = True, 0

    def enter(self, number: int) -> tuple[Step, int]:
        """The step, and the place in the cache of the model's layer `number`."""
        if not self.is_open or self.step is None:
            raise ValueError(OUTSIDE_A_PASS)
        place = self.layers_done
        if number != self.numbers[place]:
            raise ValueError(
                f"paged_cache: the model must run its config's layers in order, once each, got "
                f"layer {number} in place of layer {self.numbers[place]}"
            )
        return self.step, place

    def leave(self) -> None:
        self.layers_done += 1
        self.is_open = self.layers_done < len(self.numbers)

    def check_finished(self) -> None:
        if self.is_open:
            raise ValueError(
                f"paged_cache: the model must run its config's {len(self.layers)} layers through "
                f"the cache, but layer {self.numbers[self.layers_done]} did not use it"
            )

    def to_rows(self, states: Tensor) -> Tensor:
        """`[size, heads, columns, head size]` as dense `[tokens, heads, head size]`."""
        # Each view costs an uncompiled decode step microseconds in every layer.
        rows = states.squeeze(2) if self.columns == 1 else states.transpose(1, 2).flatten(0, 1)
        return (rows if self.kept_tokens is None else rows[self.kept_tokens]).contiguous()

    def to_rectangle(self, rows: Tensor) -> Tensor:
        """`[tokens, heads, head size]` as `[size, columns, heads, head size]`; padding is zero."""
        rows = spread(rows, self.kept_tokens, self.size * self.columns)
        return rows.unsqueeze(1) if self.columns == 1 else rows.unflatten(0, (self.size, -1))


def spread(rows: Tensor, places: Tensor | None, count: int) -> Tensor:
    """`count` rows of zeros, with `rows` at `places`. None stands for all places."""
    if places is None:
        return rows
    return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, places, rows)
