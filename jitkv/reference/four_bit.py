"""The 4-bit formats, rounding for rounding. docs/numerics.md describes them."""

import torch
from torch import Tensor

from .formats import bits, quantize

FOUR_BIT = ("int4", "nvfp4")
_NVFP4_BLOCK = 16
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_INT4_NAN = 0x7FFF0000


def hadamard(x: Tensor) -> Tensor:
    """`H x` along the last axis, for each block of the largest power of two that divides it."""
    size, distance = x.shape[-1], 1
    while size % (2 * distance) == 0:
        a, b = x.unflatten(-1, (size // (2 * distance), 2, distance)).unbind(-2)
        x, distance = torch.stack([a + b, a - b], -2).flatten(-3), 2 * distance
    return x


def _join(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _split(rows: Tensor) -> Tensor:
    return torch.stack([rows & 15, rows >> 4], -1).flatten(-2)


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).float()


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def pack_int4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Floats [..., D] as uint8 codes [..., D / 2], and the words of step and zero as fp32 [...]."""
    size = x.shape[-1]
    y = hadamard(x.float() * (1 / (size & -size)))
    low, high = y.amin(-1, keepdim=True), y.amax(-1, keepdim=True)
    spread = _fma(high, high.new_tensor(0.5), low * -0.5) * (2 / 15)
    least = (torch.maximum(high, -low) * 0.001).clamp(min=2.0**-126)
    step = torch.maximum(spread, least).bfloat16()
    inverse, from_low = step.float().reciprocal(), low.abs() <= high.abs()
    zero = _fma(-low.where(from_low, high), inverse, torch.where(from_low, 0, 15)).half()
    codes = _fma(y, inverse, zero.float() + 128.5).floor() - 128
    words = bits(step).int() << 16 | bits(zero).int() & 0xFFFF
    is_finite = x.isfinite().all(-1, keepdim=True)
    words = words.where(is_finite, _INT4_NAN)[..., 0]
    return _join(codes.where(is_finite, 0)), words.view(torch.float32)


def unpack_int4(rows: Tensor, words: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """What `pack_int4` returned, as [..., D] of `dtype`. Values past its largest become that."""
    exact = torch.promote_types(dtype, torch.float32)
    words = bits(words)[..., None]
    step, zero = (words & -0x10000).view(torch.float32), words.short().view(torch.float16)
    return _saturated(hadamard(_split(rows).to(exact) - zero) * step, dtype)


def pack_nvfp4(x: Tensor, factor: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Floats [..., D] as uint8 codes [..., D / 2] and e4m3 scales [..., D / 16].

    `factor` is fp32 of one element, and 1 by default.
    """
    blocks = x.float().unflatten(-1, (x.shape[-1] // _NVFP4_BLOCK, _NVFP4_BLOCK))
    factor = blocks.new_ones(()) if factor is None else factor.reshape(())
    amax = blocks.abs().nan_to_num(0.0, torch.inf).amax(-1, keepdim=True)
    scales = quantize((amax / (6 * factor)).where(factor > 0, torch.nan), torch.float8_e4m3fn)
    scaled = blocks * (scales.float() * factor).reciprocal().where(scales.float() > 0, 0)
    scaled = scaled.nan_to_num(0.0)
    codes = 8 * scaled.signbit()
    for code in range(1, len(_E2M1)):
        middle = (_E2M1[code - 1] + _E2M1[code]) / 2
        codes += scaled.abs() > middle if code % 2 else scaled.abs() >= middle  # ties to even
    return _join(codes.flatten(-2)), scales[..., 0]


def unpack_nvfp4(
    rows: Tensor, scales: Tensor, factor: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """What `pack_nvfp4` returned, as [..., D] of `dtype`. Values past its largest become that."""
    levels = torch.tensor(_E2M1, device=rows.device)
    values = torch.cat([levels, -levels])[_split(rows).long()]
    values *= scales.view(torch.float8_e4m3fn).float().repeat_interleave(_NVFP4_BLOCK, -1)
    values = values.to(torch.promote_types(dtype, torch.float32))
    return _saturated(values if factor is None else values * factor.reshape(()), dtype)
