"""JIT-compiled KV-cache kernels for LLM serving. Importing registers `torch.ops.jitkv.*`."""

from . import reference
from .build.errors import BuildError
from .ops.aliasing import unalias
from .ops.faults import check
from .ops.writes import write

__all__ = ["BuildError", "check", "reference", "unalias", "write"]
