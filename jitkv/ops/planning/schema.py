"""An op's schema, from the annotations of its typed function."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from string import ascii_lowercase
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import torch
from torch import Tensor

from ...build.program import Int
from ...formats import dtype_name
from .operand import Operand

T = TypeVar("T")
Written = Annotated[T, "written"]
# An integer that may differ between the calls of one compiled graph.
Dynamic = Annotated[int, "dynamic"]
CacheDtype = torch.dtype | str | None
Tensors = Tensor | Sequence[Tensor]
Layouts = str | Sequence[str] | None

_TYPES: dict[Any, str] = {
    Tensor: "Tensor", Operand: "Tensor", Tensors: "Tensor[]", list[Operand]: "Tensor[]",
    int: "int", Int: "int", Dynamic: "SymInt", float: "float", bool: "bool", str: "str",
    CacheDtype: "str?", Layouts: "str[]?", torch.device | str | int: "Device",
}  # fmt: skip


def schema_of(name: str, signature: inspect.Signature) -> str:
    aliases = iter(ascii_lowercase)
    arguments = (
        f"{_type_of(one.annotation, aliases)} {one.name}{_default_of(one)}"
        for one in signature.parameters.values()
    )
    result = "()" if signature.return_annotation is None else "Tensor"
    return f"{name}({', '.join(arguments)}) -> {result}"


def _type_of(annotation: Any, aliases: Iterator[str]) -> str:
    if annotation in _TYPES:
        return _TYPES[annotation]
    inner, other = get_args(annotation)
    if get_origin(annotation) in (Union, UnionType) and other is NoneType:
        return f"{_type_of(inner, aliases)}?"
    assert other == "written", annotation
    return _type_of(inner, aliases).replace("Tensor", f"Tensor({next(aliases)}!)")


def _default_of(parameter: inspect.Parameter) -> str:
    value = parameter.default
    if value is parameter.empty:
        return ""
    return f"={json.dumps(value) if isinstance(value, str) else value}"


def _as_name(dtype: CacheDtype) -> str | None:
    return dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, (Tensor, str)) else value


_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {
    CacheDtype: _as_name,
    **dict.fromkeys([Tensors, Annotated[Tensors, "written"], Layouts], _as_list),
}


def forwarding(function: Callable[..., Any], torch_op: Callable[..., Any]) -> Any:
    """`function` with a body, which converts what no schema can take and calls the op."""
    parameters = enumerate(inspect.signature(function).parameters.values())
    conversions = tuple(
        (index, one.name, _CONVERSIONS[one.annotation])
        for index, one in parameters
        if one.annotation in _CONVERSIONS
    )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for index, name, convert in conversions:
            if index < len(args):
                args = (*args[:index], convert(args[index]), *args[index + 1 :])
            elif name in kwargs:
                kwargs[name] = convert(kwargs[name])
        return torch_op(*args, **kwargs)

    return call
