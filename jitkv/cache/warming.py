"""One harmless call for each kernel that a cache can need.

Every slot and page is negative and every length zero, so nothing is read or written.
"""

import torch

from ..build import store, target
from ..ops.recording import sources_of
from .indices import warm_batched_copy
from .layers import LatentLayer
from .pools import Options, Requests, ops
from .storage import Storage
from .transfers import warm_copy_pages

_REQUESTS, _COLUMNS = 2, 2


def warm(storage: Storage, dtype: torch.dtype, device: torch.device) -> None:
    def calls() -> None:
        _warm_layers(storage, dtype, device)
        warm_copy_pages(device)
        warm_batched_copy(device)

    if device.type != "meta":  # side by side; the calls alone would build one at a time
        store.ensure_all(sources_of(calls, target.of_device(device)))
    calls()


def _warm_layers(storage: Storage, dtype: torch.dtype, device: torch.device) -> None:
    starts = torch.arange(_REQUESTS + 1, dtype=torch.int32, device=device)
    zeros, no_rows = starts.new_zeros(_REQUESTS), torch.zeros_like(starts)
    slots = torch.full((_REQUESTS,), -1, device=device)
    like = torch.empty(0, dtype=dtype, device=device)

    for layer, number in {storage.blueprint.as_attending(n): n for n in storage.places}.items():
        pool, index = storage.places[number]
        table = starts.new_full((_REQUESTS, _COLUMNS), -1)
        key_size, value_size = pool.key_size, pool.value_size
        if isinstance(layer, LatentLayer):
            key_size, value_size = layer.latent_size, layer.rotary_size
        key, value = (like.new_zeros(_REQUESTS, pool.heads, n) for n in (key_size, value_size))
        ops.compute_slots(table, no_rows, zeros, slots, storage.blueprint.page_size)
        pool.write(index, key, value, slots)
        pool.gather(index, table, starts, zeros, _REQUESTS, like)

        query = like.new_zeros(_REQUESTS, layer.query_heads or pool.heads, pool.key_size)
        options = Options(1.0, layer.window, layer.sink_tokens)
        for query_starts in (None, no_rows):
            pool.decode(index, query, Requests(table, zeros, query_starts), options)
