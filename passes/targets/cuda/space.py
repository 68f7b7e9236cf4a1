"""The tuner's search space for tensor-core kernels."""

from collections import Counter
from dataclasses import replace

from stridewise.core.targets import GpuTarget
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.cuda.costs import cost
from stridewise.passes.targets.cuda.heuristics import is_valid, ranked_schedules
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule
from stridewise.passes.targets.cuda.tiling import tiling_of
from stridewise.passes.targets.gpu.heuristics import choose_portable_schedule
from stridewise.passes.targets.gpu.schedule import GpuSchedule

_MOST_STARTS = 40
# The model errs alike on schedules of one kind, so each further one counts as this much slower.
_SAMENESS = 1.04


def varied_schedules(problem: GemmProblem, target: GpuTarget) -> list[TensorCoreSchedule]:
    """Return the most promising schedules first, with a penalty on repeats of one kind."""
    seen: Counter[object] = Counter()
    scores = {}
    for schedule in ranked_schedules(problem, target)[: 4 * _MOST_STARTS]:
        tiling = tiling_of(problem, schedule)
        kind = (
            schedule.unit,
            schedule.warps,
            schedule.halo,
            tiling.resident(target),
            bool(schedule.persistent),
        )
        scores[schedule] = cost(tiling, target) * _SAMENESS ** seen[kind]
        seen[kind] += 1
    return sorted(scores, key=scores.__getitem__)[:_MOST_STARTS]


def tensor_core_starts(
    problem: GemmProblem, target: GpuTarget
) -> list[TensorCoreSchedule | GpuSchedule]:
    """Return the schedules that a search starts from.

    If the best one packs an operand, they include the portable kernel, which reads any layout in
    place and so may be faster.
    """
    first, *others = varied_schedules(problem, target)
    packs = tiling_of(problem, first).gemm.packed_bytes
    return [first, *([choose_portable_schedule(problem, target)] if packs else []), *others]


def tensor_core_neighbours(
    problem: GemmProblem, target: GpuTarget, schedule: TensorCoreSchedule
) -> list[TensorCoreSchedule]:
    """Return the valid schedules that differ from one in a single choice, cheapest first."""
    (rows, columns), stages, splits = schedule.block, schedule.stages, schedule.splits
    others = [
        *(replace(schedule, stages=count) for count in (stages - 1, stages + 1)),
        replace(schedule, overlap=not schedule.overlap),
        *(replace(schedule, splits=count) for count in (splits // 2, splits - 1, splits * 2)),
        *(replace(schedule, block=(rows, width)) for width in (columns - 16, columns + 16)),
        *(replace(schedule, halo=count) for count in (schedule.halo - 1, schedule.halo + 1)),
    ]
    valid = [other for other in dict.fromkeys(others) if is_valid(problem, target, other)]
    return sorted(valid, key=lambda other: cost(tiling_of(problem, other), target))
