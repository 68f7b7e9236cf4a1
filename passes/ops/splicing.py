"""Rows that are put together from parts of other tensors' rows: concatenations and slices."""

import math
from dataclasses import dataclass

from stridewise.passes.ops.base import KernelOp
from stridewise.passes.signatures.spec import TensorSpec


@dataclass(frozen=True)
class Splicing:
    """Each operand gives the elements from a start to an end of each of its rows."""

    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    rows: int
    parts: tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class SpliceOp(KernelOp):
    """Its tensors are row-major. Each operand gives `lengths` along `axis`, from `starts` on."""

    name, has_one_order = "stridewise.splice", True

    axis: int
    starts: tuple[int, ...]
    lengths: tuple[int, ...]

    def problem(self) -> Splicing:
        (*operands, result), inner = self.specs("result"), math.prod(self.shape[self.axis + 1 :])
        parts = ((at * inner, (at + n) * inner) for at, n in zip(self.starts, self.lengths))
        return Splicing(tuple(operands), result, math.prod(self.shape[: self.axis]), tuple(parts))
