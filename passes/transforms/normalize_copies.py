"""Rewrite large permutes as `stridewise.transpose`."""

import math

from iree.compiler import ir

from stridewise.core.permutation import Permutation
from stridewise.core.sizes import at_most
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.transpose import TransposeOp
from stridewise.passes.transforms.rewriting import Context, Rewriting, Rules, give, require

# Below either limit, it is better to fuse the copy into a map.
_FEWEST_ELEMENTS, _SHORTEST_SIDE = 2**14, 8
rules = Rules()


class NormalizeCopies(Rewriting):
    """Gives large permutes a tiled kernel, since a map would read them element by element."""

    rules, is_optional = rules, True


@rules("permute", context=True)
def _transpose(context: Context, op: ir.Operation, source: ir.Value, _: object) -> None:
    order, shape = torch_ir.reordering(op), shape_of(source)
    if not order or op.result in context.constants or not torch_ir.holds_floats(source):
        return
    require(not at_most(math.prod(shape), _FEWEST_ELEMENTS - 1))
    layouts = Permutation.identity(len(order)), order
    kernel = TransposeOp(operands=(source,), layouts=layouts, shape=shape)
    problem = kernel.problem()
    if len(problem.axes) > 1 and not any(at_most(n, _SHORTEST_SIDE - 1) for n in problem.sides):
        give(op.result, kernel.emit())
