"""Checks a mask, and describes it for templates/attention/mask.h."""

import torch

from ...build.params import Params, Pointer
from ...build.program import Int
from ..arguments.views import check_dtype
from ..planning import Call
from .problem import Mask
from .requests import MAX_COUNT


def check_mask(call: Call, mask: Mask, tokens: Int) -> None:
    for name, size in (("window", mask.window), ("chunk", mask.chunk)):
        if size is not None and size < 1:
            raise call.error(name, "None or at least 1", size)
    if mask.sink_tokens < 0:
        raise call.error("sink_tokens", "at least 0", mask.sink_tokens)
    if mask.window is not None and mask.chunk is not None and mask.sink_tokens > mask.chunk:
        raise call.error("sink_tokens", f"at most the chunk's {mask.chunk}", mask.sink_tokens)
    if mask.tree is not None:
        check_dtype(call, mask.tree, (torch.int64,))
        if mask.tree.shape != (tokens,):
            raise call.error("tree", f"shape [{tokens}]", list(mask.tree.shape))
        if not mask.causal:
            raise call.error("causal", "True beside a tree, which says what its drafts see", False)


def mask_params(call: Call, mask: Mask, compiles_kind_in: bool) -> Params:
    """Sizes always come at run time, so that a model's layers share one binary."""

    def count(value: Int) -> Int:
        return call.program.sym(value).min(MAX_COUNT)

    kind = {
        "is_causal": mask.causal,
        "chunk": 0 if mask.chunk is None else count(mask.chunk),
        "has_tree": mask.tree is not None,
        "tree_stride": mask.tree.strides[0] if mask.tree else 0,
    }
    return {
        "window": count(MAX_COUNT if mask.window is None else mask.window),
        "sink_tokens": count(mask.sink_tokens),
        "tree": Pointer(mask.tree.address if mask.tree else 0),
        **(kind if compiles_kind_in else {name: call.at_run_time(kind[name]) for name in kind}),
    }
