"""Linear layers and other matrix products become `stridewise.matmul`."""

from contextlib import suppress

from iree.compiler import ir

from stridewise.passes.transforms import torch_ir
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.kernel_ops import MatmulOp


class NormalizeMatmuls(Pass):
    """Products of other types, or of empty or dynamic shapes, are left to IREE."""

    name = "normalize-matmuls"

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in torch_ir.find(module, "aten.mm", "aten.bmm", "aten.addmm"):
            with suppress(torch_ir.NotConstantError), torch_ir.before(op):
                _rewrite(op)
        torch_ir.erase_dead_ops(module)


def _rewrite(op: ir.Operation) -> None:
    operands, addends = list(op.operands), []
    if torch_ir.name_of(op) == "aten.addmm":
        addends, operands, scales = operands[:1], operands[1:3], operands[3:]
        if any(torch_ir.constant_of(scale) != 1 for scale in scales):
            return
    if all(map(torch_ir.holds_floats, (*operands, *addends, op.result))):
        addends = [torch_ir.with_rank(addend, 2) for addend in addends]
        epilogue = ("add",) * len(addends)
        product = MatmulOp.in_logical_order(op.result, *operands, *addends, epilogue=epilogue)
        torch_ir.replace(op, product.emit())
