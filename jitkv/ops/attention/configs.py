"""How the blocks of each GPU kernel share the work. See templates/attention/traits.h."""

import dataclasses
import math
from typing import Any

from ...build.params import Params
from ...build.program import Int
from ...build.target import Target
from ..planning import Call
from .problem import Cached, Problem

_TILE_KEYS = 16
_STEP_DIMS = 16  # of a matrix instruction
_WARP_KEY_DIMS, _WARP_VALUE_DIMS = 192, 128  # the most that a warp's registers hold
_TUNED_QUERIES = 8
_SHARED_KIB = {"sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227}
_OTHER_SHARED_KIB = 99
_OTHER_USES_KIB = 6  # of shared memory, besides the tiles
_FIXED_SPLITS_BYTES = 4 << 20  # of one query's partial results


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
    combine_loads: int = 5  # splits that one thread of the combine loads at once
    combine_quads: int = 1  # and how many runs of four dims
    streams_splits: bool = False  # whether loads run on from one fixed split into the next
    for_large_batches: "Config | None" = None  # a second kernel in the same binary

    def _fixed_splits(self, call: Call, problem: Problem) -> dict[str, Int]:
        """For invariant results: 32,768 keys, of one request or several, make 64 blocks' work."""
        head_tiles = problem.key.cache.heads * math.ceil(problem.group_heads / self.tile_heads)
        splits = max(64 * self.block_tiles // head_tiles, 1)
        partial_bytes = head_tiles * self.tile_heads * problem.value.head_dim * 4
        splits = max(min(splits, _FIXED_SPLITS_BYTES // partial_bytes), 1)
        if problem.is_invariant and problem.expects_prefills:
            splits = 1
        unit = self.kv_warps if self.streams_splits else 8
        keys = call.program.sym(math.ceil(32768 / splits))
        # A window keeps any request short. With codes, small splits cost large batches too much.
        if problem.mask.window is not None and not problem.has_codes:
            keys = keys.min(call.program.sym(problem.mask.window // 4).max(128))
        least = (keys + unit * _TILE_KEYS - 1) // (unit * _TILE_KEYS) * unit
        return {"most_fixed_splits": splits, "least_fixed_split": least, "fixed_split_unit": unit}

    def params(self, call: Call, problem: Problem) -> Params:
        fields: dict[str, Any] = vars(self) | self._fixed_splits(call, problem)
        del fields["for_large_batches"]
        if self.for_large_batches:
            fields["for_large_batches"] = self.for_large_batches.params(call, problem)
        late = "occupancy", "tile_cost", "least_range"
        return fields | {name: call.at_run_time(fields[name]) for name in late}


def _has_four_bits(problem: Problem) -> bool:
    return any(part.cache.packing > 1 for part in problem.parts)


def dim_warps(problem: Problem) -> int | None:
    """How many warps must share the head dimension on tensor cores, if any number can."""
    if _has_four_bits(problem):  # their rows are read, and rotated, whole
        fit = all(p.head_dim % _STEP_DIMS == 0 and p.head_dim <= 256 for p in problem.parts)
        return 1 if fit else None
    for warps in (1, 2, 4):
        if (
            all(part.head_dim % (warps * _STEP_DIMS) == 0 for part in problem.parts)
            and problem.key_dim <= warps * _WARP_KEY_DIMS
            and problem.value.head_dim <= warps * _WARP_VALUE_DIMS
        ):
            return warps
    return None


def q_tile(problem: Problem, step: int, most: int) -> tuple[int, int, int]:
    """A Q tile's rows (a multiple of `step`), heads and queries."""
    heads = math.ceil(problem.group_heads / math.ceil(problem.group_heads / most))
    queries = min(most // heads, _TUNED_QUERIES) if problem.packs_queries else 1
    return math.ceil(heads * queries / step) * step, heads, queries


def plain(problem: Problem, target: Target) -> Config:
    tile = q_tile(problem, 1, 4 if max(problem.key_dim, problem.value.head_dim) <= 640 else 1)
    return Config(*tile, 1, 4, 1, stages=1, occupancy=4, tile_cost=2, least_range=4)


def wide(problem: Problem, target: Target) -> Config:
    return Config(
        *q_tile(problem, 64, 64), block_tiles=1, kv_warps=4, dim_warps=2, stages=2, occupancy=1,
        tile_cost=8, least_range=1, shared_kib=_SHARED_KIB[target.arch], granularity_bits=2,
        combine_loads=9, combine_quads=4,
    )  # fmt: skip


def _wants_more_warps(problem: Problem, rows: int) -> bool:
    """Whether instructions bound the main loop, and registers allow more warps to hide them."""
    if problem.is_sparse:
        return rows == 16 and bool(problem.key.cache.scale_block)
    if problem.is_latent:  # fixed splits may leave half of the chip idle
        return problem.is_invariant and rows <= 16
    return rows == 8 and all(p.cache.packing > 1 and p.head_dim <= 128 for p in problem.parts)


def mma(problem: Problem, target: Target) -> Config:
    """With more head tiles a block starts fewer requests, but a small batch needs more splits."""
    usual, large = (_mma(problem, target, most_block_tiles) for most_block_tiles in (2, 4))
    if problem.is_invariant or large.block_tiles == usual.block_tiles or large.rows > 16:
        return usual
    return dataclasses.replace(usual, for_large_batches=large)


def _mma(problem: Problem, target: Target, most_block_tiles: int) -> Config:
    team = dim_warps(problem) or 1
    shared_kib = _SHARED_KIB.get(target.arch, _OTHER_SHARED_KIB)
    is_wide = problem.key_dim > team * 144
    most_rows = 16 if is_wide or shared_kib < 128 or _has_four_bits(problem) else 32
    if problem.value.head_dim > team * _WARP_VALUE_DIMS:
        most_rows = 8
    rows, heads, queries = q_tile(problem, 8, most_rows)
    head_tiles = problem.key.cache.heads * math.ceil(problem.group_heads / heads)
    stage_bytes = sum(tile_bytes(part, team) for part in problem.parts) + 128
    output_bytes = heads * queries * (problem.value.head_dim // team + 4) * 4
    score_bytes = 2 * rows * _TILE_KEYS * 4 if team > 1 else 0
    budget = (shared_kib - _OTHER_USES_KIB) * 1024
    # The constants from here on were timed on an H100.
    for warps in (12, 8, 4) if _wants_more_warps(problem, rows) else (8, 4):
        block_tiles = math.gcd(head_tiles, warps // team, most_block_tiles)
        query_bytes = block_tiles * rows * problem.key.head_dim * 2 if rows == 32 else 0
        ring_bytes = (budget - query_bytes) // warps - score_bytes
        if ring_bytes >= max(2 * stage_bytes, output_bytes):
            break
    # A warp's results otherwise take the place of its ring.
    streams_splits = problem.is_invariant and ring_bytes - output_bytes >= 2 * stage_bytes
    ring_bytes -= streams_splits * output_bytes
    # Filling a deeper ring delays the first product by more than it saves.
    stages = min(ring_bytes // stage_bytes, 3 if stage_bytes < 4096 or problem.is_sparse else 2)
    kv_warps = warps // team // block_tiles
    least_range = min(kv_warps, 8 // block_tiles) if team == 1 else 2
    return Config(
        rows, heads, queries, block_tiles, kv_warps, team, stages, occupancy=1,
        tile_cost=4 if team == 1 else 0, least_range=least_range,
        shared_kib=shared_kib, combine_loads=9 if head_tiles == block_tiles else 5,
        streams_splits=streams_splits,
    )  # fmt: skip


def tile_bytes(part: Cached, team: int = 1) -> int:
    """Of 16 keys and their scales, as templates/attention/sm80_tiles.h holds them."""
    row = part.row_bytes // team
    unit = 32 if row <= 32 else 64 if row <= 64 else 128
    pitch = row if part.is_transposed else math.ceil(row / unit) * unit
    return _TILE_KEYS * (pitch + max(part.scale.blocks.head_dim if part.scale.blocks else 0, 4))
