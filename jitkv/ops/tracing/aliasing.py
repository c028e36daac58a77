"""Keeps traced calls away from the aliasing that torch.compile gets wrong.

The compiler rebuilds a written view from its base. Depending on the view it then clones the pool,
loses an offset, or writes to the layer that it first saw, and the outputs can still look right.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from .graph import possible_bases, storage

# Written arguments that are no pool. They may be sliced in the graph, as Q is from a fused QKV.
_ACTIVATIONS = {"query", "key_out", "value_out", "out", "lse", "slots", "positions"}
_WRITTEN_INPUTS = "_jitkv_written_inputs"
_Named = list[tuple[str, torch.Tensor]]


def unalias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that torch.compile takes for a separate one.

    `tensor` may have any shape, strides and dtype, and the result has the same.
    Wrap each view of a pool once, outside the graph. In one graph, reach that memory only through
    the same wrapped tensors: the compiler cannot order accesses that it takes to be unrelated.
    """
    if torch.compiler.is_compiling():
        raise ValueError("jitkv.unalias: call it once, outside the compiled function")
    return torch.from_dlpack(tensor.detach())


def check_traceable(op: str, arguments: dict[str, Any], written: Sequence[str]) -> None:
    modes = (getattr(t, "fake_mode", None) for t in tree_leaves(arguments))
    shape_env = getattr(next(filter(None, modes), None), "shape_env", None)
    if shape_env is None:
        return  # meta tensors, with nothing being compiled
    inputs = [
        one
        for one in shape_env.tracked_fakes or ()
        if isinstance(one.fake, torch.Tensor) and getattr(one.source, "member", "") != "_base"
    ]
    # The compiler runs this again on the finished graph, which shows inputs that came later.
    written_inputs = vars(shape_env).setdefault(_WRITTEN_INPUTS, {})
    tensors = _tensors(arguments, written)
    for index, (name, tensor) in enumerate(tensors):
        for other_name, other in tensors[:index]:
            if name not in _ACTIVATIONS and storage(other) == storage(tensor):
                _refuse(op, name, f"shares its storage with {other_name}")
        owner = next((one.fake for one in inputs if storage(one.fake) == storage(tensor)), None)
        if owner is not None:
            written_inputs[storage(tensor)] = (op, name, owner)
        if owner is not tensor:
            _check_view(op, name, tensor, owner, inputs)
    for one in inputs:
        writer = written_inputs.get(storage(one.fake))
        if writer is not None and writer[2] is not one.fake:
            _refuse(writer[0], writer[1], "shares its storage with another input of the graph")


def _tensors(arguments: dict[str, Any], names: Sequence[str]) -> _Named:
    found: _Named = []
    for name in names:
        value = arguments[name]
        if isinstance(value, list | tuple):
            found += [(f"{name}[{i}]", t) for i, t in enumerate(value)]
        else:
            found.append((name, value))
    return [(name, t) for name, t in found if isinstance(t, torch.Tensor)]


def _check_view(
    op: str, name: str, view: torch.Tensor, owner: torch.Tensor | None, inputs: list[Any]
) -> None:
    """`owner` is the graph's input that holds the view's storage, if there is one."""
    from torch._dynamo.utils import get_current_node

    node = get_current_node()
    bases = possible_bases(node, view) if node else [] if owner is None else [owner]
    if bases and (name not in _ACTIVATIONS or any(base.dtype != view.dtype for base in bases)):
        _refuse(op, name, "is a view made inside the graph, or shares its storage with an input")
    if any(base.storage_offset() != 0 for base in bases):
        _refuse(op, name, "is a view of a tensor, or of a copy of one, that has a storage offset")
    for one in inputs:
        if node and any(one.fake is base for base in bases):
            _guard_storage_offset(one.source)
    # Inductor takes a symbolic offset for 0, so each of its symbols is fixed.
    offset = view.storage_offset()
    if (bases or view._base is not None) and isinstance(offset, torch.SymInt):
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


def _guard_storage_offset(source: Any) -> None:
    """The graph would otherwise be reused for an input with another offset."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
    install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def _refuse(op: str, name: str, reason: str) -> NoReturn:
    raise ValueError(
        f"jitkv.{op}: {name} {reason}, which torch.compile would copy or write wrongly. Pass "
        "separate tensors; or one pool once, with `layer` and `cache_dtype`; or views wrapped "
        "once, outside the graph, in jitkv.unalias"
    )
