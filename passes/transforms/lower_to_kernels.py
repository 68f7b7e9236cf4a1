"""Each of our ops becomes launches of kernels generated for the target."""

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.ops.base import KERNEL_OPS, read_kernel_op
from stridewise.passes.transforms.base import Compilation, Pass


class LowerToKernels(Pass):
    """Equal problems share one kernel, however many layers they serve."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        library = KernelLibrary(module, compilation.target)
        for op in torch_ir.find(module, *KERNEL_OPS):
            problem = read_kernel_op(op).problem()
            generator = compilation.backend.generator_for(problem)
            tuned = compilation.tuned(generator, problem) if generator.schedule_types else None
            library.tuned = tuned is not None
            with torch_ir.before(op):
                operands = [torch_ir.to_builtin(operand) for operand in op.operands]
                schedule = tuned or generator.default(problem)
                for old, new in zip(
                    op.results, generator.lower(library, problem, schedule, operands)
                ):
                    old.replace_all_uses_with(torch_ir.from_builtin(new, old.type))
            op.erase()
