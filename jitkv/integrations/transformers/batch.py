"""Maps transformers' padded rectangle of tokens onto the cache's ragged steps."""

import numpy as np
import torch
from torch import Tensor

from jitkv.cache import PagedKVCache, Step


class Batch:
    """Row `i` of the batch is sequence `i` of the cache. Padding is never stored.

    A forward pass is pending from `begin` until its last layer is written. One that fails on the
    way is rolled back by whatever comes next.
    """

    def __init__(self, cache: PagedKVCache) -> None:
        self.cache = cache
        self.size = 0
        self.step: Step | None = None
        self.pending = False
        self.kept_rows: Tensor | None = None  # of the flattened rectangle; None if all
        self._columns = 0  # those of a pending pass included
        self._real = np.zeros((0, 0), bool)  # the last pass's columns
        self._padding = np.zeros((0, 0), bool)  # all columns up to the last that has any

    @property
    def columns(self) -> int:
        return self._columns - (self._real.shape[1] if self.pending else 0)

    @property
    def decoding(self) -> bool:
        return self.pending and self._real.shape[1] == 1 and self.kept_rows is None

    def begin(self, size: int, new_columns: int, mask: Tensor | None) -> None:
        """Start a forward pass. Models ask once for each kind of mask, so a repeat is harmless."""
        expected = (self.size if self.columns else size, self.columns + new_columns)
        found = (size, expected[1]) if mask is None else tuple(mask.shape)
        if found != expected:
            raise ValueError(
                f"paged_cache: with {self.columns} columns cached, the batch and its attention "
                f"mask must be {list(expected)}, got {list(found)}; reset() starts a new batch"
            )
        if not new_columns:
            raise ValueError("paged_cache: the input must have at least one token, got none")
        real = np.ones((size, new_columns), bool)
        if mask is not None:
            whole = mask.cpu().numpy().astype(bool)
            self._check_cached(whole[:, : self.columns])
            real = whole[:, self.columns :]
        if self.pending and np.array_equal(real, self._real):
            return
        self.remove_columns(0)

        counts = enumerate(real.sum(1).tolist())
        # Only padded steps keep their shapes as sequences grow, which a compiled decode step needs.
        pad_to = size if new_columns == 1 and real.all() else None
        self.step = self.cache.begin_step({row: count for row, count in counts if count}, pad_to)
        self.size, self.kept_rows = size, None
        if not real.all():
            self.kept_rows = torch.from_numpy(np.flatnonzero(real)).to(self.cache.device)
            padding = np.zeros(expected, bool)
            padding[: len(self._padding), : self._padding.shape[1]] = self._padding
            padding[:, -new_columns:] = ~real
            self._padding = padding
        self._columns, self._real, self.pending = expected[1], real, True

    def _check_cached(self, mask: np.ndarray) -> None:
        """A stored token cannot be hidden, and padding was never stored."""
        padding = self._padding[:, : mask.shape[1]]
        width = padding.shape[1]
        if not mask[:, width:].all() or (width and (mask[:, :width] == padding).any()):
            raise ValueError(
                f"paged_cache: the attention mask of the {self.columns} cached columns must stay "
                "as it was, got another; reset() starts a new batch"
            )

    def remove_columns(self, count: int) -> None:
        """Drop the last `count` columns, and those of a pending pass."""
        columns = max(0, self.columns - count)
        if columns == self._columns:
            return
        if columns == 0:
            self._keep_rows([])
            self._padding = np.zeros((0, 0), bool)
        else:
            padding = self._padding[:, :columns]
            padded = padding.sum(1).tolist() or [0] * self.size
            rows = [row for row in range(self.size) if row in self.cache]
            self.cache._truncate({row: columns - padded[row] for row in rows})
            self._padding = padding
        self._columns, self.pending = columns, False

    def select(self, sources: list[int]) -> None:
        """Make row `i` what row `sources[i]` was."""
        self.remove_columns(0)
        if not self.columns:
            return
        sources = np.arange(self.size)[sources].tolist()
        self._keep_rows(sources)
        if len(self._padding):
            self._padding = self._padding[sources]

    def _keep_rows(self, sources: list[int]) -> None:
        # A row that has had nothing but padding is not in the cache.
        moves = {row: source for row, source in enumerate(sources) if source in self.cache}
        if moves:
            self.cache.reorder(moves)
        for row in range(self.size):
            if row not in moves and row in self.cache:
                self.cache.free(row)
        self.size = len(sources)

    def to_rows(self, states: Tensor) -> Tensor:
        """`[batch, heads, columns, size]` as dense `[tokens, heads, size]`."""
        rows = states.transpose(1, 2).flatten(0, 1)
        return (rows if self.kept_rows is None else rows[self.kept_rows]).contiguous()

    def to_rectangle(self, rows: Tensor, size: int, columns: int) -> Tensor:
        """`[tokens, heads, size]` as `[batch, columns, heads, size]`, with zeros for padding."""
        if self.kept_rows is not None:
            rows = rows.new_zeros(size * columns, *rows.shape[1:]).index_copy_(
                0, self.kept_rows, rows
            )
        return rows.unflatten(0, (size, columns))
