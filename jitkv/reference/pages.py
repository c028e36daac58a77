"""Any layout as rows that are found by page and offset."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .formats import LARGEST, ROW_CODECS, RowCodec, bits, dequantize, quantize
from .four_bit import FOUR_BIT, pack_int4, pack_nvfp4, unpack_int4, unpack_nvfp4


def arrange(tensor: Tensor, layout: str, order: str) -> Tensor:
    """A view with one axis per letter of `order`; those that `layout` lacks have size 1."""
    letters = {"NHD": "BNHD", "HND": "BHND"}.get(layout, layout).replace("(2D)", "D")
    if len(letters) != tensor.dim():
        raise ValueError(f"layout {layout!r} does not fit shape {list(tensor.shape)}")
    for letter in order:
        if letter not in letters:
            tensor, letters = tensor.unsqueeze(-1), letters + letter
    return tensor.permute([letters.index(letter) for letter in order])


def require_below(index: Tensor, limit: int, what: str) -> None:
    wrong = index[(index < 0) | (index >= limit)]
    if len(wrong):
        raise IndexError(f"{what} {int(wrong[0])} is outside [0, {limit})")


@dataclass
class Pages:
    """K or V of one layer."""

    data: Tensor  # [B, N, n, H, D, d]
    scale: Tensor | None  # [B or 1, N or 1, H or 1]
    codec: RowCodec | None = None
    four_bit: str | None = None  # the format's name; nvfp4's scale is [B, N, H, blocks]
    factor: Tensor | None = None

    @property
    def count(self) -> int:
        return self.data.shape[0]

    @property
    def size(self) -> int:
        return self.data.shape[1] * self.data.shape[2]

    @property
    def heads(self) -> int:
        return self.data.shape[3]

    @property
    def width(self) -> int:
        return self.data.shape[4] * self.data.shape[5] * (2 if self.four_bit else 1)

    def _index(self, page: Tensor, offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        require_below(page, self.count, "page")
        inner = self.data.shape[2]
        return page, offset // inner, offset % inner

    def load(self, page: Tensor, offset: Tensor) -> Tensor:
        """`[tokens, heads, width]`, as stored."""
        return bits(self.data)[self._index(page, offset)].flatten(-2).view(self.data.dtype)

    def store(self, page: Tensor, offset: Tensor, rows: Tensor) -> None:
        """The reverse of `load`. Rows narrower than the cache's leave its tail alone."""
        split = bits(rows).unflatten(-1, (-1, self.data.shape[5]))
        bits(self.data)[..., : split.shape[-2], :][self._index(page, offset)] = split

    def scales(self, page: Tensor, offset: Tensor) -> Tensor | None:
        """`[tokens, heads, 1]`, whatever the kind."""
        if self.scale is None:
            return None
        return self.scale.expand(self.count, self.size, self.heads)[page, offset, :, None]

    def read(self, page: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
        """The tokens' values in `dtype`."""
        rows = self.load(page, offset)
        if self.codec:
            return self.codec.unpack(rows).to(dtype)
        if self.four_bit:
            assert self.scale is not None
            scales = bits(self.scale)[page, offset].view(self.scale.dtype)
            if self.four_bit == "int4":
                return unpack_int4(rows, scales, dtype)
            return unpack_nvfp4(rows, scales, self.factor, dtype)
        if rows.dtype == dtype or dtype == torch.uint8:
            return rows.view(dtype)
        return dequantize(rows, self.scales(page, offset)).to(dtype)

    def write(self, page: Tensor, offset: Tensor, rows: Tensor) -> None:
        """Store values, with the scales as they are, but for 4-bit ones."""
        dtype = self.data.dtype
        if self.four_bit:
            assert self.scale is not None
            is_int4 = self.four_bit == "int4"
            rows, scales = pack_int4(rows) if is_int4 else pack_nvfp4(rows, self.factor)
            bits(self.scale)[page, offset] = bits(scales)
        elif dtype not in LARGEST:
            rows = rows.to(dtype)
        elif rows.itemsize > 1:
            rows = quantize(rows, dtype, self.scales(page, offset))
        self.store(page, offset, rows)


def _layer_scale(scale: Tensor | None, layer: int, format: str | None) -> Tensor | None:
    if scale is None:
        return None
    if format == "nvfp4":
        return scale[layer] if scale.dim() == 5 else scale
    if scale.dim() == 4:
        return scale[layer if scale.numel() > 1 else 0]
    return scale if scale.dim() == 3 else scale.reshape(1, 1, -1)


def open_cache(key_width: int, arguments: dict[str, Any]) -> list[Pages]:
    """The pages of K, then those of V if there are any. A packed MLA row counts as K alone."""
    caches = arguments["key_cache"], arguments.get("value_cache")
    scales = arguments["key_scale"], arguments.get("value_scale")
    layout, layer, cache_dtype = (arguments[name] for name in ("layout", "layer", "cache_dtype"))
    codec = ROW_CODECS.get(str(cache_dtype))
    layouts = layout.split(",") if "," in layout else [layout, layout]
    names = str(cache_dtype).replace(" ", "").removeprefix("torch.").split(",")
    formats = [None, None] if cache_dtype is None or codec else [names[0], names[-1]]
    factors = arguments.get("key_factor"), arguments.get("value_factor")
    sides = []
    for side, (tensor, letters, scale) in enumerate(zip(caches, layouts, scales, strict=True)):
        if tensor is None:
            if "2" not in letters or codec:
                break
            tensor = caches[0]
        format = formats[side]
        four_bit = format if format in FOUR_BIT else None
        data = arrange(tensor, letters, "L2BNnHDd")[layer if "L" in letters else 0]
        data = data[side if len(data) == 2 else 0]
        if "(2D)" in letters and not codec:
            key_bits = key_width * _bits_of(formats[0], tensor)
            split = key_bits // (8 * tensor.itemsize * data.shape[5])
            data = data[..., split:, :] if side else data[..., :split, :]
        if format and not four_bit:
            data = _viewed_as(data, getattr(torch, format))
        sides.append(
            Pages(data, _layer_scale(scale, layer, format), codec, four_bit, factors[side])
        )
    return sides


def _bits_of(format: str | None, tensor: Tensor) -> int:
    return 4 if format in FOUR_BIT else 8 * (getattr(torch, format) if format else tensor).itemsize


def _viewed_as(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Joins neighbouring bytes along d, or along D where there is no d."""
    if data.itemsize == dtype.itemsize:
        return data.view(dtype)
    shape = list(data.shape)
    shape[5 if shape[5] > 1 else 4] //= dtype.itemsize
    return data.squeeze().view(dtype).view(shape)


def with_heads(rows: Tensor) -> Tensor:
    """`[tokens, D]` is one head."""
    return rows[:, None] if rows.dim() == 2 else rows
