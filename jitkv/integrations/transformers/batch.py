"""Maps transformers' padded rectangle of tokens onto the cache's sequences."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitkv.cache import PagedKVCache, RecurrentLayer, Step
from jitkv.cache.layers import LifeCycle, PagedLayer

from .forward_pass import ForwardPass
from .history import Columns, History, Inputs
from .masks import check_gaps
from .models import Description, LengthRules

NEW_BATCH = "reset() starts a new batch"


class WatchedCache(PagedKVCache):
    """Notes every call that changes the tokens of the sequences `watched`."""

    watched = range(0)
    has_changed = False

    def _note(self, names: Iterable[Hashable]) -> None:
        self.has_changed = self.has_changed or any(name in self.watched for name in names)

    def begin_step(self, tokens: Mapping[Any, int], *args: Any, **kwargs: Any) -> Step:
        step = super().begin_step(tokens, *args, **kwargs)
        self._note(tokens)
        return step

    def _share(self, call: str, sources: Mapping[Any, Hashable]) -> None:
        super()._share(call, sources)
        self._note(sources)

    def _truncate(self, lengths: Mapping[Any, int]) -> None:
        super()._truncate(lengths)
        self._note(lengths)

    def free(self, name: Hashable) -> None:
        super().free(name)
        self._note([name])

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self._note(self.watched)


class Batch:
    """Row `i` of the batch is sequence `i` of the cache. Padding is never stored.

    A pass that fails on the way stays open, and is rolled back by whatever comes next.
    """

    def __init__(self, paged: WatchedCache, layers: Description, rules: LengthRules) -> None:
        self.paged, self.forward_pass, self._rules = paged, ForwardPass(paged, layers), rules
        self._is_recurrent = any(isinstance(layer, RecurrentLayer) for layer in layers)
        cycles = {LifeCycle.of(layer) for layer in paged.layers if isinstance(layer, PagedLayer)}
        self._windows = [cycle for cycle in cycles if cycle.drops_tokens]
        self._start(0)

    def _start(self, size: int) -> None:
        self.size, self.history = size, History(size, self._rules, self._is_recurrent)
        self.paged.watched, self.paged.has_changed = range(size), False
        self._columns = 0  # those of an open pass included, as in the lengths
        self._lengths = np.zeros(size, np.int64)
        self._has_gaps = False  # padding after some row's first token

    @property
    def columns(self) -> int:
        return self._columns - (self.forward_pass.columns if self.forward_pass.is_open else 0)

    # A pass

    def begin(self, size: int, count: int, mask: Tensor | None, inputs: Inputs) -> None:
        """Open a pass of `size` by `count` tokens. `mask` is `[size, all columns]`."""
        self.remove_columns(0)
        real = self.read_mask(size, count, mask)
        self._check_rows(size)
        if size != self.size:
            self.clear(size)
        before, counts = self._lengths, real.sum(1)
        if self._is_recurrent and before[counts == 0].any():
            raise ValueError(
                "paged_cache: with recurrent layers, a row that has tokens must get one in every "
                "pass, got only padding"
            )
        has_gaps = self._has_gaps or bool((~real & (before[:, None] + real.cumsum(1) > 0)).any())
        if has_gaps and self._windows:
            whole = np.concatenate([self.history.columns.real, real], 1)
            check_gaps(whole, self.columns, self._windows)

        is_dense = bool(real.all())
        tokens = {row: each for row, each in enumerate(counts.tolist()) if each}
        # Only padded steps keep their shapes as sequences grow, which a compiled decode step needs.
        step = self.paged.begin_step(tokens, size if count == 1 and is_dense else None)
        self._has_gaps = has_gaps
        self._open(step, real, inputs)
        if not is_dense:
            self.forward_pass.kept_tokens = self._indices(real)
            self.forward_pass.kept_rows = None if counts.all() else self._indices(counts)

    def begin_decoding(self, size: int, mask: Tensor | None, inputs: Inputs) -> None:
        """`begin` for a token of `generate`'s own, whose mask is known without reading it."""
        if (
            self.paged.has_changed
            or self._has_gaps
            or self.forward_pass.is_open
            or size != self.size
        ):
            self.begin(size, 1, mask, inputs)
        else:
            step = self.paged.begin_step(dict.fromkeys(range(size), 1), size)
            self._open(step, np.ones((size, 1), bool), inputs)

    def begin_unseen(self, size: int, count: int, mask: Tensor | None) -> None:
        """`begin` for unknown tokens. Models ask for each kind of mask, so a repeat is harmless."""
        if self.forward_pass.is_open and not self.forward_pass.layers_done:
            real = (
                np.ones((size, self.columns + count), bool) if mask is None else mask.cpu().numpy()
            )
            if self.forward_pass.columns == count and np.array_equal(
                real, self.history.columns.real
            ):
                return
        self.begin(size, count, mask, Inputs())

    def _open(self, step: Step, real: np.ndarray, inputs: Inputs) -> None:
        self.paged.has_changed = False
        self._columns += real.shape[1]
        self._lengths += real.sum(1)
        self.history.note(real, inputs, self._columns)
        self.forward_pass.open(step, *real.shape)

    def _indices(self, flags: np.ndarray) -> Tensor:
        return torch.from_numpy(np.flatnonzero(flags)).to(self.paged.device)

    def read_mask(self, size: int, count: int, mask: Tensor | None) -> np.ndarray:
        """Which of the new tokens are real. A stored token cannot be hidden, nor padding shown."""
        columns = self.columns
        expected = (self.size if columns else size, columns + count)
        found = (size, expected[1]) if mask is None else tuple(mask.shape)
        if found != expected or size != expected[0]:
            raise ValueError(
                f"paged_cache: with {columns} columns cached, the batch and its attention "
                f"mask must be {list(expected)}, got {list(found)}; {NEW_BATCH}"
            )
        if not count:
            raise ValueError("paged_cache: the input must have at least one token, got none")
        if mask is None:
            real, is_same = np.ones((size, count), bool), (self._lengths == columns).all()
        else:
            whole = mask.bool().cpu().numpy().copy()
            real = whole[:, columns:]
            is_same = not columns or np.array_equal(whole[:, :columns], self.history.columns.real)
        if not is_same:
            raise ValueError(
                f"paged_cache: the attention mask of the {columns} cached columns must stay "
                f"as it was, got {'none' if mask is None else 'another'}; {NEW_BATCH}"
            )
        return real

    # Changes made through `paged`

    def notice_changes(self) -> None:
        self.history.is_doubted |= self.paged.has_changed
        self.paged.has_changed = False

    def _check_rows(self, size: int) -> None:
        self.notice_changes()
        for row, expected in enumerate(self._lengths.tolist() if self.columns else [0] * size):
            length = self.paged.length(row) if row in self.paged else 0
            if length != expected:
                raise ValueError(
                    f"paged_cache: row {row} of the batch has {expected} tokens, but its sequence "
                    f"in cache.paged has {length}; crop() shortens a batch, and {NEW_BATCH}"
                )

    # Prefixes

    def retire(self) -> None:
        """End the batch, and keep what is known of it as prefixes."""
        self.remove_columns(0)
        self.notice_changes()
        if self.columns and not self.history.is_doubted:
            columns = self.history.columns
            for row in filter(self.paged._sequences.rows.__contains__, range(self.size)):
                ids = columns.leading_plain_ids(row)
                is_whole = columns.plain[row].all()
                if len(ids) and (is_whole or not self._is_recurrent):
                    self.paged.publish(row, ids)
        self.clear()

    def resume(self, mask: Tensor | None, inputs: Inputs, most: int) -> int:
        """Start an empty batch on up to `most` columns of a prompt. Returns how many it had."""
        assert inputs.ids is not None
        size, count = inputs.ids.shape
        real = self.read_mask(size, count, mask)
        self._check_rows(size)
        check_gaps(real, 0, self._windows)
        self.clear(size)
        prompt = self.history.read_prompt(real, inputs)
        try:
            columns = self._match(prompt, most)
        except BaseException:
            self.clear()
            raise
        self._keep(prompt.until(columns))
        return columns

    def _match(self, prompt: Columns, columns: int) -> int:
        """Rows resume at one column, so the first that some row lacks ends the hit of all."""
        rows = np.flatnonzero(prompt.real.any(1)).tolist()
        texts = {row: prompt.leading_plain_ids(row) for row in rows}
        while texts:
            for row, ids in texts.items():
                if row in self.paged:
                    self.paged.free(row)
                # The last id is never matched, so any will do where there is no other.
                hit = self.paged.match(row, ids if len(ids) else [0], self.history.salt)
                columns = min(columns, int(np.flatnonzero(prompt.real[row])[hit]))
            texts = {}
            for row in rows:
                wanted = int(prompt.real[row, :columns].sum())
                try:
                    self.paged.truncate(row, wanted)
                except ValueError:  # a window or a recurrent state cannot go back that far
                    texts[row] = prompt.leading_plain_ids(row)[: wanted + 1]
        return columns

    # Rows and columns

    def _keep(self, columns: Columns) -> None:
        self.size, self._columns = columns.real.shape
        self.paged.watched, self.paged.has_changed = range(self.size), False
        self._lengths = columns.real.sum(1)
        self._has_gaps = bool((columns.real[:, :-1] > columns.real[:, 1:]).any())
        self.history.keep(columns)
        self.forward_pass.is_open = False

    def clear(self, size: int = 0) -> None:
        """Free the rows, and make the batch `size` empty ones."""
        self._keep_rows([])
        self._start(size)
        self.forward_pass.is_open = False

    def remove_columns(self, count: int) -> None:
        """Drop the last `count` columns, and those of an open pass."""
        columns = max(0, self.columns - count)
        if columns == self._columns:
            return
        if columns == 0:
            self.clear()
            return
        self.notice_changes()
        kept = self.history.columns.until(columns)
        if self._is_recurrent and self.forward_pass.is_open:
            # Some states have moved on. Without the rows, a pass that would go on is refused.
            self._keep_rows([])
            self.history.is_doubted = True
        lengths = enumerate(kept.real.sum(1).tolist())
        self.paged._truncate({row: length for row, length in lengths if row in self.paged})
        self._keep(kept)

    def select(self, sources: list[int]) -> None:
        """Make row `i` what row `sources[i]` was."""
        self.remove_columns(0)
        if self.columns:
            self.notice_changes()
            sources = np.arange(self.size)[sources].tolist()
            self._keep_rows(sources)
            self._keep(Columns(*(part[sources] for part in self.history.columns)))

    def _keep_rows(self, sources: list[int]) -> None:
        # A row that has had nothing but padding may not be in the cache.
        moves = {row: source for row, source in enumerate(sources) if source in self.paged}
        if moves:
            self.paged.reorder(moves)
        for row in range(self.size):
            if row not in moves and row in self.paged:
                self.paged.free(row)
