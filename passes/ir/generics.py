"""Terms over whole tensors as linalg ops, for a comparison with IREE's own kernels."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.evaluation import evaluate, unrounded
from stridewise.passes.ir.terms import Term, computed_in, walk


def generic(
    values: Sequence[ir.Value], term: Term, shape: Sequence[int], so_far: ir.Value | None = None
) -> ir.Value:
    """A tensor of this shape. With `so_far`, the operand after the last is its running value.

    That has the same rank, and is folded along its axes of size 1.
    """
    steps, element = walk([term]), torch_ir.element_type(term.dtype)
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
            if step.op != "operand":
                return None
            item = items[[*places, len(values)].index(step.number)]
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
