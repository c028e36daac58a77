"""Reads Dynamo's graph for the tensors that may be one and the same once it is compiled.

Inductor drops a step such as `clone` whose result is laid out like its argument.
"""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves


def storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def possible_bases(call: Node, view: torch.Tensor) -> list[torch.Tensor]:
    """The tensor that `view` was cut from in the graph, if any, and all that may take its place."""
    origin = call
    while earlier := _inputs_on(origin, storage(view)):
        origin = earlier[0]
    if _value(origin) is view:
        return []
    nodes = [origin]
    for node in nodes:
        nodes += [one for one in node.all_input_nodes if _are_alike(one, node) and one not in nodes]
    tensors = (t for node in nodes for t in _tensors(node))
    return [t for t in tensors if len(nodes) > 1 or storage(t) == storage(view)]


def _are_alike(first: Node, second: Node) -> bool:
    def form(node: Node) -> object:
        # As text, since comparing symbolic sizes would add guards.
        t = _value(node)
        return isinstance(t, torch.Tensor) and (t.dtype, t.device, str(t.shape), str(t.stride()))

    return bool(form(first)) and form(first) == form(second)


def _inputs_on(node: Node, wanted: int) -> list[Node]:
    return [one for one in node.all_input_nodes if wanted in _storages(one)]


def _storages(node: Node) -> set[int]:
    return set(map(storage, _tensors(node)))


def _tensors(node: Node) -> list[torch.Tensor]:
    leaves = tree_leaves(_value(node))
    return [t for t in leaves if isinstance(t, torch.Tensor) and torch._C._has_storage(t)]


def _value(node: Node) -> Any:
    result = node.all_input_nodes[0] if node.target is operator.setitem else node
    return result.meta.get("example_value")
