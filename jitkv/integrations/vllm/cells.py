"""What each of vLLM's cache dtypes means to jitkv.

A layer's cache is [pages, heads, page size, cell], in any stride order. A cell holds one token's K
and then its V for one head.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...formats import CacheFormat, dtype_name, formats_named
from ..engine import Pages

_ROW_ALIGNMENT = 16  # of the rows that tensor-core kernels load
_PLATFORM_FP8 = "fp8"


@dataclass(frozen=True)
class Cell:
    """K and V in the tensor's own dtype."""

    codes: str | None = None  # what the tensor's bytes hold instead

    def cache_dtype(self, fp8: torch.dtype) -> str | None:
        """`fp8` is the platform's e4m3, which differs on gfx942."""
        return dtype_name(fp8) if self.codes == _PLATFORM_FP8 else self.codes

    def size(self, key_size: int, value_size: int) -> int:
        """In the tensor's elements."""
        return key_size + value_size

    def pages(
        self, cache: Tensor, sizes: tuple[int, int], scales: tuple[Tensor, Tensor], fp8: torch.dtype
    ) -> Pages:
        """`sizes` are the head sizes of K and V, and `scales` the layer's own."""
        return Pages(cache, None, "BHN(2D)", self.cache_dtype(fp8), *(scales if self.codes else ()))


class ScaledCell(Cell):
    """K, V, padding, and then the scales of each.

    vLLM's Triton back end puts K's scale before V, which leaves the rows unaligned.
    """

    def size(self, key_size: int, value_size: int) -> int:
        used = sum(map(sum, self._bytes(key_size, value_size)))
        return -(-used // _ROW_ALIGNMENT) * _ROW_ALIGNMENT

    def pages(
        self, cache: Tensor, sizes: tuple[int, int], scales: tuple[Tensor, Tensor], fp8: torch.dtype
    ) -> Pages:
        row_bytes, scale_bytes = self._bytes(*sizes)
        key, value = cache[..., : sum(row_bytes)].split(row_bytes, dim=-1)
        parts = cache[..., -sum(scale_bytes) :].transpose(1, 2).split(scale_bytes, dim=-1)
        key_scale, value_scale = (
            part.view(dtype) if shape else part.view(dtype).squeeze(-1)
            for part, (shape, dtype) in zip(parts, self._scales(*sizes), strict=True)
        )
        factors = scales if self.codes == "nvfp4" else ()
        name = self.cache_dtype(fp8)
        return Pages(key, value, "BHND", name, key_scale, value_scale, True, factors=factors)

    def _formats(self) -> tuple[CacheFormat, CacheFormat]:
        """For their sizes, which each platform's fp8 has in common."""
        return formats_named("a cell", str(self.cache_dtype(torch.float8_e4m3fn)))

    def _scales(self, *sizes: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [one.token_scale(size) for one, size in zip(self._formats(), sizes, strict=True)]

    def _bytes(self, *sizes: int) -> tuple[list[int], list[int]]:
        """Of K and V, and of their scales."""
        rows = [one.row_size(size) for one, size in zip(self._formats(), sizes, strict=True)]
        return rows, [math.prod(shape) * dtype.itemsize for shape, dtype in self._scales(*sizes)]


CELLS = {
    "auto": Cell(),
    "float16": Cell(),
    "bfloat16": Cell(),
    "fp8": Cell(_PLATFORM_FP8),
    "fp8_e4m3": Cell(_PLATFORM_FP8),
    "fp8_e5m2": Cell("float8_e5m2"),
    "fp8_per_token_head": ScaledCell(_PLATFORM_FP8),
    "int8_per_token_head": ScaledCell("int8"),
    "int4_per_token_head": ScaledCell("int4"),
    "nvfp4": ScaledCell("nvfp4"),
    "int8_int4": ScaledCell("int8,int4"),  # jitkv_plugins.py registers this name
}
# vLLM's own code reads an MLA cache too, in prefill.
LATENT_CELLS = {name: CELLS[name] for name in ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")}
SPARSE_CELLS = LATENT_CELLS | {"fp8_ds_mla": Cell("fp8_ds_mla")}
