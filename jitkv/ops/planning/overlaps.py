"""What becomes of an argument that shares memory with one that the op writes.

The dispatcher compares addresses and strides at every call, so it makes no difference whether the
caller or torch.compile made two arguments one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any


@dataclass(frozen=True)
class Overlaps:
    """An op's exceptions to the rule that an overlap is refused."""

    # Inputs that are copied first. Each has a row for every entry of the first of them.
    staged: tuple[str, ...] = ()
    # A result, and the input whose elements it may replace one for one.
    in_place: tuple[str, str] | None = None
    # Arguments whose pages the kernel's own host code compares.
    pools: tuple[str, ...] = ()

    def rules(self, schema: Any) -> Iterator[tuple[int, int, bool]]:
        """The arguments to compare: a written one, another, and whether they may be in place."""
        tensors = [(i, p) for i, p in enumerate(schema.arguments) if "Tensor" in str(p.type)]
        for (index, written), (other_index, other) in product(tensors, tensors):
            names = written.name, other.name
            is_repeat = is_written(other) and other_index >= index
            if is_written(written) and not is_repeat and not set(names) <= set(self.pools):
                yield index, other_index, names == self.in_place

    def resolve(self, op: str, arguments: dict[str, Any], overlap: Sequence[int]) -> dict[str, Any]:
        """The arguments with the overlapping input staged, or an error."""
        names = list(arguments)
        written, other = (
            names[index] if item < 0 else f"{names[index]}[{item}]"
            for index, item in (overlap[:2], overlap[2:])
        )
        if other not in self.staged:
            expected = f"expected other memory than {other}'s"
            raise ValueError(f"jitkv.{op}: {written}: {expected}, got an overlap")
        # Only the rows that are read: the input may be a view of a whole cache.
        rows = arguments[other].detach()[: len(arguments[self.staged[0]])]
        return arguments | {other: rows.new_empty(rows.shape).copy_(rows)}


REFUSE = Overlaps()


def is_written(parameter: Any) -> bool:
    """Of an argument in a schema."""
    return bool(parameter.alias_info and parameter.alias_info.is_write)
