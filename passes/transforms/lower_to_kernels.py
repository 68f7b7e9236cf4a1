"""Each `stridewise.conv` becomes launches of kernels generated for the target."""

from iree.compiler import ir

from stridewise.passes.kernels.library import KernelLibrary
from stridewise.passes.kernels.lowering import lower_conv
from stridewise.passes.transforms import torch_ir
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.conv_op import CONV, ConvOp


class LowerToKernels(Pass):
    """Equal problems share one kernel, however many layers they serve."""

    name = "lower-to-kernels"

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        library = KernelLibrary(module, compilation.target, compilation.kernels)
        for op in torch_ir.find(module, CONV):
            problem = ConvOp.read(op).problem()
            schedule = compilation.scheduler(problem, compilation.target, compilation.options)
            with torch_ir.before(op):
                operands = [torch_ir.to_builtin(operand) for operand in op.operands]
                result = lower_conv(library, problem, schedule, operands)
                torch_ir.replace(op, torch_ir.from_builtin(result, op.result.type))
