"""Registers ops as `torch.ops.jitkv.*`, and connects them to the dispatcher."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..build import dispatcher, target
from .planning import faults
from .planning.call import Call, ChooseTarget
from .planning.overlaps import REFUSE, Overlaps, is_written
from .planning.schema import Written, forwarding, schema_of
from .tracing import aliasing, snapshots

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")

library = torch.library.Library("jitkv", "DEF")
library.define("_check() -> ()")  # how the dispatcher ends a call under JITKV_DEBUG
library.impl("_check", faults.check, "CompositeExplicitAutograd")
snapshots.define(library)


def _device_target(device: torch.device) -> tuple[target.Target, bool]:
    found = target.of_device(device)
    return found, found.is_gpu


_choose_target: ChooseTarget = _device_target


@contextlib.contextmanager
def choosing_targets(choose: ChooseTarget) -> Iterator[None]:
    """For tests: runs all ops with other targets, or in the other form."""
    global _choose_target
    previous, _choose_target = _choose_target, choose
    dispatcher.forget_plans()
    try:
        yield
    finally:
        _choose_target = previous
        dispatcher.forget_plans()


@dataclasses.dataclass
class Op:
    name: str
    schema: Any
    overlaps: Overlaps
    planner: Callable[..., None] = dataclasses.field(init=False)
    fake: Callable[..., Any] | None = None

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        parameters = self.schema.arguments
        bound = {p.name: p.default_value for p in parameters if p.has_default_value()}
        bound |= dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        if len(args) > len(parameters) or bound.keys() != {p.name for p in parameters}:
            raise TypeError(f"the arguments do not match {self.schema}")
        return {p.name: bound[p.name] for p in parameters}

    def plan(self, arguments: dict[str, Any], choose_target: ChooseTarget) -> dispatcher.Plan:
        call = Call(self.name, choose_target)
        self.planner(call, **_taken_by(self.planner, call.trace(arguments)))
        return call.plan()

    def on_miss(self, *args: Any, **kwargs: Any) -> Any:
        overlap = dispatcher.take_overlap()
        arguments, again = (
            self.bind(args, kwargs),
            getattr(torch.ops.jitkv, self.name.split(".")[0]),
        )
        if overlap:
            return again(*self.overlaps.resolve(self.name, arguments, overlap).values())
        plan = self.plan(arguments, _choose_target)
        if not dispatcher.is_waiting():
            dispatcher.install(self.name, list(self.overlaps.rules(self.schema)), plan)
            return again(*args, **kwargs)
        faults.before_plan(plan.device)
        dispatcher.submit(plan)
        return torch.empty(0) if self.schema.returns else None  # the dispatcher makes the result

    def on_fake(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.bind(args, kwargs)
        tensors = [(name, t) for name, value in arguments.items() for t in tree_leaves(value)]
        for name, tensor in tensors:
            # One meta tensor brings a real call here, where nothing would be written.
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                on_meta = next(other for other, t in tensors if getattr(t, "is_meta", False))
                expected = f"expected {name}'s device {tensor.device}"
                raise ValueError(f"jitkv.{self.name}: {on_meta}: {expected}, got meta")
        written = [p.name for p in self.schema.arguments if is_written(p)]
        aliasing.check_traceable(self.name, arguments, written)
        return self.fake_result(arguments)

    def fake_result(self, arguments: dict[str, Any]) -> Any:
        return (
            self.fake(**_taken_by(self.fake, arguments | {"op": self.name})) if self.fake else None
        )


OPS: dict[str, Op] = {}


def op(overlaps: Overlaps = REFUSE) -> Callable[[Function], Function]:
    """Makes an op of a function that has a signature, a docstring and no body."""

    def define(function: Function) -> Function:
        _define(function.__name__, inspect.signature(function), overlaps)
        return forwarding(function, getattr(torch.ops.jitkv, function.__name__))

    return define


def op_into(
    returning: Callable[Arguments, Tensor],
) -> Callable[Concatenate[Tensor, Tensor | None, Arguments], None]:
    """The twin of an attention op that fills `out` and `lse`."""

    def twin(out: Written[Tensor], lse: Written[Tensor] | None) -> None: ...

    parameters = (inspect.signature(one).parameters.values() for one in (twin, returning))
    joined = [parameter for group in parameters for parameter in group]
    vars(twin)["__signature__"] = inspect.Signature(joined, return_annotation=None)
    twin.__name__ = twin.__qualname__ = f"{returning.__name__}_into"
    twin.__module__ = returning.__module__
    twin.__doc__ = f"""`{returning.__name__}` into tensors of any strides.

    Args:
        out: shaped and typed as `{returning.__name__}`'s result. It may be `query` itself.
        lse: None, or fp32 [tokens, heads] for the natural log of the softmax's denominator.

    The other arguments are those of `{returning.__name__}`.
    """
    # Every kernel has finished with a row of the query before it stores that row's result.
    function: Any = op(Overlaps(in_place=("out", "query")))(twin)
    return function


def plans(*functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Names the ops' planner. It takes a Call and then any of their arguments, by name.

    Tensors come as Operands and numbers as Syms. A parameter whose type is a dataclass gets the
    arguments that are named like its fields.
    """
    return functools.partial(_attach, "planner", functions)


def fakes(*functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Names what makes the ops' result while they are traced. It may also take the `op`'s name."""
    return functools.partial(_attach, "fake", functions)


def _attach(role: str, functions: Sequence[Callable[..., Any]], attached: Function) -> Function:
    for function in functions:
        setattr(OPS[function.__name__], role, attached)
    return attached


def drop_in(overlaps: Overlaps, name: str | None = None) -> Callable[[Function], Function]:
    """Makes an op of a planner, for one that has no function of its own."""

    def define(planner: Function) -> Function:
        signature = inspect.signature(planner)
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        _define(name or planner.__name__, signature, overlaps).planner = planner
        return planner

    return define


def _define(name: str, signature: inspect.Signature, overlaps: Overlaps) -> Op:
    schema = schema_of(name, signature)
    library.define(schema, tags=[torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag])
    OPS[name] = defined = Op(name, torch._C.parse_schema(schema), overlaps)
    library.impl(name, defined.on_miss, "CompositeExplicitAutograd")
    library.impl(name, defined.on_fake, "Meta")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    if "src" in overlaps.pools:
        snapshots.keep(library, name, defined.bind)
    return defined


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    taken = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in arguments:
            taken[name] = arguments[name]
        elif dataclasses.is_dataclass(group := parameter.annotation) and isinstance(group, type):
            taken[name] = group(**_taken_by(group, arguments))
    return taken


def plan_for(target: target.Target, name: str, *args: Any, **kwargs: Any) -> dispatcher.Plan:
    """Plans a call for any target, with no device: the tensors may be on "meta"."""
    return OPS[name].plan(OPS[name].bind(args, kwargs), lambda device: (target, target.is_gpu))
