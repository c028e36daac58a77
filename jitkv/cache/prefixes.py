"""Prefix caching: starting a sequence on cached pages, and offering its pages to later ones."""

import contextlib
import operator
import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .allocator import NO_ID
from .checkpoints import Checkpoints
from .entries import int64_array
from .limits import require_at_most
from .prefix_tree import PrefixTree
from .sequences import Sequences
from .table import PageTable
from .tiers import Tiers
from .transfers import Transfers

TokenIds = Sequence[int] | Tensor | np.ndarray


class _Prefix(NamedTuple):
    """What one sequence has matched or published."""

    salt: Hashable = None
    length: int = 0
    ids: Sequence[np.ndarray] = ()  # per table, for each column
    state: int = NO_ID
    fork: int = 0  # where its prompt left the tree, if it could not resume there
    is_stale: bool = False  # it is older than the last `forget_prefixes`


class Prefixes:
    def __init__(
        self,
        sequences: Sequences,
        tiers: list[Tiers],
        checkpoints: Checkpoints | None,
        transfers: Transfers,
    ) -> None:
        self._sequences, self._tiers, self._transfers = sequences, tiers, transfers
        self._checkpoints, self._page_size = checkpoints, sequences.page_size
        self.kinds = [*tiers, checkpoints.tiers] if checkpoints else tiers
        self.tree = PrefixTree(len(tiers), self._page_size)
        self._of: dict[Hashable, _Prefix] = {}
        self.hits = self.misses = self.hit_tokens = self.missed_tokens = 0

    def _tables(self) -> list[tuple[PageTable, Tiers]]:
        return list(zip(self._sequences.tables, self._tiers, strict=True))

    def _exists(self, kind: int, ids: np.ndarray) -> np.ndarray:
        return self.kinds[kind].locate(ids)[1]

    # Matching

    def match(self, name: Hashable, token_ids: TokenIds, salt: Hashable) -> int:
        sequences = self._sequences
        sequences.refuse_known("match", name)
        check_salt("match", salt)
        tokens = token_array("match", token_ids, sequences.limits.max_length + 1)
        if not len(tokens):
            raise ValueError("match: token_ids must have at least one token, got none")
        most = sequences.limits.max_length
        require_at_most("match", "the length of token_ids (max_length)", len(token_ids), most)
        sequences.peek_rows("match", 1)

        # 1. The lengths to choose from. The last token is left for the model to run.
        path = self.tree.walk(salt, tokens[:-1])
        ids = self.tree.ids(path)
        checkpoints = self.tree.checkpoints(path, tokens[:-1]) if self._checkpoints else {}
        lengths = np.arange(1, ids.shape[1] + 1) * self._page_size
        if self._checkpoints:
            lengths = np.array(list(checkpoints), np.int64)

        # 2. The longest for which every table has what it needs, and room to bring it back.
        places = [tiers.locate(own) for tiers, own in zip(self._tiers, ids, strict=True)]
        usable = np.ones(len(lengths), bool)
        if checkpoints:
            usable = self._exists(-1, np.array([each[-1] for each in checkpoints.values()]))
        for (table, tiers), place in zip(self._tables(), places, strict=True):
            prices = _prices_to_resume(table, tiers.prices(*place), lengths)
            if checkpoints:
                tails = np.array([each[tiers.kind] for each in checkpoints.values()])
                prices += tiers.prices(*tiers.locate(tails)) * (lengths % self._page_size > 0)
            usable &= prices <= table.allocator.available
        hit = int(lengths[usable].max(initial=0))

        # 3. Start the sequence there.
        whole, checkpoint = hit // self._page_size, checkpoints.get(hit)
        known = ids.shape[1] * self._page_size
        prefix = _Prefix(salt, hit, list(ids[:, :whole]), fork=known if known > hit else 0)
        if checkpoint is not None:
            prefix = self._with_checkpoint(prefix, checkpoint)
        self._start(name, prefix, [pages[:whole] for pages, _ in places])
        self._of[name] = prefix
        self.hits, self.misses = self.hits + (hit > 0), self.misses + (hit == 0)
        self.hit_tokens += hit
        self.missed_tokens += len(tokens) - hit
        return hit

    def _with_checkpoint(self, prefix: _Prefix, checkpoint: np.ndarray) -> _Prefix:
        ids = prefix.ids
        if prefix.length % self._page_size:
            ids = [np.append(own, tail) for own, tail in zip(ids, checkpoint, strict=False)]
        return prefix._replace(ids=ids, state=int(checkpoint[-1]))

    def _start(self, name: Hashable, prefix: _Prefix, whole_pages: list[np.ndarray]) -> None:
        row = self._sequences.start("match", name, prefix.length)
        try:
            if self._checkpoints:  # first, or it would wait for the pages that the row waits for
                self._checkpoints.load(prefix.state, row)
            for (table, tiers), ids, known in zip(
                self._tables(), prefix.ids, whole_pages, strict=True
            ):
                columns = table.needed_columns(prefix.length)
                if len(ids) > len(known):
                    known = np.append(known, table.allocator.find(ids[-1:]))
                pages = tiers.acquire(found := known[columns])
                table.fill(row, columns, pages, table.first_needed(prefix.length))
                if np.count_nonzero(away := found < 0):
                    tiers.load_from_host_tier(pages[away], ids[columns[away]])
                table.allocator.publish(pages)
                table.allocator.protect(pages)
                self._transfers.delay_row(row, tiers.memory, pages)
        except BaseException:
            self._sequences.remove(name)
            raise

    # Publishing

    def publish(self, name: Hashable, token_ids: TokenIds, written: int) -> None:
        """`written` is how many of the sequence's tokens every layer has."""
        sequences = self._sequences
        row, length = sequences.row("publish", name), sequences.length("publish", name)
        sequences.refuse_drafts("publish", [name])
        tokens = token_array("publish", token_ids, length)
        require_written("publish", name, len(tokens), written)
        prefix = self._of.get(name, _Prefix())
        saves_state = self._checkpoints is not None and len(tokens) == length > 0
        whole = len(tokens) // self._page_size
        if prefix.is_stale or not (whole or saves_state):
            return

        path = self.tree.walk(prefix.salt, tokens)
        ids = np.full((len(self._tiers), whole), NO_ID)
        ids[:, : path[-1][1] if path else 0] = self.tree.ids(path)
        own = [table.whole_pages(row, length) for table in sequences.tables]
        for table, pages, known in zip(sequences.tables, own, ids, strict=True):
            pages = pages[:whole]
            if (table.allocator.published[pages] & (table.allocator.ids[pages] != known)).any():
                raise ValueError(
                    f"publish: token_ids must be the tokens of sequence {name!r}, got some that "
                    "differ from those under which its pages were published"
                )
        if saves_state and self._checkpoints:
            self._checkpoints.prepare()

        path = self.tree.extend(prefix.salt, path, tokens)
        for tiers, pages, known in zip(self._tiers, own, ids, strict=True):
            _offer(tiers, pages[:whole], known)
        self.tree.set_ids(path, ids)
        prefix = prefix._replace(length=whole * self._page_size, ids=list(ids), state=NO_ID)
        if saves_state and self._checkpoints:
            self.tree.drop_dead_checkpoints(self.tree.branches[path[-1][0]], self._exists)
            checkpoint = self.tree.checkpoint(path, tokens)
            for tiers, pages in zip(self._tiers, own, strict=True):
                if len(pages) > whole:
                    _offer(tiers, pages[whole:], checkpoint[tiers.kind : tiers.kind + 1])
            checkpoint[-1] = self._checkpoints.save(int(checkpoint[-1]), row)
            prefix = self._with_checkpoint(prefix._replace(length=length), checkpoint)
        if 0 < prefix.fork <= prefix.length:  # two prompts have shared this much, so a third may
            self._protect(prefix, prefix.fork)
            prefix = prefix._replace(fork=0)
        self._of[name] = prefix
        self.tree.sweep(self._exists)

    def _protect(self, prefix: _Prefix, length: int) -> None:
        """In a window's small pool, keep the pages that resuming at `length` takes."""
        for table, ids in zip(self._sequences.tables, prefix.ids, strict=False):
            if table.allocator.protects:
                pages = table.allocator.find(ids[table.needed_columns(length)])
                table.allocator.protect(pages[pages >= 0][::-1])

    # A sequence's life

    def set_salt(self, name: Hashable, salt: Hashable) -> None:
        self._of[name] = _Prefix(salt)

    def share(self, sources: Mapping[Hashable, Hashable]) -> None:
        if self._of:
            blank = _Prefix()
            self._of.update({name: self._of.get(of, blank) for name, of in sources.items()})

    def leave(self, name: Hashable) -> None:
        """A freed sequence's prefix counts as just used, and gives way from its end."""
        if (prefix := self._of.pop(name, None)) is None:
            return
        for table, ids in zip(self._sequences.tables, prefix.ids, strict=False):
            pages = table.allocator.find(ids[::-1])
            table.allocator.touch(pages[pages >= 0])
        self._protect(prefix, prefix.length)  # a chat's next turn starts here
        if self._checkpoints:
            self._checkpoints.protect(prefix.state)

    def forget(self) -> None:
        for tiers in self.kinds:
            tiers.forget_prefixes()
        self.tree = PrefixTree(len(self._tiers), self._page_size)
        for name in (*self._sequences.rows, *self._sequences.swapped):
            if self._sequences.length("forget_prefixes", name):
                self._of[name] = _Prefix(is_stale=True)


def _prices_to_resume(table: PageTable, prices: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each length, the sum of `prices` over the whole pages that a sequence needs there."""
    sums = np.concatenate([[0], prices.cumsum()])
    ends = lengths // table.page_size
    if not table.cycle.drops_tokens:
        return sums[ends]
    sinks = np.minimum(table.sink_pages, ends)
    firsts = np.maximum(table.first_needed(lengths) // table.page_size, sinks)
    return sums[sinks] + sums[ends] - sums[firsts]


def _offer(tiers: Tiers, pages: np.ndarray, ids: np.ndarray) -> None:
    """Publish those of a sequence's `pages` whose place in `ids` is empty, and fill that in."""
    allocator = tiers.device
    offered = pages >= 0
    (others,) = (offered & (ids != NO_ID) & (ids != allocator.ids[pages])).nonzero()
    if len(others):
        offered[others] = ~tiers.locate(ids[others])[1]
    pages = pages[offered]
    ids[offered] = allocator.identify(pages)
    allocator.publish(pages)


def check_salt(call: str, salt: Hashable) -> None:
    try:
        hash(salt)
    except TypeError:
        raise ValueError(f"{call}: salt must be hashable, got {salt!r}") from None


def require_written(call: str, name: Hashable, tokens: int, written: int) -> None:
    if tokens > written:
        raise ValueError(
            f"{call}: not every layer has written sequence {name!r} past its first {written} "
            f"tokens, of {tokens}; run the step, or truncate the sequence"
        )


def token_array(call: str, token_ids: TokenIds, most: int) -> np.ndarray:
    """The first `most` ids as int64. Unsigned ones keep their 64 bits."""
    with contextlib.suppress(TypeError, IndexError, struct.error):
        first = token_ids if len(token_ids) <= most else token_ids[:most]
        if isinstance(first, Tensor):
            first = first.detach().cpu().numpy()
        if isinstance(first, np.ndarray):
            if first.ndim == 1 and first.dtype.kind in "iu":
                return first.astype(np.int64, copy=False)
        else:
            with contextlib.suppress(struct.error):
                return int64_array(first)
            signed = (n - (1 << 64) if n >> 63 == 1 else n for n in map(operator.index, first))
            return int64_array(list(signed))
    got = type(token_ids).__name__
    if isinstance(token_ids, Tensor | np.ndarray):
        got = f"{token_ids.dtype} of shape {list(token_ids.shape)}"
    raise ValueError(
        f"{call}: token_ids must be 64-bit integers, in a list or a tensor with one axis, got {got}"
    )
