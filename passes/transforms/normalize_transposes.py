"""Permutes that are left, and change the innermost axis, become `stridewise.transpose`."""

import math

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.transposing import TransposeOp
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.transforms.base import Compilation, Pass

# Below these, IREE does better by fusing the permute into its neighbour.
_FEWEST_ELEMENTS, _SHORTEST_SIDE = 2**14, 8


class NormalizeTransposes(Pass):
    """IREE's own take two to six times as long on a CPU, and scatter their accesses on a GPU."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        computed = torch_ir.depending_on_arguments(module)
        for op in torch_ir.find(module, "aten.permute"):
            source, shape = op.operands[0], torch_ir.shape_of(op.operands[0])
            if not (op.result in computed and torch_ir.holds_floats(source)):
                continue
            if math.prod(shape) >= _FEWEST_ELEMENTS and (order := torch_ir.reordering(op)):
                layouts = Permutation.identity(len(shape)), order
                kernel = TransposeOp(operands=(source,), layouts=layouts, shape=shape)
                if min((problem := kernel.problem()).sides) >= _SHORTEST_SIDE and any(
                    compilation.backend.serving(problem)
                ):
                    with torch_ir.before(op):
                        torch_ir.replace(op, kernel.emit())
