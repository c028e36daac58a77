"""One attention call, as every attention op describes it."""

import enum
from dataclasses import dataclass

from ...build.program import Float, Int
from ...layout import Geometry
from ..arguments.scales import Scale, ScaleKind
from ..arguments.views import TableArguments
from ..planning import Operand

# For each request and KV head, on average: up to here the decode kernels are the faster.
_MOST_DECODE_ROWS = 32


class Feature(enum.Enum):
    """What a kernel must do besides causal attention."""

    WINDOW = "a window"
    OTHER_MASKS = "chunks, trees or a non-causal mask"
    SOFTCAP = "a soft cap"
    SINKS = "sinks"
    PAGED_SCALES = "scales per page or token"


@dataclass(frozen=True)
class Batch:
    query: Operand
    seq_lens: Operand | None  # None if every entry of the table counts
    query_starts: Operand | None
    table: TableArguments
    out: Operand | None = None  # None if the op returns a new tensor
    lse: Operand | None = None

    @property
    def requests(self) -> Int:
        return (self.seq_lens or self.table.page_table).shape[0]


@dataclass(frozen=True)
class Mask:
    window: Int | None = None
    sink_tokens: Int = 0
    causal: bool = True
    chunk: Int | None = None
    tree: Operand | None = None

    @property
    def is_usual(self) -> bool:
        """Whether it is causal with at most a window, which kernels can be specialised for."""
        return self.causal and self.chunk is None and self.tree is None


@dataclass(frozen=True)
class Softmax:
    softmax_scale: Float | None
    softcap: Float | None = None
    sinks: Operand | None = None


@dataclass(frozen=True)
class Cached:
    """Some dims of every token in the cache."""

    cache: Geometry
    scale: Scale

    @property
    def head_dim(self) -> int:
        return self.cache.head_dim

    @property
    def row_bytes(self) -> int:
        return self.cache.dim.size * self.cache.dtype.itemsize

    @property
    def is_transposed(self) -> bool:
        """Whether its keys lie side by side in memory, and not its dims."""
        cache, itemsize = self.cache, self.cache.dtype.itemsize
        return cache.token.run(itemsize) > 1 and cache.dim.run(itemsize) == 1

    @property
    def copy_bytes(self) -> int:
        """The size of the aligned vectors in which it lies along that axis: 16, 4, or else 0."""
        cache, itemsize = self.cache, self.cache.dtype.itemsize
        axis = cache.token if self.is_transposed else cache.dim
        bits = cache.alignment(along=axis) | axis.run(itemsize) * itemsize
        return 16 if not bits & 15 else 4 if not bits & 3 else 0

    @property
    def has_paged_scale(self) -> bool:
        return self.scale.kind >= ScaleKind.PAGE


@dataclass(frozen=True)
class PrefixPart:
    """One of the two launches that attend with shared prefixes."""

    is_shared: bool  # or else it is for each request's own keys
    # Where the first launch leaves its results for the second, in the groups' order.
    own_results: Operand
    own_denominators: Int
    lists: dict[str, Operand]


@dataclass(frozen=True)
class Problem:
    """A key is `key` followed by `rope`. In MLA `value` is `key`; otherwise `rope` is empty."""

    batch: Batch
    key: Cached
    rope: Cached
    value: Cached
    mask: Mask
    softmax: Softmax
    is_any_mix: bool = False  # whether few tokens for each request may still hide a prefill
    is_sparse: bool = False  # whether the table lists slots, and not pages
    is_invariant: bool = False
    # Where two launches share the requests out by their queries, each has one of these.
    least_queries: Int | None = None
    most_queries: Int | None = None
    prefix_part: PrefixPart | None = None

    @property
    def expects_prefills(self) -> bool:
        if self.batch.query_starts is None:
            return False
        if self.least_queries is not None or self.most_queries is not None:
            return self.most_queries is None
        rows = self.batch.query.shape[0] * self.group_heads
        return self.is_any_mix or rows > self.batch.requests * _MOST_DECODE_ROWS

    @property
    def packs_queries(self) -> bool:
        """Whether a decode kernel's tile may hold several. That changes a lone one's bits."""
        return self.batch.query_starts is not None and self.most_queries is None

    @property
    def is_for_groups(self) -> bool:
        """Whether its requests are the groups that share a prefix."""
        return self.prefix_part is not None and self.prefix_part.is_shared

    @property
    def is_latent(self) -> bool:
        return self.value is self.key

    @property
    def key_dim(self) -> int:
        return self.key.head_dim + self.rope.head_dim

    @property
    def group_heads(self) -> int:
        """The query heads of one KV head."""
        return int(self.batch.query.shape[1]) // self.key.cache.heads

    @property
    def parts(self) -> list[Cached]:
        """What a token's bytes are made of."""
        other = self.rope if self.is_latent else self.value
        return [self.key, other] if other.head_dim else [self.key]

    @property
    def has_codes(self) -> bool:
        """Whether some of the cache has 8 or 4 bits."""
        return any(part.cache.dtype.itemsize == 1 for part in self.parts)

    @property
    def features(self) -> list[Feature]:
        used = {
            Feature.WINDOW: self.mask.window is not None,
            Feature.OTHER_MASKS: not self.mask.is_usual,
            Feature.SOFTCAP: self.softmax.softcap is not None,
            Feature.SINKS: self.softmax.sinks is not None,
            Feature.PAGED_SCALES: any(part.has_paged_scale for part in self.parts),
        }
        return [feature for feature, is_used in used.items() if is_used]
