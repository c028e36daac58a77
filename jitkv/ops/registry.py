"""Registers planners as `torch.ops.jitkv.*`, and connects them to the dispatcher."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from ..build import dispatcher, target
from ..build.program import Opcode, SymFloat, float_bits
from . import aliasing, faults, snapshots
from .call import Call, ChooseTarget
from .operand import Operand
from .overlaps import Overlaps, is_written

CACHE = 'str layout="BNHD", SymInt layer=0, str? cache_dtype=None'
TABLE = "SymInt page_scale=1, SymInt page_offset=0"

Planner = TypeVar("Planner", bound=Callable[..., None])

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


@dataclass(frozen=True)
class Op:
    name: str
    schema: Any
    planner: Callable[..., None]
    fake: Callable[..., Any] | None
    overlaps: Overlaps

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        parameters = self.schema.arguments
        bound = {p.name: p.default_value for p in parameters if p.has_default_value()}
        bound |= dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        if len(args) > len(parameters) or bound.keys() != {p.name for p in parameters}:
            raise TypeError(f"the arguments do not match {self.schema}")
        return {p.name: bound[p.name] for p in parameters}

    def plan(self, arguments: dict[str, Any], choose_target: ChooseTarget) -> dispatcher.Plan:
        call = Call(self.name, choose_target)
        traced = [_trace(call, *item, index) for index, item in enumerate(arguments.items())]
        self.planner(call, *traced)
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
        return self.fake(*arguments.values()) if self.fake else None


OPS: dict[str, Op] = {}


def op(
    schema: str, fake: Callable[..., Any] | None = None, overlaps: Overlaps | None = None
) -> Callable[[Planner], Planner]:
    """Defines an op. Its planner takes a Call and then the arguments, tensors as Operands.

    `fake` takes all the arguments, in order, and makes the op's result while it is being traced.
    """

    def register(planner: Planner) -> Planner:
        name = schema.split("(")[0]
        library.define(schema, tags=[torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag])
        OPS[name] = defined = Op(
            name, torch._C.parse_schema(schema), planner, fake, overlaps or Overlaps()
        )
        library.impl(name, defined.on_miss, "CompositeExplicitAutograd")
        library.impl(name, defined.on_fake, "Meta")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        if "src" in defined.overlaps.pools:
            snapshots.keep(library, name, defined.bind)
        return planner

    return register


def plan_for(target: target.Target, name: str, *args: Any, **kwargs: Any) -> dispatcher.Plan:
    """Plans a call for any target, with no device: the tensors may be on "meta"."""
    return OPS[name].plan(OPS[name].bind(args, kwargs), lambda device: (target, target.is_gpu))


def _trace(call: Call, name: str, value: Any, argument: int, item: int = -1) -> Any:
    """Whatever is not made symbolic here is in the dispatcher's signature of the call."""
    if isinstance(value, torch.Tensor):
        return Operand.trace(call.program, name, value, argument, item)
    if isinstance(value, list | tuple):
        return [_trace(call, f"{name}[{i}]", one, argument, i) for i, one in enumerate(value)]
    if isinstance(value, int) and not isinstance(value, bool):
        return call.program.emit(value, Opcode.INTEGER, argument, item)
    if isinstance(value, float):
        return SymFloat(call.program.emit(float_bits(value), Opcode.FLOAT, argument, item), value)
    return value
