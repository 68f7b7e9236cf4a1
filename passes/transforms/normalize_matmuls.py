"""Linear layers and other matrix products become `stridewise.matmul`."""

from contextlib import suppress

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.products.op import MatmulOp
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.transforms.base import Compilation, Pass


class NormalizeMatmuls(Pass):
    """Products of other types, or of empty or dynamic shapes, are left to IREE."""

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
    if not all(map(torch_ir.holds_floats, (*operands, *addends, op.result))):
        return
    shape = whole = torch_ir.shape_of(op.result)
    if len(whole) == 3 and (matrix := _repeated_matrix(operands[1])):
        shape = whole[0] * whole[1], whole[2]
        operands = [torch_ir.view(operands[0], (shape[0], torch_ir.shape_of(matrix)[0])), matrix]
    operands += [torch_ir.with_rank(addend, 2) for addend in addends]
    layouts = (Permutation.identity(len(shape)),) * (len(operands) + 1)
    product = MatmulOp(
        operands=tuple(operands), layouts=layouts, shape=shape, epilogue=("add",) * len(addends)
    )
    torch_ir.replace(op, torch_ir.view(product.emit(), whole))


def _repeated_matrix(batch: ir.Value) -> ir.Value | None:
    """torch repeats a linear layer's weights over an input that it cannot flatten in place."""
    size = torch_ir.shape_of(batch)[-2:]
    while op := torch_ir.producer(batch, "aten.view", "aten.expand", "aten.clone"):
        batch = op.operands[0]
        if not torch_ir.is_tensor(batch) or torch_ir.shape_of(batch)[-2:] != size:
            return None
    return batch if torch_ir.shape_of(batch) == size else None
