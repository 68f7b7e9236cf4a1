"""Greedy non-maximum suppression. One thread takes a row of boxes, which are sorted best first."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import F32, I32
from stridewise.core.sizes import dimensions
from stridewise.core.spec import TensorSpec, dense
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.ir.terms import Term, constant, maximum, minimum, operand, where
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.op import FixedOrderOp
from stridewise.passes.kernels.verifying import expect


@dataclass(frozen=True)
class Suppression:
    """The problem of `frontend/sequential.py`'s `suppress_overlaps`."""

    rows: int
    boxes: int

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        """The operands, and then the result."""
        flags = self.rows, self.boxes
        limits = dense("most", (1,), I32), dense("overlap", (1,), F32)
        given = dense("boxes", (*flags, 4), F32), dense("passing", flags, I32), *limits
        return *given, dense("kept", flags, I32)

    def emit_row(self, b: Builder, row: Index, *buffers: Buffer) -> None:
        """Emit one row. Each box that is kept strikes out the later ones that it overlaps."""
        boxes, passing, most, overlap, kept = buffers
        start, (flag, left) = row * self.boxes, (operand(n, I32) for n in (0, 1))
        # Only the boxes up to the last that passes need to be looked at.
        found = {"end": Value(b.value(0))}
        for n in b.loop(self.boxes, carried=found):
            b.store(value := b.load(passing, start + n), kept, start + n)
            is_set = b.evaluate([flag > 0], {flag: value})[0]
            found["end"] = b.select(is_set, Value(b.value(n + 1)), found["end"])
        end, state = b.variable(found["end"], 0, self.boxes), {"left": b.load(most, 0)}
        corners = [operand(2 + n, F32) for n in range(9)]
        for n in b.loop(end, carried=state):
            known = {flag: b.load(kept, start + n), left: state["left"]}
            stays = (flag > 0) & (left > 0)
            is_kept, value, state["left"] = b.evaluate(
                [stays, stays.to(I32), left - stays.to(I32)], known
            )
            b.store(value, kept, start + n)
            with b.when(is_kept):
                own = [b.load(boxes, (start + n) * 4 + side) for side in range(4)]
                for other in b.loop(n + 1, end):
                    sides = (b.load(boxes, (start + other) * 4 + side) for side in range(4))
                    known = dict(zip(corners, (*own, *sides, b.load(overlap, 0))))
                    known[flag] = b.load(kept, start + other)
                    is_hidden = _overlap(corners[:4], corners[4:8]) > corners[8]
                    after = where(is_hidden, constant(0, I32), flag)
                    b.store(b.evaluate([after], known)[0], kept, start + other)


def _overlap(a: Sequence[Term], b: Sequence[Term]) -> Term:
    """Return the intersection over the union of two boxes, given by low and high corners."""
    height, width = (maximum(minimum(a[n + 2], b[n + 2]) - maximum(a[n], b[n]), 0) for n in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return height * width / (first + second - height * width)


@dataclass(frozen=True, kw_only=True)
class SuppressionOp(FixedOrderOp):
    """Suppression in the IR."""

    name = "stridewise.suppress"

    def problem(self) -> Suppression:
        return Suppression(*torch_ir.shape_of(self.operands[1]))

    def result_types(self) -> list[torch_ir.TensorType]:
        return [torch_ir.type_of(self.operands[1])]

    def verify(self) -> None:
        for value, spec in zip(self.operands, self.problem().specs[:-1], strict=True):
            expect(torch_ir.type_of(value) == (spec.shape, spec.dtype), f"it needs {spec}")


class SuppressionGenerator(Generator[Suppression, T]):
    """The base of each backend's generator, which only shares out the rows."""

    family = Suppression

    @abstractmethod
    def loops(self, library: KernelLibrary, problem: Suppression) -> Loops:
        """Return a body that runs `problem.emit_row` for each row."""

    def lower(
        self, library: KernelLibrary, problem: Suppression, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        name = f"suppress_{dimensions((problem.rows, problem.boxes))}"
        dispatch = Dispatch.over(name, "compute", problem.specs)
        return library.launch(Launch(problem, dispatch, self.loops(library, problem)), operands)
