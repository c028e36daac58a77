"""The ways to time a call. Each takes one warmed-up call per layer and returns microseconds."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

Call = Callable[[], Any]

# Far above the cost of launching a graph, which the first estimate of a short one includes.
_WANTED_GRAPH_US = 4_000.0
_MOST_CALLS_PER_GRAPH = 128
_GRAPH_BUDGET_US = 8_000.0
_WALL_BUDGET_US = 30_000.0


@dataclass(frozen=True)
class Method:
    name: str
    measure: Callable[[Sequence[Call], torch.device], float]
    needs_gpu: bool = False


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _first_graph(device_index: int) -> torch.cuda.CUDAGraph:
    """Keeps alive the memory pool that all graphs share, as an engine's do."""
    tensor = torch.ones(1, device="cuda").neg_()
    return _capture([tensor.neg_], pool=None)


def _capture(calls: Sequence[Call], pool: Any) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` empties the allocator's cache, which takes longer than most measurements.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    """The median replay. All are queued at once, behind one that is not timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3


def _graph_us(calls: Sequence[Call]) -> float:
    """Device time per call."""
    pool = _first_graph(torch.cuda.current_device()).pool()
    graph = _capture(calls, pool)
    estimate = _replay_us(graph, 1)
    rounds = min(int(_WANTED_GRAPH_US / estimate), _MOST_CALLS_PER_GRAPH // len(calls))
    if rounds > 1:
        calls, estimate = [*calls] * rounds, estimate * rounds
        graph = _capture(calls, pool)
    replays = max(5, min(21, int(_GRAPH_BUDGET_US / estimate)))
    return _replay_us(graph, replays) / len(calls)


def _wall_us(calls: Sequence[Call], device: torch.device, repeats: int) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        for call in calls:
            call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e6 / (repeats * len(calls))


def _eager(calls: Sequence[Call], device: torch.device) -> float:
    estimate = _wall_us(calls, device, 1) * len(calls)
    if estimate > _WALL_BUDGET_US:
        return estimate / len(calls)
    rounds = 5 if estimate * 5 < _WALL_BUDGET_US else 3
    # Several calls at a time, so that the host prepares one while the device runs another.
    repeats = max(3 if device.type == "cuda" else 1, int(_WALL_BUDGET_US / rounds / estimate))
    return statistics.median(_wall_us(calls, device, repeats) for _ in range(rounds))


def _back_to_back(calls: Sequence[Call], device: torch.device) -> float:
    return _graph_us(calls) if device.type == "cuda" else _eager(calls, device)


def _spaced(calls: Sequence[Call], device: torch.device) -> float:
    spacer = torch.ones(1024, device=device).neg_  # It takes no part in dependent launch.
    spacer()
    return 2 * _graph_us([each for call in calls for each in (spacer, call)])


def _host_time(calls: Sequence[Call], device: torch.device) -> float:
    return statistics.median(_wall_us(calls, device, 1000) for _ in range(9))


def _self_timed(calls: Sequence[Call], device: torch.device) -> float:
    return statistics.median(call() for call in calls)


# Replays of a CUDA graph of the calls. On a CPU, wall time.
BACK_TO_BACK = Method("back to back", _back_to_back)
# The same with a small unrelated kernel before each call, whose time is included.
SPACED = Method("spaced", _spaced, needs_gpu=True)
# Wall time of eager calls, until the device is done.
EAGER = Method("eager", _eager)
# Wall time of many eager calls too small to keep the device busy.
HOST_TIME = Method("host time", _host_time)
# The call returns its own microseconds. It is not warmed up.
SELF_TIMED = Method("self-timed", _self_timed)
