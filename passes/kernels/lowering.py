"""Picks the generator and the default schedule for a target."""

import json
from collections.abc import Callable, Sequence
from typing import TypeAlias, get_args

from stridewise.errors import FileFormatError
from stridewise.passes.artifact import Options
from stridewise.passes.kernels.builder import Value
from stridewise.passes.kernels.cpu.heuristics import choose_cpu_schedule
from stridewise.passes.kernels.cpu.launches import launch_cpu_conv
from stridewise.passes.kernels.cpu.schedule import CpuSchedule
from stridewise.passes.kernels.cuda.heuristics import ranked_schedules, suits_tensor_cores
from stridewise.passes.kernels.cuda.launches import launch_on_tensor_cores
from stridewise.passes.kernels.cuda.schedule import TensorCoreSchedule
from stridewise.passes.kernels.gpu.delegated import launch_delegated_conv
from stridewise.passes.kernels.gpu.heuristics import choose_gpu_schedule
from stridewise.passes.kernels.gpu.launches import launch_portable_conv
from stridewise.passes.kernels.gpu.schedule import DelegatedSchedule, GpuSchedule
from stridewise.passes.kernels.library import KernelLibrary
from stridewise.passes.kernels.problem import ConvProblem, Problem
from stridewise.passes.kernels.summing import launch_sum
from stridewise.passes.targets import CpuTarget, GpuTarget, Target
from stridewise.serialization import from_json, to_json

Schedule: TypeAlias = CpuSchedule | GpuSchedule | TensorCoreSchedule
Scheduler: TypeAlias = Callable[[Problem, Target, Options], Schedule]


def default_scheduler(problem: Problem, target: Target, options: Options) -> Schedule:
    if isinstance(target, GpuTarget):
        if suits_tensor_cores(problem, target, options):
            return ranked_schedules(problem, target)[0]
        return choose_gpu_schedule(problem, target)
    return choose_cpu_schedule(problem, target, options.winograd)


def schedule_to_text(schedule: Schedule) -> str:
    return json.dumps({type(schedule).__name__: to_json(schedule)})


def schedule_from_text(text: str) -> Schedule:
    kinds = {kind.__name__: kind for kind in get_args(Schedule)}
    try:
        ((name, fields),) = json.loads(text).items()
        schedule: Schedule = from_json(kinds[name], fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileFormatError(f"a stored schedule cannot be read: {error}") from None
    return schedule


def lower_product(
    library: KernelLibrary, problem: Problem, schedule: Schedule, operands: Sequence[Value]
) -> Value:
    """Emit the launches that compute `problem`, and return its result."""
    target = library.target
    if isinstance(schedule, TensorCoreSchedule):
        assert isinstance(target, GpuTarget)
        return launch_on_tensor_cores(library, target, problem, schedule, operands)
    if isinstance(schedule, DelegatedSchedule):
        assert isinstance(problem, ConvProblem)
        written = launch_delegated_conv(library, problem, schedule, operands)
    elif isinstance(schedule, CpuSchedule):
        assert isinstance(target, CpuTarget)
        written = launch_cpu_conv(library, target, problem, schedule, operands)
    else:
        assert isinstance(target, GpuTarget)
        written = launch_portable_conv(library, target, problem, schedule, operands)
    return (
        written if schedule.splits == 1 else launch_sum(library, problem, schedule.splits, written)
    )
