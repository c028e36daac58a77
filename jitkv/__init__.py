"""JIT-compiled KV-cache kernels for LLM serving. Importing registers `torch.ops.jitkv.*`."""

from . import reference
from .build.errors import BuildError
from .ops.aliasing import unalias
from .ops.attention import compute_slots, decode, decode_into, decode_mla, decode_mla_into
from .ops.faults import check
from .ops.writes import write

__all__ = [
    "BuildError",
    "check",
    "compute_slots",
    "decode",
    "decode_into",
    "decode_mla",
    "decode_mla_into",
    "reference",
    "unalias",
    "write",
]
