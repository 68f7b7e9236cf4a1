"""The best few of each row, in order. All of them is a sort."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from stridewise.passes.artifact import Dispatch
from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.base import FixedOrderOp
from stridewise.passes.signatures.spec import TensorSpec, dense
from stridewise.sizes import dimensions


@dataclass(frozen=True)
class Selection:
    """A NaN is the largest, and of equal values the first is the better."""

    rows: TensorSpec
    count: int
    descending: bool

    @property
    def result(self) -> TensorSpec:
        """For each that is chosen: a key of the kernel's own, and its position in the row."""
        return dense("chosen", (self.rows.shape[0], self.count, 2), "int64")

    @property
    def dispatch(self) -> Dispatch:
        name = f"select_{dimensions((*self.rows.shape, self.count))}"
        return Dispatch.over(name, "compute", (self.rows, self.result))


@dataclass(frozen=True, kw_only=True)
class SelectOp(FixedOrderOp):
    """Its operand is a matrix of integers or floats, of 32 or 64 bits."""

    name = "stridewise.select"

    count: int
    descending: int

    def emit(self) -> ir.Value:
        return self.emit_as(torch_ir.tensor_type(self.problem().result.shape, "int64"))[0]

    def problem(self) -> Selection:
        rows = dense("rows", *torch_ir.type_of(self.operands[0]))
        return Selection(rows, self.count, bool(self.descending))
