"""Stops torch.compile from dropping the copy in `copy_pages(pool.clone(), pool, ...)`.

Run time cannot tell what is left from a copy within one pool, which is allowed. So where the pools
of a traced call are separate tensors, an empty op first "writes" the targets. A source that is a
snapshot of one is then read after that write, and the compiler has to keep it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_leaves


def define(library: torch.library.Library) -> None:
    library.define("_touch(Tensor(a!)[] tensors) -> ()", tags=[torch.Tag.needs_exact_strides])
    library.impl("_touch", lambda tensors: None, "CompositeExplicitAutograd")


def keep(library: torch.library.Library, op: str, bind: Callable[..., dict[str, Any]]) -> None:
    """For an op with the arguments `src` and `dst`, which `bind(args, kwargs)` names."""

    def trace(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        sources, targets = (tree_leaves(bind(args, kwargs)[name]) for name in ("src", "dst"))
        written = {tensor.untyped_storage() for tensor in targets}
        if any(tensor.untyped_storage() not in written for tensor in sources):
            mode.__torch_dispatch__(torch.ops.jitkv._touch.default, types, (targets,), {})
        return mode.__torch_dispatch__(func, types, args, kwargs)

    torch.library.register_torch_dispatch(f"jitkv::{op}", FunctionalTensorMode, trace, lib=library)
