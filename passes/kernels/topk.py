"""The best few of each row, in order. All of them is a sort."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import I64
from stridewise.core.sizes import at_most, dimensions
from stridewise.core.spec import TensorSpec, dense
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.op import FixedOrderOp
from stridewise.passes.kernels.verifying import expect


@dataclass(frozen=True)
class TopK:
    """A NaN is the largest, and of equal values the first is the better."""

    rows: TensorSpec
    count: int
    descending: bool

    @property
    def result(self) -> TensorSpec:
        """For each that is chosen: a key of the kernel's own, and its position in the row."""
        return dense("chosen", (self.rows.shape[0], self.count, 2), I64)

    @property
    def dispatch(self) -> Dispatch:
        name = f"select_{dimensions((*self.rows.shape, self.count))}"
        return Dispatch.over(name, "compute", (self.rows, self.result))


@dataclass(frozen=True, kw_only=True)
class TopKOp(FixedOrderOp):
    """Its operand is a matrix of integers or floats, of 32 or 64 bits."""

    name = "stridewise.select"

    count: int
    descending: int

    def result_types(self) -> list[torch_ir.TensorType]:
        return [torch_ir.tensor_type(self.problem().result.shape, I64)]

    def verify(self) -> None:
        (_, columns), dtype = torch_ir.type_of(self.operands[0])
        expect(dtype.bits >= 32, "its elements must have 32 or 64 bits")
        expect(not at_most(columns + 1, self.count), "it selects more than a row holds")

    def problem(self) -> TopK:
        rows = dense("rows", *torch_ir.type_of(self.operands[0]))
        return TopK(rows, self.count, bool(self.descending))
