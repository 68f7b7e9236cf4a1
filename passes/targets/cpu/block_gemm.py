"""The macro-kernel: multiplies one block of each operand into one of the result, tile by tile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from stridewise.core.sizes import common_factor, is_static
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index, bounds, ceil_div
from stridewise.passes.kernels.gemm.addressing import coordinates_of, offset_of
from stridewise.passes.kernels.gemm.nest import Tensor, tap_axis
from stridewise.passes.kernels.gemm.phases import PhaseAt, phase_families
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.copying import is_finite
from stridewise.passes.targets.cpu.microkernel import TileVector, accumulate, tile_points
from stridewise.passes.targets.cpu.plan import Plan
from stridewise.passes.targets.cpu.prefetching import LINE_BYTES, Upcoming
from stridewise.passes.targets.cpu.schedule import CpuSchedule
from stridewise.passes.targets.cpu.view import Edge, Epilogue, View
from stridewise.passes.targets.cpu.winograd import tile_extents

_MOST_TAILS = 7


@dataclass(frozen=True)
class Destination:
    """Where a block's accumulators are stored.

    If `continues`, they are added to what is already there. If `finishes`, the epilogue is applied.
    """

    view: View
    continues: Condition
    finishes: Condition
    epilogue: Epilogue
    # An earlier attempt at the same results. A tile that is all finite there is skipped.
    earlier: View | None = None


def multiply_block(
    b: CpuBuilder,
    plan: Plan,
    schedule: CpuSchedule,
    operands: Sequence[View],
    destination: Destination,
    block_extents: Mapping[str, Index],
    upcoming: Sequence[Upcoming],
) -> None:
    """Emit the loops over a block's phases and register tiles, with a microkernel for each tile.

    If the schedule prefetches, each tile also fetches its share of the `upcoming` blocks.
    """
    nest, lane = plan.nest, schedule.lane
    for phases in _each_phase(b, plan):
        views = [_by_loop_axes(view, t, phases) for view, t in zip(operands, nest.operands)]
        result = _by_loop_axes(destination.view, nest.result, phases)
        extras = [_by_loop_axes(view, nest.result, phases) for view in destination.epilogue.extras]
        earlier = destination.earlier and _by_loop_axes(destination.earlier, nest.result, phases)
        epilogue = Epilogue(destination.epilogue.term, extras)
        outputs, reduction = _loop_extents(b, plan, schedule, block_extents, phases, result)
        unroll = _unroll_factors(plan, schedule, reduction)
        for corner, tile in _each_tile(b, plan, schedule, list(outputs.items())):
            points = tile_points(tile, lane, b.lanes)
            here = replace(destination, view=result.at(corner), epilogue=epilogue.at(corner))
            if schedule.prefetch:
                _prefetch_tile(b, points, lane, here)
                for block in upcoming:
                    block.fetch_part(b, *_tile_number(schedule, outputs, corner))
            with b.when(b.negated(is_finite(b, earlier.at(corner), tile)) if earlier else True):
                factors = [view.at(corner) for view in views]
                accumulators = accumulate(b, factors, points, lane, reduction, unroll, nest)
                _store(b, accumulators, lane, here)


def _tile_number(
    schedule: CpuSchedule, outputs: Mapping[str, Index], corner: Mapping[str, Index]
) -> tuple[Index, int]:
    """Return the index of the tile at `corner`, and the number of tiles in a whole block."""
    number: Index = 0
    total = 1
    for axis, extent in outputs.items():
        step = schedule.tile.get(axis, 1)
        count = ceil_div(bounds(extent)[1], step)
        number, total = number * count + corner[axis] // step, total * count
    return number, total


def _prefetch_tile(b: CpuBuilder, points: Sequence[TileVector], lane: str, to: Destination) -> None:
    """Prefetch what the tile's store and epilogue touch outside scratch, such as a residual."""
    for view in (to.view, *to.epilogue.extras):
        if not view.padded and all(
            view.stride(axis) for axis in points[-1].position if points[-1].position[axis]
        ):
            for point in points:
                if point.position[lane] * 4 % LINE_BYTES == 0:
                    b.prefetch(view.buffer, view.at(point.position).offset)


def _store(
    b: CpuBuilder, accumulators: dict[TileVector, Value], lane: str, to: Destination
) -> None:
    # Starting each block from zero, and adding afterwards, keeps long sums accurate.
    if to.continues is not False:
        with b.when(to.continues, accumulators):
            for point, value in accumulators.items():
                accumulators[point] = b.add(
                    value, to.view.at(point.position).load(b, lane, point.count)
                )
    if to.epilogue.term is not None:
        with b.when(to.finishes, accumulators):
            for point, value in accumulators.items():
                accumulators[point] = to.epilogue.at(point.position).apply(
                    b, value, lane, point.count
                )
    for point, value in accumulators.items():
        to.view.at(point.position).store(b, value, lane, point.count)


def _each_phase(b: CpuBuilder, plan: Plan) -> Iterator[dict[str, PhaseAt]]:
    nest = plan.nest
    for family in phase_families(
        {a: p for a, p in nest.phases.items() if a not in nest.transformed}
    ):
        for at in b.loops({axis: len(phases) for axis, phases in family.items()}):
            yield {axis: PhaseAt.of(b, phases, at[axis]) for axis, phases in family.items()}


def _by_loop_axes(view: View, tensor: Tensor, phases: Mapping[str, PhaseAt]) -> View:
    """Convert a view's strides from the tensor's axes to the loops', from the block's corner."""
    coordinates = {
        axis: replace(where, constant=where.constant - tensor.axes[axis].low)
        for axis, where in coordinates_of(tensor, phases).items()
    }
    moved = offset_of(coordinates, {axis: view.stride(axis) for axis in coordinates})
    edges = [
        Edge(edge.coordinate + coordinates[axis].constant, coordinates[axis].scales, edge.size)
        for edge in view.edges
        for axis in edge.steps
    ]
    strides = {**view.strides, **moved.scales}
    return replace(view, strides=strides, offset=view.offset + moved.constant, edges=edges)


def _loop_extents(
    b: CpuBuilder,
    plan: Plan,
    schedule: CpuSchedule,
    block: Mapping[str, Index],
    phases: Mapping[str, PhaseAt],
    result: View,
) -> tuple[dict[str, Index], dict[str, Index]]:
    """Return the extents of the result's loops and of the reduction's, each outermost first."""
    taps: dict[str, Index] = {tap_axis(axis): phase.taps for axis, phase in phases.items()}
    batch: dict[str, Index] = {"g": block["g"]}
    positions = {"n": block["n"]} | {axis: block[axis] for axis in phases}
    if plan.nest.winograd:
        batch["t"] = plan.nest.points
        del positions["n"]
        positions["u"] = b.min(math.prod(tile_extents(plan, block).values(), start=1), plan.tiles)
    window = taps | {"c": block["c"]}
    outputs, reduction = (window, positions) if plan.nest.computes_filter else (positions, window)
    outputs = batch | outputs | {"k": block["k"]}

    def nesting(axis: str) -> tuple[int, int]:
        if axis == schedule.lane:
            return (1 if schedule.lanes_outer else 3), 0
        return (0 if axis in batch else 2), -abs(result.distance(axis))

    return {axis: outputs[axis] for axis in sorted(outputs, key=nesting)}, reduction


def _unroll_factors(
    plan: Plan, schedule: CpuSchedule, reduction: Mapping[str, Index]
) -> dict[str, int]:
    """Return the unroll factors: taps unroll fully, other axes by a divisor of every block."""
    return {
        axis: common_factor(factor, plan.block[axis], plan.nest.extents[axis])
        if axis in plan.block
        else bounds(reduction[axis])[1]
        for axis, factor in schedule.unroll.items()
    }


def _each_tile(
    b: CpuBuilder, plan: Plan, schedule: CpuSchedule, loops: Sequence[tuple[str, Index]]
) -> Iterator[tuple[dict[str, Index], dict[str, Index]]]:
    """Yield the corner and the size of each register tile. Each size of tail gets its own code."""
    if not loops:
        yield {}, {}
        return
    (axis, extent), *inner = loops
    for start, size in _pieces(b, plan, axis, extent, schedule.tile.get(axis, 1)):
        for corner, tile in _each_tile(b, plan, schedule, inner):
            yield {axis: start, **corner}, {axis: size, **tile}


def _pieces(
    b: CpuBuilder, plan: Plan, axis: str, extent: Index, step: int
) -> Iterator[tuple[Index, Index]]:
    """Yield the start and the size of each tile along one axis: whole ones, then the tail."""
    whole = [plan.nest.extents.get(each) for each in (plan.tile_counts if axis == "u" else [axis])]
    if isinstance(extent, int):
        tails = {extent % step}
    elif not is_static(*whole):
        yield from _any_pieces(b, extent, step, b.lanes if axis == plan.lane else 1)
        return
    elif axis == "u":
        outermost = next(name for name, count in plan.tile_counts.items() if count > 1)
        last = plan.nest.extents[outermost] % plan.block[outermost]
        most = math.prod(plan.tile_counts.values())
        tails = {most % step, most // plan.block[outermost] * last % step}
    else:
        tails = {plan.block[axis] % step, plan.nest.extents[axis] % plan.block[axis] % step}
    for piece in b.loop(extent // step):
        yield piece * step, step
    for tail in sorted(tails - {0}):
        with b.when(b.within(extent % step - tail, 1)):
            yield extent // step * step, tail


def _any_pieces(
    b: CpuBuilder, extent: Index, step: int, unit: int
) -> Iterator[tuple[Index, Index]]:
    """Yield the start and the size of each tile along a dynamic axis, whose tail has any size.

    If steps are short, the tail is one tile. Otherwise it is split into powers of two, and then a
    part of one `unit`.
    """
    for piece in b.loop(extent // step):
        yield piece * step, step
    start, rest = extent // step * step, extent % step
    if unit == 1 and step <= _MOST_TAILS:
        for size in range(1, bounds(rest)[1] + 1):
            with b.when(b.within(rest - size, 1)):
                yield start, size
        return
    for power in reversed(range((bounds(rest)[1] // unit).bit_length())):
        size = unit << power
        with b.when(b.less(0, rest // size % 2)):
            yield start + rest // (2 * size) * (2 * size), size
    if bounds(rest % unit)[1]:
        with b.when(b.less(0, rest % unit)):
            yield start + rest // unit * unit, rest % unit
