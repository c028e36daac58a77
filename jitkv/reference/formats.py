"""The number formats of a cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST = {
    torch.float8_e4m3fn: 448.0,
    torch.float8_e4m3fnuz: 240.0,
    torch.float8_e5m2: 57344.0,
    torch.int8: 127.0,
}

_LATENT_SIZE, _TILE_SIZE, _ROTARY_START = 512, 128, 528


def bits(x: Tensor) -> Tensor:
    """The same memory as integers, which torch can index and move without touching a NaN."""
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def _divide(x: Tensor, divisor: Tensor | float) -> Tensor:
    # On a GPU torch multiplies by the reciprocal of a divisor that lives on the host.
    return x / torch.as_tensor(divisor, dtype=torch.float32, device=x.device)


def quantize(x: Tensor, dtype: torch.dtype, scale: Tensor | float | None = None) -> Tensor:
    """`round_to_nearest_even(clamp(fp32(x) / scale))` in an 8-bit `dtype`."""
    scaled = x.float() if scale is None else _divide(x.float(), scale)
    scaled = scaled.clamp(-LARGEST[dtype], LARGEST[dtype])
    if dtype == torch.int8:
        scaled = scaled.nan_to_num(0.0).round()
    return scaled.to(dtype)


def dequantize(q: Tensor, scale: Tensor | float | None = None) -> Tensor:
    """`q * scale` in fp32."""
    return q.float() if scale is None else q.float() * scale


def computed_scale(x: Tensor, scale_max: float, smallest: float = 1e-12) -> Tensor:
    """The scale of each row of `x`, from its largest finite magnitude. Drops the last axis."""
    amax = x.float().nan_to_num(0.0, 0.0, 0.0).abs().amax(-1)
    return _divide(amax, scale_max).clamp(min=smallest)


def ceil_to_power_of_two(x: Tensor) -> Tensor:
    """Of positive fp32: any mantissa bit carries into the exponent."""
    return ((bits(x) + 0x007FFFFF) & 0x7F800000).view(torch.float32)


def pack_ds_mla(rows: Tensor) -> Tensor:
    """Rows of 512 or 576 values as 528 or 656 bytes."""
    tiles = rows[..., :_LATENT_SIZE].unflatten(-1, (-1, _TILE_SIZE))
    scales = computed_scale(tiles, LARGEST[torch.float8_e4m3fn], smallest=1e-4)
    scales = ceil_to_power_of_two(scales)
    parts = [quantize(tiles, torch.float8_e4m3fn, scales[..., None]).flatten(-2), scales]
    if rows.shape[-1] > _LATENT_SIZE:
        parts.append(rows[..., _LATENT_SIZE:].bfloat16())
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def unpack_ds_mla(rows: Tensor) -> Tensor:
    """Rows of 528 or 656 bytes as 512 or 576 fp32 values."""
    rows = rows.contiguous()
    tiles = rows[..., :_LATENT_SIZE].view(torch.float8_e4m3fn).unflatten(-1, (-1, _TILE_SIZE))
    scales = rows[..., _LATENT_SIZE:_ROTARY_START].view(torch.float32)
    latent = dequantize(tiles, scales[..., None]).flatten(-2)
    return torch.cat([latent, rows[..., _ROTARY_START:].view(torch.bfloat16).float()], -1)


class RowCodec(NamedTuple):
    """For a format whose rows hold all of a token's values, and their scales, as bytes."""

    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor], Tensor]


ROW_CODECS = {"fp8_ds_mla": RowCodec(pack_ds_mla, unpack_ds_mla)}
