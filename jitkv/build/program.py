"""Records what a planner does with a call's numbers, for the dispatcher to replay.

A `Sym` is an integer of the call being planned. Arithmetic on it is recorded, a comparison becomes
a guard, and `int()` pins its value. A later call that passes every guard would take the same path
through the planner, so the same kernels serve it.
"""

import enum
import operator
import struct
from collections.abc import Callable
from typing import NamedTuple


class Opcode(enum.IntEnum):
    """In the order of templates/dispatcher/plan.h."""

    CONSTANT = 0
    # From the call: argument, list item, axis.
    INTEGER = enum.auto()
    FLOAT = enum.auto()
    ADDRESS = enum.auto()
    SIZE = enum.auto()
    STRIDE = enum.auto()
    # From two registers.
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MODULO = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    # Guards: two registers, and the outcome that was seen.
    EQUAL = enum.auto()
    LESS = enum.auto()
    FLOAT_AT_MOST = enum.auto()
    # Memory for all of a call's launches, of as many bytes as a register says.
    SCRATCH = enum.auto()
    # The result tensor: one OUTPUT_SIZE per axis, then OUTPUT with its dtype's code.
    OUTPUT_SIZE = enum.auto()
    OUTPUT = enum.auto()


_READS_TWO_REGISTERS = range(Opcode.ADD, Opcode.OUTPUT)


class Instruction(NamedTuple):
    opcode: Opcode
    a: int = 0
    b: int = 0
    c: int = 0


class Program:
    """Instruction i writes register i."""

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._registers: dict[Instruction, int] = {}

    def emit(self, value: int, opcode: Opcode, a: int = 0, b: int = 0, c: int = 0) -> "Sym":
        instruction = Instruction(opcode, a, b, c)
        if instruction not in self._registers or opcode >= Opcode.OUTPUT_SIZE:
            self._registers[instruction] = len(self._instructions)
            self._instructions.append(instruction)
        return Sym(self, self._registers[instruction], value)

    def sym(self, value: "Int") -> "Sym":
        if isinstance(value, Sym):
            return value
        return self.emit(int(value), Opcode.CONSTANT, int(value))

    def encode(self, results: list["Sym"]) -> tuple[list[int], list[int]]:
        """The instructions that the guards and `results` need, and the results' registers."""
        needed = {result.register for result in results}
        for register, (opcode, a, b, _) in reversed(list(enumerate(self._instructions))):
            if opcode >= Opcode.EQUAL:
                needed.add(register)
            if register in needed and opcode in _READS_TWO_REGISTERS:
                needed |= {a, b}
        renamed = {old: new for new, old in enumerate(sorted(needed))}
        words = [len(renamed)]
        for register in renamed:
            opcode, a, b, c = self._instructions[register]
            if opcode in _READS_TWO_REGISTERS:
                a, b = renamed[a], renamed[b]
            words += [opcode, a, b, c]
        return words, [renamed[result.register] for result in results]


def _arithmetic(
    opcode: Opcode, compute: Callable[[int, int], int], swapped: bool = False
) -> Callable[["Sym", "Int"], "Sym"]:
    def method(self: "Sym", other: "Int") -> "Sym":
        if not isinstance(other, int | Sym):
            return NotImplemented
        a, b = self, self.program.sym(other)
        if swapped:
            a, b = b, a
        return self.program.emit(compute(a.value, b.value), opcode, a.register, b.register)

    return method


class Sym:
    __slots__ = ("program", "register", "value")

    def __init__(self, program: Program, register: int, value: int) -> None:
        self.program, self.register = program, register
        self.value = value  # unguarded: for messages and debug checks only

    __add__ = __radd__ = _arithmetic(Opcode.ADD, operator.add)
    __mul__ = __rmul__ = _arithmetic(Opcode.MULTIPLY, operator.mul)
    __and__ = __rand__ = _arithmetic(Opcode.AND, operator.and_)
    __or__ = __ror__ = _arithmetic(Opcode.OR, operator.or_)
    __sub__ = _arithmetic(Opcode.SUBTRACT, operator.sub)
    __rsub__ = _arithmetic(Opcode.SUBTRACT, operator.sub, swapped=True)
    __floordiv__ = _arithmetic(Opcode.DIVIDE, operator.floordiv)
    __rfloordiv__ = _arithmetic(Opcode.DIVIDE, operator.floordiv, swapped=True)
    __mod__ = _arithmetic(Opcode.MODULO, operator.mod)
    __rmod__ = _arithmetic(Opcode.MODULO, operator.mod, swapped=True)
    # The built-in min and max would compare, and so guard.
    min = _arithmetic(Opcode.MIN, lambda a, b: a if a < b else b)
    max = _arithmetic(Opcode.MAX, lambda a, b: b if a < b else a)

    def _guard(self, opcode: Opcode, left: "Int", right: "Int") -> bool:
        a, b = self.program.sym(left), self.program.sym(right)
        outcome = a.value == b.value if opcode is Opcode.EQUAL else a.value < b.value
        if a.register != b.register:
            self.program.emit(0, opcode, a.register, b.register, int(outcome))
        return outcome

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Sym) and self._guard(Opcode.EQUAL, self, other)

    def __lt__(self, other: "Int") -> bool:
        return self._guard(Opcode.LESS, self, other)

    def __gt__(self, other: "Int") -> bool:
        return self._guard(Opcode.LESS, other, self)

    def __le__(self, other: "Int") -> bool:
        return not self > other

    def __ge__(self, other: "Int") -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self._guard(Opcode.EQUAL, self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.value)


class SymFloat:
    """A float of the call being planned. It can be tested against a range, and passed on."""

    __slots__ = ("bits", "value")

    def __init__(self, bits: Sym, value: float) -> None:
        self.bits, self.value = bits, value

    def __le__(self, bound: float) -> bool:
        return self._guard(self.bits, float_bits(bound), self.value <= bound)

    def __ge__(self, bound: float) -> bool:
        return self._guard(float_bits(bound), self.bits, self.value >= bound)

    def __bool__(self) -> bool:
        return not 0 <= self <= 0

    def __repr__(self) -> str:
        return repr(self.value)

    def _guard(self, left: "Int", right: "Int", outcome: bool) -> bool:
        program = self.bits.program
        a, b = program.sym(left).register, program.sym(right).register
        program.emit(0, Opcode.FLOAT_AT_MOST, a, b, int(outcome))
        return outcome


def float_bits(value: float) -> int:
    """A float as a register holds it."""
    return struct.unpack("q", struct.pack("d", value))[0]


Int = int | Sym
Float = float | SymFloat
