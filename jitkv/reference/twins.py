"""Gives a reference function the signature of its op."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def twin_of(op: Callable[..., Any]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Callers pass what `op` takes, and the function gets all of it by name, with the defaults."""
    signature = inspect.signature(op)

    def wrap(function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(function)
        def twin(*args: Any, **kwargs: Any) -> Result:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return function(**bound.arguments)

        vars(twin)["__signature__"] = signature
        return twin

    return wrap
