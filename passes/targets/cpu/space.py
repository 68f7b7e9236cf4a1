"""The tuner's search space of CPU schedules, which the cost model prunes and orders."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from stridewise.core.targets import CpuTarget
from stridewise.passes.kernels.gemm.problem import ConvProblem, GemmProblem
from stridewise.passes.targets.cpu.costs import CostModel, Estimate
from stridewise.passes.targets.cpu.heuristics import (
    block_sizes,
    blockings,
    cheapest,
    nearest_block,
    promising_tilings,
)
from stridewise.passes.targets.cpu.plan import Plan
from stridewise.passes.targets.cpu.schedule import IN_PLACE, CpuSchedule, Placement
from stridewise.passes.targets.cpu.slicing import batch_slice, can_slice
from stridewise.passes.targets.cpu.tiles import RegisterTiling

# The model is seldom wrong by more than this.
_HOPELESS = 1.7
_TILINGS_FOR_EACH_LANE = 3
# How much worse an estimate counts for each earlier one of its kind, so that kinds take turns.
_SAME_KIND, _SAME_FAMILY = 1.25, 1.04


def cpu_starts(problem: GemmProblem, target: CpuTarget, winograd: bool) -> list[CpuSchedule]:
    """Return varied schedules for the tuner to start from, the most promising first."""
    best = cheapest(problem, target, winograd)
    found: list[Estimate] = []
    for least, tiling in promising_tilings(problem, target, winograd, _TILINGS_FOR_EACH_LANE):
        if least / target.cores < _HOPELESS * best.cycles:
            found += blockings(tiling, problem.frozen_filter)
    ranked: list[tuple[float, CpuSchedule]] = []
    for each in sorted(found, key=lambda each: each.cycles):
        ours = each.schedule
        family = [s for _, s in ranked if _family(s) == _family(ours)]
        if each.cycles < _HOPELESS * best.cycles and ours not in family:
            alike = sum(other.placements == ours.placements for other in family)
            ranked.append((each.cycles * _SAME_KIND**alike * _SAME_FAMILY ** len(family), ours))
    schedules = [schedule for _, schedule in sorted(ranked, key=lambda pair: pair[0])]
    sliced = itertools.islice(_sliced(problem, target, winograd), 2)
    return [*schedules[:3], *sliced, *schedules[3:]]


def _family(schedule: CpuSchedule) -> tuple[int, bool, str]:
    return schedule.winograd, schedule.paired, schedule.lane


def _sliced(problem: GemmProblem, target: CpuTarget, winograd: bool) -> Iterator[CpuSchedule]:
    if not isinstance(problem, ConvProblem) or problem.computes != "filter":
        return
    nbytes = sum(spec.nbytes for spec in problem.operands)
    for slices in reversed(range(2, min(nbytes // (4 * target.l2_bytes), 32) + 1)):
        if can_slice(problem, slices):
            schedule = cheapest(batch_slice(problem, slices), target, winograd).schedule
            if schedule.splits == 1 and "packed" in schedule.placements:
                yield replace(schedule, slices=slices)


def cpu_neighbours(
    problem: GemmProblem, target: CpuTarget, schedule: CpuSchedule
) -> list[CpuSchedule]:
    """Return schedules near `schedule`: in turn a switched option, other blocks, another tile."""
    if schedule.slices > 1:
        assert isinstance(problem, ConvProblem)
        part = batch_slice(problem, schedule.slices)
        nearby = cpu_neighbours(part, target, replace(schedule, slices=1))
        return [replace(each, slices=schedule.slices) for each in nearby if each.splits == 1]
    nest = schedule.nest_for(problem)
    tiling = RegisterTiling(nest, target, schedule.lane, schedule.tile, schedule.unroll)
    packed = tuple(placement == "packed" for placement in schedule.placements[:2])

    def ranked(options: Iterator[tuple[RegisterTiling, dict[str, int]]]) -> list[CpuSchedule]:
        found = [CostModel(*option, problem.frozen_filter).estimate(packed) for option in options]
        found.sort(key=lambda each: each.cycles)
        return [each.schedule for each in found if each.cycles < _HOPELESS * found[0].cycles]

    kinds = (
        _switched(tiling, schedule),
        ranked(_other_blocks(tiling, schedule)),
        ranked(_other_tiles(problem, tiling, schedule)),
    )
    return [each for turn in itertools.zip_longest(*kinds) for each in turn if each]


def _switched(tiling: RegisterTiling, schedule: CpuSchedule) -> Iterator[CpuSchedule]:
    """Yield `schedule` with another loop order, prefetch flag, placement or workgroup count."""
    nest, lane, cores = tiling.nest, schedule.lane, tiling.target.cores
    plan = Plan(nest, lane, tiling.target.lanes, schedule.tile[lane], schedule.block)
    if plan.size(lane) > plan.width:
        yield replace(schedule, lanes_outer=not schedule.lanes_outer)
    if plan.result_blocks * plan.chunks > cores:
        yield replace(schedule, prefetch=not schedule.prefetch)
    for position, tensor in enumerate((*nest.operands, nest.result)):
        other: Placement = IN_PLACE if schedule.placements[position] == "staged" else "staged"
        if other == "staged" or plan.allows_in_place(tensor):
            placements = list(schedule.placements)
            placements[position] = other
            yield replace(schedule, placements=tuple(placements))
    for workgroups in 4 * schedule.workgroups, cores:
        yield replace(schedule, workgroups=min(workgroups, plan.result_blocks * schedule.splits))


def _other_blocks(
    tiling: RegisterTiling, schedule: CpuSchedule
) -> Iterator[tuple[RegisterTiling, dict[str, int]]]:
    for (axis, size), factor in itertools.product(schedule.block.items(), (2, 0.5, 4, 0.25)):
        nearest = min(block_sizes(tiling, axis), key=lambda n: abs(math.log(n / size / factor)))
        if nearest != size:
            yield tiling, {**schedule.block, axis: nearest}


def _other_tiles(
    problem: GemmProblem, tiling: RegisterTiling, schedule: CpuSchedule
) -> Iterator[tuple[RegisterTiling, dict[str, int]]]:
    for _, other in promising_tilings(problem, tiling.target, bool(schedule.winograd), each=8):
        alike = (other.nest.winograd, other.nest.paired, other.lane) == _family(schedule)
        if alike and (other.tile, other.unroll) != (schedule.tile, schedule.unroll):
            yield other, nearest_block(other, schedule.block)
