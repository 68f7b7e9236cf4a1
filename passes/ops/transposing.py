"""A copy into another order of the axes."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from stridewise.passes.artifact import Dispatch
from stridewise.passes.ir.index import Index, ceil_div, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.ops.base import KernelOp
from stridewise.passes.ops.generator import Generator, T
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.sizes import dimensions


@dataclass(frozen=True)
class Transposing:
    """Two layouts of one shape. It is read along its rows, and written along its columns."""

    source: TensorSpec
    result: TensorSpec

    @property
    def axes(self) -> list[tuple[int, int, int]]:
        """The size and the two strides of each, in the source's order, with neighbours merged."""
        merged: list[tuple[int, int, int]] = []
        for size, read, written in (self._axis(axis) for axis in self.source.order):
            if size != 1:
                joins = merged and merged[-1][2] == size * written
                merged.append((size * (merged.pop()[0] if joins else 1), read, written))
        return merged

    def _axis(self, axis: int) -> tuple[int, int, int]:
        return self.source.shape[axis], self.source.strides[axis], self.result.strides[axis]

    @property
    def sides(self) -> tuple[int, int]:
        """The rows and the columns. There is one row if the innermost axis stays."""
        *outer, (columns, _, _) = self.axes
        return next((size for size, _, written in outer if written == 1), 1), columns

    @property
    def pitches(self) -> tuple[int, int]:
        """From a row to the next in the source, and from a column to the next in the result."""
        return next(read for _, read, written in self.axes if written == 1), self.axes[-1][2]

    def tiles(self, side: int) -> list[int]:
        batch = (size for size, *strides in self.axes if 1 not in strides)
        return [*batch, *(ceil_div(size, side) for size in self.sides)]

    def tile(self, number: Index, side: int) -> tuple[Index, Index, Index, Index]:
        """Its first row and column, and where it starts in the source and in the result."""
        *batch, down, across = unflatten(number, self.tiles(side))
        places = list(zip(batch, (strides for _, *strides in self.axes if 1 not in strides)))
        read, written = (sum(at * strides[n] for at, strides in places) for n in (0, 1))
        row, column, (row_pitch, column_pitch) = down * side, across * side, self.pitches
        return row, column, read + row * row_pitch + column, written + column * column_pitch + row


@dataclass(frozen=True, kw_only=True)
class TransposeOp(KernelOp):
    # Its layouts are its whole meaning, so none may be chosen for it.
    name, has_one_order = "stridewise.transpose", True

    def problem(self) -> Transposing:
        return Transposing(*self.specs("source", "result"))


class TransposeGenerator(Generator[Transposing, T]):
    family = Transposing

    @abstractmethod
    def loops(self, problem: Transposing) -> Loops: ...

    def lower(
        self, library: KernelLibrary, problem: Transposing, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        name = f"transpose_{dimensions(size for size, _, _ in problem.axes)}"
        dispatch = Dispatch.over(name, "copy", (problem.source, problem.result), flops=0)
        return library.launch(Launch(problem, dispatch, self.loops(problem)), operands)
