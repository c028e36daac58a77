"""The cache of a sparse model's indexer: a page holds all its fp8 keys, then all their scales."""

import torch
from torch import Tensor

from .formats import bits, ceil_to_power_of_two, computed_scale, quantize

_TILE = 16


def _open(cache: Tensor, width: int, scale_bytes: int, preshuffle: bool) -> tuple[Tensor, Tensor]:
    """Bytes: the keys as [pages, N, n, D, d], and the scales as [pages, page size, bytes]."""
    pages, size = bits(cache).flatten(1), cache.shape[1]
    tile = _TILE if preshuffle else 1
    keys = pages[:, : size * width].unflatten(1, (size // tile, width // tile, tile, tile))
    scales = pages[:, size * width : size * (width + scale_bytes)].unflatten(1, (size, scale_bytes))
    return keys.transpose(2, 3), scales


def indexer_k_quant_and_cache(
    k: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    quant_block_size: int,
    kv_cache_dtype: str,
    preshuffle: bool = False,
) -> None:
    """A uint8 cache holds float8_e4m3fn here, on any device."""
    is_fnuz = kv_cache.dtype == torch.float8_e4m3fnuz
    slots = slot_mapping[slot_mapping >= 0].long()
    blocks = k[: len(slot_mapping)][slot_mapping >= 0].unflatten(1, (-1, quant_block_size))
    scale_max, dtype = (224, kv_cache.dtype) if is_fnuz else (448, torch.float8_e4m3fn)
    scale = computed_scale(blocks, scale_max, smallest=float(torch.tensor(1e-4) / scale_max))
    if kv_cache_dtype in ("ue8m0", "mxfp8"):
        scale = ceil_to_power_of_two(scale)
    words = (bits(scale) >> 23) * 0x01010101 if kv_cache_dtype == "mxfp8" else bits(scale)

    keys, scales = _open(kv_cache, k.shape[1], 4 * scale.shape[1], preshuffle)
    page, offset, tile = slots // kv_cache.shape[1], slots % kv_cache.shape[1], keys.shape[2]
    codes = bits(quantize(blocks, dtype, scale[..., None]))
    keys[page, offset // tile, offset % tile] = codes.view(-1, *keys.shape[3:])
    scales[page, offset] = words.view(torch.uint8)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor,
    dst_k: Tensor,
    dst_scale: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    preshuffle: bool = False,
) -> None:
    """Request `r`'s keys and scales, as stored, into rows `cu_seq_lens[r]:cu_seq_lens[r + 1]`."""
    dst_k, dst_scale = bits(dst_k), dst_scale.view(torch.uint8)
    keys, scales = _open(kv_cache, dst_k.shape[1], dst_scale.shape[1], preshuffle)
    for row, start, end in zip(block_table.long(), cu_seq_lens[:-1], cu_seq_lens[1:], strict=True):
        has_page = (row >= 0)[:, None, None]
        for target, source in ((dst_k, keys.flatten(3).flatten(1, 2)), (dst_scale, scales)):
            target[start:end] = (source[row.clamp(min=0)] * has_page).flatten(0, 1)[: end - start]
