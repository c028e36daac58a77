"""What is measured. Engines take turns at each repeat, so a drifting clock affects them alike."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .engines import Engine

Values = dict[str, float]  # by arm; one that failed is missing
_REPEATS = 3


def _repeated(
    engines: Sequence[Engine], repeats: int, ask: Callable[[Engine, int], Any]
) -> dict[str, list[Any]]:
    rounds = [[ask(engine, repeat) for engine in engines] for repeat in range(repeats)]
    by_engine = zip(engines, zip(*rounds, strict=True), strict=True)
    return {one.arm.name: list(results) for one, results in by_engine if not one.has_failed}


@dataclass
class Agreement:
    """Random weights leave near ties, so tokens part after a while. It compares until they do."""

    lengths: Sequence[int]
    tokens: int
    repeats: int
    expected: list[Any] = field(default_factory=list)
    title = "log-probability gap to the first arm"

    def measure(self, engines: Sequence[Engine]) -> Values:
        def ask(engine: Engine, repeat: int) -> Any:
            return engine.ask("log_probabilities", f"agreement {repeat}", self.lengths, self.tokens)

        values = {}
        for name, batches in _repeated(engines, self.repeats, ask).items():
            requests = list(itertools.chain(*batches))
            self.expected = self.expected or requests
            gaps = []
            for ours, theirs in zip(requests, self.expected, strict=True):
                pairs = zip(ours, theirs, strict=True)
                same = itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)
                gaps += [abs(one[1] - other[1]) for one, other in same]
            print(f"{name}: {len(gaps)} of {len(requests) * self.tokens} tokens agree")
            values[name] = statistics.mean(gaps) if gaps else float("inf")
        return values


@dataclass
class Prefill:
    length: int

    @property
    def title(self) -> str:
        return f"prefill of {self.length}, tokens/s"

    def measure(self, engines: Sequence[Engine]) -> Values:
        """A turn's first prefill is not timed: it finds the GPU as hot as another arm left it."""

        def ask(engine: Engine, repeat: int) -> Any:
            seeds = (f"prefill {repeat} {run}" for run in range(4))
            return [engine.ask("generate", seed, [self.length], 1) for seed in seeds][1:]

        times = _repeated(engines, _REPEATS, ask)
        return {
            name: self.length / statistics.median(itertools.chain(*turns))
            for name, turns in times.items()
        }


@dataclass
class Decode:
    requests: int
    length: int
    shared: int = 0
    steps: int = 32

    @property
    def title(self) -> str:
        sharing = f" that share {self.shared}" if self.shared else ""
        return f"decode {self.requests} x {self.length}{sharing}, tokens/s"

    def measure(self, engines: Sequence[Engine]) -> Values:
        """The best repeat: a slow host makes short steps wait for vLLM's scheduler."""
        for engine in engines:
            engine.ask("begin_decoding", self.title, self.requests, self.length, self.shared)
        times = _repeated(engines, _REPEATS, lambda engine, _: engine.ask("decode", self.steps))
        for engine in engines:
            engine.ask("end_decoding")
        return {name: self.requests / min(one) for name, one in times.items()}


@dataclass
class Serving:
    """More requests than run at once, so prefills keep joining the decodes."""

    lengths: Sequence[int]
    tokens: int
    title = "mixed serving, tokens/s"

    def measure(self, engines: Sequence[Engine]) -> Values:
        times = _repeated(
            engines, 1, lambda engine, _: engine.ask("generate", "mixed", self.lengths, self.tokens)
        )
        total = sum(self.lengths) + self.tokens * len(self.lengths)
        return {name: total / seconds for name, (seconds,) in times.items()}


Row = Agreement | Prefill | Decode | Serving


def all_rows(is_tiny: bool) -> list[Row]:
    if is_tiny:
        return [Agreement([5, 17, 70], 3, 1), Prefill(40), Decode(2, 9, 64, 2), Serving([9, 30], 2)]
    return [
        Agreement([5, 17, 64, 65, 100, 130, 200], 16, 4),  # seven leave a graph of eight padded
        Prefill(8192),
        Decode(1, 1024),
        Decode(64, 1024),
        Decode(1, 32768),
        Decode(32, 4096),
        Decode(64, 256, shared=8192),
        Serving([256 << (number % 5) for number in range(96)], 96),
    ]
