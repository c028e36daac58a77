"""The ops that append tokens to a cache."""

from .quantized import write_quantized
from .rotary import rotary_write
from .write import write

__all__ = ["rotary_write", "write", "write_quantized"]
