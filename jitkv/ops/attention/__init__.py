"""The ops that follow a page table to attend, and to find the slots of new tokens."""

from .decode import attend, attend_into, decode, decode_into
from .latent import decode_mla, decode_mla_into, decode_mla_sparse, decode_mla_sparse_into
from .prefixes import find_prefixes
from .slots import compute_slots

__all__ = [
    "attend",
    "attend_into",
    "compute_slots",
    "decode",
    "decode_into",
    "decode_mla",
    "decode_mla_into",
    "decode_mla_sparse",
    "decode_mla_sparse_into",
    "find_prefixes",
]
