"""The calls of jitkv's back ends in vLLM and SGLang, over caches like theirs on "meta"."""

import itertools
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..build.target import Target
from ..cache import LatentLayer
from ..integrations.engine import PagedAttention, Shape, sample_slots
from ..integrations.sglang import translate
from ..integrations.vllm.cells import CELLS, LATENT_CELLS, SPARSE_CELLS
from ..integrations.vllm.latent import LatentAttention
from .config import Model

_PAGES = 64  # not compiled in
_DEEPSEEK_ROW_BYTES = 656  # in vLLM, with a rotary part or without
_META = torch.device("meta")


@dataclass(frozen=True)
class Backend:
    """`cache_dtype` and `layout` are in the engine's own words; None is its default."""

    model: Model
    target: Target
    dtype: torch.dtype
    page_size: int
    cache_dtype: str
    layout: str | None
    scales: str

    default_page_size: ClassVar[int]

    def calls(self) -> None:
        for layer in dict.fromkeys(self.model.layers):
            if isinstance(layer, LatentLayer):
                self._latent_calls(layer)
            else:
                sizes = layer.head_size, layer.value_size or layer.head_size
                query_heads = layer.query_heads or layer.heads
                self._attention_calls(Shape(self.dtype, query_heads, layer.heads, *sizes))

    def _attention_calls(self, shape: Shape) -> None:
        raise NotImplementedError

    def _latent_calls(self, layer: LatentLayer) -> None:
        raise ValueError("jitkv does not support MLA in this engine")

    @property
    def _fp8(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.target.arch == "gfx942" else torch.float8_e4m3fn


class Vllm(Backend):
    default_page_size = 64
    # The order of a layer's axes. BHLNC is left out: its kernels depend on the number of layers.
    _ORDERS: ClassVar = {
        "LBNHC": "BNHC", "BLNHC": "BNHC", "NHD": "BNHC",
        "LBHNC": "BHNC", "BLHNC": "BHNC", "HND": "BHNC", "LHBNC": "HBNC",
    }  # fmt: skip

    def _attention_calls(self, shape: Shape) -> None:
        cell = CELLS[_one_of("cache_dtype", self.cache_dtype, CELLS)]
        layout = self.layout or os.environ.get("VLLM_KV_CACHE_LAYOUT") or "LBNHC"
        order = self._ORDERS[_one_of("layout", layout, self._ORDERS)]
        sizes = shape.key_size, shape.value_size
        axes = {"B": _PAGES, "H": shape.kv_heads, "N": self.page_size, "C": cell.size(*sizes)}
        cache = _meta(self._stored(cell.codes), *(axes[axis] for axis in order))
        cache = cache.permute(*map(order.index, axes))
        is_per_head = _one_of("scales", self.scales, ("tensor", "head")) == "head"
        scale = _meta(torch.float32, shape.kv_heads if is_per_head else 1)
        attention = PagedAttention(shape, cell.pages(cache, sizes, (scale, scale), self._fp8))
        attention.sample_calls()
        if self.target.platform == "hip" and not attention.pages.computes_scales:
            self._rotary_calls(attention)  # vLLM fuses the rotation on ROCm alone

    def _rotary_calls(self, attention: PagedAttention) -> None:
        s, slots = attention.shape, sample_slots(_META)
        query = _meta(s.dtype, len(slots), s.query_heads, s.key_size)
        key, value = (_meta(s.dtype, len(slots), s.kv_heads, n) for n in (s.key_size, s.value_size))
        for part, neox in itertools.product(self.model.rotary_fractions, (True, False)):
            if size := int(s.key_size * part) // 2 * 2:
                cos_sin = _meta(s.dtype, _PAGES, size)
                attention.rotary_write(query, key, value, slots, slots, cos_sin, neox, key)

    def _latent_calls(self, layer: LatentLayer) -> None:
        is_sparse = self.model.is_sparse
        cells = SPARSE_CELLS if is_sparse else LATENT_CELLS
        cell = cells[_one_of("cache_dtype", self.cache_dtype, cells)]
        _one_of("scales", self.scales, ("tensor",))
        sizes = layer.latent_size, layer.rotary_size
        width = _DEEPSEEK_ROW_BYTES if cell.codes == "fp8_ds_mla" else sum(sizes)
        cache = _meta(self._stored(cell.codes), _PAGES, self.page_size, width)
        heads, held = layer.query_heads or 1, cell.cache_dtype(self._fp8)
        attention = LatentAttention(heads, *sizes, held, is_sparse=is_sparse)
        attention.sample_calls(self.dtype, cache, _meta(torch.float32, 1))

    def _stored(self, codes: str | None) -> torch.dtype:
        if codes:
            return torch.uint8
        return self.dtype if self.cache_dtype == "auto" else getattr(torch, self.cache_dtype)


class Sglang(Backend):
    default_page_size = 1

    def _attention_calls(self, shape: Shape) -> None:
        dtypes = {
            "auto": self.dtype,
            "bf16": torch.bfloat16,
            "bfloat16": torch.bfloat16,
            "fp8_e4m3": self._fp8,
            "fp8_e5m2": self._fp8 if self.target.platform == "hip" else torch.float8_e5m2,
        }
        dtype = dtypes[_one_of("cache_dtype", self.cache_dtype, dtypes)]
        _one_of("scales", self.scales, ("tensor",))
        outer: tuple[int, ...] = (_PAGES * self.page_size, shape.kv_heads)
        if _one_of("layout", self.layout or "nhd", translate.LAYOUTS) == "hnd":
            outer = (_PAGES, shape.kv_heads, self.page_size)
        key, value = (_meta(dtype, *outer, size) for size in (shape.key_size, shape.value_size))
        PagedAttention(shape, translate.pages_of(key, value, self.page_size)).sample_calls()


BACKENDS = {"vllm": Vllm, "sglang": Sglang}


def _meta(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def _one_of(argument: str, given: str, choices: Collection[str]) -> str:
    if given not in choices:
        raise ValueError(
            f"with this engine, {argument} must be one of {', '.join(choices)}, got {given!r}"
        )
    return given
