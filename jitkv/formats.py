"""The formats that a cache can hold. Their C++ side is templates/common/codec.h."""

import enum
from dataclasses import dataclass, replace

import torch

from .layout import E2M1, UINT4, Geometry, LayoutError

# DeepSeek's MLA rows: a latent, and a rotary (RoPE) part.
LATENT_DIM, ROPE_DIM = 512, 64
NVFP4_BLOCK = 16  # the values that share an e4m3 scale


class Format(enum.Enum):
    """An element's type, as in templates/common/format.h. BITS is any type in a plain copy."""

    FLOAT32 = torch.float32
    FLOAT16 = torch.float16
    BFLOAT16 = torch.bfloat16
    E4M3FN = torch.float8_e4m3fn
    E4M3FNUZ = torch.float8_e4m3fnuz
    E5M2 = torch.float8_e5m2
    INT8 = torch.int8
    BITS8 = torch.uint8
    BITS16 = torch.uint16
    BITS32 = torch.uint32
    UINT4 = UINT4
    E2M1 = E2M1


FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The 8-bit element types, and the largest value of each.
LARGEST = {
    torch.float8_e4m3fn: 448.0,
    torch.float8_e4m3fnuz: 240.0,
    torch.float8_e5m2: 57344.0,
    torch.int8: 127.0,
}


@dataclass(frozen=True)
class CacheFormat:
    """A row of elements of one dtype. Quantised ones have their scales in tensors of their own."""

    name: str
    dtype: torch.dtype  # of a tensor that holds it; uint8 always can too

    # Whether a row holds MLA's latent and RoPE part, each in a way of its own.
    is_latent = False

    @property
    def bits(self) -> int:
        """Of one value, without its scales."""
        return 8 * self.dtype.itemsize

    @property
    def takes_scales(self) -> bool:
        return self.dtype in LARGEST

    @property
    def argument(self) -> str | None:
        """The `cache_dtype` that an op needs to read a tensor of `dtype` as this."""
        return self.name if self.dtype == torch.uint8 else None

    def row_size(self, *head_dims: int) -> int:
        """The elements of `dtype` in a row with parts of these sizes."""
        return sum(head_dims)

    def token_scale(self, head_dim: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of what `write_quantized` computes for one token and head."""
        return (), torch.float32

    def parts(self, rows: Geometry) -> list[Geometry]:
        """Where the values lie in `rows`, which has the tensor's own dtype."""
        return [rows if rows.dtype == self.dtype else rows.reinterpret(self.dtype)]


class DeepSeekRows(CacheFormat):
    """The latent in fp8, an fp32 scale for each 128 of it, and any RoPE part in bf16."""

    is_latent = True
    _SCALE_BLOCK, _LATENT_BYTES, _ROW_BYTES = 128, 528, 656

    def row_size(self, *head_dims: int) -> int:
        if head_dims not in ((LATENT_DIM, ROPE_DIM), (LATENT_DIM, 0)):
            raise ValueError(
                f"dtype {self.name!r} needs latent_size {LATENT_DIM} and rotary_size {ROPE_DIM} "
                f"or 0, got {' and '.join(map(str, head_dims))}"
            )
        return self._ROW_BYTES if head_dims[1] else self._LATENT_BYTES

    def parts(self, rows: Geometry) -> list[Geometry]:
        if rows.dim.run(1) not in (self._LATENT_BYTES, self._ROW_BYTES) or rows.dim.inner > 1:
            expected = f"rows of {self._ROW_BYTES} or {self._LATENT_BYTES} adjacent bytes"
            raise LayoutError(expected, f"{rows.head_dim} with stride {rows.dim.stride}")
        rows.reinterpret(torch.float32)  # checks the scales' alignment
        codes = rows.narrow(0, LATENT_DIM)
        latent = replace(codes, dtype=torch.float8_e4m3fn, scale_block=self._SCALE_BLOCK)
        if rows.head_dim == self._LATENT_BYTES:
            return [latent]
        return [latent, rows.narrow(self._LATENT_BYTES, 2 * ROPE_DIM).reinterpret(torch.bfloat16)]


@dataclass(frozen=True)
class FourBitRows(CacheFormat):
    """Two codes to a byte, with scales that `write_quantized` computes. See docs/numerics.md."""

    element: torch.dtype
    head_multiple: int  # what it needs of a head size

    @property
    def bits(self) -> int:
        return 4

    @property
    def takes_scales(self) -> bool:
        return True

    def row_size(self, *head_dims: int) -> int:
        for head_dim in head_dims:
            if head_dim % self.head_multiple:
                expected = f"a head size that is a multiple of {self.head_multiple} for {self.name}"
                raise LayoutError(expected, head_dim)
        return sum(head_dims) // 2

    def token_scale(self, head_dim: int) -> tuple[tuple[int, ...], torch.dtype]:
        if self.element == E2M1:
            return (head_dim // NVFP4_BLOCK,), torch.float8_e4m3fn
        return super().token_scale(head_dim)

    def parts(self, rows: Geometry) -> list[Geometry]:
        codes = rows.reinterpret(self.element)
        self.row_size(codes.head_dim)
        return [codes]


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


CACHE_DTYPES = (*FLOAT_DTYPES, *LARGEST)
FORMATS = {dtype_name(dtype): CacheFormat(dtype_name(dtype), dtype) for dtype in CACHE_DTYPES}
FORMATS["fp8_ds_mla"] = DeepSeekRows("fp8_ds_mla", torch.uint8)
FORMATS["int4"] = FourBitRows("int4", torch.uint8, UINT4, 2)
FORMATS["nvfp4"] = FourBitRows("nvfp4", torch.uint8, E2M1, NVFP4_BLOCK)
FORMAT_CHOICES = f'one of {", ".join(FORMATS)}, or a pair for K and V such as "int8,int4"'


def parse_formats(dtype: torch.dtype | str | None) -> tuple[CacheFormat, CacheFormat] | None:
    """K's format and V's, from one name or from two. None if `dtype` is neither."""
    names = [name.strip() for name in dtype_name(str(dtype)).split(",")]
    if len(names) > 2 or any(name not in FORMATS for name in names):
        return None
    key, value = FORMATS[names[0]], FORMATS[names[-1]]
    return None if len(names) == 2 and (key.is_latent or value.is_latent) else (key, value)


def formats_named(argument: str, dtype: torch.dtype | str) -> tuple[CacheFormat, CacheFormat]:
    if formats := parse_formats(dtype):
        return formats
    raise ValueError(f"{argument} must be {FORMAT_CHOICES}, got {dtype!r}")


def pair_name(key: CacheFormat, value: CacheFormat) -> str:
    return key.name if key == value else f"{key.name},{value.name}"


def pair_argument(key: CacheFormat, value: CacheFormat) -> str | None:
    """The `cache_dtype` that an op needs to read tensors of these formats' own dtypes."""
    return key.argument if key == value else pair_name(key, value)


def bits_format(itemsize: int) -> Format:
    return {1: Format.BITS8, 2: Format.BITS16, 4: Format.BITS32}[itemsize]
