"""Lower elementwise ops, casts and constants to `stridewise.map`, by our own formulas."""

from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import I32
from stridewise.passes.ir.terms import Term, constant, index_type, position, where
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.kernels.elementwise.formulas import FORMULAS
from stridewise.passes.kernels.elementwise.reading import CASTS, NEAREST, is_elementwise, term_of
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.signatures.random_math import word_at
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give, require

rules = Rules()


class LowerElementwise(Rewriting):
    """Lowers each elementwise op to a map of its own, which `lower-moves` then fuses.

    IREE's formulas lose NaNs, read unsigned as signed, and take integers through floats.
    """

    rules = rules


@rules(*CASTS, NEAREST, *(f"{name}.*" for name in FORMULAS))
def _elementwise(op: ir.Operation, *_: object) -> None:
    require(is_elementwise(op))
    tensors = Operands()
    _tabulated(op, term_of(op, tensors.read), tensors)


def _tabulated(op: ir.Operation, term: Term, tensors: Operands | None = None) -> None:
    tensors = tensors or Operands()
    give(op.result, tensors.tabulate(term.to(dtype_of(op.result)), shape_of(op.result)))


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
    dtype = dtype_of(op.result).widened
    index = position(0, index_type(shape_of(op.result)[0])).to(dtype)
    _tabulated(op, index * constant(step, dtype) + constant(start, dtype))


@rules("stridewise.random_bits")
def _random(op: ir.Operation, seed: ir.Value, _: object, draw: int) -> None:
    tensors, shape = Operands(), shape_of(op.result)
    # A fetch makes each op's seed a tensor of its own, so that layers share their kernels.
    first, second = (tensors.fetch(seed, [constant(n, I32)]) for n in range(2))
    row, column = constant(0, I32), position(len(shape) - 1) if shape else constant(0, I32)
    for axis, size in enumerate(shape[:-1]):
        row = row * size + position(axis)
    _tabulated(op, word_at((first, second + draw), row, column, where), tensors)


@rules("copy")
def _copy(op: ir.Operation, _: ir.Value, source: Any, blocking: bool) -> None:
    if isinstance(source, ir.Value):
        tensors = Operands()
        _tabulated(op, tensors.read(source), tensors)
    else:
        _full(op, None, source)
