"""Refuses results that would overwrite what the kernel still has to read."""

from ...build.program import Int
from ..call import Call
from ..operand import Operand


def check_no_overlap(call: Call, result: Operand, *others: Operand | None) -> None:
    """Compares the adjacent bytes that each tensor starts with: all of it, if it is contiguous.

    Interleaved views of one buffer therefore pass. `result` is not empty.
    """
    if call.device.type == "meta":
        return
    begin, end = call.program.sym(result.address), call.program.sym(_end_of_first_run(result))
    for other in filter(None, others):
        # One guard, so that a plan does not depend on which tensor lies first.
        if begin.max(other.address) < end.min(_end_of_first_run(other)):
            raise call.error(result.name, f"other memory than {other.name}'s", "an overlap")


def is_in_place(result: Operand, source: Operand) -> bool:
    """Whether each element of one lies on that of the other with the same index."""
    axes = zip(result.shape, result.strides, source.strides, strict=True)
    return result.address == source.address and all(a == b or size == 1 for size, a, b in axes)


def _end_of_first_run(operand: Operand) -> Int:
    run: Int = operand.itemsize
    for size, stride in zip(reversed(operand.shape), reversed(operand.strides), strict=True):
        if stride == run:
            run = run * size
    return operand.address + run
