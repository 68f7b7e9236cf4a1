"""Each of our ops becomes launches of kernels generated for the target."""

from iree.compiler import ir

from stridewise.passes.kernels.library import KernelLibrary
from stridewise.passes.kernels.lowering import lower_product
from stridewise.passes.kernels.pooling import PoolProblem, lower_pool
from stridewise.passes.transforms import torch_ir
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.kernel_ops import KERNEL_OPS, read_kernel_op


class LowerToKernels(Pass):
    """Equal problems share one kernel, however many layers they serve."""

    name = "lower-to-kernels"

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        library = KernelLibrary(module, compilation.target, compilation.kernels)
        for op in torch_ir.find(module, *KERNEL_OPS):
            problem = read_kernel_op(op).problem()
            with torch_ir.before(op):
                operands = [torch_ir.to_builtin(operand) for operand in op.operands]
                if isinstance(problem, PoolProblem):
                    result = lower_pool(library, problem, operands)
                else:
                    schedule = compilation.scheduler(problem, library.target, compilation.options)
                    result = lower_product(library, problem, schedule, operands)
                torch_ir.replace(op, torch_ir.from_builtin(result, op.result.type))
