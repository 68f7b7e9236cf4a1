"""The GPU schedules worth timing, among those that the target's limits allow."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from stridewise.core.targets import GpuTarget
from stridewise.passes.kernels.gemm.nest import Nest, nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.gpu.gemm_plan import gemm_for
from stridewise.passes.targets.gpu.heuristics import (
    direct_schedule,
    gemm_cost,
    gemm_fits,
    gemm_schedules,
)
from stridewise.passes.targets.gpu.matrix_units import matrix_unit
from stridewise.passes.targets.gpu.schedule import DirectSchedule, GemmSchedule, GpuSchedule
from stridewise.passes.targets.gpu.unstaged import Unstaged

# Wide, because the model has never been held against a card.
_HOPELESS = 4
# With more channels than this, threads that share no loads cannot keep up.
_MOST_DIRECT_CHANNELS = 32
_MOST_PARTIAL_SUMS = 2**26


def gpu_starts(problem: GemmProblem, target: GpuTarget) -> list[GpuSchedule]:
    nest, unit = nest_of(problem), matrix_unit(target, problem.dtype)
    gemms = [
        *gemm_schedules(nest, target),
        *(gemm_schedules(nest, target, unit.name) if unit else ()),
    ]
    costs = {each: gemm_cost(gemm_for(nest, target, each), target) for each in gemms}
    gemms = [each for each in gemms if costs[each] < _HOPELESS * min(costs.values())]
    narrow = min(nest.extents[axis] for axis in "ck") <= _MOST_DIRECT_CHANNELS
    return [
        *([direct_schedule(nest, target)] if narrow else []),
        *sorted(gemms, key=costs.__getitem__),
    ]


def gpu_neighbours(
    problem: GemmProblem, target: GpuTarget, schedule: GpuSchedule
) -> list[GpuSchedule]:
    nest = nest_of(problem)
    varied: Iterator[GpuSchedule] = (
        _other_gemms(nest, target, schedule)
        if isinstance(schedule, GemmSchedule)
        else _other_directs(nest, target, schedule)
    )
    counts = (
        round(schedule.splits * factor) for factor in (2, 0.5, 4, 0.25) if nest.computes_filter
    )
    split = [
        replace(schedule, splits=count)
        for count in counts
        if 0 < count * problem.result.elements <= _MOST_PARTIAL_SUMS
    ]
    return [each for turn in itertools.zip_longest(split, varied) for each in turn if each]


def _other_gemms(nest: Nest, target: GpuTarget, schedule: GemmSchedule) -> Iterator[GemmSchedule]:
    for depth in (64, 32, 16) if schedule.unit else (32, 16, 8):
        other = replace(schedule, depth=depth)
        if other != schedule and gemm_fits(gemm_for(nest, target, other), target):
            yield other


def _other_directs(
    nest: Nest, target: GpuTarget, schedule: DirectSchedule
) -> Iterator[DirectSchedule]:
    others = [
        replace(
            schedule,
            threads=threads,
            sharers=max(schedule.sharers * threads // schedule.threads, 1)
            if schedule.sharers > 1
            else 1,
        )
        for threads in (2 * schedule.threads, schedule.threads // 2)
    ]
    sliding = schedule.unroll if nest.computes_filter else schedule.tile
    for axis, factor in itertools.product([a for a in sliding if a in nest.phases], (2, 0.5)):
        sizes = {**sliding, axis: min(max(int(sliding[axis] * factor), 1), nest.extents[axis], 16)}
        others.append(
            replace(schedule, unroll=sizes)
            if nest.computes_filter
            else replace(schedule, tile=sizes)
        )
    for other in others:
        fits = Unstaged(nest, other).shared_bytes <= target.shared_memory_bytes
        if fits and target.subgroup_size <= other.threads <= target.workgroup_threads:
            yield other
