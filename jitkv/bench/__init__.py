"""Benchmarks of jitkv beside its peers. `jitkv bench` runs them; `suites` holds the cases."""

from jitkv.bench.case import Case
from jitkv.bench.timing import BACK_TO_BACK, EAGER, HOST_TIME, SELF_TIMED, SPACED, Call, Method

__all__ = ["BACK_TO_BACK", "EAGER", "HOST_TIME", "SELF_TIMED", "SPACED", "Call", "Case", "Method"]
