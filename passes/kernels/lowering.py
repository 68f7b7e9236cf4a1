"""Picks the generator and the default schedule for a target."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from stridewise.passes.artifact import Options
from stridewise.passes.kernels.builder import Value
from stridewise.passes.kernels.cpu.heuristics import choose_cpu_schedule
from stridewise.passes.kernels.cpu.launches import launch_cpu_conv
from stridewise.passes.kernels.cpu.schedule import CpuSchedule
from stridewise.passes.kernels.gpu.heuristics import choose_gpu_schedule
from stridewise.passes.kernels.gpu.launches import launch_gpu_conv
from stridewise.passes.kernels.gpu.schedule import GpuSchedule
from stridewise.passes.kernels.library import KernelLibrary
from stridewise.passes.kernels.problem import ConvProblem
from stridewise.passes.targets import GpuTarget, Target

Schedule: TypeAlias = CpuSchedule | GpuSchedule
Scheduler: TypeAlias = Callable[[ConvProblem, Target, Options], Schedule]


def default_scheduler(problem: ConvProblem, target: Target, options: Options) -> Schedule:
    if isinstance(target, GpuTarget):
        return choose_gpu_schedule(problem, target)
    return choose_cpu_schedule(problem, target, options.winograd)


def lower_conv(
    library: KernelLibrary, problem: ConvProblem, schedule: Schedule, operands: Sequence[Value]
) -> Value:
    """Emit the launches that compute `problem`, and return its result."""
    target = library.target
    if isinstance(target, GpuTarget):
        assert not isinstance(schedule, CpuSchedule)
        return launch_gpu_conv(library, target, problem, schedule, operands)
    assert isinstance(schedule, CpuSchedule)
    return launch_cpu_conv(library, target, problem, schedule, operands)
