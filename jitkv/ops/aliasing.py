"""Keeps traced calls away from the aliasing that torch.compile gets wrong.

The compiler rebuilds a written view from its base. Depending on the view it then clones the pool,
loses an offset, or writes to the layer that it first saw, and the outputs can still look right.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

# Written arguments that are no pool. They may be sliced in the graph, as Q is from a fused QKV.
_ACTIVATIONS = {"query", "key_out", "value_out", "out", "lse", "slots", "positions"}
_WRITTEN_INPUTS = "_jitkv_written_inputs"


def unalias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that torch.compile takes for a separate one.

    Wrap each view of a pool once, outside the graph. In one graph, reach that memory only through
    the same wrapped tensors: the compiler cannot order accesses that it takes to be unrelated.
    """
    if torch.compiler.is_compiling():
        raise ValueError("jitkv.unalias: call it once, outside the compiled function")
    return torch.from_dlpack(tensor.detach())


def check_traceable(op: str, arguments: dict[str, Any], written: Sequence[str]) -> None:
    tensors = [(name, tensor) for name in written for tensor in _tensors(arguments[name])]
    modes = (getattr(t, "fake_mode", None) for value in arguments.values() for t in _tensors(value))
    shape_env = getattr(next(modes, None), "shape_env", None)
    if shape_env is None:
        return  # meta tensors, with nothing being compiled
    inputs = [
        one
        for one in shape_env.tracked_fakes or ()
        if isinstance(one.fake, torch.Tensor) and getattr(one.source, "member", "") != "_base"
    ]
    # The compiler runs this again on the finished graph, which shows inputs that came later.
    written_inputs = vars(shape_env).setdefault(_WRITTEN_INPUTS, {})
    for index, (name, tensor) in enumerate(tensors):
        if name not in _ACTIVATIONS:
            for other_name, other in tensors[:index]:
                if _storage(other) == _storage(tensor):
                    _refuse(op, name, f"shares its storage with {other_name}")
        owner = next((one for one in inputs if _storage(one.fake) == _storage(tensor)), None)
        if owner is not None:
            written_inputs[_storage(tensor)] = (op, name, owner.fake)
            if owner.fake is not tensor:
                _check_view_of_input(op, name, tensor, owner)
        if tensor._base is not None and (owner is None or owner.fake is not tensor):
            int(tensor.storage_offset())  # Inductor takes a symbolic offset for 0
    for one in inputs:
        writer = written_inputs.get(_storage(one.fake))
        if writer is not None and writer[2] is not one.fake:
            _refuse(*writer[:2], "shares its storage with another input of the graph")


def _check_view_of_input(op: str, name: str, view: torch.Tensor, owner: Any) -> None:
    if name not in _ACTIVATIONS or view.dtype != owner.fake.dtype:
        _refuse(op, name, "is a view made inside the graph, or shares its storage with an input")
    if int(owner.fake.storage_offset()) != 0:
        _refuse(op, name, "is a view of an input that itself has a storage offset")
    # The graph would otherwise be reused for an input with an offset.
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    if torch._guards.TracingContext.try_get() is not None:
        offset = TensorPropertySource(owner.source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def _refuse(op: str, name: str, reason: str) -> NoReturn:
    raise ValueError(
        f"jitkv.{op}: {name} {reason}, which torch.compile would copy or write wrongly. Pass "
        "separate tensors; or one pool once, with `layer` and `cache_dtype`; or views wrapped "
        "once, outside the graph, in jitkv.unalias"
    )


def _tensors(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
