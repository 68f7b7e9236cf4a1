"""Transpose: a tiled copy of a tensor into another memory order."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.layout import merged_axes
from stridewise.core.sizes import dimensions
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.index import Index, ceil_div, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.op import KernelOp
from stridewise.passes.kernels.verifying import expect_equal


@dataclass(frozen=True)
class Transpose:
    """A copy between two layouts of one shape, seen as a batch of matrix transposes.

    The source is contiguous along each row, and the result along each column.
    """

    source: TensorSpec
    result: TensorSpec

    @property
    def axes(self) -> list[tuple[int, ...]]:
        """The (size, source stride, result stride) of each merged axis, in the source's order."""
        axes = list(zip(self.source.shape, self.source.strides, self.result.strides))
        return merged_axes(self.source.permutation(axes))

    @property
    def sides(self) -> tuple[int, int]:
        """The number of rows and of columns. There is one row if the innermost axis stays."""
        *outer, (columns, _, _) = self.axes
        return next((size for size, _, written in outer if written == 1), 1), columns

    @property
    def pitches(self) -> tuple[int, int]:
        """The stride between rows in the source, and that between columns in the result."""
        return next(read for _, read, written in self.axes if written == 1), self.axes[-1][2]

    def tiles(self, side: int) -> list[int]:
        """Return the number of `side` x `side` tiles along each batch axis, down, and across."""
        batch = (size for size, *strides in self.axes if 1 not in strides)
        return [*batch, *(ceil_div(size, side) for size in self.sides)]

    def tile(self, number: Index, side: int) -> tuple[Index, Index, Index, Index]:
        """Return a tile's first row and column, and its offsets in the source and the result."""
        *batch, down, across = unflatten(number, self.tiles(side))
        places = list(zip(batch, (strides for _, *strides in self.axes if 1 not in strides)))
        read, written = (sum(at * strides[n] for at, strides in places) for n in (0, 1))
        row, column, (row_pitch, column_pitch) = down * side, across * side, self.pitches
        return row, column, read + row * row_pitch + column, written + column * column_pitch + row


@dataclass(frozen=True, kw_only=True)
class TransposeOp(KernelOp):
    """A transpose in the IR, from the first of its `layouts` to the second."""

    # The layouts define what it does, so no pass may choose others for it.
    name, has_one_order = "stridewise.transpose", True

    def problem(self) -> Transpose:
        return Transpose(*self.specs("source", "result"))

    def verify(self) -> None:
        super().verify()
        expect_equal(self.problem().source.shape, self.shape, "the source's logical shape")


class TransposeGenerator(Generator[Transpose, T]):
    """The base of each backend's transpose generator, which supplies only the kernel's loops."""

    family = Transpose

    @abstractmethod
    def loops(self, problem: Transpose) -> Loops:
        """Return the kernel's body, whose buffers are the source and the result."""

    def lower(
        self, library: KernelLibrary, problem: Transpose, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        name = f"transpose_{dimensions(size for size, _, _ in problem.axes)}"
        dispatch = Dispatch.over(name, "copy", (problem.source, problem.result), flops=0)
        return library.launch(Launch(problem, dispatch, self.loops(problem)), operands)
