"""Each of our ops becomes launches of kernels generated for the target."""

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.ops.base import KERNEL_OPS, read_kernel_op
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.sizes import as_typical


class LowerToKernels(Pass):
    """Equal problems share one kernel, however many layers they serve."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        library = KernelLibrary(module, compilation.target, compilation.defer)
        for op in torch_ir.find(module, *KERNEL_OPS):
            with torch_ir.before(op):
                problem = read_kernel_op(op).problem()
                planned = as_typical(problem)
                generator = compilation.backend.generator_for(planned)
                tuned = compilation.tuned(generator, planned) if generator.schedule_types else None
                library.tuned = tuned is not None
                operands = [torch_ir.to_builtin(operand) for operand in op.operands]
                schedule = tuned or compilation.default(generator, planned)
                if planned is not problem:
                    schedule = generator.generalized(problem, schedule)
                results = generator.lower(library, problem, schedule, operands)
                for old, new in zip(op.results, results):
                    old.replace_all_uses_with(torch_ir.from_builtin(new, torch_ir.type_of(old)))
            op.erase()
