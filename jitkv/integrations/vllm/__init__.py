"""vLLM's attention back ends JITKV, JITKV_MLA and JITKV_MLA_SPARSE.

vLLM is imported when one is asked for.
"""

import importlib
from typing import Any

from ..engine import require_version

_MODULES = {"JitkvBackend": ".backend", "JitkvMLABackend": ".mla", "JitkvSparseBackend": ".sparse"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_version("vLLM", "vllm", "0.35")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
