"""Permutes around a convolution become the layouts of its operands."""

from dataclasses import replace

from iree.compiler import ir

from stridewise.passes.transforms import torch_ir
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.conv_op import CONV, ConvOp

_PERMUTE = "aten.permute"


class PropagatePermutations(Pass):
    """Generated kernels read and write any memory order, so no data has to move."""

    name = "propagate-permutations"

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in torch_ir.find(module, CONV):
            _absorb_permutes(op)
        torch_ir.erase_dead_ops(module)


def _absorb_permutes(op: ir.Operation) -> None:
    conv = ConvOp.read(op)
    operands, layouts = list(conv.operands), list(conv.layouts)
    for position in range(len(operands)):
        while permute := torch_ir.producer(operands[position], _PERMUTE):
            operands[position] = permute.operands[0]
            layouts[position] = torch_ir.order_of(permute).inverse() * layouts[position]
    last = op
    while permute := torch_ir.only_user(last.result, _PERMUTE):
        last, layouts[-1] = permute, torch_ir.order_of(permute) * layouts[-1]
    with torch_ir.before(op):
        torch_ir.replace(
            last, replace(conv, operands=tuple(operands), layouts=tuple(layouts)).emit()
        )
