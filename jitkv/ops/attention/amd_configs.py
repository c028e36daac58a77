"""What AMD's kernels refuse, and how their blocks share the work. None of this was timed."""

import dataclasses
import math
from typing import Any

from ...build.target import Target
from ...layout import Axis, Geometry
from . import configs
from .prefill_configs import PrefillConfig
from .problem import Problem

_SHARED_KIB = {"gfx942": 64, "gfx950": 160}
_L2_BYTES = 4 << 20  # of each die
_STEP_KEYS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loads:
    """How templates/attention/gfx9_operands.h reads the cache."""

    run_bytes: int  # the adjacent dims that one load may take
    is_value_along_keys: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gfx9DecodeConfig(Loads, configs.Config):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gfx9PrefillConfig(Loads, PrefillConfig):
    waves_per_simd: int  # `occupancy` as a constant, which limits a warp's registers


def _run_bytes(cache: Geometry, axis: Axis) -> int:
    """The length of the axis's runs; 0 if they lack the alignment of 4 that any load needs."""
    itemsize = cache.dtype.itemsize
    size = axis.run(itemsize) * itemsize
    return 0 if size % 4 or cache.alignment(along=axis) & 3 else size


def _is_value_along_keys(problem: Problem) -> bool:
    cache = problem.value.cache
    keys = _run_bytes(cache, cache.token) // cache.dtype.itemsize
    return not problem.is_latent and cache.packing == 1 and keys > 0 and keys % 4 == 0


def _dim_runs(problem: Problem) -> list[int]:
    parts = [problem.key] if _is_value_along_keys(problem) else problem.parts
    return [_run_bytes(part.cache, part.cache.dim) for part in parts]


def _loads(problem: Problem) -> dict[str, Any]:
    run_bytes = 4 if any(run % 16 for run in _dim_runs(problem)) else 16
    return {"run_bytes": run_bytes, "is_value_along_keys": _is_value_along_keys(problem)}


def cache_refusal(problem: Problem) -> str | None:
    if problem.key.cache.pages == 0:  # a key without a page is loaded from the first
        return "the cache has no pages"
    if 0 in _dim_runs(problem):
        return "the cache has no aligned runs of 4 bytes along its dims, or of 4 keys for V"
    return None


def _key_bytes(problem: Problem) -> int:
    return sum(part.row_bytes for part in problem.parts)


def decode(problem: Problem, target: Target) -> Gfx9DecodeConfig:
    team = configs.dim_warps(problem) or 1
    # A team meets at the block's one barrier, so such a block has only one. Otherwise the warps'
    # results must fit in shared memory.
    kv_warps = 1 if team > 1 else 4 if problem.value.head_dim <= 128 else 2
    # Each head tile loads the cache again, so MLA's get as many rows as the registers hold.
    most_rows = (
        min(math.ceil(problem.group_heads / 16), 4) * 16 if problem.is_latent and team > 1 else 16
    )
    rows, heads, queries = configs.q_tile(problem, 16, most_rows)
    stages = 4 if _key_bytes(problem) <= 512 * team else 3
    return Gfx9DecodeConfig(
        rows, heads, queries, block_tiles=1, kv_warps=kv_warps, dim_warps=team, stages=stages,
        occupancy=2 if rows <= 32 else 1, tile_cost=2 * kv_warps, least_range=rows // 4,
        **_loads(problem),
    )  # fmt: skip


def prefill(problem: Problem, target: Target) -> Gfx9PrefillConfig:
    widths = [math.ceil(part.head_dim / 32) * 32 for part in problem.parts]
    rows, occupancy, shared_kib = 128, 2 if max(widths) <= 128 else 1, _SHARED_KIB[target.arch]
    heads = math.ceil(problem.group_heads / math.ceil(problem.group_heads / rows))
    buffer_bytes = _STEP_KEYS * max(widths) * 2
    return Gfx9PrefillConfig(
        rows, heads, rows // heads, _STEP_KEYS,
        stages=2 if 2 * buffer_bytes * occupancy < shared_kib * 1024 else 1,
        cached_keys=_L2_BYTES // _key_bytes(problem), shared_kib=shared_kib // occupancy,
        occupancy=occupancy, waves_per_simd=occupancy, combine_loads=4, **_loads(problem),
    )  # fmt: skip
