"""One harmless call for each kernel that a cache can need.

Every slot and page is negative and every length zero, so nothing is read or written.
"""

from itertools import product

import torch

from ..build import store, target
from ..ops.recording import sources_of
from .indices import warm_batched_copy
from .layers import LatentLayer
from .pools import Options, Requests, ops
from .storage import Storage
from .transfers import warm_copy_pages

_REQUESTS, _COLUMNS = 2, 2


def warm(storage: Storage, dtype: torch.dtype, trees: bool) -> None:
    device = storage.device

    def calls() -> None:
        _warm_layers(storage, dtype, trees)
        warm_copy_pages(device)
        warm_batched_copy(device)

    if device.type != "meta":  # side by side; the calls alone would build one at a time
        store.ensure_all(sources_of(calls, target.of_device(device)))
    calls()


def _warm_layers(storage: Storage, dtype: torch.dtype, trees: bool) -> None:
    device = storage.device
    no_rows = torch.zeros(_REQUESTS + 1, dtype=torch.int32, device=device)
    zeros = no_rows.new_zeros(_REQUESTS)
    slots = torch.full((_REQUESTS,), -1, device=device)
    like = torch.empty(0, dtype=dtype, device=device)

    for layer, number in {storage.blueprint.as_attending(n): n for n in storage.places}.items():
        pool, index = storage.places[number]
        table = no_rows.new_full((_REQUESTS, _COLUMNS), -1)
        key_size, value_size = pool.key_size, pool.value_size
        if isinstance(layer, LatentLayer):
            key_size, value_size = layer.latent_size, layer.rotary_size
        key, value = (like.new_zeros(_REQUESTS, pool.heads, n) for n in (key_size, value_size))
        ops.compute_slots(table, no_rows, zeros, slots, storage.blueprint.page_size)
        pool.write(index, key, value, slots)

        query = like.new_zeros(_REQUESTS, layer.query_heads or pool.heads, pool.key_size)
        options = Options(1.0, layer.window, layer.sink_tokens, chunk=layer.chunk)
        prefixes = None
        if not isinstance(layer, LatentLayer):
            prefixes = ops.find_prefixes(table, zeros, storage.blueprint.page_size)
        masks = (None, torch.ones_like(slots)) if trees else (None,)
        steps = (None, None), (None, prefixes), (no_rows, None)
        for (starts, groups), tree in product(steps, masks):
            pool.attend(index, query, Requests(table, zeros, starts, tree, groups), options)
