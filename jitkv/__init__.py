"""JIT-compiled KV-cache kernels for LLM serving. Importing registers `torch.ops.jitkv.*`."""

from . import reference
from .build.errors import BuildError
from .cache import (
    AttentionLayer,
    CacheStats,
    LatentLayer,
    LayerState,
    LayerView,
    OutOfPages,
    PagedKVCache,
    PoolStats,
    RecurrentLayer,
    Step,
)
from .ops.aliasing import unalias
from .ops.attention import compute_slots, decode, decode_into, decode_mla, decode_mla_into
from .ops.copies import batched_copy, copy_pages, pinned_empty
from .ops.faults import check
from .ops.gather import gather
from .ops.writes import rotary_write, write, write_quantized
from .prebuild import warm

__all__ = [
    "AttentionLayer",
    "BuildError",
    "CacheStats",
    "LatentLayer",
    "LayerState",
    "LayerView",
    "OutOfPages",
    "PagedKVCache",
    "PoolStats",
    "RecurrentLayer",
    "Step",
    "batched_copy",
    "check",
    "compute_slots",
    "copy_pages",
    "decode",
    "decode_into",
    "decode_mla",
    "decode_mla_into",
    "gather",
    "pinned_empty",
    "reference",
    "rotary_write",
    "unalias",
    "warm",
    "write",
    "write_quantized",
]
