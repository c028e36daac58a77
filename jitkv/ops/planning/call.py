"""One call being planned: its target, its checks and its launches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...build import settings
from ...build.dispatcher import OUTPUT_DTYPES, Launch, Plan
from ...build.params import Params, split_params
from ...build.program import Int, Opcode, Program, SymFloat, float_bits
from ...build.spec import KernelSpec
from ...build.target import Target
from .operand import Operand

# A device's target, and whether its kernels are specialised.
ChooseTarget = Callable[[torch.device], tuple[Target, bool]]


class Call:
    device: torch.device
    target: Target
    _specialised: bool

    def __init__(self, op: str, choose_target: ChooseTarget) -> None:
        self.op = op
        self.program = Program()
        self.debug = False  # whether the planner may sync to check values
        self._choose_target = choose_target
        self._launches: list[Launch] = []
        self._operands: list[Operand] = []

    def trace(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as a planner sees them."""
        numbered = enumerate(arguments.items())
        return {name: self._trace(name, value, index) for index, (name, value) in numbered}

    def _trace(self, name: str, value: Any, argument: int, item: int = -1) -> Any:
        """Whatever is not made symbolic here is in the dispatcher's signature of the call."""
        if isinstance(value, torch.Tensor):
            self._operands.append(Operand.trace(self.program, name, value, argument, item))
            return self._operands[-1]
        if isinstance(value, list | tuple):
            return [self._trace(f"{name}[{i}]", one, argument, i) for i, one in enumerate(value)]
        if isinstance(value, int) and not isinstance(value, bool):
            return self.program.emit(value, Opcode.INTEGER, argument, item)
        if isinstance(value, float):
            return SymFloat(
                self.program.emit(float_bits(value), Opcode.FLOAT, argument, item), value
            )
        return value

    def error(self, argument: str, expected: str, got: object) -> ValueError:
        return ValueError(f"jitkv.{self.op}: {argument}: expected {expected}, got {got}")

    def run_on(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda", "meta"):
            raise self.error("device", "a CPU or a CUDA or ROCm GPU", device)
        if device.type == "cuda" and device.index is None:
            raise self.error("device", "a device with an index", device)
        self.device = device
        self.target, self._specialised = self._choose_target(device)
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self.debug = settings.debug() and device.type != "meta" and not capturing

    def run_on_device_of(self, first: Operand, *others: Operand) -> None:
        """All of `others` must be on that device: by default, all of the call's tensors."""
        for other in others or self._operands:
            if other.device != first.device:
                raise self.error(other.name, f"{first.name}'s device {first.device}", other.device)
        self.run_on(first.device)

    def specialise(self, value: Int) -> Int:
        """Compiles the value in, on targets where that pays; others share one binary."""
        return int(value) if self._specialised else self.program.sym(value)

    def at_run_time(self, value: Int) -> Int:
        return self.program.sym(value)

    def output(self, shape: Sequence[Int], dtype: torch.dtype) -> Operand:
        """The contiguous tensor that the op returns."""
        for size in shape:
            register = self.program.sym(size).register
            self.program.emit(0, Opcode.OUTPUT_SIZE, register, register)
        address = self.program.emit(0, Opcode.OUTPUT, OUTPUT_DTYPES.index(dtype))
        strides: list[Int] = [dtype.itemsize]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return Operand("out", dtype, self.device, address, tuple(shape), tuple(strides))

    def scratch(self, size: Int) -> Int:
        """The address of the call's one buffer, through which its launches pass results."""
        register = self.program.sym(size).register
        return self.program.emit(0, Opcode.SCRATCH, register, register)

    def launch(self, kernel: str, params: Params, table: Sequence[Int] = ()) -> None:
        """Adds a run of a kernel in build/kernels.py, which finds `table` in its Context."""
        members, words = split_params(params, self.program)
        words += map(self.program.sym, table)
        self._launches.append(Launch(KernelSpec(kernel, self.target, members), words, len(table)))

    def plan(self) -> Plan:
        dependent = settings.dependent_launch()
        return Plan(self.program, self._launches, self.device, self.debug, dependent)
