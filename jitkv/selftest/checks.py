"""A small call of every op, with each format and each path that differs between chips."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..formats import LARGEST, dtype_name, formats_named
from ..ops.copies import pinned_empty
from ..reference import indexer

PAGES, PAGE_SIZE, HEADS, WIDTH = 24, 16, 2, 128
X_PACKED, SHUFFLED_V = "BHDNd,BHDN", "BHDNd,BHNDn"
E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
_LENGTHS = (150, 0, 17, 1)
_ROUNDING = 2e-2  # a few steps of bf16


@dataclass(frozen=True)
class Check:
    op: str
    variant: str
    arguments: tuple[Any, ...]  # on the CPU
    expect: Callable[..., Tensor | None] | None = None  # default: the op's reference
    tolerance: float = 0  # 0 compares bytes
    run: Callable[..., Tensor | None] | None = None  # default: the op


def _random(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return (torch.randn(shape) * (20 if dtype == torch.int8 else 1)).to(dtype)


def _scale(*shape: int) -> Tensor:
    return torch.rand(shape) / 16 + 0.01


def _caches(layout: str = "BNHD", dtype: torch.dtype = BF16) -> list[Tensor]:
    x = 16 // dtype.itemsize
    plain, packed = (PAGE_SIZE, HEADS, WIDTH), (HEADS, WIDTH // x, PAGE_SIZE, x)
    pages = {
        "BNHD": (plain, plain),
        X_PACKED: (packed, (HEADS, WIDTH, PAGE_SIZE)),
        SHUFFLED_V: (packed, (HEADS, PAGE_SIZE // x, WIDTH, x)),
    }
    return [_random(PAGES, *page, dtype=dtype) for page in pages[layout]]


def _slots() -> Tensor:
    """A whole page, the start of another, the middle of a third, and padding."""
    return torch.tensor([*range(48, 64), *range(16, 21), 100, 101, -1])


def _rows(dtype: torch.dtype = BF16) -> list[Tensor]:
    """K and V. The last value of a row is its largest, which a 32-lane reduction would miss."""
    rows = torch.randn(2, len(_slots()), HEADS, WIDTH)
    rows[..., -1] = 100
    return list(rows.to(dtype))


def _table() -> Tensor:
    return torch.stack([torch.randperm(PAGES)[:10] for _ in _LENGTHS]).int()


def _starts(*counts: int) -> Tensor:
    return torch.tensor([0, *counts]).cumsum(0).int()


def _writes() -> Iterator[Check]:
    for layout in ("BNHD", X_PACKED, SHUFFLED_V):
        yield Check("write", f"bfloat16, {layout}", (*_rows(), *_caches(layout), _slots(), layout))
    for dtype in (torch.float16, *LARGEST):
        # Sizes from far below to far above the format's range.
        rows = [row * torch.logspace(-8, 6, WIDTH) for row in _rows(torch.float32)]
        scales = (_scale(1), _scale(HEADS)) if dtype in LARGEST else ()
        arguments = (*rows, *_caches(dtype=dtype), _slots(), "BNHD", 0, None, *scales)
        yield Check("write", f"float32 to {dtype_name(dtype)}", arguments)
    for kind, tokens in (("token", PAGE_SIZE), ("page", 1)):
        scales = (_scale(PAGES, tokens, HEADS), _scale(PAGES, tokens, HEADS))
        arguments = (*_rows(), *_caches(dtype=E4M3), *scales, _slots())
        yield Check("write_quantized", f"a scale per {kind}", arguments)
    latents = torch.zeros(PAGES, PAGE_SIZE, 656, dtype=torch.uint8)
    arguments = (_random(len(_slots()), 576), None, latents, None, _slots(), "BND", 0, "fp8_ds_mla")
    yield Check("write", "fp8_ds_mla", arguments)

    query, positions = _random(len(_slots()), 8, WIDTH), torch.randperm(len(_slots()))
    cos_sin, norms = _random(64, WIDTH).cos(), (_random(WIDTH), _random(WIDTH))
    arguments = (query, *_rows(), *_caches(), _slots(), positions, cos_sin, "BNHD", 0, None)
    arguments += (None, None, -1, True, *norms)
    yield Check("rotary_write", "with norms", arguments, tolerance=_ROUNDING)


def _reads() -> Iterator[Check]:
    arguments: tuple[Any, ...]
    lengths, starts = torch.tensor(_LENGTHS).int(), _starts(3, 0, 2, 1)
    slots = torch.zeros(8, dtype=torch.int64)
    yield Check("compute_slots", "", (_table(), starts, lengths, slots, PAGE_SIZE))
    for dtype in (BF16, E4M3, torch.float8_e4m3fnuz):
        name, scale = dtype_name(dtype), None if dtype == BF16 else _scale(PAGES, PAGE_SIZE, HEADS)
        caches, options = _caches(dtype=dtype), ("BNHD", 0, None, 1, 0, scale, scale)
        outs = _random(2, sum(_LENGTHS), HEADS, WIDTH)
        yield Check("gather", name, (*caches, _table(), _starts(*_LENGTHS), *outs, *options))
        arguments = (_random(4, 8, WIDTH), *caches, _table(), lengths, *options)
        yield Check("decode", name, arguments, tolerance=_ROUNDING)
    arguments = (_random(4, 8, WIDTH), *_caches(X_PACKED), _table(), lengths, X_PACKED)
    yield Check("decode", X_PACKED, arguments, tolerance=_ROUNDING)

    query, out = _random(2, 6, 8, WIDTH, dtype=torch.float16)
    arguments = (out, torch.zeros(6, 8), query, *_caches(dtype=torch.float16), _table(), lengths)
    arguments += ("BNHD", 0, None, 1, 0, None, None, None, 40, 4, 30.0, torch.randn(8), starts)
    yield Check("decode_into", "window, sinks, queries", arguments, tolerance=_ROUNDING)

    starts = _starts(140, 0, 3, 1)
    arguments = (_random(144, 8, WIDTH), *_caches(), _table(), lengths, "BNHD", 0, None, 1, 0)
    arguments += (None, None, None, None, 0, None, None, starts)
    yield Check("attend", "prefills and a decode", arguments, tolerance=_ROUNDING)
    tree = torch.tensor([0] * 140 + [0b001, 0b011, 0b101, 1])
    arguments = (_random(144, 8, WIDTH), torch.zeros(144, 8), *arguments, True, 48, tree)
    yield Check("attend_into", "chunks and a tree", arguments, tolerance=_ROUNDING)

    latent = (_random(4, 16, 576), _random(PAGES, PAGE_SIZE, 576), _table(), lengths, 0.05)
    yield Check("decode_mla", "", latent, tolerance=_ROUNDING)
    arguments = (_random(4, 16, 512), torch.zeros(4, 16), *latent)
    yield Check("decode_mla_into", "", arguments, tolerance=_ROUNDING)

    listed = torch.randint(-40, PAGES * PAGE_SIZE, (4, 100), dtype=torch.int32)
    sparse = (*latent[:2], listed, 0.05)
    yield Check("decode_mla_sparse", "", sparse, tolerance=_ROUNDING)
    rows, where = torch.zeros(PAGES, PAGE_SIZE, 656, dtype=torch.uint8), ("BND", 0, "fp8_ds_mla")
    reference.write(
        latent[1].flatten(0, 1), None, rows, None, torch.arange(rows[..., 0].numel()), *where
    )
    arguments = (*arguments[:2], sparse[0], rows, listed, 0.05, 512, *where, None, lengths)
    yield Check("decode_mla_sparse_into", "fp8_ds_mla", arguments, tolerance=_ROUNDING)


def _prefixes() -> Iterator[Check]:
    """What `find_prefixes` returns is private, so the attention that uses it is compared."""

    def attend_in_groups(*arguments: Tensor) -> Tensor:
        prefixes = torch.ops.jitkv.find_prefixes(*arguments[3:], PAGE_SIZE)
        return torch.ops.jitkv.attend(*arguments, prefixes=prefixes)

    table = torch.stack([torch.randperm(PAGES) for _ in range(7)]).int()
    table[2:, :18] = table[0, :18]  # all but one request
    lengths = torch.tensor([300, 150, 289, 384, 310, 333, 290]).int()
    arguments = (_random(7, 8, WIDTH), *_caches(), table, lengths)
    yield Check("find_prefixes", "", arguments, reference.attend, _ROUNDING, attend_in_groups)


def _four_bit() -> Iterator[Check]:
    lengths, starts = torch.tensor(_LENGTHS).int(), _starts(140, 0, 3, 1)
    for name in ("int4", "nvfp4", "int8,int4"):
        formats, tokens = formats_named("", name), (PAGES, PAGE_SIZE, HEADS)
        caches = [torch.zeros(*tokens, one.row_size(WIDTH), dtype=one.dtype) for one in formats]
        scales = [
            torch.zeros(*tokens, *n, dtype=t) for n, t in (f.token_scale(WIDTH) for f in formats)
        ]
        where = ("BNHD", 0, name)
        full = _random(2, PAGES * PAGE_SIZE, HEADS, WIDTH)
        reference.write_quantized(*full, *caches, *scales, torch.arange(PAGES * PAGE_SIZE), *where)
        yield Check("write_quantized", name, (*_rows(), *caches, *scales, _slots(), *where))

        options, outs = (*where, 1, 0, *scales), _random(2, sum(_LENGTHS), HEADS, WIDTH)
        yield Check("gather", name, (*caches, _table(), _starts(*_LENGTHS), *outs, *options))
        read = (*caches, _table(), lengths, *options)
        yield Check("decode", name, (_random(4, 8, WIDTH), *read), tolerance=_ROUNDING)
        arguments = (_random(144, 8, WIDTH), *read, None, None, 0, None, None, starts)
        yield Check("attend", name, arguments, tolerance=_ROUNDING)


def _copy_rows(source: Tensor, target: Tensor, device: torch.device) -> None:
    addresses = [torch.tensor([row.data_ptr() for row in rows]) for rows in (source, target)]
    torch.ops.jitkv.batched_copy(*addresses, torch.tensor([source[0].nbytes]), device)


def _copy_rows_through_host(source: Tensor, target: Tensor) -> None:
    host = pinned_empty(source.shape, dtype=source.dtype)
    _copy_rows(source, host, source.device)
    _copy_rows(host, target, source.device)


def _copy_through_host(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    host = torch.zeros(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
    torch.ops.jitkv.copy_pages([source], [host], pairs[:, 0], pairs[:, 0])
    torch.ops.jitkv.copy_pages([host], [target], *pairs.T)


def _copies() -> Iterator[Check]:
    pairs = torch.tensor([[1, 5], [2, 9], [1, 0]])

    def swap(source: Tensor, target: Tensor, *rest: Any) -> None:
        reference.copy_pages([source], [target], *rest[-1].T)

    def copy_within(keys: list[Tensor], values: list[Tensor], pairs: Tensor) -> None:
        reference.copy_pages(keys + values, keys + values, *pairs.T)

    yield Check("copy_pages", "", (_caches(), _caches(), *pairs.T))
    layouts = (["BNHD"], X_PACKED.split(","))
    yield Check("copy_pages", "between layouts", (_caches(), _caches(X_PACKED), *pairs.T, *layouts))
    yield Check(
        "copy_pages", "to the host and back", (*_caches(), pairs[:2]), swap, 0, _copy_through_host
    )
    for note, copy in (
        ("", lambda source, target: _copy_rows(source, target, source.device)),
        ("to the host and back", _copy_rows_through_host),
    ):
        yield Check("batched_copy", note, (*_random(2, 5, 999),), lambda a, b: b.copy_(a), 0, copy)
    yield Check("swap_blocks", "", (*_caches(), PAGE_SIZE * HEADS * WIDTH * 2, pairs), swap)
    yield Check("swap_blocks.aiter", "", (*_caches(), pairs), swap)
    yield Check("copy_blocks", "", (_caches(), _caches(), pairs), copy_within)


def _drop_in_writes() -> Iterator[Check]:
    def write_as(layout: str) -> Callable[..., None]:
        return lambda k, v, keys, values, slots, _: reference.write(
            k, v, keys, values, slots, layout
        )

    def write_slots_first(
        slots: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
    ) -> None:
        reference.write(k, v, keys, values, slots)

    def write_mla(latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, _: str) -> None:
        reference.write(latent, rotary, cache, None, slots, "BN(2D)")

    def write_quantized(*arguments: Any) -> None:
        rows = [tensor.view(-1, HEADS, WIDTH) for tensor in arguments[:2]]
        scales = [scale.view(PAGES, HEADS, -1).mT for scale in arguments[4:6]]
        core_arguments: list[Any] = [*rows, *arguments[2:4], *scales, arguments[6], SHUFFLED_V]
        reference.write_quantized(*core_arguments)

    for op, layout in (("reshape_and_cache", X_PACKED), ("reshape_and_cache_flash", "BNHD")):
        yield Check(op, "", (*_rows(), *_caches(layout), _slots(), "auto"), write_as(layout))
    arguments: tuple[Any, ...] = (_slots(), *_rows(), *_caches())
    yield Check("reshape_paged_cache", "", arguments, write_slots_first)
    latent, rotary = _random(len(_slots()), 576).split([512, 64], dim=1)
    arguments = (latent, rotary, _random(PAGES, PAGE_SIZE, 576), _slots(), "auto")
    yield Check("concat_and_cache_mla", "", arguments, write_mla)
    for kind, rows, scales in (
        ("pertoken", _rows(), _scale(2, PAGES, HEADS, PAGE_SIZE)),
        ("block", [row[None] for row in _rows()], _scale(2, PAGES, HEADS)),
    ):
        arguments = (*rows, *_caches(SHUFFLED_V, E4M3), *scales, _slots(), True)
        yield Check(f"reshape_and_cache_with_{kind}_quant", "", arguments, write_quantized)

    def write_joined_pages(*arguments: Any) -> None:
        key, value, keys, values, *scales, slots, _ = arguments
        caches = keys.unflatten(0, (-1, 8)), values[:, :, 0].unflatten(0, (-1, 8))
        by_page = (scale[:, None] for scale in scales)
        reference.write_quantized(key[0], value[0], *caches, *by_page, slots, "BNHDnd,BNHDn")

    slots = torch.tensor([*range(128, 148), 300, 301, 302, -1])
    arguments = (*arguments[:4], *_scale(2, PAGES // 8, HEADS), slots, True)
    yield Check("reshape_and_cache_with_block_quant_for_asm_pa", "", arguments, write_joined_pages)


def _fused_writes() -> Iterator[Check]:
    """The cosines and sines make each product exact, so that every back end rounds alike."""
    arguments: tuple[Any, ...]
    tokens = len(_slots())
    cos_sin = torch.tensor([1, -1, 0.5, -0.25])[torch.randint(4, (64, 64))]
    where = (_slots(), torch.randperm(tokens), cos_sin)
    caches = torch.zeros(2, PAGES, PAGE_SIZE, HEADS, WIDTH // 2, dtype=torch.uint8)
    arguments = (_random(tokens, 8, WIDTH), *_rows(), *caches, *where, "BNHD", 0, "int4")
    arguments += (None, None, -1, True, None, None, 0.0, None, *_scale(2, PAGES, PAGE_SIZE, HEADS))
    yield Check("rotary_write", "int4", arguments)

    def write_mla(
        positions: Tensor, query: Tensor, key: Tensor, latent: Tensor, *rest: Any
    ) -> None:
        cos_sin, neox, slots, cache, held, _ = rest
        reference.rotary_write(
            query, key, latent, cache, None, slots, positions, cos_sin, "BND", 0, held,
            neox=neox, key_out=key, mla=True,
        )  # fmt: skip

    arguments = (
        where[1],
        _random(tokens, 16, 64),
        _random(tokens, 64),
        _random(tokens, 512),
        cos_sin,
    )
    latents = torch.zeros(PAGES, PAGE_SIZE, 656, dtype=torch.uint8)
    arguments += (False, _slots(), latents, "fp8_ds_mla", _scale(1))
    yield Check("concat_and_cache_mla_rope_fused", "", arguments, write_mla)


def _indexer() -> Iterator[Check]:
    cache = _random(PAGES, PAGE_SIZE, WIDTH + 4, dtype=E4M3)
    arguments: tuple[Any, ...] = (_random(len(_slots()), WIDTH), cache, _slots(), WIDTH, "ue8m0")
    yield Check("indexer_k_quant_and_cache", "", arguments, indexer.indexer_k_quant_and_cache)
    outs = (torch.zeros(sum(_LENGTHS), width, dtype=torch.uint8) for width in (WIDTH, 4))
    arguments = (cache, *outs, _table(), _starts(*_LENGTHS))
    expect = indexer.cp_gather_indexer_k_quant_cache
    yield Check("cp_gather_indexer_k_quant_cache", "", arguments, expect)


def all_checks() -> list[Check]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return [
            *_writes(),
            *_reads(),
            *_prefixes(),
            *_four_bit(),
            *_copies(),
            *_drop_in_writes(),
            *_fused_writes(),
            *_indexer(),
        ]
