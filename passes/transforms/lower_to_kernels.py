"""Each of our ops becomes launches of kernels generated for the target."""

from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir

from stridewise.passes.kernels.builder import Value
from stridewise.passes.kernels.cpu.attention import AttentionProblem, lower_attention
from stridewise.passes.kernels.library import KernelLibrary
from stridewise.passes.kernels.lowering import lower_product, schedule_from_text
from stridewise.passes.kernels.pooling import PoolProblem, lower_pool
from stridewise.passes.kernels.problem import Problem
from stridewise.passes.kernels.resizing import ResizeProblem, lower_resize
from stridewise.passes.transforms import torch_ir
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.kernel_ops import KERNEL_OPS, read_kernel_op
from stridewise.passes.tuning.records import key_for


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
                elif isinstance(problem, ResizeProblem):
                    result = lower_resize(library, problem, operands)
                elif isinstance(problem, AttentionProblem):
                    result = lower_attention(library, problem, operands)
                else:
                    result = _lower_scheduled(library, compilation, problem, operands)
                torch_ir.replace(op, torch_ir.from_builtin(result, op.result.type))


def _lower_scheduled(
    library: KernelLibrary, compilation: Compilation, problem: Problem, operands: Sequence[Value]
) -> Value:
    settings = problem, compilation.target, compilation.options
    key, kernels = key_for(*settings), compilation.kernels
    if key.problem not in compilation.tunings:
        compilation.tunings[key.problem] = compilation.tuned(key)
    tuned, earlier = compilation.tunings[key.problem], set(kernels)
    schedule = schedule_from_text(tuned) if tuned else compilation.scheduler(*settings)
    result = lower_product(library, problem, schedule, operands)
    for name in kernels.keys() - earlier:
        kernels[name] = replace(kernels[name], tuned=bool(tuned and kernels[name].schedule))
    return result
