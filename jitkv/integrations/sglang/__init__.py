"""SGLang's attention back end "jitkv". SGLang is imported when it is asked for."""

import importlib
from typing import Any

from ..engine import require_version


def __getattr__(name: str) -> Any:
    if name != "JitkvBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_version("SGLang", "sglang", "1.0")
    return importlib.import_module(".backend", __name__).JitkvBackend
