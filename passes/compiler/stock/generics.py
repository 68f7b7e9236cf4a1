"""Reductions become linalg ops, so that IREE's own kernels can be timed on norms."""

import itertools
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.evaluation import evaluate
from stridewise.passes.ir.terms import Term, operand, substituted, unrounded, walk
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.reduction.op import ReductionOp
from stridewise.passes.kernels.reduction.problem import COMBINE, expand_m2, identity, levels
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give

rules = Rules()


class LeaveFoldsToIree(Rewriting):
    """Lowers our reduction ops to `linalg.generic`, as IREE cannot lower most of torch's norms."""

    rules = rules


@rules(ReductionOp.name)
def _as_linalg(op: ir.Operation, *_: object) -> None:
    problem = ReductionOp.read(op).problem().merged()
    tensors, terms = Operands(), expand_m2(problem.terms)
    shapes = (spec.shape for spec in problem.operands)
    tensors.values = values = list(map(torch_ir.view, op.operands, shapes))
    known = {t: t.like(problem.group_size) for t in walk(terms) if t.op == "count"}
    for term in itertools.chain(*levels(terms)):
        start = _generic(values, identity(term.op, term.dtype), problem.parts)
        (element,) = substituted(term.args, known)
        step = COMBINE[term.op](operand(len(values), term.dtype), element)
        known[term] = tensors.read(_generic(values, step, problem.shape, start))
    for old, term, spec in zip(op.results, substituted(terms, known), problem.results):
        give(old, _generic(values, term, spec.shape))


def _generic(
    values: Sequence[ir.Value], term: Term, shape: Sequence[int], so_far: ir.Value | None = None
) -> ir.Value:
    """Emit a `linalg.generic` that computes `term` at each point of `shape`.

    With `so_far` it is a reduction, and the operand after the last is the accumulator. `so_far` has
    the same rank and holds the initial value. Its axes of size 1 are the reduced ones.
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
            return item if step.dtype.widened == step.dtype else arith.extf(ir.F32Type.get(), item)

        (result,) = evaluate([unrounded(term)], {}, special)
        return result if result.type == element else arith.truncf(element, result)

    loops = ["parallel" if axis in axes else "reduction" for axis in range(len(shape))]
    made = linalg.generic(inputs[:-1], inputs[-1:], maps, loops)(body)
    kind = torch_ir.tensor_type([shape[axis] for axis in axes], term.dtype)
    made = torch_ir.from_builtin(made, kind)
    return torch_ir.view(made, shape if so_far is None else torch_ir.shape_of(so_far))
