"""Selects cases and runs them."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jitkv.bench import peers, suites
from jitkv.bench.case import Case, Contender
from jitkv.bench.results import Row
from jitkv.bench.timing import SELF_TIMED, Call, synchronize

Plugin = Callable[[str, Case], Mapping[str, Contender]]


def select(
    suite: str,
    device: torch.device,
    case_pattern: str = "",
    contender_pattern: str = "",
    method_pattern: str = "",
    plugins: Sequence[Plugin] = (),
) -> list[Case]:
    """The suite's cases, cut down to what matches and can run on `device`."""
    chosen = []
    for case in suites.load(suite, device):
        offered = dict(case.contenders)
        for plugin in plugins:
            offered.update(plugin(suite, case))
        contenders = {
            name: contender
            for name, contender in offered.items()
            if re.search(contender_pattern, name) and peers.can_run(name, device)
        }
        methods = tuple(
            method
            for method in case.methods
            if re.search(method_pattern, method.name)
            and (device.type == "cuda" or not method.needs_gpu)
        )
        if contenders and methods and re.search(case_pattern, case.name):
            chosen.append(dataclasses.replace(case, contenders=contenders, methods=methods))
    return chosen


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Seeds the inputs and leaves the default stream, which cannot be captured."""
    torch.manual_seed(0)
    if device.type == "cuda":
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    else:
        yield


def build(case: Case, device: torch.device) -> dict[str, str]:
    """Runs each contender once, so that it compiles. Returns the errors."""
    return _prepare(case, device, layers=1).errors


def measure(suite: str, case: Case, device: torch.device) -> Iterator[Row]:
    inputs, ready, errors = _prepare(case, device, case.layers)
    deviations: dict[str, float] = {}
    if case.exact and ready:
        exact = case.exact(inputs[0])
        for name, calls in ready.items():
            if name != case.ceiling:
                with _noting_errors(errors, name):
                    deviations[name] = float((calls[0]().double() - exact).norm() / exact.norm())
    for method in case.methods:
        row = Row(suite, case.group, case.size, method.name, case.nbytes, case.ceiling, case.tokens)
        row.flops = case.flops
        row.errors.update(errors)
        row.deviations, deviations = deviations, {}  # stated once
        for name, calls in ready.items():
            with _noting_errors(row.errors, name):
                row.microseconds[name] = method.measure(calls, device)
        yield row


class _Prepared(NamedTuple):
    inputs: list[Any]
    calls: dict[str, list[Call]]  # One for each layer, by contender.
    errors: dict[str, str]


def _prepare(case: Case, device: torch.device, layers: int) -> _Prepared:
    ready: dict[str, list[Call]] = {}
    errors: dict[str, str] = {}
    inputs: list[Any] = []
    for name, contender in case.contenders.items():
        with _noting_errors(errors, name):
            inputs = inputs or [case.setup() for _ in range(layers)]
            calls = [contender(layer) for layer in inputs]
            if SELF_TIMED not in case.methods:
                for call in calls:
                    call()
            synchronize(device)
            ready[name] = calls
    return _Prepared(inputs, ready, errors)


@contextlib.contextmanager
def _noting_errors(errors: dict[str, str], contender: str) -> Iterator[None]:
    """One contender's failure must not hide the others' times."""
    try:
        yield
    except Exception as error:
        errors[contender] = f"{type(error).__name__}: {error}".strip()
