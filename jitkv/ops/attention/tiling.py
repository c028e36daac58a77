"""Chooses a GPU kernel and how its blocks share the work. See templates/attention/shape.h."""

import math
from dataclasses import dataclass

import torch

from ...build.target import Target
from ...formats import LATENT_WIDTH, ROTARY_WIDTH
from .problem import Cached, Problem

_TILE_TOKENS = 16
_STEP_DIMS = 16  # of a matrix instruction
_SLICE_KEYS, _SLICE_VALUES = 192, 128  # the most that a wave's registers hold
_TUNED_QUERIES = 8
_SHARED_KIB = {"sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227}
_OTHER_SHARED_KIB = 99
_MERGE_SHARED_KIB = 20  # left for the merge kernel's blocks, so that they can wait in place


@dataclass(frozen=True)
class Tiling:
    rows: int
    unit_heads: int
    pass_queries: int
    units: int
    ways: int
    slices: int
    stages: int
    occupancy: int  # blocks for each multiprocessor
    pass_cost: int  # what starting and finishing a pass costs, in tiles
    least_chunk: int  # in grains
    shared_kib: int = 64  # the most that a block may have
    grain_bits: int = 0  # chunks are cut at multiples of 2^grain_bits tiles
    merge_parts: int = 2  # blocks of the merge kernel for each block of this one
    merge_loads: int = 5  # pieces that one of its threads loads at once


def choose(problem: Problem, target: Target) -> tuple[str, Tiling]:
    """The kernel's name and its tiling."""
    slices = _slices(problem) if _suits_tensor_cores(problem) else None
    if slices is None:
        return "decode_plain", _plain(problem)
    if target.arch == "sm_90" and _is_wide_latent(problem):
        return "decode_wide", _wide(problem)
    return "decode", _tuned(problem, target, slices)


def _suits_tensor_cores(problem: Problem) -> bool:
    def suits(part: Cached) -> bool:
        cache, itemsize = part.cache, part.cache.dtype.itemsize
        return (
            (itemsize == 1 or cache.dtype == problem.query.dtype)
            and cache.dim.inner == 1
            and cache.dim.run(itemsize) == cache.width
            and cache.alignment(along=cache.dim) & 15 == 0
        )

    return problem.query.dtype != torch.float32 and all(map(suits, problem.parts))


def _is_wide_latent(problem: Problem) -> bool:
    query = problem.query
    token_stride, head_stride, dim_stride = query.strides
    group = int(query.shape[1]) // problem.key.cache.heads
    return (
        problem.is_latent
        and (problem.key.width, problem.tail.width) == (LATENT_WIDTH, ROTARY_WIDTH)
        and not problem.key.has_paged_scale
        and group * (2 if problem.query_starts else 1) > 32
        and dim_stride == query.itemsize
        and (query.address | token_stride | head_stride) & 15 == 0
    )


def _slices(problem: Problem) -> int | None:
    for slices in (1, 2, 4):
        if (
            all(part.width % (slices * _STEP_DIMS) == 0 for part in problem.parts)
            and problem.key.width + problem.tail.width <= slices * _SLICE_KEYS
            and problem.value.width <= slices * _SLICE_VALUES
        ):
            return slices
    return None


def _share_rows(problem: Problem, step: int, most: int) -> tuple[int, int, int, int]:
    """A unit's rows (a multiple of `step`), heads and queries, and the number of units."""
    kv_heads = problem.key.cache.heads
    group = int(problem.query.shape[1]) // kv_heads
    head_units = math.ceil(group / most)
    heads = math.ceil(group / head_units)
    queries = min(most // heads, _TUNED_QUERIES) if problem.query_starts else 1
    return math.ceil(heads * queries / step) * step, heads, queries, kv_heads * head_units


def _plain(problem: Problem) -> Tiling:
    widest = max(problem.key.width + problem.tail.width, problem.value.width)
    rows, heads, queries, _ = _share_rows(problem, 1, 4 if widest <= 640 else 1)
    return Tiling(rows, heads, queries, 1, 4, 1, stages=1, occupancy=4, pass_cost=2, least_chunk=4)


def _wide(problem: Problem) -> Tiling:
    rows, heads, queries, _ = _share_rows(problem, 64, 64)
    return Tiling(
        rows, heads, queries, units=1, ways=4, slices=2, stages=2, occupancy=1, pass_cost=8,
        least_chunk=1, grain_bits=2, merge_parts=16, merge_loads=2,
    )  # fmt: skip


def _tuned(problem: Problem, target: Target, slices: int) -> Tiling:
    if target.platform == "hip":
        rows, heads, queries, _ = _share_rows(problem, 16, 16)
        # Slices meet at the block's one barrier, so such a block has one team.
        ways = 4 if slices == 1 else 1
        return Tiling(rows, heads, queries, 1, ways, slices, 2, 2, 2 * ways, least_chunk=4)

    shared_kib = _SHARED_KIB.get(target.arch, _OTHER_SHARED_KIB)
    is_wide = problem.key.width + problem.tail.width > slices * 144
    rows, heads, queries, all_units = _share_rows(
        problem, 8, 16 if is_wide or shared_kib < 128 else 32
    )
    stage_bytes = _stage_bytes(problem, slices)
    result_bytes = heads * queries * (problem.value.width // slices + 4) * 4
    product_bytes = 2 * rows * _TILE_TOKENS * 4 if slices > 1 else 0
    # With more rows the registers are full, and the merge kernel's blocks cannot come early.
    spare_kib = _MERGE_SHARED_KIB if rows <= 16 else 4
    budget = (shared_kib - spare_kib) * 1024
    for waves in (8, 4):
        units = math.gcd(all_units, waves // slices, 2)
        query_bytes = units * rows * problem.key.width * 2 if rows == 32 else 0
        ring_bytes = (budget - query_bytes) // waves - product_bytes
        if ring_bytes >= max(2 * stage_bytes, result_bytes):
            break
    # The constants from here on were timed on an H100.
    stages = min(ring_bytes // stage_bytes, 3 if problem.is_latent else 4)
    ways = waves // slices // units
    return Tiling(
        rows, heads, queries, units, ways, slices, stages, occupancy=1,
        pass_cost=4 if slices == 1 else 0, least_chunk=ways if slices == 1 else 2,
        shared_kib=shared_kib, merge_parts=8 if problem.is_latent else 2,
    )  # fmt: skip


def _stage_bytes(problem: Problem, slices: int) -> int:
    """At least the size of a Stage in templates/platform/cuda/attention_tiles.h."""
    rows = [part.width // slices * part.cache.dtype.itemsize for part in problem.parts]
    pitches = [row if row <= 32 else math.ceil(row / 128) * 128 for row in rows]
    return _TILE_TOKENS * sum(pitches) + 256
