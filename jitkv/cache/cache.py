"""The cache object: the public calls, each handed to the part that does the work."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from . import drafts, export, snapshot, warming
from .append import plan_append, require_counts
from .blueprint import size_cache
from .checkpoints import Checkpoints
from .drafts import Indices
from .layers import Layer, SharedLayer
from .pools import Options, Pool, Requests
from .prefixes import Prefixes, TokenIds, check_salt, require_written
from .reports import cache_stats, layer_view
from .sequences import OutOfPages, Sequences
from .step import Step
from .stepper import Stepper
from .storage import Storage, parse_dtype
from .swap import Swap
from .tiers import Tiers
from .transfers import Transfers
from .views import CacheStats, LayerState, LayerView


class PagedKVCache:
    """The keys, values and recurrent states of a model's sequences.

    Layers with the same window share a page table, and those of equal size also a pool. Callers
    name a layer and never pick a table, so no layer can read through another's.

    Any `max_sequences` sequences fit that have `max_tokens` tokens in all and at most `max_length`
    each. `max_bytes` bounds the memory on the device, and sets `max_tokens` if that is not given.
    `max_chunk` is the most that one sequence appends in a step: the smaller it is, the smaller the
    pools of windowed layers. Windows keep `max_rollback` more tokens for `truncate`.

    `dtype` is a torch dtype, "int4", "nvfp4", "fp8_ds_mla", or a pair for K and V such as
    "int8,int4". Formats of 8 and 4 bits get scales for each token and head.

    Evicted prefixes move to `host_bytes` of pinned memory. Recurrent layers keep the states of up
    to `max_checkpoints` prefixes on the device. One thread and one stream drive a cache.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        max_tokens: int | None = None,
        max_sequences: int = 64,
        max_length: int | None = None,
        max_rollback: int = 0,
        page_size: int = 16,
        dtype: torch.dtype | str = torch.bfloat16,
        device: torch.device | str | None = None,
        max_chunk: int | None = None,
        max_bytes: int | None = None,
        host_bytes: int = 0,
        max_checkpoints: int | None = None,
    ) -> None:
        blueprint, sizes = size_cache(
            layers, parse_dtype(dtype), max_bytes, host_bytes, max_tokens=max_tokens,
            max_sequences=max_sequences, max_length=max_length, max_chunk=max_chunk,
            page_size=page_size, max_rollback=max_rollback, max_checkpoints=max_checkpoints,
        )  # fmt: skip
        self._storage = storage = Storage(blueprint, sizes, torch.empty(0, device=device))
        self._sequences = sequences = Sequences(blueprint.cycles, sizes)
        self._transfers = transfers = Transfers(storage)
        self._tiers = [
            Tiers(n, table.allocator, storage, transfers)
            for n, table in enumerate(sequences.tables)
        ]
        self._stepper = Stepper(sequences, storage, self._tiers, transfers)
        self._swap = Swap(sequences, storage, self._tiers, transfers)
        checkpoints = Checkpoints(storage, transfers) if storage.states else None
        self._prefixes = Prefixes(sequences, self._tiers, checkpoints, transfers)
        self.layers, self.dtype, self.device = blueprint.layers, blueprint.dtype, storage.device
        self.max_tokens, self.max_length = sizes.limits.max_tokens, sizes.limits.max_length
        self.page_size = blueprint.page_size

    # A step

    def fits(self, tokens: Mapping[Any, int]) -> bool:
        """Whether `begin_step(tokens)` would succeed. Changes nothing."""
        try:
            plan_append(self._sequences, tokens)
        except OutOfPages:
            return False
        except ValueError:
            require_counts("fits", tokens)
            return False
        return True

    def begin_step(
        self,
        tokens: Mapping[Any, int],
        pad_to: int | None = None,
        parents: Mapping[Any, Indices] | None = None,
    ) -> Step:
        """Make room for `tokens[name]` more tokens of each sequence; a new name starts one.

        The step's rows follow the order of `tokens`, padded to `pad_to` rows. Steps of one padded
        size keep their addresses. Call this outside a compiled or captured graph.

        `parents[name]`, integers `[tokens[name]]`, makes those tokens a tree of drafts: each is the
        index of an earlier one of them, or -1 to follow the sequence's last token.
        """
        self._refuse_capture("begin_step")
        return self._stepper.begin(tokens, pad_to, parents)

    def write(self, step: Step, layer: int, key: Tensor, value: Tensor | None = None) -> None:
        """Store the step's keys and values, each `[rows, heads, size]` in a float dtype.

        A latent layer takes the latent as `key` and the rotary part as `value`, or whole rows.
        """
        pool, index = self._place("write", step, layer)
        if isinstance(self.layers[layer], SharedLayer):
            raise self._wrong_layer("write", layer, "a layer with keys of its own")
        rows = step.positions.shape[0]
        if key.shape[0] != rows:
            raise ValueError(f"write: key must have the step's {rows} rows, got {key.shape[0]}")
        pool.write(index, key, value, step._slots[pool.table])
        self._stepper.note_write(step, layer)

    def attend(
        self,
        step: Step,
        layer: int,
        query: Tensor,
        softmax_scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Causal attention of `query`, `[rows, query_heads, size]`, after the layer's `write`.

        The options are the op's, with `sinks` as fp32 `[query_heads]`; `window` may narrow the
        layer's own. A latent layer takes the absorbed query and needs `softmax_scale`. Returns
        `[rows, query_heads, value size]` in the query's float dtype. Padded rows give zeros.
        """
        pool, index = self._place("attend", step, layer)
        cycle = self._storage.blueprint.cycles[pool.table]
        keys_seen = window or cycle.window
        options = Options(softmax_scale, keys_seen, cycle.sink_tokens, softcap, sinks, cycle.chunk)
        pool.check(query, step.positions.shape[0], options)
        if window is not None and not (
            isinstance(window, (Integral, torch.SymInt)) and 0 < window <= (cycle.window or window)
        ):
            raise ValueError(
                f"attend: window must be a positive integer within layer {layer}'s own "
                f"({cycle.window}), got {window!r}"
            )
        table, prefixes = step._tables[pool.table], self._stepper.prefixes(step, pool.table)
        requests = Requests(table, step.seq_lens, step._query_starts, step.tree, prefixes)
        return pool.attend(index, query, requests, options)

    def view(self, step: Step, layer: int, contiguous: bool = False) -> LayerView:
        """The layer's memory and indices, for other kernels. Nothing is copied.

        The caches are strided, and the table's entries are their pages. For kernels that ignore
        strides, `contiguous` gives the whole pool, with a `page_scale` and `page_offset`.
        """
        pool, index = self._place("view", step, layer)
        self._stepper.note_write(step, layer)
        if not torch.compiler.is_compiling() and not self._stepper.capturing():
            self._stepper.builder.clear_stale_entries()
        return layer_view(step, pool, index, self._storage.blueprint, contiguous)

    def state(self, step: Step, layer: int) -> LayerState:
        """A recurrent layer's states, to update in place. A new sequence's are zero."""
        self._stepper.check("state", step)
        if layer not in self._storage.states:
            raise self._wrong_layer("state", layer, "a recurrent layer")
        self._stepper.note_write(step, layer)
        return LayerState(self._storage.states[layer], step._state_rows)

    def accept(self, name: Hashable, path: Indices) -> None:
        """Keep one path of a sequence's tree of drafts as its next tokens, and drop the rest.

        `path`, integers `[kept]`, leads from a root from parent to child. It may be empty.
        """
        self.accept_all({name: path})

    def accept_all(self, paths: Mapping[Any, Indices]) -> None:
        """`accept` for several sequences, in one launch."""
        self._refuse_capture("accept")
        checked = drafts.check_paths(self._sequences, paths)
        self._stepper.note_move(checked)
        drafts.accept(checked, self._sequences, self._storage, self._tiers, self._stepper.builder)

    # Prefixes

    def match(self, name: Hashable, token_ids: TokenIds, salt: Hashable = None) -> int:
        """Start sequence `name` on the longest cached prefix of `token_ids`, and return its length.

        `token_ids` are 64-bit integers `[tokens]`, in a list or a tensor. The length is less than
        theirs, so that there is a token to run. Sequences with different salts share nothing.
        """
        self._before_copies("match")
        hit = self._prefixes.match(name, token_ids, salt)
        self._stepper.note_reuse()
        return hit

    def publish(self, name: Hashable, token_ids: TokenIds) -> None:
        """Let later sequences match this one, whose tokens are `token_ids`, integers `[tokens]`.

        Ids past the sequence's length are ignored. Call this after the forward pass.
        """
        self._before_copies("publish")
        self._prefixes.publish(name, token_ids, self._stepper.written("publish", name))

    def forget_prefixes(self) -> None:
        """Drop every cached prefix. Sequences that have tokens now go on, but publish no more."""
        self._prefixes.forget()

    # Sequences

    @property
    def sequences(self) -> tuple[Hashable, ...]:
        """The names of the resident sequences, and then of the offloaded ones."""
        return (*self._sequences.rows, *self._sequences.swapped)

    def __contains__(self, name: Hashable) -> bool:
        return name in self._sequences

    def length(self, name: Hashable) -> int:
        """The sequence's tokens, those of the current step included."""
        return self._sequences.length("length", name)

    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start `target` as a copy of `source`. They share pages until one writes to them."""
        self._sequences.refuse_known("fork", target)
        self._share("fork", {target: source})

    def reorder(self, sources: Mapping[Any, Hashable]) -> None:
        """Make each key a fork of what its value was, all at once, as beam search does."""
        self._share("reorder", sources)

    def _share(self, call: str, sources: Mapping[Any, Hashable]) -> None:
        self._before_copies(call)
        rows = np.concatenate(self._sequences.share(call, sources))
        self._prefixes.share(sources)
        self._stepper.note_share(sources)
        self._transfers.wait_for_rows(rows)
        if self._storage.states and sources:
            self._storage.copy_states(*self._stepper.builder.upload(rows).chunk(2))

    def truncate(self, name: Hashable, length: int) -> None:
        """Keep the first `length` tokens.

        Without recurrent layers, a sequence can always go back to `max_rollback` tokens before
        the start of its furthest step.
        """
        self._truncate({name: length})

    def _truncate(self, lengths: Mapping[Any, int]) -> None:
        for name, length in lengths.items():
            if self._storage.states and length != self.length(name):
                raise ValueError(
                    f"truncate: recurrent layers hold the state of sequence {name!r} only at "
                    f"length {self.length(name)}, got {length}; fork before the step instead"
                )
        self._sequences.truncate(lengths)
        self._stepper.note_cut(lengths)

    def free(self, name: Hashable) -> None:
        """Forget a sequence, offloaded or not. Its published pages stay cached."""
        if self._sequences.swapped.pop(name, None) is None:
            self._sequences.row("free", name)
            self._sequences.remove(name)
            self._stepper.note_cut({name: 0})
        self._prefixes.leave(name)

    # Sequences that travel

    def offload(self, name: Hashable) -> None:
        """Move a sequence to host memory, and give up its pages and its place in the cache."""
        self._before_copies("offload")
        swapped = self._swap.copy_out(name, self._stepper.written("offload", name))
        self._stepper.note_copy([name])
        self._sequences.remove(name)
        self._stepper.note_cut({name: 0})
        self._sequences.swapped[name] = swapped

    def restore(self, name: Hashable) -> None:
        """Bring an offloaded sequence back. Steps without it do not wait for the copy."""
        self._before_copies("restore")
        if name not in self._sequences.swapped:
            raise ValueError(f"restore: there is no offloaded sequence {name!r}")
        self._swap.copy_in("restore", name, self._sequences.swapped[name])
        del self._sequences.swapped[name]
        self._stepper.note_reuse()

    def export(self, name: Hashable) -> dict[str, Tensor]:
        """A sequence, offloaded or not, as tensors on the host that are ready for safetensors."""
        self._before_copies("export")
        self._sequences.refuse_drafts("export", [name])
        written = self._stepper.written("export", name)
        require_written("export", name, self.length(name), written)
        return export.export(self._swap.read(name), self._sequences, self._storage)

    def load(self, name: Hashable, tensors: Mapping[str, Tensor], salt: Hashable = None) -> None:
        """Start sequence `name` from what `export` gave, in a cache of the same layers and dtype.

        `salt` is the one under which it will publish.
        """
        self._before_copies("load")
        self._sequences.refuse_known("load", name)
        check_salt("load", salt)
        self._swap.copy_in("load", name, export.parse(tensors, self._sequences, self._storage))
        self._prefixes.set_salt(name, salt)
        self._stepper.note_reuse()

    # The whole cache

    def stats(self) -> CacheStats:
        """Counts so far, and each pool's pages and bytes. Does not wait for the device."""
        return cache_stats(self._sequences, self._storage, self._stepper, self._prefixes)

    def warm(self, input_dtype: torch.dtype | None = None, trees: bool = False) -> None:
        """Build every kernel that this cache will need, and change nothing.

        It assumes each layer's `query_heads`, and inputs whose heads lie side by side. Their dtype
        defaults to the cache's, or to bf16 for a quantised one. `trees` adds those for `parents`.
        """
        if input_dtype is None:
            input_dtype = torch.bfloat16
            if isinstance(self.dtype, torch.dtype) and self.dtype.itemsize > 1:
                input_dtype = self.dtype
        warming.warm(self._storage, input_dtype, trees)

    def __copy__(self) -> NoReturn:
        raise TypeError(
            "copy.copy: two caches cannot share their pools; use copy.deepcopy, or fork a sequence"
        )

    def __getstate__(self) -> tuple[Any, ...]:
        self._transfers.side.synchronize()
        contents = snapshot.read(self._sequences, self._storage, self._prefixes.kinds)
        return snapshot.VERSION, vars(self), contents

    def __setstate__(self, state: Any) -> None:
        if not isinstance(state, tuple) or state[0] != snapshot.VERSION:
            raise ValueError("PagedKVCache: this was pickled by another version of jitkv")
        vars(self).update(state[1])
        self.device = self._storage.device
        snapshot.write(self._sequences, self._storage, self._prefixes.kinds, state[2])

    # Checks

    def _refuse_capture(self, call: str) -> None:
        if self._stepper.capturing():
            raise RuntimeError(f"{call}: a replay would not repeat this; call it outside the graph")

    def _before_copies(self, call: str) -> None:
        """For calls that copy pages, or after which a step may."""
        self._refuse_capture(call)
        self._transfers.build()

    def _place(self, call: str, step: Step, layer: int) -> tuple[Pool, int]:
        self._stepper.check(call, step)
        if layer not in self._storage.places:
            raise self._wrong_layer(call, layer, "an attention, latent or shared layer")
        return self._storage.places[layer]

    def _wrong_layer(self, call: str, layer: int, expected: str) -> ValueError:
        known = layer in range(len(self.layers))
        found = type(self.layers[layer]).__name__ if known else f"there are {len(self.layers)}"
        return ValueError(f"{call}: layer must be the index of {expected}, got {layer!r} ({found})")
