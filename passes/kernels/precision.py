"""Which products may round their factors. Needs neither torch nor IREE."""

from stridewise.passes.artifact import Options
from stridewise.passes.kernels.problem import ConvProblem, Problem
from stridewise.passes.targets import TF32, GpuTarget, Target


def allows_tf32(problem: Problem, target: Target, options: Options) -> bool:
    asked = options.tf32_convs if isinstance(problem, ConvProblem) else options.tf32_matmuls
    has = isinstance(target, GpuTarget) and TF32 in target.matrix_types
    return asked and has and problem.dtype == "float32"
