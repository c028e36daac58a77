"""The table of attention kernels. The first that does not refuse a problem runs it."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...build.target import Target
from ...formats import LARGEST, LATENT_DIM, ROPE_DIM, dtype_name
from ..planning import Call
from . import configs
from .problem import Feature, Problem


@dataclass(frozen=True)
class Kernel:
    name: str  # in build/kernels.py
    # Why it cannot run a problem that it has the features for, or None.
    refusal: Callable[[Problem, Target], str | None] = lambda problem, target: None
    configure: Callable[[Problem, Target], configs.Config] | None = None
    features: frozenset[Feature] = frozenset(Feature)
    vector: int = 1  # the most dims of a query that it loads at once
    scales_whole_blocks: bool = False  # whether it takes a block's scale for a token's

    def why_not(self, problem: Problem, target: Target) -> str | None:
        lacking = [one.value for one in problem.features if one not in self.features]
        return f"it does not take {lacking[0]}" if lacking else self.refusal(problem, target)


def _tensor_cores_refusal(problem: Problem, target: Target) -> str | None:
    dtype = problem.batch.query.dtype
    if dtype == torch.float32:
        return "the query is float32"
    for cache in (part.cache for part in problem.parts):
        if cache.dtype not in (dtype, *LARGEST):
            return f"the query is {dtype_name(dtype)} and the cache {dtype_name(cache.dtype)}"
        if cache.dim.inner > 1 or cache.dim.run(cache.dtype.itemsize) != cache.head_dim:
            return "the cache's head dimension is not contiguous"
        if cache.alignment(along=cache.dim) & 15:
            return "the cache's rows do not start at multiples of 16 bytes"
    if configs.dim_warps(problem) is None:
        return f"it has no tiles for K of {problem.key_dim} and V of {problem.value.head_dim} dims"
    return None


def _wide_refusal(problem: Problem, target: Target) -> str | None:
    query, dims = problem.batch.query, (problem.key.head_dim, problem.rope.head_dim)
    if target.arch != "sm_90" or not problem.is_latent or dims != (LATENT_DIM, ROPE_DIM):
        return f"it is for MLA rows of {LATENT_DIM} + {ROPE_DIM} on SM90"
    if problem.group_heads * (2 if problem.batch.query_starts else 1) <= 32:
        return "the heads would fill too few of its rows"
    token_stride, head_stride, dim_stride = query.strides
    if dim_stride != query.itemsize or (query.address | token_stride | head_stride) & 15:
        return "the query's rows are not contiguous and aligned to 16 bytes"
    return _tensor_cores_refusal(problem, target)


CPU = Kernel("decode")
TUNED = (
    Kernel("decode_wide", _wide_refusal, configs.wide, frozenset(), vector=8),
    Kernel("decode", _tensor_cores_refusal, configs.mma, vector=8, scales_whole_blocks=True),
)
PLAIN = Kernel("decode_plain", configure=configs.plain)


def choose(call: Call, problem: Problem) -> Kernel:
    if not call.target.is_gpu:
        return CPU
    for kernel in TUNED:
        if (reason := kernel.why_not(problem, call.target)) is None:
            return kernel
    # The last of the tuned kernels takes the most, so its reason is the one to act on.
    _warn_once(f"jitkv: attention runs its slow kernel, without tensor cores, because {reason}")
    return PLAIN


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("jitkv").warning(message)
