"""The cache ops of vLLM, AITER and xLLM, with their owners' arguments."""

from . import copies, indexer, writes  # noqa: F401  (registers their ops)
