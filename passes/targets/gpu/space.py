"""The tuner's search space for portable GPU kernels, within the target's limits."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from stridewise.core.targets import GpuTarget
from stridewise.passes.kernels.gemm.nest import Nest, nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.gpu import heuristics
from stridewise.passes.targets.gpu.gemm_plan import gemm_for
from stridewise.passes.targets.gpu.matrix_units import unit_for
from stridewise.passes.targets.gpu.schedule import DirectSchedule, GemmSchedule, GpuSchedule
from stridewise.passes.targets.gpu.unstaged import Unstaged

# Schedules that cost this many times the cheapest are not timed. The factor is large because the
# cost model has never been checked on a GPU.
_HOPELESS = 4
# With more channels than this, threads that share no loads cannot keep up.
_MOST_DIRECT_CHANNELS = 32
_MOST_PARTIAL_SUMS = 2**26


def gpu_starts(problem: GemmProblem, target: GpuTarget) -> list[GpuSchedule]:
    """Return the schedules that a search starts from: any unstaged one, then GEMMs by cost."""
    unit = unit_for(nest := nest_of(problem), target)
    gemms = list(heuristics.gemm_schedules(nest, target))
    if unit:
        gemms += heuristics.gemm_schedules(nest, target, unit.name)
    costs = {each: heuristics.gemm_cost(gemm_for(nest, target, each), target) for each in gemms}
    gemms = [each for each in gemms if costs[each] < _HOPELESS * min(costs.values())]
    narrow = min(nest.extents[axis] for axis in "ck") <= _MOST_DIRECT_CHANNELS
    unstaged = [heuristics.direct_schedule(nest, target)] if narrow else []
    return [*unstaged, *sorted(gemms, key=costs.__getitem__)]


def gpu_neighbours(
    problem: GemmProblem, target: GpuTarget, schedule: GpuSchedule
) -> list[GpuSchedule]:
    """Return the schedules that differ from one in a single choice.

    Changes of the split-K factor alternate with the other changes.
    """
    nest = nest_of(problem)
    varied: Iterator[GpuSchedule] = (
        _other_gemms(nest, target, schedule)
        if isinstance(schedule, GemmSchedule)
        else _other_directs(nest, target, schedule)
    )
    factors = (2, 0.5, 4, 0.25) if nest.computes_filter else ()
    counts = (round(schedule.splits * factor) for factor in factors)
    split = [
        replace(schedule, splits=count)
        for count in counts
        if 0 < count * problem.result.elements <= _MOST_PARTIAL_SUMS
    ]
    return [each for turn in itertools.zip_longest(split, varied) for each in turn if each]


def _other_gemms(nest: Nest, target: GpuTarget, schedule: GemmSchedule) -> Iterator[GemmSchedule]:
    """Yield the schedule with each other K step that fits."""
    for block_k in (64, 32, 16) if schedule.unit else (32, 16, 8):
        other = replace(schedule, depth=block_k)
        if other != schedule and heuristics.gemm_fits(gemm_for(nest, target, other), target):
            yield other


def _other_directs(
    nest: Nest, target: GpuTarget, schedule: DirectSchedule
) -> Iterator[DirectSchedule]:
    """Yield the schedule with its threads, or its sliding positions, doubled or halved."""
    others = []
    for threads in (2 * schedule.threads, schedule.threads // 2):
        sharers = schedule.sharers * threads // schedule.threads if schedule.sharers > 1 else 1
        others.append(replace(schedule, threads=threads, sharers=max(sharers, 1)))
    sliding = schedule.unroll if nest.computes_filter else schedule.tile
    for axis, factor in itertools.product([a for a in sliding if a in nest.phases], (2, 0.5)):
        sizes = {**sliding, axis: min(max(int(sliding[axis] * factor), 1), nest.extents[axis], 16)}
        if nest.computes_filter:
            others.append(replace(schedule, unroll=sizes))
        else:
            others.append(replace(schedule, tile=sizes))
    for other in others:
        fits = Unstaged(nest, other).shared_bytes <= target.shared_memory_bytes
        if fits and target.subgroup_size <= other.threads <= target.workgroup_threads:
            yield other
