"""The element formats that kernels know."""

import enum

import torch

# DeepSeek's rows: the latent in fp8, its scales, and then the rotary part, if any, in bf16.
TILED_ROWS = "fp8_ds_mla"
LATENT_WIDTH, ROTARY_WIDTH = 512, 64
TILED_LATENT_BYTES, TILED_ROW_BYTES = 528, 656


class Format(enum.Enum):
    """As in templates/common/format.h. A BITS format is any type of that width in a plain copy."""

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


FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The 8-bit cache dtypes, and the largest value of each.
LARGEST = {
    torch.float8_e4m3fn: 448.0,
    torch.float8_e4m3fnuz: 240.0,
    torch.float8_e5m2: 57344.0,
    torch.int8: 127.0,
}
CACHE_DTYPES = (*FLOAT_DTYPES, *LARGEST)


def bits_format(itemsize: int) -> Format:
    return {1: Format.BITS8, 2: Format.BITS16, 4: Format.BITS32}[itemsize]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cache_dtype_name(cache_dtype: torch.dtype | str | None) -> str | None:
    """`cache_dtype` as the ops' schemas take it."""
    return dtype_name(cache_dtype) if isinstance(cache_dtype, torch.dtype) else cache_dtype
