"""Draws schedules from a `random.Random`, which hypothesis can supply."""

import math
from dataclasses import replace

from stridewise.passes.kernels.gemm.nest import nest_of
from stridewise.passes.targets.cpu.heuristics import block_sizes
from stridewise.passes.targets.cpu.plan import Plan
from stridewise.passes.targets.cpu.schedule import CpuSchedule
from stridewise.passes.targets.cpu.tiles import lane_axes, tilings
from stridewise.passes.targets.gpu.heuristics import direct_schedule, gemm_schedules


def channels_last(random, rank):
    return f"N{'DHW'[-rank:]}C"


def draw_cpu_schedule(random, problem, target, winograd=0, lane=None, paired=False):
    """Any valid schedule, however slow."""
    nest = nest_of(problem)
    nest = nest.with_winograd(min(winograd, max(nest.winograd_tiles, default=0))).with_pairs(paired)
    lanes = lane_axes(nest)
    lane = lanes[lane % len(lanes)] if lane is not None else random.choice(lanes)
    tiling = random.choice(list(tilings(nest, target, lane)))
    order = random.sample(nest.blocked_axes, len(nest.blocked_axes))
    block = {axis: random.choice(block_sizes(tiling, axis)) for axis in order}
    plan = Plan(nest, lane, target.lanes, tiling.tile[lane], block)
    placements = tuple(
        random.choice(
            ["staged"]
            + ["direct"] * plan.allows_in_place(tensor)
            + ["packed"] * (tensor is not nest.result)
        )
        for tensor in (*nest.operands, nest.result)
    )
    splits = min(plan.chunks, random.choice([1, 2, 3])) if nest.computes_filter else 1
    items = splits * math.prod(plan.counts_of(nest.result).values())
    return CpuSchedule(
        winograd=nest.winograd,
        lane=lane,
        tile=tiling.tile,
        unroll=tiling.unroll,
        block=block,
        placements=placements,
        lanes_outer=random.random() < 0.5,
        splits=splits,
        paired=nest.paired,
        prefetch=random.random() < 0.5,
        workgroups=min(items, random.choice([1, 3, 7])),
    )


def draw_gpu_schedule(random, problem, target, generator):
    """Of the "direct" generator or the "fma" GEMM, whether or not it suits the problem."""
    nest = nest_of(problem)
    if generator == "direct":
        schedule = direct_schedule(nest, target)
    else:
        schedule = random.choice(list(gemm_schedules(nest, target)))
    return replace(schedule, splits=random.choice([1, 3]) if nest.computes_filter else 1)
