"""Finds the kernels behind calls of the ops, without running them; the tensors may be on "meta"."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from ..build.render import Source, dispatcher_source
from ..build.target import Target
from .registry import OPS, plan_for


class _Recorder(TorchDispatchMode):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.sources = [dispatcher_source()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        namespace, _, name = func.name().partition("::")
        if namespace != "jitkv":
            return func(*args, **kwargs)
        op = OPS[name]
        self.sources += plan_for(self.target, name, *args, **kwargs).sources()
        return op.fake_result(op.bind(args, kwargs)) if op.schema.returns else None


def sources_of(calls: Callable[[], object], target: Target) -> list[Source]:
    """Every library that `calls` would load on the target, the dispatcher first."""
    with _Recorder(target) as recorder:
        calls()
    return list(dict.fromkeys(recorder.sources))
