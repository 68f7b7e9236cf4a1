"""Elementwise ops, casts and constants become `stridewise.map`, by our own formulas."""

from typing import Any

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import Term, computed_in, constant, index_type, position
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.ops.elementwise.reading import is_elementwise, term_of
from stridewise.passes.ops.maps.op import Operands
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give

rules = Rules()


class LowerElementwise(Rewriting):
    """IREE's formulas lose NaNs, read unsigned as signed, and take integers through floats."""

    rules = rules

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        super().apply(module, compilation)
        for op in filter(is_elementwise, torch_ir.operations(module)):
            with torch_ir.before(op):
                tensors = Operands()
                _tabulated(op, term_of(op, tensors.read), tensors)
        torch_ir.erase_dead_ops(module)


def _tabulated(op: ir.Operation, term: Term, tensors: Operands | None = None) -> None:
    give(
        op.result,
        (tensors or Operands()).tabulate(term.to(dtype_of(op.result)), shape_of(op.result)),
    )


@rules("full", "full_like", "fill.Scalar")
def _full(op: ir.Operation, _: object, number: float, *options: object) -> None:
    _tabulated(op, constant(number, dtype_of(op.result)))


@rules("new_zeros", "empty.memory_format", "empty_strided", "empty_permuted")
def _zeros(op: ir.Operation, *options: object) -> None:
    _full(op, None, 0)


@rules("scalar_tensor")
def _scalar(op: ir.Operation, number: float, *options: object) -> None:
    _full(op, None, number)


@rules("arange.start_step")
def _range(op: ir.Operation, start: float, _: float, step: float, *options: object) -> None:
    dtype = computed_in(dtype_of(op.result))
    _tabulated(
        op,
        position(0, index_type(shape_of(op.result)[0])).to(dtype) * constant(step, dtype)
        + constant(start, dtype),
    )


@rules("copy")
def _copy(op: ir.Operation, _: ir.Value, source: Any, blocking: bool) -> None:
    tensors = Operands()
    _tabulated(
        op,
        tensors.read(source)
        if isinstance(source, ir.Value)
        else constant(source, dtype_of(op.result)),
        tensors,
    )
