"""Whole rows of a table, picked by indices."""

from dataclasses import dataclass

from stridewise.passes.ops.base import KernelOp
from stridewise.passes.signatures.spec import TensorSpec


@dataclass(frozen=True)
class Lookup:
    """An index out of range is clamped, after a negative one has wrapped if it `wraps`."""

    table: TensorSpec
    indices: TensorSpec
    result: TensorSpec
    wraps: bool


@dataclass(frozen=True, kw_only=True)
class LookupOp(KernelOp):
    """Its tensors are row-major."""

    name, has_one_order = "stridewise.lookup", True

    wraps: int

    def problem(self) -> Lookup:
        table, indices, result = self.specs("table", "indices", "result")
        return Lookup(table, indices, result, bool(self.wraps))
