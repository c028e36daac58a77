"""Refuses a traced copy whose source and target the compiler could turn into one tensor.

Inductor drops a step such as `clone` whose result is laid out like its argument, and still runs the
op in place. Pages that were read from a snapshot would then be read while they are overwritten.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def refusing_snapshots(op: str) -> Callable[..., None]:
    """The fake kernel of an op whose first two arguments are `src` and `dst`."""

    def fake(src: Any, dst: Any, *_: object) -> None:
        if not any(hasattr(tensor, "fake_mode") for tensor in tree_leaves(dst)):
            return  # meta tensors, with nothing being compiled
        from torch._dynamo.utils import get_current_node

        if (node := get_current_node()) is None:
            return
        merged: dict[int, set[int]] = {}
        for result, argument in _possible_copies(node.graph):
            storages = merged.get(result, {result}) | merged.get(argument, {argument})
            merged |= dict.fromkeys(storages, storages)
        sources, targets = ({_storage(t) for t in tree_leaves(side)} for side in (src, dst))
        if any(merged.get(source, set()) & targets - {source} for source in sources):
            raise ValueError(
                f"jitkv.{op}: src and dst may be copies of one tensor, made inside the graph, "
                "which torch.compile would merge. Pass separate tensors, or go through a buffer "
                "from torch.empty with two page copies"
            )

    return fake


def _possible_copies(graph: torch.fx.Graph) -> Iterator[tuple[int, int]]:
    """The storages of each step's result and of any argument that is laid out like it."""
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).split(".")[0]
        if name.endswith("_like") or name.startswith("new_"):
            continue
        result = _value(node.all_input_nodes[0] if node.target is operator.setitem else node)
        for argument in map(_value, node.all_input_nodes):
            if _form(result) and _form(result) == _form(argument):
                yield _storage(result), _storage(argument)


def _value(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def _form(value: Any) -> object:
    """As text, since comparing symbolic sizes would add guards."""
    is_plain = isinstance(value, torch.Tensor) and torch._C._has_storage(value)
    return is_plain and (value.dtype, value.device, str(value.shape), str(value.stride()))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
