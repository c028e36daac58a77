"""The table of attention kernels. The first that does not refuse a problem runs it."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ...build.target import Target
from ...formats import LARGEST, LATENT_DIM, ROPE_DIM, dtype_name
from ...layout import FOUR_BIT_DTYPES
from ..planning import Call
from . import amd_configs, configs, prefill_configs
from .problem import Feature, Problem
from .requests import MAX_COUNT


@dataclass(frozen=True)
class Kernel:
    name: str  # in build/kernels.py
    # Why it cannot run a problem that it has the features for, or None.
    refusal: Callable[[Problem, Target], str | None] = lambda problem, target: None
    configure: (
        Callable[[Problem, Target], configs.Config | prefill_configs.PrefillConfig] | None
    ) = None
    features: frozenset[Feature] = frozenset(Feature)
    out_vector: int = 4  # the most dims of the result that it stores at once
    compiles_mask_in: bool = True  # if it is the usual one
    vector: int = 1  # the most dims of a query that it loads at once
    scales_whole_blocks: bool = False  # whether it takes a block's scale for a token's

    def why_not(self, problem: Problem, target: Target) -> str | None:
        lacking = [one.value for one in problem.features if one not in self.features]
        return f"it does not take {lacking[0]}" if lacking else self.refusal(problem, target)


def _operands_refusal(problem: Problem, target: Target) -> str | None:
    """What every kernel on tensor cores needs of the query and the cache."""
    dtype = problem.batch.query.dtype
    if dtype == torch.float32:
        return "the query is float32"
    for cache in (part.cache for part in problem.parts):
        if cache.dtype not in (dtype, *LARGEST, *FOUR_BIT_DTYPES):
            return f"the query is {dtype_name(dtype)} and the cache {dtype_name(cache.dtype)}"
        if cache.packing > 1 and (cache.head_dim % 64 or cache.head_dim > 256):
            return "a 4-bit head does not have 64, 128, 192 or 256 dims"
    if target.platform == "hip":
        return amd_configs.cache_refusal(problem)
    for part in problem.parts:
        cache, may_be_transposed = part.cache, part is problem.value and not problem.is_latent
        if part.is_transposed and (
            not may_be_transposed or cache.packing > 1 or cache.dim.inner > 1
        ):
            return "the cache's head dimension is not contiguous"
        if not part.copy_bytes:
            return "the cache does not lie in vectors of 4 bytes or more, aligned to their size"
        if (scales := part.scale.blocks) and (scales.alignment(scales.dim) | scales.dim.run(1)) & 3:
            return "nvfp4's scales are not contiguous and aligned to 4 bytes"
    return None


def _plain_rows_refusal(problem: Problem) -> str | None:
    for part in problem.parts:
        if part.is_transposed or part.cache.dim.inner > 1 or part.cache.packing > 1:
            return "the cache's rows are not contiguous values of 8 or 16 bits"
        if part.copy_bytes != 16:
            return "the cache's rows do not start at multiples of 16 bytes"
    return None


def _query_refusal(problem: Problem) -> str | None:
    query = problem.batch.query
    token_stride, head_stride, dim_stride = query.strides
    head_stride = 0 if query.shape[1] == 1 else head_stride
    if dim_stride != query.itemsize or (query.address | token_stride | head_stride) & 15:
        return "the query's rows are not contiguous and aligned to 16 bytes"
    return None


def _no_tiles(problem: Problem) -> str:
    return f"it has no tiles for K of {problem.key_dim} and V of {problem.value.head_dim} dims"


def _decode_refusal(problem: Problem, target: Target) -> str | None:
    return _operands_refusal(problem, target) or (
        None if configs.dim_warps(problem) else _no_tiles(problem)
    )


def _prefill_refusal(problem: Problem, target: Target) -> str | None:
    batch = problem.batch
    if (target.arch != "sm_90" and target.platform != "hip") or problem.is_latent:
        return "it is for separate K and V, on SM90 and AMD"
    if not problem.expects_prefills:
        return "the requests have few queries"
    for part in problem.parts:
        if part.head_dim > 256 or part.head_dim % (16 if prefill_configs.converts(part) else 8):
            return _no_tiles(problem)
    if batch.query.shape[0] * batch.query.shape[1] > MAX_COUNT:
        return f"the query has over {MAX_COUNT} rows"
    return _operands_refusal(problem, target) or _query_refusal(problem)


def _wide_refusal(problem: Problem, target: Target) -> str | None:
    dims = problem.key.head_dim, problem.rope.head_dim
    if target.arch != "sm_90" or not problem.is_latent or dims != (LATENT_DIM, ROPE_DIM):
        return f"it is for MLA rows of {LATENT_DIM} + {ROPE_DIM} on SM90"
    queries = 8 if problem.expects_prefills else 2 if problem.packs_queries else 1
    if problem.group_heads * queries <= 32:
        return "the heads would fill too few of its rows"
    return (
        _operands_refusal(problem, target)
        or _plain_rows_refusal(problem)
        or _query_refusal(problem)
    )


CPU = Kernel("decode", compiles_mask_in=False)
TUNED = (
    Kernel(
        "prefill",
        _prefill_refusal,
        prefill_configs.sm90,
        vector=8,
        out_vector=8,
        compiles_mask_in=False,
    ),
    Kernel("decode_wide", _wide_refusal, configs.wide, frozenset(), vector=8),
    Kernel("decode", _decode_refusal, configs.mma, vector=8, scales_whole_blocks=True),
)
TUNED_ON_AMD = (
    Kernel("prefill", _prefill_refusal, amd_configs.prefill, vector=8, compiles_mask_in=False),
    Kernel("decode", _decode_refusal, amd_configs.decode, vector=8, scales_whole_blocks=True),
)
PLAIN = Kernel("decode_plain", configure=configs.plain)


def _tuned(target: Target) -> tuple[Kernel, ...]:
    return TUNED_ON_AMD if target.platform == "hip" else TUNED


def choose(call: Call, problem: Problem) -> Kernel:
    if not call.target.is_gpu:
        return CPU
    for kernel in _tuned(call.target):
        if (reason := kernel.why_not(problem, call.target)) is None:
            return kernel
    # The last of the tuned kernels takes the most, so its reason is the one to act on.
    _warn_once(f"jitkv: attention runs its slow kernel, without tensor cores, because {reason}")
    return PLAIN


def can_prefill(call: Call, problem: Problem) -> bool:
    """Whether there is a prefill kernel for the problem's query and cache."""
    ragged = replace(problem.batch, query_starts=problem.batch.seq_lens)
    prefill = replace(problem, batch=ragged, is_any_mix=True)
    kernels = [kernel for kernel in _tuned(call.target) if kernel.name == "prefill"]
    return any(kernel.why_not(prefill, call.target) is None for kernel in kernels)


def decodes_apart(call: Call, problem: Problem) -> bool:
    """Whether a mixed step's requests with one query should get a launch of their own.

    SM90's prefill kernel converts codes too slowly to read them at the memory's speed.
    """
    return (
        call.target.arch == "sm_90"
        and problem.has_codes
        and not problem.is_for_groups
        and _prefill_refusal(problem, call.target) is None
        and _decode_refusal(problem, call.target) is None
    )


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("jitkv").warning(message)
