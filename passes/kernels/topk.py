"""Top-k: selects the best k elements of each row, in order. Selecting all of them is a sort."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import I64, signed
from stridewise.core.sizes import at_most, dimensions
from stridewise.core.spec import TensorSpec, dense
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import Term, where
from stridewise.passes.kernels.op import FixedOrderOp
from stridewise.passes.kernels.verifying import expect


@dataclass(frozen=True)
class TopK:
    """A selection of the `count` largest elements of each row, or the smallest unless `descending`.

    A NaN counts as the largest value, and of equal values the earlier comes first.
    """

    rows: TensorSpec
    count: int
    descending: bool

    @property
    def result(self) -> TensorSpec:
        """The result, which holds each chosen element's sort key (the kernel's own) and index."""
        return dense("chosen", (self.rows.shape[0], self.count, 2), I64)

    @property
    def dispatch(self) -> Dispatch:
        """The name and tensors of the launch."""
        name = f"select_{dimensions((*self.rows.shape, self.count))}"
        return Dispatch.over(name, "compute", (self.rows, self.result))


def sort_key(value: Term, descending: bool) -> Term:
    """Return an integer that is larger where the value comes earlier. Both zeros are equal."""
    key = value
    if value.is_float:
        bits = value.bits_as(kind := signed(value.dtype.bits))
        size = bits & (largest := kind.limits[1])
        key = where(
            size > value.like(math.inf).bits_as(kind), largest, where(bits < 0, -size, size)
        )
    return key if descending else ~key


@dataclass(frozen=True, kw_only=True)
class TopKOp(FixedOrderOp):
    """Top-k in the IR. Its operand is a matrix of 32-bit or 64-bit integers or floats."""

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
