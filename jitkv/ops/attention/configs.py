"""How the blocks of each GPU kernel share the work. See templates/attention/traits.h."""

import dataclasses
import math

from ...build.params import Params
from ...build.target import Target
from ..planning import Call
from .problem import Problem

_TILE_KEYS = 16
_STEP_DIMS = 16  # of a matrix instruction
_WARP_KEY_DIMS, _WARP_VALUE_DIMS = 192, 128  # the most that a warp's registers hold
_TUNED_QUERIES = 8
_SHARED_KIB = {"sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227}
_OTHER_SHARED_KIB = 99
_COMBINE_SHARED_KIB = 20  # left for the combine kernel's blocks, so that they can wait in place


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int
    tile_heads: int
    tile_queries: int
    block_tiles: int  # head tiles in a block
    kv_warps: int
    dim_warps: int
    stages: int
    occupancy: int  # blocks for each multiprocessor
    tile_cost: int  # what starting and finishing a Q tile costs, in key tiles
    least_range: int  # of the work list, in its units
    shared_kib: int = 64  # the most that a block may have
    granularity_bits: int = 0  # a unit of the work list is 2^granularity_bits key tiles
    combine_blocks: int = 2  # for each block of attention
    combine_loads: int = 5  # splits that one thread of the combine loads at once

    def params(self, call: Call) -> Params:
        fields, late = dataclasses.asdict(self), ("occupancy", "tile_cost", "least_range")
        return fields | {name: call.at_run_time(fields[name]) for name in late}


def dim_warps(problem: Problem) -> int | None:
    """How many warps must share the head dimension on tensor cores, if any number can."""
    for warps in (1, 2, 4):
        if (
            all(part.head_dim % (warps * _STEP_DIMS) == 0 for part in problem.parts)
            and problem.key_dim <= warps * _WARP_KEY_DIMS
            and problem.value.head_dim <= warps * _WARP_VALUE_DIMS
        ):
            return warps
    return None


def _q_tile(problem: Problem, step: int, most: int) -> tuple[int, int, int]:
    """A Q tile's rows (a multiple of `step`), heads and queries."""
    heads = math.ceil(problem.group_heads / math.ceil(problem.group_heads / most))
    queries = min(most // heads, _TUNED_QUERIES) if problem.batch.query_starts else 1
    return math.ceil(heads * queries / step) * step, heads, queries


def plain(problem: Problem, target: Target) -> Config:
    tile = _q_tile(problem, 1, 4 if max(problem.key_dim, problem.value.head_dim) <= 640 else 1)
    return Config(*tile, 1, 4, 1, stages=1, occupancy=4, tile_cost=2, least_range=4)


def wide(problem: Problem, target: Target) -> Config:
    return Config(
        *_q_tile(problem, 64, 64), block_tiles=1, kv_warps=4, dim_warps=2, stages=2, occupancy=1,
        tile_cost=8, least_range=1, shared_kib=_SHARED_KIB[target.arch], granularity_bits=2,
        combine_blocks=16, combine_loads=2,
    )  # fmt: skip


def mma(problem: Problem, target: Target) -> Config:
    team = dim_warps(problem) or 1
    if target.platform == "hip":
        # A team meets at the block's one barrier, so such a block has only one.
        kv_warps = 4 if team == 1 else 1
        return Config(*_q_tile(problem, 16, 16), 1, kv_warps, team, 2, 2, 2 * kv_warps, 4)

    shared_kib = _SHARED_KIB.get(target.arch, _OTHER_SHARED_KIB)
    is_wide = problem.key_dim > team * 144
    rows, heads, queries = _q_tile(problem, 8, 16 if is_wide or shared_kib < 128 else 32)
    head_tiles = problem.key.cache.heads * math.ceil(problem.group_heads / heads)
    stage_bytes = _stage_bytes(problem, team)
    output_bytes = heads * queries * (problem.value.head_dim // team + 4) * 4
    score_bytes = 2 * rows * _TILE_KEYS * 4 if team > 1 else 0
    # With more rows the registers are full, and the combine kernel's blocks cannot come early.
    spare_kib = _COMBINE_SHARED_KIB if rows <= 16 else 4
    budget = (shared_kib - spare_kib) * 1024
    for warps in (8, 4):
        block_tiles = math.gcd(head_tiles, warps // team, 2)
        query_bytes = block_tiles * rows * problem.key.head_dim * 2 if rows == 32 else 0
        ring_bytes = (budget - query_bytes) // warps - score_bytes
        if ring_bytes >= max(2 * stage_bytes, output_bytes):
            break
    # The constants from here on were timed on an H100.
    stages = min(ring_bytes // stage_bytes, 3 if problem.is_latent else 4)
    kv_warps = warps // team // block_tiles
    return Config(
        rows, heads, queries, block_tiles, kv_warps, team, stages, occupancy=1,
        tile_cost=4 if team == 1 else 0, least_range=kv_warps if team == 1 else 2,
        shared_kib=shared_kib, combine_blocks=8 if problem.is_latent else 2,
    )  # fmt: skip


def _stage_bytes(problem: Problem, team: int) -> int:
    """At least the size of a Stage in templates/attention/decode/sm80_mma.h."""
    rows = [part.head_dim // team * part.cache.dtype.itemsize for part in problem.parts]
    pitches = [row if row <= 32 else math.ceil(row / 128) * 128 for row in rows]
    return _TILE_KEYS * sum(pitches) + 256
