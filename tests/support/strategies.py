"""Draws signatures and schedules from a `random.Random`, which hypothesis can supply."""

import math
from dataclasses import replace

import stridewise as sw
from stridewise.passes.backends.cpu.heuristics import block_sizes
from stridewise.passes.backends.cpu.plan import Plan
from stridewise.passes.backends.cpu.schedule import CpuSchedule
from stridewise.passes.backends.cpu.tiles import lane_axes, tilings
from stridewise.passes.backends.gpu.heuristics import direct_schedule, gemm_schedules
from stridewise.passes.ops.products.nest import nest_of

DIRECTIONS = ("forward", "input_grad", "weight_grad")


def draw_layout(random, rank):
    letters = "NC" + "DHW"[-rank:]
    common = [letters, "N" + letters[2:] + "C"]
    return random.choice([*common, "".join(random.sample(letters, len(letters)))])


def channels_last(random, rank):
    return f"N{'DHW'[-rank:]}C"


def draw_signature(random, dtypes=("float32", "float32", "float16", "bfloat16"), **fixed):
    """Sizes are mostly odd, so that every axis has a tail."""
    rank = random.choice([1, 2, 2, 2, 3])
    groups, per_group = fixed.get("channels") or random.choice(
        [(1, (1, 3, 8, 19, 35)), (1, (5, 16, 24)), (2, (3, 9)), (12, (1,)), (19, (1, 2))]
    )
    channels, features = random.choice(per_group), random.choice(per_group)

    def per_axis(name, *choices):
        return [fixed.get(name) or random.choice(choices) for _ in range(rank)]

    taps, stride = per_axis("taps", 1, 2, 3, 3, 4), per_axis("stride", 1, 1, 2, 3)
    dilation = per_axis("dilation", 1, 1, 1, 2)
    transposed = random.random() < 0.25
    padding = [random.choice([0, 1, 1, 2, (0, 1), (2, 1)]) for _ in range(rank)]
    slack = (0, 1, 4, 9, 18) if rank < 3 else (0, 2, 5)
    least = [5 if transposed else (t - 1) * d + 1 for t, d in zip(taps, dilation)]
    sizes = [size + random.choice(slack) for size in least]
    pair = (groups * channels, features) if transposed else (groups * features, channels)
    return sw.ConvSignature(
        (random.choice([1, 2, 3]), groups * channels, *sizes),
        (*pair, *taps),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        bias=random.random() < 0.5,
        transposed=transposed,
        output_padding=[random.randrange(s) if transposed else 0 for s in stride],
        dtype=random.choice(dtypes),
        input_layout=fixed.get("layout", draw_layout)(random, rank),
        weight_layout=fixed.get("layout", draw_layout)(random, rank),
        output_layout=fixed.get("layout", draw_layout)(random, rank),
        direction=fixed.get("direction") or random.choice(DIRECTIONS),
    )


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
