"""How the blocks of the prefill kernels share the work. See templates/attention/prefill/."""

import dataclasses
import math

from ...build.params import Params
from ...build.target import Target
from ..planning import Call
from .configs import tile_bytes
from .problem import Cached, Problem

_SM90_SHARED_KIB = 227
_PLAN_BYTES = 48  # of a RequestPlan
_SM90_L2_BYTES = 34 << 20  # that keys and values can count on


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
    # The blocks that start on light items, over their fair number.
    light_blocks: float = 1.2
    combine_quads: int = 1
    combine_loads: int = 8  # splits that one thread of the combine loads at once
    block_tiles: int = 1
    kv_warps: int = 1
    dim_warps: int = 1

    def params(self, call: Call, problem: Problem) -> Params:
        fields = dataclasses.asdict(self)
        return fields | {
            name: call.at_run_time(fields[name]) for name in ("occupancy", "cached_keys")
        }


@dataclasses.dataclass(frozen=True)
class Sm90Config(PrefillConfig):
    uses_tma: bool = False
    # For each producer warp of an operand that is converted on its way.
    key_staging_bytes: int = 0
    value_staging_bytes: int = 0
    overlaps: bool = False  # whether a step's softmax runs beside the last step's P @ V
    producer_registers: int = 40
    shared_plans: int = 0  # the most requests whose plans stay in shared memory


def converts(part: Cached) -> bool:
    return part.cache.dtype.itemsize == 1 or part.is_transposed or part.cache.dim.inner > 1


def _suits_tma(part: Cached, is_value: bool) -> bool:
    """Whether it lies in one of the orders of templates/attention/prefill/sm90_tile.h."""
    cache, token, dim = part.cache, part.cache.token, part.cache.dim
    if cache.dtype.itemsize != 2 or part.copy_bytes != 16:
        return False
    # Vectors lie along one axis. If that is split, they must form blocks of 8 x 8.
    along, across = (token, dim) if part.is_transposed else (dim, token)
    has_blocks = along.inner == 8 and across.stride == 16 and part.is_transposed == is_value
    return (
        (along.inner == 1 or has_blocks)
        and across.inner == 1
        and cache.head_dim % 64 == 0
        and cache.page_size % 16 == 0
        and cache.pages > 0
        and all(0 < axis.stride < 1 << 36 for axis in (token, dim))
        and 0 < cache.page_stride < 1 << 40
        and cache.heads * cache.head.stride < 1 << 32
    )


def _sm90_warpgroups(
    key_dim: int, value_dim: int, loader: str, is_for_groups: bool
) -> tuple[int, int, int]:
    """The rows, the keys of a step and the producer's registers, as timed on an H100.

    More consumers hide each other's softmax and share each conversion, but take more registers.
    """
    if value_dim > 128 or key_dim > 192:
        return 128, 64, 104 if loader == "converts" else 72
    if loader == "converts":
        return 192, 64, 104
    if loader == "copies" or is_for_groups:  # whose rows tend to be a power of two
        return 128, 128, 72
    return (256, 96, 32) if key_dim == value_dim == 64 else (192, 128, 32)


def sm90(problem: Problem, target: Target) -> Sm90Config:
    parts = problem.parts
    key_dim, value_dim = (math.ceil(part.head_dim / 64) * 64 for part in parts)
    uses_tma = all(map(_suits_tma, parts, (False, True)))
    # A staged group is two tiles of keys, and each operand has two warps.
    staged = [
        (2 * tile_bytes(part) + 255) // 128 * 128 if converts(part) and not uses_tma else 0
        for part in parts
    ]
    loader = "tma" if uses_tma else "converts" if any(staged) else "copies"
    rows, step_keys, producer_registers = _sm90_warpgroups(
        key_dim, value_dim, loader, problem.is_for_groups
    )
    room = (_SM90_SHARED_KIB - 1) * 1024 - rows * key_dim * 2
    if room < 2 * step_keys * (key_dim + value_dim) * 2:
        step_keys = 64
    stage_bytes = step_keys * (key_dim + value_dim) * 2
    # A group's items are short, and deep queues of loads would delay the blocks that start late.
    most_stages = 2 if problem.is_for_groups else 3 if any(staged) else 4
    stages = min((room - 2 * sum(staged)) // stage_bytes, most_stages)
    room -= stages * stage_bytes
    lookahead = min(room // (2 * sum(staged) or 1), 3 * step_keys // 64)
    room -= 2 * lookahead * sum(staged)
    heads = math.ceil(problem.group_heads / math.ceil(problem.group_heads / rows))
    return Sm90Config(
        rows, heads, rows // heads, step_keys, stages,
        cached_keys=_SM90_L2_BYTES // sum(part.row_bytes for part in parts),
        shared_kib=_SM90_SHARED_KIB, light_cost=0.65 if rows == 128 else 0.45,
        uses_tma=uses_tma, overlaps=rows == 128 and loader != "converts",
        key_staging_bytes=lookahead * staged[0], value_staging_bytes=lookahead * staged[1],
        producer_registers=producer_registers,
        shared_plans=min(room // 2 // _PLAN_BYTES, 512) if problem.is_for_groups else 0,
        combine_quads=2 if problem.is_for_groups else 1,
    )  # fmt: skip
