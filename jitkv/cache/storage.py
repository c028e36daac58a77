"""Sorts a model's layers into tables and pools, and owns their memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..formats import format_named
from .layers import Layer, PagedLayer, RecurrentLayer
from .limits import Limits, check_layer, check_page_bytes
from .pools import Memory, Pool, new_pool, pool_kind
from .step import keep_in_place
from .views import PoolStats


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype | str:
    """A dtype, or the name of a format that is none."""
    format = format_named("PagedKVCache: dtype", dtype)
    return format.argument or format.dtype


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
        self._max_sequences, self.page_size = limits.max_sequences, limits.page_size
        life_cycles: dict[tuple[int | None, int], int] = {}
        members: dict[tuple[int, PagedLayer], list[int]] = defaultdict(list)
        for number, layer in enumerate(self.layers):
            if isinstance(layer, RecurrentLayer):
                for shape in layer.shapes:
                    nbytes = math.prod(map(int, shape)) * layer.dtype.itemsize
                    check_page_bytes(f"a state of layer {number}", nbytes)
            else:
                check_layer(number, layer)
                life_cycle = (layer.window and int(layer.window), int(layer.sink_tokens))
                table = life_cycles.setdefault(life_cycle, len(life_cycles))
                members[table, pool_kind(layer)].append(number)
        self.life_cycles = list(life_cycles)  # each table's window and sink tokens
        self.pages = [limits.pages(*life_cycle) for life_cycle in life_cycles]

        def make_pools(device: torch.device, pages: list[int]) -> list[Pool]:
            return [
                new_pool(kind, tuple(numbers), Memory(n, pages[n], limits.page_size, dtype, device))
                for (n, kind), numbers in members.items()
            ]

        for pool in make_pools(torch.device("meta"), [1] * len(self.pages)):
            for tensor in pool.page_tensors():
                check_page_bytes(f"a page of layers {list(pool.layers)}", tensor.nbytes)
        self.pools = make_pools(device, self.pages)
        # The one place where a layer meets its pool, and through the pool its table.
        self.places = {n: (pool, i) for pool in self.pools for i, n in enumerate(pool.layers)}
        self.page_tensors: list[list[Tensor]] = [[] for _ in self.pages]
        for pool in self.pools:
            self.page_tensors[pool.table] += pool.page_tensors()

        self.states: dict[int, tuple[Tensor, ...]] = {}
        for number, layer in enumerate(self.layers):
            if isinstance(layer, RecurrentLayer):
                shapes = [(limits.max_sequences + 1, *shape) for shape in layer.shapes]
                zeros = (torch.zeros(shape, dtype=layer.dtype, device=device) for shape in shapes)
                self.states[number] = tuple(map(keep_in_place, zeros))
        self.state_tensors = [state for states in self.states.values() for state in states]

    def stats(self, used_pages: list[int], sequences: int) -> Iterator[PoolStats]:
        for pool in self.pools:
            pages, used = self.pages[pool.table], used_pages[pool.table]
            size = sum(tensor.nbytes for tensor in pool.page_tensors())
            window, _ = self.life_cycles[pool.table]
            yield PoolStats(
                pool.layers, pool.table, window, pages, used, size, size // pages * used
            )
        if self.states:
            size, rows = sum(state.nbytes for state in self.state_tensors), self._max_sequences
            usage = (rows, sequences, size, size // (rows + 1) * sequences)
            yield PoolStats(tuple(self.states), None, None, *usage)
