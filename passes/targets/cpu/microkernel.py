"""One register tile of any contraction: sums[point] += first[point, step] * second[point, step]."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index, bounds
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.view import View

# Unrolling the innermost loop up to about this many FMAs hides its own instructions.
_FMAS_PER_ITERATION = 64


@dataclass(frozen=True, eq=False)
class TileVector:
    """One vector of the tile: where it starts, and how many of its lanes count."""

    position: Mapping[str, int]
    count: Index


def tile_points(tile: Mapping[str, Index], lane: str, lanes: int) -> list[TileVector]:
    """A size that is not known is along the lanes, and less than a vector."""
    most = {axis: bounds(size)[1] for axis, size in tile.items()}
    steps = (range(0, size, lanes if axis == lane else 1) for axis, size in most.items())
    positions = (dict(zip(tile, values)) for values in itertools.product(*steps))
    return [
        TileVector(at, lanes if at[lane] + lanes <= most[lane] else tile[lane] - at[lane])
        for at in positions
    ]


def accumulate(
    b: CpuBuilder,
    operands: Sequence[View],
    points: Sequence[TileVector],
    lane: str,
    reduction: Mapping[str, Index],
    unroll: Mapping[str, int],
    paired: bool = False,
) -> dict[TileVector, Value]:
    """Sum over `reduction`, whose first axis is outermost. Each `unroll` divides its extent."""
    sums = {point: b.constant(0, b.lanes) for point in points}
    if 0 in reduction.values():
        return sums
    loops, unroll = _plan_loops(operands, reduction, unroll, len(points))
    steps = [dict(zip(unroll, at)) for at in itertools.product(*map(range, unroll.values()))]
    with b.reduce(loops, sums) as at:
        start = {axis: index * unroll.get(axis, 1) for axis, index in at.items()}
        _multiply(b, [view.at(start) for view in operands], lane, steps, sums, paired)
    return sums


def _plan_loops(
    operands: Sequence[View], reduction: Mapping[str, Index], unroll: Mapping[str, int], fmas: int
) -> tuple[dict[str, Index], dict[str, int]]:
    """Loops that follow each other in memory become one, and a light innermost one is unrolled."""
    unroll = {axis: factor for axis, factor in unroll.items() if factor > 1}
    loops: dict[str, Index] = {}
    for axis, extent in reduction.items():
        trips = extent // unroll.get(axis, 1)
        if trips == 1:
            continue
        outer = next(reversed(loops), None)
        if (
            outer
            and isinstance(extent, int)
            and isinstance(trips, int)
            and outer not in unroll
            and not any({outer, axis} & set(e.steps) for view in operands for e in view.edges)
            and all(view.stride(outer) == view.stride(axis) * extent for view in operands)
        ):
            trips = loops.pop(outer) * trips
        loops[axis] = trips
    if loops and not unroll:
        axis, trips = next(reversed(loops.items()))
        if axis in ("c", "u") and isinstance(trips, int):
            most = max(1, _FMAS_PER_ITERATION // fmas)
            factor = max(
                n
                for n in range(1, max(most, 3) + 1)
                if trips % n == 0 and (n <= most or n == trips)
            )
            loops[axis], unroll = trips // factor, {axis: factor}
    return loops, unroll


def _multiply(
    b: CpuBuilder,
    operands: Sequence[View],
    lane: str,
    steps: Sequence[Mapping[str, int]],
    sums: dict[TileVector, Value],
    paired: bool,
) -> None:
    """Each distinct vector is loaded once. The operand that has fewer stays in registers.

    One that has edges never does, since its products with the padding are left out.
    """

    def address(view: View, step: Mapping[str, int], point: TileVector) -> tuple[int, Index]:
        offset = sum(
            view.stride(axis) * at for axis, at in (*step.items(), *point.position.items())
        )
        return offset, point.count if view.stride(lane) and not view.padded else b.lanes

    def load(view: View, at: tuple[int, Index]) -> Value:
        return view.shifted(at[0]).load(b, lane, at[1])

    multiply = b.dot if paired else b.fma
    products = list(itertools.product(steps, sums))
    held, streamed = sorted(
        operands, key=lambda v: (len(v.edges), len({address(v, *each) for each in products}))
    )
    uses = defaultdict(list)
    for step, point in products:
        moves = tuple(
            sum(n * {**step, **point.position}.get(axis, 0) for axis, n in edge.steps.items())
            for edge in streamed.edges
        )
        uses[address(streamed, step, point), moves].append((address(held, step, point), point))
    # An edge that all products share is tested once, and the others before each load.
    varying = [len(set(moves)) > 1 for moves in zip(*(moves for _, moves in uses))]

    def inside(moves: Sequence[int], vary: bool) -> Condition:
        edges = zip(streamed.edges, moves, varying)
        return b.all(*(b.within(e.coordinate + n, e.size) for e, n, v in edges if v == vary))

    registers: dict[tuple[int, Index], Value] = {}
    with b.when(inside(next(iter(uses))[1], vary=False), sums):
        for (at, moves), partners in uses.items():
            if (valid := inside(moves, vary=True)) is False:
                continue
            for partner, _ in partners:
                if partner not in registers:
                    registers[partner] = load(held, partner)
            fed = {point: sums[point] for _, point in partners}
            with b.when(valid, fed):
                value = load(streamed, at)
                for partner, point in partners:
                    fed[point] = multiply(value, registers[partner], fed[point])
            sums.update(fed)
