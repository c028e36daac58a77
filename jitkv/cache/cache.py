"""The cache object."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from numbers import Integral
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from . import snapshot, warming
from .indices import StepBuilder
from .layers import Layer, require_integers
from .limits import MAX_COUNT, Limits, require_at_most
from .pools import Options, Pool, Requests, ops
from .prefill import attend_runs, suits_sdpa
from .sequences import OutOfPages, Sequences
from .step import Step
from .storage import Storage, parse_dtype
from .transfers import Selection, Transfers, copy_pages
from .views import CacheStats, LayerState, LayerView

T = TypeVar("T")


class PagedKVCache:
    """The keys, values and recurrent states of a model's sequences.

    Layers with the same window share a page table, and those of equal size also a pool. Callers
    name a layer and never pick a table, so no layer can read through another's.

    Any `max_sequences` sequences fit that have `max_tokens` tokens in all and at most `max_length`
    each. `max_chunk` is the most that one sequence appends in a step: the smaller it is, the
    smaller the pools of windowed layers. Windows keep `max_rollback` more tokens for `truncate`.
    8-bit dtypes get a scale for each token and head. One thread and one stream drive a cache.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        max_tokens: int,
        max_sequences: int = 64,
        max_length: int | None = None,
        max_rollback: int = 0,
        page_size: int = 16,
        dtype: torch.dtype | str = torch.bfloat16,
        device: torch.device | str | None = None,
        max_chunk: int | None = None,
    ) -> None:
        length = max_tokens if max_length is None else max_length
        chunk = length if max_chunk is None else max_chunk
        limits = Limits(max_tokens, max_sequences, length, chunk, page_size, max_rollback)
        self._allocate(layers, limits, parse_dtype(dtype), torch.empty(0, device=device).device)

    @torch.inference_mode(False)
    def _allocate(
        self,
        layers: Sequence[Layer],
        limits: Limits,
        dtype: torch.dtype | str,
        device: torch.device,
        sequences: Sequences | None = None,
    ) -> None:
        self._limits, self.max_length, self.page_size = limits, limits.max_length, limits.page_size
        self.dtype, self.device, self._on_gpu = dtype, device, device.type == "cuda"
        self._storage = Storage(layers, limits, dtype, device)
        self.layers = self._storage.layers
        self._sequences = sequences or Sequences(self._storage.life_cycles, limits)
        self._builder = StepBuilder(self._sequences, device)
        self._transfers = Transfers(self._sequences.tables, device)
        self._host_copies: dict[Hashable, list[list[Tensor]]] = {}
        self._step: Step | None = None
        self._step_lost_pages = False
        self._steps = 0
        self._can_copy = False

    def __copy__(self) -> NoReturn:
        raise TypeError(
            "copy.copy: two caches cannot share their pools; use copy.deepcopy, or fork a sequence"
        )

    def __getstate__(self) -> tuple[int, snapshot.Snapshot]:
        self._transfers.finish()
        host_copies = {
            name: [list(map(snapshot.as_bytes, part)) for part in host]
            for name, host in self._host_copies.items()
        }
        return snapshot.VERSION, snapshot.Snapshot(
            self.layers, self._limits, self.dtype, torch.empty(0, device=self.device),
            self._sequences, list(map(snapshot.read_pages, self._in_use())), host_copies,
            self._steps, self._builder.tables_prepared,
        )  # fmt: skip

    def __setstate__(self, state: object) -> None:
        saved = snapshot.checked(state)
        device = saved.on_device.device
        self._allocate(saved.layers, saved.limits, saved.dtype, device, saved.sequences)
        self._steps, self._builder.tables_prepared = saved.steps, saved.tables_prepared
        for selection, contents in zip(self._in_use(), saved.contents, strict=True):
            snapshot.write_pages(selection, contents)
        for name, outline in self._sequences.offloaded.items():
            host = self._transfers.host_copy(self._selections(0, outline.columns))
            for tensor, data in zip(chain(*host), chain(*saved.host_copies[name]), strict=True):
                snapshot.as_bytes(tensor).copy_(data)
            self._host_copies[name] = host

    def _in_use(self) -> list[Selection]:
        pages = [np.flatnonzero(table.holders) for table in self._sequences.tables]
        rows = np.array([*self._sequences.rows.values()], np.int64)
        paged = zip(self._storage.page_tensors, pages, strict=True)
        return [*paged, (self._storage.state_tensors, rows)]

    # A step

    def begin_step(self, tokens: Mapping[Any, int], pad_to: int | None = None) -> Step:
        """Make room for `tokens[name]` more tokens of each sequence; a new name starts one.

        The step's rows follow the order of `tokens`, padded to `pad_to` rows. Steps of one padded
        size keep their addresses. Call this outside a compiled or captured graph.
        """
        self._refuse_capture("begin_step")
        if pad_to is not None:
            require_integers("begin_step", 0, pad_to=pad_to)
            require_at_most("begin_step", "pad_to", pad_to, MAX_COUNT)
            pad_to = int(pad_to)
        if self._transfers.in_flight:
            rows = self._sequences.rows
            self._transfers.settle([rows[name] for name in tokens if name in rows])
        plan = self._with_room(lambda: self._sequences.plan(tokens))
        if pad_to is not None and plan.tokens > pad_to:
            raise ValueError(
                f"begin_step: pad_to must be at least the step's {plan.tokens} tokens, got {pad_to}"
            )
        frame = self._builder.prepare(plan, pad_to)
        self._end_step()

        placed = self._sequences.append(plan)
        for tensors, pairs in zip(self._storage.page_tensors, placed.copies, strict=True):
            copy_pages(tensors, tensors, pairs)
        if plan.started and (states := self._storage.state_tensors):
            self._transfers.settle(plan.started)
            torch._foreach_zero_([state[row] for row in plan.started for state in states])
        self._step = self._builder.build(tuple(tokens), plan, placed, frame, pad_to is not None)
        self._steps += 1
        return self._step

    def write(self, step: Step, layer: int, key: Tensor, value: Tensor | None = None) -> None:
        """Store the step's keys and values, each `[rows, heads, size]`.

        A latent layer takes the latent as `key` and the rotary part as `value`, or whole rows.
        """
        pool, index = self._place("write", step, layer)
        rows = step.positions.shape[0]
        if key.shape[0] != rows:
            raise ValueError(f"write: key must have the step's {rows} rows, got {key.shape[0]}")
        pool.write(index, key, value, step._slots[pool.table])
        step._used = True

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

        The options are `decode`'s; `window` may narrow the layer's own. A latent layer takes the
        absorbed query and needs `softmax_scale`. Padded rows give zeros.
        """
        pool, index = self._place("attend", step, layer)
        table = self._sequences.tables[pool.table]
        options = Options(softmax_scale, window or table.window, table.sink_tokens, softcap, sinks)
        pool.check(query, step.positions.shape[0], options)
        if window is not None and not (
            isinstance(window, (Integral, torch.SymInt)) and 0 < window <= (table.window or window)
        ):
            raise ValueError(
                f"attend: window must be a positive integer within layer {layer}'s own "
                f"({table.window}), got {window!r}"
            )
        # `decode` is right for any number of queries, and in a graph SDPA would fix the lengths.
        compiling = torch.compiler.is_compiling()
        if compiling or step._runs is None or not suits_sdpa(options) or self._capturing():
            requests = Requests(step._tables[pool.table], step.seq_lens, step._query_starts)
            return pool.decode(index, query, requests, options)
        return attend_runs(step, pool, index, query, options)

    def view(self, step: Step, layer: int, contiguous: bool = False) -> LayerView:
        """The layer's memory and indices, for other kernels. Nothing is copied.

        The caches are strided, and the table's entries are their pages. For kernels that ignore
        strides, `contiguous` gives the whole pool, with a `page_scale` and `page_offset`.
        """
        pool, index = self._place("view", step, layer)
        step._used = True
        if not torch.compiler.is_compiling() and not self._capturing():
            self._builder.clear_stale_entries()
        table, slots = step._tables[pool.table], step._slots[pool.table]
        scale, offset = (len(pool.layers), index) if contiguous else (1, 0)
        if contiguous:
            slots = torch.empty_like(slots)
            size = self.page_size
            ops.compute_slots(table, step.starts, step.seq_lens, slots, size, scale, offset)
        views = [x.flatten(0, 1) if contiguous else x[:, index] for x in pool.page_tensors()]
        caches, scales = views[: len(pool.caches)], views[len(pool.caches) :]
        return LayerView(
            key_cache=caches[0],
            value_cache=caches[1] if len(caches) > 1 else None,
            layout=pool.layout,
            cache_dtype=pool.cache_dtype,
            key_scale=scales[0] if scales else None,
            value_scale=scales[1] if len(scales) > 1 else None,
            page_table=table,
            page_scale=scale,
            page_offset=offset,
            seq_lens=step.seq_lens,
            query_starts=step.starts,
            slots=slots,
            window=self._sequences.tables[pool.table].window,
            sink_tokens=self._sequences.tables[pool.table].sink_tokens,
        )

    def state(self, step: Step, layer: int) -> LayerState:
        """A recurrent layer's states, to update in place. A new sequence's are zero."""
        self._check_step("state", step)
        if layer not in self._storage.states:
            raise self._wrong_layer("state", layer, "a recurrent layer")
        step._used = True
        return LayerState(self._storage.states[layer], step._state_rows)

    # Sequences

    def __contains__(self, name: Hashable) -> bool:
        return name in self._sequences.rows or name in self._sequences.offloaded

    def length(self, name: Hashable) -> int:
        """The sequence's tokens, those of the current step included."""
        if name in self._sequences.offloaded:
            return self._sequences.offloaded[name].length
        return int(self._sequences.lengths[self._sequences.row("length", name)])

    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start `target` as a copy of `source`. They share pages until one writes to them."""
        if target in self:
            raise ValueError(f"fork: there is a sequence {target!r} already")
        self._share("fork", {target: source})

    def reorder(self, sources: Mapping[Any, Hashable]) -> None:
        """Make each key a fork of what its value was, all at once, as beam search does."""
        self._share("reorder", sources)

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
        self._note_loss(lengths)

    def offload(self, name: Hashable) -> None:
        """Move a sequence to host memory, and give up its pages and its place in the cache."""
        self._refuse_capture("offload")
        row = self._sequences.row("offload", name)
        self._transfers.settle([])
        outline, pages = self._sequences.outline(row)
        selections = self._selections(row, pages)
        host = self._transfers.host_copy(selections)
        self._transfers.move(selections, host, row, to_host=True)
        self._sequences.evict(name)
        self._sequences.offloaded[name], self._host_copies[name] = outline, host
        self._note_loss([name])
        self._note_copy([name])

    def restore(self, name: Hashable) -> None:
        """Bring an offloaded sequence back. Steps without it do not wait for the copy."""
        self._refuse_capture("restore")
        if name not in self._sequences.offloaded:
            raise ValueError(f"restore: there is no offloaded sequence {name!r}")
        row, pages = self._with_room(lambda: self._sequences.readmit(name))
        self._note_reuse()
        try:
            host = self._host_copies[name]
            self._transfers.move(self._selections(row, pages), host, row, to_host=False)
        except BaseException:  # a failed build, say: the host copy is still whole
            self._sequences.offloaded[name] = self._sequences.outline(row)[0]
            self._sequences.evict(name)
            raise
        del self._host_copies[name]

    def free(self, name: Hashable) -> None:
        """Forget a sequence, offloaded or not."""
        if name in self._sequences.offloaded:
            del self._sequences.offloaded[name], self._host_copies[name]
            return
        self._sequences.row("free", name)
        self._sequences.evict(name)
        self._note_loss([name])

    def stats(self) -> CacheStats:
        """Counts so far, and each pool's pages and bytes. Does not wait for the device."""
        resident = len(self._sequences.rows)
        used = [self._transfers.used_pages(table) for table in range(len(self._sequences.tables))]
        saved = [x for host in self._host_copies.values() for part in host for x in part]
        return CacheStats(
            steps=self._steps,
            tables_prepared=self._builder.tables_prepared,
            sequences=resident,
            offloaded_sequences=len(self._host_copies),
            offloaded_bytes=sum(x.nbytes for x in saved),
            pools=tuple(self._storage.stats(used, resident)),
            index_bytes=self._builder.nbytes,
            host_index_bytes=self._sequences.nbytes + self._builder.host_nbytes,
        )

    def warm(self, input_dtype: torch.dtype | None = None) -> None:
        """Build every kernel that this cache will need, and change nothing.

        It assumes each layer's `query_heads`, and inputs whose heads lie side by side. Their dtype
        defaults to the cache's, or to bf16 for an 8-bit cache.
        """
        if input_dtype is None:
            input_dtype = torch.bfloat16
            if isinstance(self.dtype, torch.dtype) and self.dtype.itemsize > 1:
                input_dtype = self.dtype
        warming.warm(self._storage, input_dtype, self.device)

    def _share(self, call: str, sources: Mapping[Any, Hashable]) -> None:
        self._refuse_capture(call)
        if not self._can_copy:  # built now, so that no step can fail halfway through
            warming.warm_copies(self._storage)
            self._can_copy = True
        target_rows, source_rows = self._sequences.share(call, sources)
        self._transfers.settle(target_rows + source_rows)
        self._note_reuse()
        self._note_loss(target for target, source in sources.items() if target != source)
        if self._storage.states and sources:
            self._note_copy([*sources, *sources.values()])
            targets, origins = self._builder.upload(np.array(target_rows + source_rows)).chunk(2)
            for state in self._storage.state_tensors:
                state[targets] = state[origins]

    def _selections(self, row: int, pages: list[np.ndarray]) -> list[Selection]:
        paged = zip(self._storage.page_tensors, pages, strict=True)
        return [*paged, (self._storage.state_tensors, np.array([row]))]

    def _with_room(self, take: Callable[[], T]) -> T:
        """Pages that only a copy in flight still holds are waited for, as a last resort."""
        try:
            return take()
        except OutOfPages:
            if not self._transfers.in_flight:
                raise
        self._transfers.settle()
        return take()

    def _note_loss(self, names: Iterable[Hashable]) -> None:
        if self._step is not None and not self._step_lost_pages:
            self._step_lost_pages = not set(names).isdisjoint(self._step.sequences)

    def _note_reuse(self) -> None:
        """A step whose memory may have gone to another sequence must not write any more."""
        if self._step_lost_pages:
            self._end_step()

    def _note_copy(self, names: Iterable[Hashable]) -> None:
        """A copy made before the step has run would miss what the step writes."""
        step = self._step
        if step is not None and not step._used and not set(names).isdisjoint(step.sequences):
            self._end_step()

    def _end_step(self) -> None:
        if self._step is not None:
            self._step._valid = False
        self._step, self._step_lost_pages = None, False

    def _capturing(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    def _refuse_capture(self, call: str) -> None:
        if self._capturing():
            raise RuntimeError(f"{call}: a replay would not repeat this; call it outside the graph")

    def _check_step(self, call: str, step: Step) -> None:
        if not step._valid:
            raise ValueError(
                f"{call}: step must be this cache's current step, got one that a later "
                "begin_step, fork, reorder, offload or restore has ended"
            )
        # Comparing the steps themselves would tie a compiled graph to one of them.
        if self._step is None or step.positions is not self._step.positions:
            raise ValueError(f"{call}: step must be this cache's current step, got another cache's")
        if not step._can_be_captured and not torch.compiler.is_compiling() and self._capturing():
            raise ValueError(
                f"{call}: a captured step needs pad_to, as the tables of other steps move when "
                "their sequences grow"
            )

    def _place(self, call: str, step: Step, layer: int) -> tuple[Pool, int]:
        self._check_step(call, step)
        if layer not in self._storage.places:
            raise self._wrong_layer(call, layer, "an attention or latent layer")
        return self._storage.places[layer]

    def _wrong_layer(self, call: str, layer: int, expected: str) -> ValueError:
        known = layer in range(len(self.layers))
        found = type(self.layers[layer]).__name__ if known else f"there are {len(self.layers)}"
        return ValueError(f"{call}: layer must be the index of {expected}, got {layer!r} ({found})")
