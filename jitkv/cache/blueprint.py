"""What a cache will allocate: its layers sorted into tables and pools, and the sizes of those."""

import bisect
import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .entries import most_entries
from .frames import ENTRY_BYTES, Size
from .layers import Layer, LifeCycle, PagedLayer, RecurrentLayer, SharedLayer, require_integers
from .limits import MAX_COUNT, Limits, check_layer, check_page_bytes, require_at_most
from .pools import Memory, Pool, new_pool, pool_kind

# Under max_bytes, where no layer has pages to bound them.
_RECURRENT_TOKENS = 1 << 20


class Blueprint:
    """Layers of one life cycle share a table, and those of equal size also a pool."""

    def __init__(self, layers: Sequence[Layer], page_size: int, dtype: torch.dtype | str) -> None:
        self.layers, self.page_size, self.dtype = tuple(layers), page_size, dtype
        if not self.layers or not all(isinstance(layer, Layer) for layer in self.layers):
            raise ValueError(
                "PagedKVCache: layers must be a list of AttentionLayer, LatentLayer, SharedLayer "
                f"and RecurrentLayer, at least one, got {layers!r}"
            )
        tables: dict[LifeCycle, int] = {}
        self._members: dict[tuple[int, PagedLayer], list[int]] = defaultdict(list)
        self.owners: dict[int, int] = {}  # for each layer that attends, whose keys it reads
        self.state_bytes: list[int] = []  # of each recurrent state, for one sequence
        for number, layer in enumerate(self.layers):
            if isinstance(layer, RecurrentLayer):
                for shape in layer.shapes:
                    self.state_bytes.append(math.prod(map(int, shape)) * layer.dtype.itemsize)
                    check_page_bytes(f"a state of layer {number}", self.state_bytes[-1])
            elif isinstance(layer, SharedLayer):
                self._share(number, layer)
            else:
                check_layer(number, layer)
                table = tables.setdefault(LifeCycle.of(layer), len(tables))
                self._members[table, pool_kind(layer)].append(number)
                self.owners[number] = number
        self.cycles = list(tables)

        self.page_bytes = [0] * len(tables)
        for pool in self.make_pools([1] * len(tables), torch.device("meta")):
            for tensor in pool.page_tensors():
                check_page_bytes(f"a page of layers {list(pool.layers)}", tensor.nbytes)
                self.page_bytes[pool.table] += tensor.nbytes

    def _share(self, number: int, layer: SharedLayer) -> None:
        if layer.source not in self.owners:
            raise ValueError(
                f"PagedKVCache: layer {number}'s source must be an earlier layer that attends, "
                f"got {layer.source}"
            )
        self.owners[number] = self.owners[layer.source]
        check_layer(number, self.as_attending(number))

    def as_attending(self, number: int) -> PagedLayer:
        """The layer whose keys layer `number` reads, with the query heads of the latter."""
        layer, owner = self.layers[number], self.layers[self.owners[number]]
        assert isinstance(owner, PagedLayer) and not isinstance(layer, RecurrentLayer)
        return dataclasses.replace(owner, query_heads=layer.query_heads or owner.query_heads)

    def make_pools(self, pages: Sequence[int], device: torch.device) -> list[Pool]:
        return [
            new_pool(kind, tuple(numbers), Memory(n, pages[n], self.page_size, self.dtype, device))
            for (n, kind), numbers in self._members.items()
        ]


@dataclasses.dataclass(frozen=True)
class Sizes:
    limits: Limits
    pages: tuple[int, ...]  # per table
    host_pages: tuple[int, ...] = ()  # per table, and then for checkpoints; () without a host tier
    largest_step: Size | None = None  # under max_bytes, which reserves its indices at once

    @property
    def max_step_tokens(self) -> int:
        return self.largest_step.rows if self.largest_step else MAX_COUNT

    @property
    def mirror_entries(self) -> int:
        """The most that the device's copy of all tables can have."""
        return len(self.pages) * most_entries(self.limits.max_sequences, self.limits.width)

    def device_bytes(self, blueprint: Blueprint) -> int:
        assert self.largest_step
        pools = sum(a * b for a, b in zip(self.pages, blueprint.page_bytes, strict=True))
        states = self.limits.max_sequences + 1 + self.limits.max_checkpoints
        entries = self.mirror_entries + self.largest_step.entries
        indices = entries * ENTRY_BYTES + self.largest_step.words * torch.int64.itemsize
        return pools + states * sum(blueprint.state_bytes) + indices


def size_cache(
    layers: Sequence[Layer],
    dtype: torch.dtype | str,
    max_bytes: int | None,
    host_bytes: int,
    **given: Any,
) -> tuple[Blueprint, Sizes]:
    """Check `PagedKVCache`'s arguments, and fit the pools to them. `given` has the `Limits`."""
    if given["max_tokens"] is None and max_bytes is None:
        raise ValueError("PagedKVCache: max_tokens or max_bytes must be given, got neither")
    require_integers("PagedKVCache", 0, host_bytes=host_bytes, max_bytes=max_bytes or 0)
    max_bytes = None if max_bytes is None else int(max_bytes)
    limits = Limits.with_defaults(given, max_tokens=1)
    blueprint = Blueprint(layers, limits.page_size, dtype)
    if given["max_tokens"] is None and max_bytes is not None:

        def sized(tokens: int) -> Sizes:
            chosen = Limits.with_defaults(given, tokens)
            return _with_largest_step(chosen, _pages(blueprint, chosen, fills_budget=True))

        choices = range(1, 1 + (MAX_COUNT if blueprint.cycles else _RECURRENT_TOKENS))
        most = bisect.bisect(choices, max_bytes, key=lambda n: sized(n).device_bytes(blueprint))
        sizes = sized(max(most, 1))
    elif max_bytes is not None:
        sizes = _with_largest_step(limits, _pages(blueprint, limits))
    else:
        sizes = Sizes(limits, _pages(blueprint, limits))
    for pages in sizes.pages:
        require_at_most("PagedKVCache", "the pages for max_tokens", pages, MAX_COUNT)
    if max_bytes is not None and (needed := sizes.device_bytes(blueprint)) > max_bytes:
        raise ValueError(
            f"PagedKVCache: max_bytes must be at least {needed} for max_tokens "
            f"{sizes.limits.max_tokens} and max_sequences {limits.max_sequences}, got {max_bytes}"
        )
    host_pages = _host_pages(blueprint, sizes, int(host_bytes))
    return blueprint, dataclasses.replace(sizes, host_pages=host_pages)


def _pages(blueprint: Blueprint, limits: Limits, fills_budget: bool = False) -> tuple[int, ...]:
    pages = [limits.pages(cycle) for cycle in blueprint.cycles]
    if fills_budget and pages:  # what the sequences cannot use holds prefixes
        cycles = blueprint.cycles
        pages[max(range(len(cycles)), key=lambda n: cycles[n].reach)] = limits.pages_for_all_tokens
    return tuple(pages)


def _with_largest_step(limits: Limits, pages: tuple[int, ...]) -> Sizes:
    tokens = min(pages) * limits.page_size if pages else limits.max_tokens
    rows = min(max(tokens, limits.max_sequences), MAX_COUNT)
    return Sizes(limits, pages, (), Size(len(pages), limits.max_sequences, rows, limits.width))


def _host_pages(blueprint: Blueprint, sizes: Sizes, host_bytes: int) -> tuple[int, ...]:
    """One page of each kind, and the rest in the proportions of the device."""
    if not host_bytes:
        return ()
    kinds = list(zip(sizes.pages, blueprint.page_bytes, strict=True))
    if blueprint.state_bytes:
        kinds.append((sizes.limits.max_checkpoints, sum(blueprint.state_bytes)))
    least = sum(nbytes for _, nbytes in kinds)
    if host_bytes < least:
        raise ValueError(
            f"PagedKVCache: host_bytes must be 0, or at least {least} for one page of every layer, "
            f"got {host_bytes}"
        )
    on_device = sum(pages * nbytes for pages, nbytes in kinds)
    return tuple(1 + pages * (host_bytes - least) // on_device for pages, _ in kinds)
