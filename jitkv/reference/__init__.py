"""Each op in plain torch: what the kernels must compute, written to be read.

The functions take the ops' arguments and work in place on any strided view, on any device. They
share only their signatures with the ops, sync freely and validate little.
"""

from .attention import (
    attend,
    attend_float64,
    attend_into,
    decode,
    decode_float64,
    decode_into,
    decode_mla,
    decode_mla_float64,
    decode_mla_into,
    decode_mla_sparse,
    decode_mla_sparse_float64,
    decode_mla_sparse_into,
    find_prefixes,
)
from .formats import computed_scale, dequantize, quantize
from .four_bit import pack_int4, pack_nvfp4, unpack_int4, unpack_nvfp4
from .tables import compute_slots, gather
from .transfers import copy_pages
from .writes import rotary_write, write, write_quantized

__all__ = [
    "attend",
    "attend_float64",
    "attend_into",
    "compute_slots",
    "computed_scale",
    "copy_pages",
    "decode",
    "decode_float64",
    "decode_into",
    "decode_mla",
    "decode_mla_float64",
    "decode_mla_into",
    "decode_mla_sparse",
    "decode_mla_sparse_float64",
    "decode_mla_sparse_into",
    "dequantize",
    "find_prefixes",
    "gather",
    "pack_int4",
    "pack_nvfp4",
    "quantize",
    "rotary_write",
    "unpack_int4",
    "unpack_nvfp4",
    "write",
    "write_quantized",
]
