"""Rules that lower `sort` and `topk`, and the suppression of boxes that are sorted.

A sort takes the backend's top-k kernel, or else counts ranks.
"""

import math
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import F32, I32
from stridewise.core.permutation import Permutation
from stridewise.core.spec import dense
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import Term, constant, position, where
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.reduction.op import Reducing, wide
from stridewise.passes.kernels.scatter import scattered
from stridewise.passes.kernels.suppression import SuppressionOp
from stridewise.passes.kernels.topk import TopK, TopKOp
from stridewise.passes.transforms.rewriting import Context, Rules, give, stem

rules = Rules()
_ROWS_LAST = Permutation((0, 2, 1))


@rules("sort", "sort.stable", "topk", context=True)
def _sort(context: Context, op: ir.Operation, x: ir.Value, *settings: Any) -> None:
    axis, descending = settings[1:3] if stem(op) == "topk" else settings[-2:]
    shape = shape_of(x) or (1,)
    axis %= len(shape)
    outer, size, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    x, count = torch_ir.view(x, (outer, size, inner)), (shape_of(op.results[0]) or (1,))[axis]
    tensors, problem = Operands(), TopK(dense("", (1, size), F32), count, descending)
    if 0 not in (outer, count, inner) and any(context.compilation.backend.serving(problem)):
        origin = _selected(tensors, x, count, descending)
    else:
        origin = _counted(tensors, x, descending)
    value = tensors.fetch(x, [position(0), origin, position(2)])
    for old, term in zip(op.results, (value, origin)):
        give(old, tensors.tabulate(term, (outer, count, inner)))


def _selected(tensors: Operands, x: ir.Value, count: int, descending: bool) -> Term:
    outer, size, inner = shape_of(x)
    rows = torch_ir.view(x, (outer, size)) if inner == 1 else torch_ir.permute(x, _ROWS_LAST)
    rows = torch_ir.view(rows, (outer * inner, size))
    rows = torch_ir.convert(rows, wide(Operands().read(rows)).dtype)
    chosen = TopKOp(operands=(rows,), count=count, descending=int(descending)).emit_all()[0]
    places = [position(0), position(2), position(1), constant(1, I32)]
    return tensors.fetch(torch_ir.view(chosen, (outer, inner, count, 2)), places)


def _counted(tensors: Operands, x: ir.Value, descending: bool) -> Term:
    """Sort by counting, and return the term for each sorted element's original index.

    An element's rank is the number of those that come before it. A NaN is the largest.
    """
    outer, size, inner = grid = shape_of(x)
    r = Reducing("rank", (outer, size, size, inner), [2])
    own = wide(r.input(x, (outer, size, 1, inner)))
    other = wide(r.input(x, (outer, 1, size, inner)))
    low, high = (own, other) if descending else (other, own)
    tied = own.eq(other) | (own.is_nan() & other.is_nan())
    ahead = where(tied, position(2) < position(1), (low < high) | high.is_nan())
    (ranks,) = r.emit((ahead.to(I32).apply("sum"), r.kept))
    places = [position(0), tensors.read(torch_ir.view(ranks, grid)), position(2)]
    numbers = tensors.tabulate(position(1), grid)
    order = scattered(numbers, tensors, places, numbers, axis=1)
    return tensors.fetch(order, [*map(position, range(3))])


@rules("stridewise.keep_apart")
def _suppress(op: ir.Operation, *operands: ir.Value) -> None:
    if 0 in shape_of(op.result):
        give(op.result, operands[1])
    else:
        give(op.result, SuppressionOp(operands=operands).emit_all()[0])
