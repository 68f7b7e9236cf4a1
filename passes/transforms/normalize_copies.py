"""Large permutes become `stridewise.transpose`."""

import math

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.ops.base import KernelOp
from stridewise.passes.ops.transposing import TransposeOp
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.sizes import at_most

# Below these, it is better to fuse the copy into a map.
_FEWEST_ELEMENTS, _SHORTEST_SIDE = 2**14, 8


class NormalizeCopies(Pass):
    """A map would read them element by element."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        computed = torch_ir.depending_on_arguments(module)
        for op in torch_ir.find(module, "aten.permute"):
            if op.result in computed and torch_ir.holds_floats(op.result):
                with torch_ir.before(op):
                    elements = math.prod(shape_of(op.result))
                    if not at_most(elements, _FEWEST_ELEMENTS - 1) and (kernel := _transpose(op)):
                        torch_ir.replace(op, kernel.emit())
        torch_ir.erase_dead_ops(module)


def _transpose(op: ir.Operation) -> KernelOp | None:
    if not (order := torch_ir.reordering(op)):
        return None
    source, layouts = op.operands[0], (Permutation.identity(len(order)), order)
    kernel = TransposeOp(operands=(source,), layouts=layouts, shape=shape_of(source))
    problem = kernel.problem()
    long = len(problem.axes) > 1 and not any(at_most(n, _SHORTEST_SIDE - 1) for n in problem.sides)
    return kernel if long else None
