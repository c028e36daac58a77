"""JIT-compiled KV-cache kernels for LLM serving. Importing registers `torch.ops.jitkv.*`."""

import importlib
from typing import TYPE_CHECKING, Any

from .build.errors import BuildError
from .ops.attention import (
    attend,
    attend_into,
    compute_slots,
    decode,
    decode_into,
    decode_mla,
    decode_mla_into,
    decode_mla_sparse,
    decode_mla_sparse_into,
    find_prefixes,
)
from .ops.copies import batched_copy, copy_pages, pinned_empty
from .ops.gather import gather
from .ops.planning.faults import check
from .ops.tracing.aliasing import unalias
from .ops.writes import rotary_write, write, write_quantized

if TYPE_CHECKING:
    from . import reference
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
        SharedLayer,
        Step,
    )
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
    "SharedLayer",
    "Step",
    "attend",
    "attend_into",
    "batched_copy",
    "check",
    "compute_slots",
    "copy_pages",
    "decode",
    "decode_into",
    "decode_mla",
    "decode_mla_into",
    "decode_mla_sparse",
    "decode_mla_sparse_into",
    "find_prefixes",
    "gather",
    "pinned_empty",
    "reference",
    "rotary_write",
    "unalias",
    "warm",
    "write",
    "write_quantized",
]


def __getattr__(name: str) -> Any:
    """What registers no op is imported on first use, to keep `import jitkv` short."""
    if name == "reference":
        return importlib.import_module(".reference", __name__)
    if name not in __all__:
        raise AttributeError(f"module 'jitkv' has no attribute {name!r}")
    module = importlib.import_module(".prebuild" if name == "warm" else ".cache", __name__)
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
