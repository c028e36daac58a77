"""The ops that append tokens to a cache."""

from .write import write

__all__ = ["write"]
