"""The bookkeeping of a step: first a plan, which changes nothing, and then the pages."""

import functools
import struct
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter

import numpy as np

from .entries import int64_array, ranges
from .layers import require_integers
from .limits import require_at_most
from .sequences import Sequences
from .table import Growth


@dataclass(slots=True)
class Plan:
    """What a step would do. The arrays have one element for each of its sequences."""

    rows: np.ndarray
    counts: np.ndarray
    tokens: int
    longest: int
    before: np.ndarray  # the lengths without the new tokens
    lengths: np.ndarray
    first_columns: np.ndarray  # of the first new token, and its place in that page
    first_offsets: np.ndarray
    columns: np.ndarray  # how many there are with the new tokens
    newcomers: list[Hashable]
    started: list[int]  # their rows
    growths: list[Growth]  # per table


@dataclass(slots=True)
class Placement:
    """Where a step's tokens go."""

    row_starts: np.ndarray  # each sequence's first entry
    positions: np.ndarray  # per token, as are the next two
    entries: np.ndarray
    offsets: np.ndarray
    copies: list[tuple[np.ndarray, np.ndarray]]  # per table: shared pages, and their replacements


def plan_append(sequences: Sequences, tokens: Mapping[Hashable, int]) -> Plan:
    """Find room for `tokens[name]` more tokens of each sequence, known or new."""
    page_size, max_length = sequences.page_size, sequences.limits.max_length
    counts, total = _token_counts(tokens, max_length)
    sequences.refuse_drafts("begin_step", tokens)
    rows, newcomers, started = _rows_of(sequences, tokens)
    before = sequences.lengths[rows]
    lengths = before + counts
    longest = int(lengths[lengths.argmax()]) if total else 0
    if longest > max_length:
        raise _too_long(tokens, list(tokens)[lengths.argmax()], max_length)

    first_columns = before // page_size
    first_offsets = before - first_columns * page_size
    if total == len(rows):
        columns, spanned = first_columns + 1, total
    else:
        columns = sequences.columns(lengths)
        spanned = int((columns - first_columns).sum())
    new_pages, growths = spanned - int(np.count_nonzero(first_offsets)), []
    for number, table in enumerate(sequences.tables):
        growths.append(growth := table.plan(rows, before, first_columns, new_pages))
        sequences.require_pages("begin_step", number, growth.needed, growth.available)
    require_at_most("begin_step", "the tokens of a step", total, sequences.max_step_tokens)
    return Plan(
        rows, counts, total, longest, before, lengths, first_columns, first_offsets, columns,
        newcomers, started, growths,
    )  # fmt: skip


def append(sequences: Sequences, plan: Plan) -> Placement:
    """Carry out a plan whose table entries are reserved."""
    sequences.admit(plan.newcomers)
    sequences.lengths[plan.rows] = plan.lengths
    row_starts = sequences.entries.starts[plan.rows]
    tails = row_starts + plan.first_columns
    positions, entries, offsets = plan.before, tails, plan.first_offsets
    if plan.tokens > len(plan.rows):
        positions = ranges(plan.before, plan.counts)
        columns = positions // sequences.page_size
        entries = row_starts.repeat(plan.counts) + columns
        offsets = positions - columns * sequences.page_size
    new = entries[offsets == 0]
    sequences.entries.mark(new)
    growing = zip(sequences.tables, plan.growths, strict=True)
    copies = [table.grow(plan.rows, row_starts, growth, tails, new) for table, growth in growing]
    return Placement(row_starts, positions, entries, offsets, copies)


def require_counts(call: str, tokens: Mapping[Hashable, int]) -> None:
    for name, count in tokens.items():
        require_integers(call, 1, **{f"the token count of {name!r}": count})


def _rows_of(
    sequences: Sequences, names: Collection[Hashable]
) -> tuple[np.ndarray, list[Hashable], list[int]]:
    """The rows that `names` have or would get, the new names, and the rows of those."""
    try:
        if len(names) > 1:  # for fewer, `itemgetter` gives no tuple
            return int64_array(itemgetter(*names)(sequences.rows)), [], []
        return int64_array([sequences.rows[name] for name in names]), [], []
    except KeyError:
        newcomers = [name for name in names if name not in sequences.rows]
    sequences.refuse_swapped("begin_step", newcomers)
    started = sequences.peek_rows("begin_step", len(newcomers))
    rows = int64_array([*map(sequences.rows.get, names, repeat(-1))]).copy()
    rows[rows < 0] = started
    return rows, newcomers, started


@functools.lru_cache(maxsize=8)
def _ones(count: int) -> np.ndarray:
    return int64_array([1] * count)


def _token_counts(tokens: Mapping[Hashable, int], max_length: int) -> tuple[np.ndarray, int]:
    """The counts, and their sum."""
    values = [*tokens.values()]
    try:
        if values.count(1) == len(values) and type(sum(values)) is int:
            return _ones(len(values)), len(values)
        counts = int64_array(values)
        if counts.min() >= 1 and counts.max() <= max_length:
            return counts, int(counts.sum())
    except (struct.error, TypeError):
        pass
    require_counts("begin_step", tokens)
    raise _too_long(tokens, max(tokens, key=tokens.__getitem__), max_length)


def _too_long(tokens: Mapping[Hashable, int], name: Hashable, max_length: int) -> ValueError:
    return ValueError(
        f"begin_step: {tokens[name]} more tokens would make sequence {name!r} longer than "
        f"max_length ({max_length})"
    )
