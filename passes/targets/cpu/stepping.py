"""Chooses block sizes at run time, for dynamic shapes.

On a dynamic axis the block size is an upper bound: each call splits the axis into equal blocks,
called steps, that are no larger. Otherwise a size just over the example's would add a sliver of a
block, which costs a whole transform of the filter, and leaves one thread with most of the work.
"""

import math
from dataclasses import replace

from stridewise.core.sizes import clamped, is_static, typical
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.index import round_up
from stridewise.passes.kernels.gemm.nest import Nest
from stridewise.passes.targets.cpu.plan import Plan, parts_of
from stridewise.passes.targets.cpu.rates import rates_of
from stridewise.passes.targets.cpu.schedule import CpuSchedule

# So many of Winograd's tiles make up for bringing in a block of the filter.
_ENOUGH_TILES = 60
# Room for tiles on each axis, from the innermost. Scratch has their product; a call uses less.
_ROOMS = (16, 8, 4)


def plan_for(nest: Nest, schedule: CpuSchedule, target: CpuTarget) -> Plan:
    """Return the schedule's plan, with a step size on each dynamic batch or spatial axis."""
    plan = Plan(nest, schedule.lane, target.lanes, schedule.tile[schedule.lane], schedule.block)
    dynamic = [axis for axis in ("n", *nest.phases) if not is_static(nest.extents[axis])]
    if nest.computes_filter or not dynamic:
        return plan
    block = {**plan.block} | {a: round_up(plan.block[a], schedule.tile.get(a, 1)) for a in dynamic}
    tiled = [axis for axis in dynamic if nest.winograd and axis in plan.tile_counts]
    tiles = room = 0
    if tiled:
        tiles = _room_for_tiles(plan, schedule, target)
        room = tiles // math.prod(n for axis, n in plan.tile_counts.items() if axis not in tiled)
        rooms = _ROOMS if len(tiled) == len(_ROOMS) else (room, _ROOMS[-1])
        block |= {a: min(room, max(block[a], most)) for a, most in zip(reversed(tiled), rooms)}
    shared = next((axis for axis in dynamic if axis != "n"), "n")
    steps = {}
    for axis in reversed(dynamic):
        extent, unit = nest.extents[axis], schedule.tile.get(axis, 1)
        count = parts_of(extent, clamped(room, 1, block[axis]) if axis in tiled else block[axis])
        if axis == shared:
            count = round_up(count, _parts_for_threads(plan, axis, target))
        units = parts_of(extent, unit * clamped(count, 1))
        steps[axis] = unit * clamped(units, 1, block[axis] // unit)
        room = room // steps[axis] if axis in tiled else room
    return replace(plan, block=block, steps=steps, room_for_tiles=tiles)


def _room_for_tiles(plan: Plan, schedule: CpuSchedule, target: CpuTarget) -> int:
    """Return how many Winograd tiles a block has room for. The example may have had fewer."""
    nest, planned = plan.nest, math.prod(plan.tile_counts.values())
    if plan.reuse(nest.filter) != 1:
        return max(planned, 2 * schedule.tile.get("u", 1))
    free = rates_of(target).usable_l2 * target.l2_bytes // 4 - plan.layout(nest.filter).elements
    each = nest.points * plan.size("g") * (plan.size("c") + plan.size("k"))
    return max(planned, min(int(free // each), _ENOUGH_TILES))


def _parts_for_threads(plan: Plan, axis: str, target: CpuTarget) -> int:
    """Return what the block count on `axis` should be a multiple of, to load threads evenly."""
    others = math.prod(filter(is_static, plan.counts_of(plan.nest.result).values()))
    wanted = target.cores // math.gcd(target.cores, others)
    return min(wanted, max(2, typical(plan.counts[axis])))
