"""Terms over whole tensors, as linalg ops that IREE fuses and compiles."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.evaluation import evaluate, unrounded
from stridewise.passes.ir.terms import Term, computed_in, operand, walk


class Operands:
    """Numbers the tensors that some terms read."""

    def __init__(self) -> None:
        self.values: list[ir.Value] = []

    def read(self, value: ir.Value) -> Term:
        """The element at the same position, with broadcasting."""
        if value not in self.values:
            self.values.append(value)
        return operand(self.values.index(value), torch_ir.dtype_of(value))

    def fetch(self, value: ir.Value, coordinates: Sequence[Term]) -> Term:
        """The element at these coordinates, which have to exist."""
        element = self.read(value)
        return Term("fetch", element.dtype, coordinates, element.number)

    def tabulate(
        self, term: Term, shape: Sequence[int], so_far: ir.Value | None = None
    ) -> ir.Value:
        """A tensor of this shape. With `so_far`, the operand after the last is its running value.

        That has the same rank, and is folded along its axes of size 1.
        """
        kind = torch_ir.tensor_type(shape, term.dtype)
        if 0 in shape:
            return torch_ir.from_builtin(
                tensor.empty(list(shape), torch_ir.element_type(term.dtype)), kind
            )
        return _generic(self.values, term, tuple(shape), so_far)


def _generic(
    values: Sequence[ir.Value], term: Term, shape: tuple[int, ...], so_far: ir.Value | None
) -> ir.Value:
    steps, element = walk([term]), torch_ir.element_type(term.dtype)
    fetched = {t.number: torch_ir.to_builtin(values[t.number]) for t in steps if t.op == "fetch"}
    places = [t.number for t in steps if t.op == "operand" and t.number < len(values)]
    # IREE fuses a broadcast only if its axes of size 1 are left out.
    inputs, maps = [], []
    for value in (*(values[place] for place in places), *[so_far] * (so_far is not None)):
        sizes = torch_ir.shape_of(value)
        axes = [a for a, n in enumerate(sizes, len(shape) - len(sizes)) if n == shape[a]]
        inputs.append(torch_ir.to_builtin(torch_ir.view(value, [shape[axis] for axis in axes])))
        maps.append(ir.AffineMap.get(len(shape), 0, list(map(ir.AffineDimExpr.get, axes))))
    if so_far is None:
        inputs.append(tensor.empty(list(shape), element))
        maps.append(ir.AffineMap.get_identity(len(shape)))
        axes = list(range(len(shape)))

    def body(*items: ir.Value) -> ir.Value:
        def special(step: Term, *args: ir.Value) -> ir.Value | None:
            if step.op == "position":
                return arith.index_cast(
                    torch_ir.element_type(step.dtype), linalg.IndexOp(step.number).result
                )
            if step.op == "fetch":
                indices = [arith.index_cast(ir.IndexType.get(), arg) for arg in args]
                item = tensor.extract(fetched[step.number], indices)
            elif step.op == "operand":
                item = items[[*places, len(values)].index(step.number)]
            else:
                return None
            return (
                item
                if computed_in(step.dtype) == step.dtype
                else arith.extf(ir.F32Type.get(), item)
            )

        (result,) = evaluate([unrounded(term)], {}, special)
        return result if result.type == element else arith.truncf(element, result)

    loops = ["parallel" if axis in axes else "reduction" for axis in range(len(shape))]
    made = linalg.generic(inputs[:-1], inputs[-1:], maps, loops)(body)
    made = torch_ir.from_builtin(
        made, torch_ir.tensor_type([shape[axis] for axis in axes], term.dtype)
    )
    return torch_ir.view(made, shape if so_far is None else torch_ir.shape_of(so_far))
