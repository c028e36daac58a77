"""What a batch's columns hold: which are padding, which tokens, and how those were run."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from .models import LengthRules

NO_ID = -1  # of a token that came as an embedding


class Inputs(NamedTuple):
    """What is known of the tokens of a pass. Nobody may change the tensors afterwards."""

    ids: Tensor | None = None  # [batch, columns]
    positions: Tensor | None = None  # [..., batch or 1, columns]; None stands for the columns'
    is_opaque: bool = True  # whether more went into the keys than ids and positions
    has_content: bool = True  # whether that was embeddings or images, which ids cannot make again


class Columns(NamedTuple):
    """Each is `[batch, columns]`.

    A token is *plain* if its keys are those that its id, after the ids before it, would get in any
    batch. Only a row's leading plain tokens may be published or matched. Padding counts as plain.
    """

    real: np.ndarray
    ids: np.ndarray
    plain: np.ndarray

    def leading_plain_ids(self, row: int) -> np.ndarray:
        return self.ids[row, self.real[row] & np.logical_and.accumulate(self.plain[row])]

    def until(self, column: int) -> "Columns":
        return Columns(*(part[:, :column] for part in self))


class History:
    """A pass is only noted at first, since reading its ids would wait for the device."""

    def __init__(self, size: int, rules: LengthRules, is_recurrent: bool) -> None:
        self._rules, self._is_recurrent = rules, is_recurrent
        self._read = Columns(*(np.zeros((size, 0), dtype) for dtype in (bool, np.int64, bool)))
        self._noted: list[tuple[np.ndarray, Inputs]] = []
        self.salt: str | None = None  # under which the rows were started
        self.is_doubted = False  # whether the rows may hold other tokens than these
        self.content_until = 0  # the end of the first pass with content

    def note(self, real: np.ndarray, inputs: Inputs, end: int) -> None:
        self._noted.append((real, inputs))
        if inputs.has_content and not self.content_until:
            self.content_until = end

    @property
    def columns(self) -> Columns:
        if self._noted:
            parts, lengths = [self._read], self._read.real.sum(1)
            start = self._read.real.shape[1]
            for real, inputs in self._noted:
                parts.append(self._columns_of(real, inputs, start, lengths))
                start, lengths = start + real.shape[1], lengths + real.sum(1)
            self._read = Columns(*(np.concatenate(each, 1) for each in zip(*parts, strict=True)))
            self._noted = []
        return self._read

    def read_prompt(self, real: np.ndarray, inputs: Inputs) -> Columns:
        """Choose the salt for a first pass, and say what its columns would hold."""
        self.salt = self._rules.salt(int(real.sum(1).max()))
        return self._columns_of(real, inputs, 0, np.zeros(len(real), np.int64))

    def _columns_of(
        self, real: np.ndarray, inputs: Inputs, start: int, lengths: np.ndarray
    ) -> Columns:
        ids = np.full(real.shape, NO_ID) if inputs.ids is None else inputs.ids.cpu().numpy()
        if inputs.is_opaque:
            return Columns(real, ids, ~real)
        end, ranks = start + real.shape[1], lengths[:, None] + real.cumsum(1) - 1
        positions = np.arange(start, end)
        if inputs.positions is not None:
            positions = inputs.positions.cpu().numpy()
        plain = (positions == ranks).reshape(-1, *real.shape).all(0)
        longest, is_padded = int(positions.max()) + 1, ranks[:, -1].min() + 1 < end
        plain &= self._rules.salt(longest) == self.salt
        plain &= self._rules.can_be_shared(longest, end if is_padded else 0)
        # A recurrent module runs over padding too, and only a state of zeros is left as it was.
        return Columns(real, ids, np.where(real, plain, (ranks < 0) | (not self._is_recurrent)))

    def keep(self, columns: Columns) -> None:
        self._read, self._noted = columns, []
        self.content_until = self.content_until if not columns.plain.all() else 0
        self.content_until = min(self.content_until, columns.real.shape[1])

    def is_continued_by(self, ids: np.ndarray, real: np.ndarray | None) -> bool:
        """Whether a prompt is these columns and more, as far as can be told."""
        own = self.columns
        size, width = own.real.shape
        if self.is_doubted or len(ids) != size or ids.shape[1] <= width:
            return False
        if real is not None and not np.array_equal(real[:, :width], own.real):
            return False
        return bool(((ids[:, :width] == own.ids) | (own.ids == NO_ID) | ~own.real).all())

    def is_needed_by(self, ids: np.ndarray, real: np.ndarray | None) -> bool:
        """Whether some row of a prompt starts with tokens that its ids alone cannot make again."""
        first = self.columns.until(self.content_until)
        texts = ids if real is None else [row[kept] for row, kept in zip(ids, real, strict=True)]
        starts = [row[kept] for row, kept in zip(first.ids, first.real, strict=True)]
        return any(
            len(text) >= len(start) > 0 and ((text[: len(start)] == start) | (start == NO_ID)).all()
            for start in starts
            for text in texts
        )
