"""Rules that lower `sort` and `topk`, and the suppression of boxes that are sorted."""

import math
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import I32
from stridewise.core.permutation import Permutation
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import Term, constant, position
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.reduction.op import wide
from stridewise.passes.kernels.suppression import SuppressionOp
from stridewise.passes.kernels.topk import TopKOp
from stridewise.passes.transforms.rewriting import Rules, give, stem

rules = Rules()
_ROWS_LAST = Permutation((0, 2, 1))


@rules("sort", "sort.stable", "topk")
def _sort(op: ir.Operation, x: ir.Value, *settings: Any) -> None:
    axis, descending = settings[1:3] if stem(op) == "topk" else settings[-2:]
    shape = shape_of(x) or (1,)
    axis %= len(shape)
    outer, size, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    x, count = torch_ir.view(x, (outer, size, inner)), (shape_of(op.results[0]) or (1,))[axis]
    tensors, is_empty = Operands(), 0 in (outer, count, inner)
    origin = constant(0, I32) if is_empty else _selected(tensors, x, count, descending)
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


@rules("stridewise.keep_apart")
def _suppress(op: ir.Operation, *operands: ir.Value) -> None:
    if 0 in shape_of(op.result):
        give(op.result, operands[1])
    else:
        give(op.result, SuppressionOp(operands=operands).emit_all()[0])
