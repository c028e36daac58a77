"""What a suite describes: one job, and the contenders that can do it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from jitkv.bench.timing import BACK_TO_BACK, SPACED, Call, Method

# Takes one layer's inputs, does what needs no timing (views, plans) and returns the call to time.
Contender = Callable[[Any], Call]


@dataclass(frozen=True)
class Case:
    """One row of the table. Creating it must be cheap: tensors are made in `setup`.

    Ours are the contenders named "jitkv" or "jitkv ...". One whose name has the word "vllm",
    "sglang" or "flashinfer" runs only on a GPU, and only if that package is installed.
    """

    group: str  # The cases of a group differ in `size` alone, and share a panel of the chart.
    size: str
    setup: Callable[[], Any]  # Returns one layer's inputs.
    contenders: Mapping[str, Contender]
    layers: int = 1  # Calls rotate through this many sets of inputs, to stay out of the cache.
    nbytes: int = 0  # Moved by one call, for GB/s.
    ceiling: str | None = None  # The contender that is a hardware limit and no peer.
    methods: tuple[Method, ...] = (BACK_TO_BACK, SPACED)
    tokens: int = 0  # Produced by one call, for tokens/s.
    exact: Callable[[Any], Tensor] | None = None  # From one layer's inputs, what calls return.
    flops: int = 0  # Of one call, for TFLOPS.

    @property
    def name(self) -> str:
        return f"{self.group}, {self.size}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
