"""A sequence as plain tensors that any cache of the same layers can load.

This is a stored format, described in docs/export.md. A change to it needs a new version, and the
old ones must still load.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..formats import dtype_name
from .allocator import NO_ID
from .layers import AttentionLayer, LatentLayer, Layer, LifeCycle, SharedLayer
from .limits import MAX_COUNT
from .sequences import Sequences
from .storage import Storage
from .swap import SwappedRow, SwappedSequence
from .table import PageTable

VERSION = 1


def export(sequence: SwappedSequence, sequences: Sequences, storage: Storage) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    length, firsts = sequence.length, []
    for number, (table, row) in enumerate(zip(sequences.tables, sequence.rows, strict=True)):
        first = max(row.first, int(table.first_needed(length)))
        firsts.append(first if first > table.sink_tokens else 0)
        where = _places(table, row.columns, _positions(table, firsts[-1], length))
        for name, pages in _by_layer(storage, number, row.pages):
            tensors[name] = pages[where]
    tensors |= {name: state.clone() for name, state in _states(storage, sequence.states)}
    layers = range(len(storage.blueprint.layers))
    description = {
        "length": length,
        **_describe_cache(storage),
        "first_tokens": [
            firsts[storage.places[n][0].table] if n in storage.places else None for n in layers
        ],
    }
    text = bytearray(json.dumps(description).encode())
    return {
        "version": torch.tensor([VERSION], device="cpu"),
        "description": torch.frombuffer(text, dtype=torch.uint8).clone(),
        **tensors,
    }


def parse(tensors: Mapping[str, Tensor], sequences: Sequences, storage: Storage) -> SwappedSequence:
    """Check an export against a cache, and lay it out in that cache's pages."""
    description = _read_description(tensors)
    _check_match(description, _describe_cache(storage))
    length, firsts = description.get("length"), description.get("first_tokens")
    if type(length) is not int or length < 0:
        raise ValueError(f"load: the export's length must be a count of tokens, got {length!r}")
    if length > sequences.limits.max_length:
        raise ValueError(
            f"load: the export has {length} tokens, more than max_length "
            f"({sequences.limits.max_length})"
        )
    firsts = [_first_token(firsts, storage, n, x, length) for n, x in enumerate(sequences.tables)]

    def blank(like: list[Tensor], count: int, device: str = "cpu") -> list[Tensor]:
        return [torch.zeros(count, x.shape[1], dtype=torch.uint8, device=device) for x in like]

    # Check every tensor before anything is allocated: a description can claim any length.
    expected = {
        name: x for name, x in _states(storage, blank(storage.state_memory.tensors, 1, "meta"))
    }
    for number, (table, first) in enumerate(zip(sequences.tables, firsts, strict=True)):
        count = min(table.sink_tokens, first) + length - first
        pages = blank(storage.table_memory[number].tensors, 1, "meta")
        for name, x in _by_layer(storage, number, pages):
            expected[name] = x.new_empty(count, *x.shape[2:])
    _check_tensors(tensors, expected)

    rows = []
    for number, (table, first) in enumerate(zip(sequences.tables, firsts, strict=True)):
        # This cache may keep fewer tokens for `truncate` than the other did.
        kept = max(first, int(table.first_needed(length)))
        positions, columns = _positions(table, first, length), table.needed_columns(length, kept)
        wanted = (positions < table.sink_tokens) | (positions >= kept)
        pages = blank(storage.table_memory[number].tensors, len(columns))
        where = _places(table, columns, positions[wanted])
        for name, x in _by_layer(storage, number, pages):
            given = tensors[name].detach().cpu()
            x[where] = given if wanted.all() else given[torch.from_numpy(wanted)]
        rows.append(SwappedRow(kept, kept, columns, np.full(len(columns), NO_ID), pages))
    states = blank(storage.state_memory.tensors, 1)
    for name, state in _states(storage, states):
        state.copy_(tensors[name].detach())
    return SwappedSequence(length, MAX_COUNT, rows, states)


# The tensors


def _positions(table: PageTable, first: int, length: int) -> np.ndarray:
    return np.concatenate([np.arange(min(table.sink_tokens, first)), np.arange(first, length)])


def _places(table: PageTable, columns: np.ndarray, positions: np.ndarray) -> tuple[Tensor, Tensor]:
    """The page and offset of each position, among pages that hold `columns`."""
    pages = np.searchsorted(columns, positions // table.page_size)
    return torch.from_numpy(pages), torch.from_numpy(positions % table.page_size)


def _typed(data: Tensor, like: Tensor) -> Tensor:
    """Pages of bytes in the shape of `like`. Not every file format has the 8-bit types."""
    dtype = torch.uint8 if like.itemsize == 1 else like.dtype
    return data.view(dtype).view(len(data), *like.shape[1:])


def _by_layer(storage: Storage, table: int, pages: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each stored name, and its `[pages, page_size, ...]` view of a table's `pages`."""
    data = iter(pages)
    for pool in storage.pools_of(table):
        for name, like in pool.named_tensors().items():
            layers = _typed(next(data), like).unbind(1)
            yield from ((f"layers.{n}.{name}", x) for n, x in zip(pool.layers, layers, strict=True))


def _states(storage: Storage, rows: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    data = iter(rows)
    for number, states in storage.states.items():
        for index, like in enumerate(states):
            yield f"layers.{number}.state.{index}", _typed(next(data), like)[0]


def _check_tensors(tensors: Mapping[str, Tensor], expected: dict[str, Tensor]) -> None:
    def show(x: object) -> str:
        return f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__

    for name, like in expected.items():
        if name not in tensors:
            raise ValueError(f"load: the export is incomplete: it lacks {name!r}")
        if show(tensors[name]) != show(like):
            raise ValueError(
                f"load: the export's {name!r} must be {show(like)}, as its description says, "
                f"got {show(tensors[name])}"
            )
    for name in tensors:
        if str(name).startswith("layers.") and name not in expected:
            raise ValueError(f"load: the export has {name!r}, which its description does not")


# The description


def _describe_layer(layer: Layer) -> dict[str, Any]:
    if isinstance(layer, AttentionLayer):
        return {
            "type": "attention",
            "heads": int(layer.heads),
            "head_size": int(layer.head_size),
            "value_size": int(layer.value_size or layer.head_size),
            **LifeCycle.of(layer)._asdict(),
        }
    if isinstance(layer, LatentLayer):
        sizes = {"latent_size": int(layer.latent_size), "rotary_size": int(layer.rotary_size)}
        return {"type": "latent", **sizes}
    if isinstance(layer, SharedLayer):
        return {"type": "shared", "source": int(layer.source)}
    shapes = [list(map(int, shape)) for shape in layer.shapes]
    return {"type": "recurrent", "shapes": shapes, "dtype": dtype_name(layer.dtype)}


def _describe_cache(storage: Storage) -> dict[str, Any]:
    layers = list(map(_describe_layer, storage.blueprint.layers))
    return {"dtype": dtype_name(storage.blueprint.dtype), "layers": layers}


def _read_description(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"load: tensors must be a dict from export, got {type(tensors).__name__}")
    for name, dtype in (("version", torch.int64), ("description", torch.uint8)):
        if name not in tensors:
            raise ValueError(f"load: the export is incomplete: it lacks {name!r}")
        if not isinstance(tensors[name], Tensor) or tensors[name].dtype != dtype:
            raise ValueError(f"load: the export's {name!r} must be a tensor of {dtype}")
        if name == "version" and (version := tensors[name].flatten().tolist()) != [VERSION]:
            advice = "; it is from a newer jitkv" if version > [VERSION] else ""
            raise ValueError(
                f"load: the export's version must be {VERSION}, got {str(version)[1:-1]}{advice}"
            )
    try:
        description = json.loads(tensors["description"].cpu().numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"load: the export's description is cut or damaged: {error}") from None
    if not isinstance(description, dict):
        raise ValueError(f"load: the export's description is damaged: {description!r:.80}")
    return description


def _check_match(description: dict[str, Any], own: dict[str, Any]) -> None:
    if description.get("dtype") != own["dtype"]:
        raise ValueError(
            f"load: the export's dtype must be this cache's {own['dtype']}, "
            f"got {description.get('dtype')}"
        )
    layers = description.get("layers")
    if not isinstance(layers, list) or len(layers) != len(own["layers"]):
        got = len(layers) if isinstance(layers, list) else layers
        raise ValueError(
            f"load: the export must have this cache's {len(own['layers'])} layers, got {got}"
        )
    for number, (theirs, ours) in enumerate(zip(layers, own["layers"], strict=True)):
        if theirs != ours:
            raise ValueError(f"load: the export's layer {number} must be {ours}, got {theirs}")


def _first_token(firsts: Any, storage: Storage, number: int, table: PageTable, length: int) -> int:
    """Where the tokens of a table's layers start, past the sinks."""
    layers = [layer for pool in storage.pools_of(number) for layer in pool.layers]
    whole = isinstance(firsts, list) and len(firsts) == len(storage.blueprint.layers)
    first = firsts[layers[0]] if whole else None
    latest = max(int(table.cycle.first_visible(length)), 0)
    if (
        type(first) is not int
        or not 0 <= first <= latest
        or any(firsts[n] != first for n in layers)
    ):
        raise ValueError(
            f"load: the export's layers {layers} must hold the tokens from {latest} or earlier, "
            f"got first_tokens {firsts}"
        )
    return first
