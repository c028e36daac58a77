"""How the blocks of the prefill kernels share the work. See templates/attention/prefill/."""

import dataclasses
import math

from ...build.params import Params
from ...build.target import Target
from ..planning import Call
from .problem import Problem

_SM90_SHARED_KIB = 227
TUNING: dict = {}


@dataclasses.dataclass(frozen=True)
class PrefillConfig:
    rows: int
    tile_heads: int
    tile_queries: int
    step_keys: int
    stages: int
    cached_keys: int  # of one KV head, that L2 can hold
    shared_kib: int
    occupancy: int = 1  # blocks for each multiprocessor
    # Costs are in steps of a full Q tile.
    tile_cost: float = 1.0  # of starting and finishing one
    split_cost: float = 1.5  # of storing a split and combining it
    least_split: float = 2.5
    light_rows: int = 64  # the most that a light request has for each KV head
    light_cost: float = 0.65  # of one of its steps
    light_blocks: float = (
        0.9  # the blocks that start on light items, as a part of their fair number
    )
    combine_blocks: int = 4  # for each split
    combine_loads: int = 8  # splits that one thread of the combine loads at once
    block_tiles: int = 1
    kv_warps: int = 1
    dim_warps: int = 1

    def params(self, call: Call) -> Params:
        fields = dataclasses.asdict(self)
        return fields | {
            name: call.at_run_time(fields[name]) for name in ("occupancy", "cached_keys")
        }


@dataclasses.dataclass(frozen=True)
class Sm90Config(PrefillConfig):
    uses_tma: bool = False
    staging_bytes: int = 0  # for the 8-bit codes that each producer warp has in flight
    holds_query: bool = False  # in registers
    overlaps: bool = True
    takes_turns: bool = True
    producer_registers: int = 40


def _suits_tma(problem: Problem) -> bool:
    return all(
        cache.dtype.itemsize == 2
        and cache.head_dim % 64 == 0
        and cache.page_size % 16 == 0
        and cache.token.inner == cache.dim.inner == 1
        and cache.pages > 0
        and 0 < cache.token.stride < 1 << 36
        and 0 < cache.page_stride < 1 << 40
        and cache.heads * cache.head.stride < 1 << 32
        for cache in (problem.key.cache, problem.value.cache)
    )


def sm90(problem: Problem, target: Target) -> Sm90Config:
    key_dim, value_dim = (math.ceil(part.head_dim / 64) * 64 for part in problem.parts)
    itemsize = problem.key.cache.dtype.itemsize
    uses_tma = TUNING.get("uses_tma", _suits_tma(problem))
    rows = TUNING.get("rows", 128)
    wide = 80 if uses_tma else 64
    step_keys = TUNING.get(
        "step_keys",
        wide
        if value_dim > 128
        else 128
        if key_dim <= 128 or (itemsize == 2 and key_dim <= 192)
        else 64,
    )
    room = (_SM90_SHARED_KIB - 1) * 1024 - rows * key_dim * 2
    stage_bytes = step_keys * (key_dim + value_dim) * 2
    stages = min(room // stage_bytes, 4) if itemsize == 2 else 2
    heads = math.ceil(problem.group_heads / math.ceil(problem.group_heads / rows))
    config = Sm90Config(
        rows, heads, rows // heads, step_keys, stages, (34 << 20) // (key_dim + value_dim) // itemsize,
        _SM90_SHARED_KIB, uses_tma=uses_tma,
        staging_bytes=(room - stages * stage_bytes) // 64 * 16 if itemsize == 1 else 0,
        holds_query=key_dim <= 128 and value_dim <= 128,
        producer_registers=40 if uses_tma else 56,
    )  # fmt: skip
    return dataclasses.replace(config, **TUNING)
