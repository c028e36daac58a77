"""What a planner works with. It knows no op."""

from .call import Call
from .operand import Operand
from .overlaps import Overlaps
from .schema import CacheDtype, Dynamic, Layouts, Tensors, Written

__all__ = ["CacheDtype", "Call", "Dynamic", "Layouts", "Operand", "Overlaps", "Tensors", "Written"]
