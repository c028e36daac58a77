"""The ops that append tokens to a cache."""

from . import drop_in  # noqa: F401  (registers its ops)
from .quantized import write_quantized
from .rotary import rotary_write
from .write import write

__all__ = ["rotary_write", "write", "write_quantized"]
