"""What each of vLLM's cache dtypes means to jitkv.

A layer's cache is [pages, heads, page size, cell], in any stride order. A cell holds one token's K
and then its V for one head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...formats import dtype_name
from ..engine import Pages

_SCALE_BYTES = 4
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
    """K, V, padding, and an fp32 scale for each.

    vLLM's Triton back end puts K's scale before V, which leaves the rows unaligned.
    """

    def size(self, key_size: int, value_size: int) -> int:
        used = key_size + value_size + 2 * _SCALE_BYTES
        return -(-used // _ROW_ALIGNMENT) * _ROW_ALIGNMENT

    def pages(
        self, cache: Tensor, sizes: tuple[int, int], scales: tuple[Tensor, Tensor], fp8: torch.dtype
    ) -> Pages:
        key, value = cache[..., : sum(sizes)].split(list(sizes), dim=-1)
        both = cache[..., -2 * _SCALE_BYTES :].view(torch.float32).transpose(1, 2)
        key_scale, value_scale = both.unbind(-1)
        return Pages(key, value, "BHND", self.cache_dtype(fp8), key_scale, value_scale, True)


CELLS = {
    "auto": Cell(),
    "float16": Cell(),
    "bfloat16": Cell(),
    "fp8": Cell(_PLATFORM_FP8),
    "fp8_e4m3": Cell(_PLATFORM_FP8),
    "fp8_e5m2": Cell("float8_e5m2"),
    "fp8_per_token_head": ScaledCell(_PLATFORM_FP8),
    "int8_per_token_head": ScaledCell("int8"),
}
# vLLM's own code reads an MLA cache too, in prefill.
LATENT_CELLS = {name: CELLS[name] for name in ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")}
