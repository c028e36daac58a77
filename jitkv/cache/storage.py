"""Owns the cache's tensors: the pools, the recurrent states and the host tier's memory."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..formats import formats_named, pair_argument
from ..ops.copies import pinned_empty
from .blueprint import Blueprint, Sizes
from .layers import RecurrentLayer
from .pools import Pool
from .step import keep_in_place
from .transfers import PageMemory
from .views import PoolStats


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype | str:
    """A dtype, or the name of a format or a pair that is none."""
    key, value = formats_named("PagedKVCache: dtype", dtype)
    return pair_argument(key, value) or key.dtype


class Storage:
    """Pages come in kinds: one for each table, and then the checkpoints of recurrent states."""

    @torch.inference_mode(False)
    def __init__(self, blueprint: Blueprint, sizes: Sizes, on_device: Tensor) -> None:
        self.blueprint, self.sizes, self.device = blueprint, sizes, on_device.device
        self.on_gpu = self.device.type == "cuda"
        self.pools = blueprint.make_pools(sizes.pages, self.device)
        # The one place where a layer meets its pool, and through the pool its table.
        places = {n: (pool, index) for pool in self.pools for index, n in enumerate(pool.layers)}
        self.places = {number: places[owner] for number, owner in blueprint.owners.items()}
        self.table_memory = [
            PageMemory([x for pool in self.pools_of(table) for x in pool.page_tensors()], pages)
            for table, pages in enumerate(sizes.pages)
        ]

        rows = sizes.limits.max_sequences + 1
        self.states = {
            number: tuple(
                keep_in_place(on_device.new_zeros(rows, *shape, dtype=layer.dtype))
                for shape in layer.shapes
            )
            for number, layer in enumerate(blueprint.layers)
            if isinstance(layer, RecurrentLayer)
        }
        self.state_memory = PageMemory([x for each in self.states.values() for x in each], rows)
        self.checkpoint_memory: PageMemory | None = None

        kinds = zip(sizes.host_pages, [*self.table_memory, self.state_memory], strict=False)
        self.host_memory = [
            [self._host_empty(pages, x.shape[1]) for x in memory.tensors] for pages, memory in kinds
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty. Its device travels as a tensor, which `torch.load` can map."""
        return Storage, (self.blueprint, self.sizes, torch.empty(0, device=self.device))

    def __setstate__(self, state: object) -> None:
        """Only the first release's pickles have one. They would go on to name classes now gone."""
        raise ValueError("PagedKVCache: this was pickled by another version of jitkv")

    def _host_empty(self, *shape: int) -> Tensor:
        if self.on_gpu:
            return pinned_empty(shape, dtype=torch.uint8)
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def pools_of(self, table: int) -> list[Pool]:
        return [pool for pool in self.pools if pool.table == table]

    def memory(self, kind: int) -> PageMemory:
        """Checkpoints take memory only from the first one on."""
        if kind < len(self.table_memory):
            return self.table_memory[kind]
        if self.checkpoint_memory is None:
            count = self.sizes.limits.max_checkpoints
            with torch.inference_mode(False):
                tensors = [x.new_empty(count, x.shape[1]) for x in self.state_memory.tensors]
            self.checkpoint_memory = PageMemory(tensors, count)
        return self.checkpoint_memory

    def zero_states(self, rows: list[int]) -> None:
        if states := self.state_memory.tensors:
            torch._foreach_zero_([state[row] for row in rows for state in states])

    def copy_states(self, targets: Tensor, sources: Tensor) -> None:
        """All at once: a target row may also be a source."""
        for states in self.states.values():
            for state in states:
                state[targets] = state[sources]

    @cached_property
    def token_strides(self) -> list[np.ndarray]:
        """Per table, a column for each layer of each tensor: its address, page and token stride."""
        return [
            np.array(
                [
                    (layer.data_ptr(), layer.stride(0) * x.itemsize, layer.stride(1) * x.itemsize)
                    for pool in self.pools_of(table)
                    for x in pool.page_tensors()
                    for layer in x.unbind(1)
                ]
            ).T
            for table in range(len(self.table_memory))
        ]

    def stats(self, used_pages: list[int], sequences: int) -> Iterator[PoolStats]:
        for pool in self.pools:
            pages, used = self.sizes.pages[pool.table], used_pages[pool.table]
            size = sum(tensor.nbytes for tensor in pool.page_tensors())
            window = self.blueprint.cycles[pool.table].window
            yield PoolStats(
                pool.layers, pool.table, window, pages, used, size, size // pages * used
            )
        if self.states:
            size, rows = self.state_memory.nbytes, self.sizes.limits.max_sequences
            usage = (rows, sequences, size, size // (rows + 1) * sequences)
            yield PoolStats(tuple(self.states), None, None, *usage)
