"""The problems in a program, the schedules worth trying for each, and their binaries."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.passes.artifact import Artifact, Options
from stridewise.passes.compiler.standalone import compile_launches
from stridewise.passes.export.program import Program, parse_module
from stridewise.passes.kernels.builder import Value
from stridewise.passes.kernels.cpu.schedule import CpuSchedule
from stridewise.passes.kernels.cuda.schedule import TensorCoreSchedule
from stridewise.passes.kernels.library import KernelLibrary, tensor_type
from stridewise.passes.kernels.lowering import (
    Schedule,
    default_scheduler,
    lower_product,
    schedule_from_text,
    schedule_to_text,
)
from stridewise.passes.kernels.problem import Problem
from stridewise.passes.targets import CpuTarget, GpuTarget, Target
from stridewise.passes.transforms import torch_ir
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.kernel_ops import KERNEL_OPS, read_kernel_op
from stridewise.passes.transforms.lower_to_kernels import LowerToKernels
from stridewise.passes.transforms.pipeline import PIPELINE, run_passes
from stridewise.passes.tuning.cpu_space import cpu_neighbours, cpu_starts
from stridewise.passes.tuning.cuda_space import tensor_core_neighbours, tensor_core_starts
from stridewise.passes.tuning.gpu_space import gpu_neighbours, gpu_starts
from stridewise.passes.tuning.operands import frozen_position, sample_operands


def problems_in(program: Program, target: Target, options: Options) -> Counter[Problem]:
    """Each distinct one, and how many layers it serves."""
    module = parse_module(program.bytecode, program.name)
    passes = [step for step in PIPELINE if not isinstance(step, LowerToKernels)]
    run_passes(module, passes, Compilation(target, options))
    with module.context:
        found = [
            read_kernel_op(op).problem() for op in torch_ir.find(module.operation, *KERNEL_OPS)
        ]
    return Counter(problem for problem in found if isinstance(problem, Problem))


def first_schedules(problem: Problem, target: Target, options: Options) -> list[str]:
    """The default, then others that differ in kind, the most promising first."""
    default = default_scheduler(problem, target, options)
    others: Sequence[Schedule]
    if isinstance(target, CpuTarget):
        others = cpu_starts(problem, target, options.winograd)
    elif isinstance(default, TensorCoreSchedule):
        others = tensor_core_starts(problem, target)
    else:
        others = gpu_starts(problem, target)
    return list(dict.fromkeys(map(schedule_to_text, (default, *others))))


def nearby_schedules(problem: Problem, target: Target, text: str) -> list[str]:
    """Those that differ from one in a single choice, the most promising first."""
    schedule = schedule_from_text(text)
    if isinstance(schedule, CpuSchedule):
        assert isinstance(target, CpuTarget)
        return list(map(schedule_to_text, cpu_neighbours(problem, target, schedule)))
    assert isinstance(target, GpuTarget)
    if isinstance(schedule, TensorCoreSchedule):
        return list(map(schedule_to_text, tensor_core_neighbours(problem, target, schedule)))
    return list(map(schedule_to_text, gpu_neighbours(problem, target, schedule)))


def spread_of_schedules(problem: Problem, target: Target, options: Options) -> Iterator[str]:
    """For a search that cannot follow its results: other kinds, and the default's neighbours."""
    first = first_schedules(problem, target, options)
    nearby = [text for text in nearby_schedules(problem, target, first[0]) if text not in first]
    while first or nearby:
        yield from (queue.pop(0) for queue in (first, first, nearby) if queue)


def compile_candidate(problem: Problem, target: Target, text: str) -> Artifact:
    """The problem alone. A frozen filter is a constant in it, and so is packed at load."""
    frozen = frozen_position(problem, target)

    def launch(library: KernelLibrary, operands: list[Value]) -> Value:
        if frozen is not None:
            spec = problem.operands[frozen]
            memory = spec.permutation(sample_operands(problem)[frozen])
            kind = tensor_type(spec)
            data = memory.flatten().view(torch.uint8).numpy()
            operands.insert(frozen, arith.constant(kind, ir.DenseElementsAttr.get(data, type=kind)))
        return lower_product(library, problem, schedule_from_text(text), operands)

    inputs = [spec for position, spec in enumerate(problem.operands) if position != frozen]
    return compile_launches(problem.label, inputs, problem.result, target, launch)
