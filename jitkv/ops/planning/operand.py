"""A tensor as a planner sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...build.program import Int, Opcode, Program


@dataclass(frozen=True, eq=False)
class Operand:
    name: str
    dtype: torch.dtype
    device: torch.device
    address: Int
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]  # in bytes
    # The argument itself, for debug checks only: what is read from it is not guarded.
    tensor: torch.Tensor | None = None

    @staticmethod
    def trace(
        program: Program, name: str, tensor: torch.Tensor, argument: int, item: int = -1
    ) -> "Operand":
        def per_axis(opcode: Opcode, values: Sequence[int]) -> list[Int]:
            return [program.emit(n, opcode, argument, item, axis) for axis, n in enumerate(values)]

        offset = int(tensor.storage_offset()) * tensor.itemsize
        address = offset if tensor.is_meta else tensor.data_ptr()
        return Operand(
            name,
            tensor.dtype,
            tensor.device,
            program.emit(address, Opcode.ADDRESS, argument, item),
            tuple(per_axis(Opcode.SIZE, tensor.shape)),
            tuple(stride * tensor.itemsize for stride in per_axis(Opcode.STRIDE, tensor.stride())),
            tensor,
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def unsqueeze(self, axis: int) -> "Operand":
        shape, strides = self.shape, self.strides
        return replace(
            self,
            shape=(*shape[:axis], 1, *shape[axis:]),
            strides=(*strides[:axis], 0, *strides[axis:]),
        )

    def permute(self, *axes: int) -> "Operand":
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    def narrow(self, axis: int, start: Int, size: Int) -> "Operand":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return replace(self, address=self.address + start * self.strides[axis], shape=shape)

    def select(self, axis: int, index: Int) -> "Operand":
        others = [other for other in range(self.ndim) if other != axis]
        return self.narrow(axis, index, 1).permute(*others)

    def split_axis(self, axis: int, outer: Int, inner: Int) -> "Operand":
        shape, strides = self.shape, self.strides
        return replace(
            self,
            shape=(*shape[:axis], outer, inner, *shape[axis + 1 :]),
            strides=(*strides[:axis], strides[axis] * inner, *strides[axis:]),
        )
