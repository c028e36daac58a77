"""One attention call, as decode and decode_mla both describe it."""

from dataclasses import dataclass

from ...build.program import Float, Int
from ...layout import Geometry
from ..operand import Operand
from ..scales import Scale, ScaleKind


@dataclass(frozen=True)
class Cached:
    """Some dims of every token in the cache."""

    cache: Geometry
    scale: Scale

    @property
    def width(self) -> int:
        return self.cache.width

    @property
    def has_paged_scale(self) -> bool:
        return self.scale.kind >= ScaleKind.PAGE


@dataclass(frozen=True)
class Problem:
    """A key is `key` followed by `tail`. In MLA `value` is `key`; otherwise the tail is empty."""

    query: Operand
    key: Cached
    tail: Cached
    value: Cached
    page_table: Operand
    seq_lens: Operand
    query_starts: Operand | None
    page_scale: Int
    page_offset: Int
    softmax_scale: Float
    window: Int | None = None
    sink_tokens: Int = 0
    softcap: Float | None = None
    sinks: Operand | None = None

    @property
    def is_latent(self) -> bool:
        return self.value is self.key

    @property
    def parts(self) -> list[Cached]:
        """What a token's bytes are made of."""
        other = self.tail if self.is_latent else self.value
        return [self.key, other] if other.width else [self.key]
