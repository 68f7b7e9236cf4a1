"""Picks the generator and the default schedule for a target."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from stridewise.passes.artifact import Options
from stridewise.passes.kernels.builder import Value
from stridewise.passes.kernels.cpu.heuristics import choose_cpu_schedule
from stridewise.passes.kernels.cpu.launches import launch_cpu_conv
from stridewise.passes.kernels.cpu.schedule import CpuSchedule
from stridewise.passes.kernels.library import KernelLibrary
from stridewise.passes.kernels.problem import ConvProblem
from stridewise.passes.targets import Target

Schedule: TypeAlias = CpuSchedule
Scheduler: TypeAlias = Callable[[ConvProblem, Target, Options], Schedule]


def default_scheduler(problem: ConvProblem, target: Target, options: Options) -> Schedule:
    return choose_cpu_schedule(problem, target, options.winograd)


def lower_conv(
    library: KernelLibrary, problem: ConvProblem, schedule: Schedule, operands: Sequence[Value]
) -> Value:
    """Emit the launches that compute `problem`, and return its result."""
    return launch_cpu_conv(library, library.target, problem, schedule, operands)
