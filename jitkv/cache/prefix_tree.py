"""Which contents hold which tokens: a radix tree that compares the token ids themselves."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from .allocator import NO_ID

# For the content ids of one kind of page, whether each still exists.
Exists = Callable[[int, np.ndarray], np.ndarray]
# Where a branch forks from its parent, and the tokens of its first page.
Fork = tuple[int, bytes]


@dataclass(eq=False)
class Branch:
    """A run of whole pages. Others fork from it at any page, so it is never split."""

    parent: int | None
    key: Hashable  # the `Fork`, or a root's salt
    first: int  # its first column
    tokens: np.ndarray  # [pages, page_size]
    ids: np.ndarray  # [tables, pages]; any of them may be gone
    children: dict[Hashable, int] = field(default_factory=dict)
    # Recurrent states, by their length and the tokens past its last whole page. The ids are of
    # each table's part-filled page, and then of the state.
    checkpoints: dict[tuple[int, bytes], np.ndarray] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.first + len(self.tokens)


# The branches that some tokens follow, each with the column at which they leave it.
Path = list[tuple[int, int]]


class PrefixTree:
    """One tree for each salt. Branches refer to each other by number, so depth costs no stack."""

    def __init__(self, tables: int, page_size: int) -> None:
        self._tables, self._page_size = tables, page_size
        self.branches: dict[int, Branch] = {}
        self._roots: dict[Hashable, int] = {}
        self._to_sweep: deque[int] = deque()
        self._count = self._new_branches = 0
        self.nbytes = 0

    def _pages(self, tokens: np.ndarray) -> np.ndarray:
        whole = len(tokens) // self._page_size
        return tokens[: whole * self._page_size].reshape(whole, self._page_size)

    def _remainder(self, tokens: np.ndarray, length: int) -> bytes:
        return tokens[length - length % self._page_size : length].tobytes()

    def walk(self, salt: Hashable, tokens: np.ndarray) -> Path:
        """Follow the whole pages of `tokens` as far as the tree has them."""
        pages, path, number = self._pages(tokens), [], self._roots.get(salt)
        while number is not None:
            branch = self.branches[number]
            count = min(branch.end, len(pages)) - branch.first
            differs = (branch.tokens[:count] != pages[branch.first : branch.first + count]).ravel()
            if count and differs[first := int(differs.argmax())]:
                count = first // self._page_size
            path.append((number, end := branch.first + count))
            number = branch.children.get((end, pages[end : end + 1].tobytes()))
        return path

    def _parts(self, path: Path) -> Iterator[tuple[Branch, int]]:
        return ((self.branches[number], end) for number, end in path)

    def ids(self, path: Path) -> np.ndarray:
        """`[tables, columns]`"""
        parts = [branch.ids[:, : end - branch.first] for branch, end in self._parts(path)]
        return np.concatenate([np.empty((self._tables, 0), np.int64), *parts], 1)

    def set_ids(self, path: Path, ids: np.ndarray) -> None:
        for branch, end in self._parts(path):
            branch.ids[:, : end - branch.first] = ids[:, branch.first : end]

    def extend(self, salt: Hashable, path: Path, tokens: np.ndarray) -> Path:
        """Add the rest of the whole pages of `tokens` to their `path`, with no contents yet."""
        pages = self._pages(tokens)
        if not path:
            self._roots[salt] = self._new_branch(None, salt, 0)
            path = [(self._roots[salt], 0)]
        number, end = path[-1]
        if end == len(pages):
            return path
        if end < self.branches[number].end:
            key = (end, pages[end].tobytes())
            self.branches[number].children[key] = child = self._new_branch(number, key, end)
            path = [*path, (child, end)]
        branch = self.branches[path[-1][0]]
        unknown = np.full((self._tables, len(pages) - end), NO_ID)
        self._resize(
            branch, np.concatenate([branch.tokens, pages[end:]]), np.hstack([branch.ids, unknown])
        )
        return [*path[:-1], (path[-1][0], len(pages))]

    def _new_branch(self, parent: int | None, key: Hashable, first: int) -> int:
        tokens, ids = (np.empty(n, np.int64) for n in ((0, self._page_size), (self._tables, 0)))
        self._count += 1
        self._new_branches += 1
        self.branches[self._count] = Branch(parent, key, first, tokens, ids)
        self._to_sweep.append(self._count)
        return self._count

    def _resize(self, branch: Branch, tokens: np.ndarray, ids: np.ndarray) -> None:
        self.nbytes += tokens.nbytes + ids.nbytes - branch.tokens.nbytes - branch.ids.nbytes
        branch.tokens, branch.ids = tokens, ids

    def checkpoints(self, path: Path, tokens: np.ndarray) -> dict[int, np.ndarray]:
        """The ids of the checkpoints that `tokens` start with, by length."""
        return {
            length: ids
            for branch, end in self._parts(path)
            for (length, remainder), ids in branch.checkpoints.items()
            if length // self._page_size <= end and remainder == self._remainder(tokens, length)
        }

    def checkpoint(self, path: Path, tokens: np.ndarray) -> np.ndarray:
        """The ids of the checkpoint at the end of `tokens`, for the caller to fill in."""
        key = (len(tokens), self._remainder(tokens, len(tokens)))
        checkpoints = self.branches[path[-1][0]].checkpoints
        return checkpoints.setdefault(key, np.full(self._tables + 1, NO_ID))

    def sweep(self, exists: Exists) -> None:
        """Trim what has been evicted from two branches, taken in turn, for each new one."""
        count, self._new_branches = 2 * self._new_branches, 0
        for _ in range(min(count, len(self._to_sweep))):
            number = self._to_sweep.popleft()
            branch = self.branches[number]
            self._trim(branch, exists)
            if len(branch.tokens) or branch.children or branch.checkpoints:
                self._to_sweep.append(number)
                continue
            del self.branches[number]
            siblings = (
                self._roots if branch.parent is None else self.branches[branch.parent].children
            )
            del siblings[branch.key]

    def drop_dead_checkpoints(self, branch: Branch, exists: Exists) -> None:
        if branch.checkpoints:
            states = np.array([ids[-1] for ids in branch.checkpoints.values()])
            alive = zip(branch.checkpoints.items(), exists(self._tables, states), strict=True)
            branch.checkpoints = dict(item for item, is_alive in alive if is_alive)

    def _trim(self, branch: Branch, exists: Exists) -> None:
        """Pages stay while anything after them does, as they spell out its tokens."""
        self.drop_dead_checkpoints(branch, exists)
        if not len(branch.tokens) or any(exists(n, x[-1:])[0] for n, x in enumerate(branch.ids)):
            return
        ends = [self.branches[child].first for child in branch.children.values()]
        ends += [length // self._page_size for length, _ in branch.checkpoints]
        count = max(ends, default=branch.first) - branch.first
        for table, ids in enumerate(branch.ids):
            count += int(np.flatnonzero(exists(table, ids[count:])).max(initial=-1)) + 1
        self._resize(branch, branch.tokens[:count].copy(), branch.ids[:, :count].copy())
