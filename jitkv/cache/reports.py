"""Fills in what the cache tells its user."""

import torch

from .blueprint import Blueprint
from .pools import Pool, ops
from .prefixes import Prefixes
from .sequences import Sequences
from .step import Step
from .stepper import Stepper
from .storage import Storage
from .views import CacheStats, LayerView


def layer_view(
    step: Step, pool: Pool, index: int, blueprint: Blueprint, contiguous: bool
) -> LayerView:
    table, slots = step._tables[pool.table], step._slots[pool.table]
    scale, offset = (len(pool.layers), index) if contiguous else (1, 0)
    if contiguous:
        slots, size = torch.empty_like(slots), blueprint.page_size
        ops.compute_slots(table, step.starts, step.seq_lens, slots, size, scale, offset)
    named = pool.named_tensors().items()
    views = {name: x.flatten(0, 1) if contiguous else x[:, index] for name, x in named}
    cycle = blueprint.cycles[pool.table]
    return LayerView(
        key_cache=views["key"],
        value_cache=views.get("value"),
        layout=pool.layout,
        cache_dtype=pool.cache_dtype,
        key_scale=views.get("key_scale"),
        value_scale=views.get("value_scale"),
        page_table=table,
        page_scale=scale,
        page_offset=offset,
        seq_lens=step.seq_lens,
        query_starts=step.starts,
        slots=slots,
        window=cycle.window,
        sink_tokens=cycle.sink_tokens,
        chunk=cycle.chunk,
        tree=step.tree,
    )


def cache_stats(
    sequences: Sequences, storage: Storage, stepper: Stepper, prefixes: Prefixes
) -> CacheStats:
    resident, used = len(sequences.rows), [table.allocator.used for table in sequences.tables]
    page_bytes = [*storage.blueprint.page_bytes, sum(storage.blueprint.state_bytes)]
    kinds = [(tiers, page_bytes[tiers.kind]) for tiers in prefixes.kinds]
    on_host = [(tiers.host, nbytes) for tiers, nbytes in kinds if tiers.host is not None]
    bookkeeping = sequences.nbytes + stepper.builder.host_nbytes + prefixes.tree.nbytes
    bookkeeping += sum(memory.tickets.nbytes for memory in storage.table_memory)
    return CacheStats(
        steps=stepper.count,
        tables_prepared=stepper.builder.tables_prepared,
        sequences=resident,
        offloaded_sequences=len(sequences.swapped),
        offloaded_bytes=sum(each.nbytes for each in sequences.swapped.values()),
        pools=tuple(storage.stats(used, resident)),
        index_bytes=stepper.builder.nbytes,
        host_index_bytes=bookkeeping + sum(host.nbytes for host, _ in on_host),
        checkpoint_bytes=storage.checkpoint_memory.nbytes if storage.checkpoint_memory else 0,
        hits=prefixes.hits,
        misses=prefixes.misses,
        hit_tokens=prefixes.hit_tokens,
        missed_tokens=prefixes.missed_tokens,
        evictions=sum(tiers.device.evictions for tiers, _ in kinds),
        cached_bytes=sum(tiers.device.cached_count * nbytes for tiers, nbytes in kinds),
        host_cached_bytes=sum(host.cached_count * nbytes for host, nbytes in on_host),
    )
