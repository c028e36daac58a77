"""Sorts a model's layers into tables and pools, and owns their memory."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..formats import CACHE_DTYPES, TILED_ROWS, dtype_name
from .layers import LatentLayer, Layer, PagedLayer, RecurrentLayer, require_integers
from .pools import AttentionPool, LatentPool, Memory, Pool, pool_kind
from .step import keep_in_place
from .table import PageTable
from .views import PoolStats

DTYPE_NAMES = (*map(dtype_name, CACHE_DTYPES), TILED_ROWS)


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype | str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise ValueError(
            f"PagedKVCache: dtype must be one of {', '.join(DTYPE_NAMES)}, got {dtype!r}"
        )
    return name if name == TILED_ROWS else getattr(torch, name)


@dataclasses.dataclass(frozen=True)
class Limits:
    max_tokens: int
    max_sequences: int
    max_length: int
    max_chunk: int
    page_size: int
    max_rollback: int

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            require_integers("PagedKVCache", 0 if name == "max_rollback" else 1, **{name: value})
            object.__setattr__(self, name, int(value))  # numpy's integers would wrap around

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def new_table(self, window: int | None, sink_tokens: int) -> PageTable:
        """A table with enough pages for any sequences that keep to the limits."""
        per_sequence = width = self._pages_for(self.max_length)
        if window is not None:
            # The span that is kept may start anywhere in a page.
            span = window - 1 + self.max_rollback + self.max_chunk + self.page_size - 1
            per_sequence = min(width, self._pages_for(span) + self._pages_for(sink_tokens))
        # Each sequence may end in a page with a single token.
        wasted = min(self.max_sequences, self.max_tokens) * (self.page_size - 1)
        pages = min(self.max_sequences * per_sequence, (self.max_tokens + wasted) // self.page_size)
        shape = (self.max_sequences, width)
        return PageTable(window, sink_tokens, self.max_rollback, self.page_size, pages, shape)


class Storage:
    def __init__(
        self,
        layers: Sequence[Layer],
        limits: Limits,
        dtype: torch.dtype | str,
        device: torch.device,
    ) -> None:
        self.layers = tuple(layers)
        if not self.layers or not all(isinstance(layer, Layer) for layer in self.layers):
            raise ValueError(
                "PagedKVCache: layers must be a list of AttentionLayer, LatentLayer and "
                f"RecurrentLayer, at least one, got {layers!r}"
            )
        self._max_sequences = limits.max_sequences
        life_cycles: dict[tuple[int | None, int], int] = {}
        members: dict[tuple[int, PagedLayer], list[int]] = defaultdict(list)
        self.states: dict[int, tuple[Tensor, ...]] = {}
        for number, layer in enumerate(self.layers):
            if isinstance(layer, RecurrentLayer):
                shapes = [(limits.max_sequences + 1, *shape) for shape in layer.shapes]
                zeros = (torch.zeros(shape, dtype=layer.dtype, device=device) for shape in shapes)
                self.states[number] = tuple(map(keep_in_place, zeros))
            else:
                life_cycle = (layer.window and int(layer.window), int(layer.sink_tokens))
                table = life_cycles.setdefault(life_cycle, len(life_cycles))
                members[table, pool_kind(layer)].append(number)

        self.tables = [limits.new_table(*life_cycle) for life_cycle in life_cycles]
        self.pools: list[Pool] = []
        # The one place where a layer meets its pool, and through the pool its table.
        self.places: dict[int, tuple[Pool, int]] = {}
        for (table, kind), numbers in members.items():
            memory = Memory(table, self.tables[table].pages, limits.page_size, dtype, device)
            if isinstance(kind, LatentLayer):
                pool: Pool = LatentPool(kind, tuple(numbers), memory)
            else:
                pool = AttentionPool(kind, tuple(numbers), memory)
            self.pools.append(pool)
            self.places.update((number, (pool, index)) for index, number in enumerate(numbers))

        self.page_tensors: list[list[Tensor]] = [[] for _ in self.tables]
        for pool in self.pools:
            self.page_tensors[pool.table] += pool.page_tensors()
        self.state_tensors = [state for states in self.states.values() for state in states]

    def stats(self, used_pages: list[int], sequences: int) -> Iterator[PoolStats]:
        for pool in self.pools:
            table, used = self.tables[pool.table], used_pages[pool.table]
            size = sum(tensor.nbytes for tensor in pool.page_tensors())
            usage = (table.pages, used, size, size // table.pages * used)
            yield PoolStats(pool.layers, pool.table, table.window, *usage)
        if self.states:
            size, rows = sum(state.nbytes for state in self.state_tensors), self._max_sequences
            usage = (rows, sequences, size, size // (rows + 1) * sequences)
            yield PoolStats(tuple(self.states), None, None, *usage)
