"""Reads the rule out of a mask function, and checks that leaving padding out keeps that rule.

No mask is ever built. In its place a model gets an empty tensor whose shape is the rule. Models
take any 4-D mask as finished, and the shape survives slicing and torch.compile.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
from transformers import masking_utils

from jitkv.cache.layers import LifeCycle

MaskFunction = Callable[..., Any]


def mask_shape(window: int | None = None, chunk: int | None = None) -> tuple[int, ...]:
    return (window or 0, chunk or 0, 0, 0)


def describe_mask(shape: tuple[int, ...] | None) -> str:
    if shape is None:
        return "no mask"
    if len(shape) != 4 or any(shape[2:]):
        return f"a mask of shape {list(shape)}"
    rule = LifeCycle(shape[0] or None, 0, shape[1] or None)
    return "a causal mask" + (f" with a {rule.describe_reach()}" if rule.drops_tokens else "")


def read_mask(function: MaskFunction) -> tuple[int, ...]:
    """The `mask_shape` of a function."""
    rules: dict[str, int] = {}
    is_causal = False
    for name, captured in _conditions(function):
        if name == "causal_mask_function":
            is_causal = True
        elif name == "sliding_window_overlay" and "window" not in rules:
            rules["window"] = captured["sliding_window"]
        elif name == "chunked_overlay" and "chunk" not in rules:
            rules["chunk"] = captured["chunk_size"]
        else:
            _refuse(name)
    if not is_causal:
        _refuse("one that lets a token see later ones")
    return mask_shape(**rules)


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"paged_cache: the mask must be causal, with a window or chunks, got {what}")


def _identify(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """The name of what made the function, and the values that it was made from."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        _refuse(getattr(function, "__qualname__", repr(function)))
    values = (cell.cell_contents for cell in function.__closure__ or ())
    captured = dict(zip(function.__code__.co_freevars, values, strict=True))
    return function.__qualname__.partition(".")[0], captured


def _conditions(function: MaskFunction) -> list[tuple[str, dict[str, Any]]]:
    """Those that must all hold for a key to be visible."""
    name, captured = _identify(function)
    if name not in ("and_masks", "or_masks"):
        return [(name, captured)]
    parts = captured["mask_functions"]
    if name == "or_masks":
        parts = [part for part in parts if not _is_empty_overlay(part)]
        if len(parts) != 1:
            _refuse(" or ".join(_identify(part)[0] for part in parts))
    return [condition for part in parts for condition in _conditions(part)]


def _is_empty_overlay(function: MaskFunction) -> bool:
    name, captured = _identify(function)
    if name != "blockwise_overlay":
        return False
    if (captured["block_sequence_ids"] >= 0).any():
        _refuse("blocks of tokens that all see each other, as this model's images do")
    return True


def check_gaps(real: np.ndarray, first_column: int, cycles: Iterable[LifeCycle]) -> None:
    """transformers counts padding between tokens towards a window, and the cache has none.

    `real` is bool `[batch, columns]`. The queries from `first_column` on are checked.
    """
    for row, is_real in enumerate(real):
        columns = np.flatnonzero(is_real)
        columns -= columns[:1]  # chunks count from a row's first token
        queries = np.arange(np.count_nonzero(is_real[:first_column]), len(columns))
        for cycle in cycles:
            stock = np.searchsorted(columns, cycle.first_visible(columns[queries]))
            if (stock != np.maximum(cycle.first_visible(queries), 0)).any():
                raise ValueError(
                    f"paged_cache: row {row} has padding between its tokens, which transformers "
                    f"would count towards the {cycle.describe_reach()}; pad on the left only"
                )
