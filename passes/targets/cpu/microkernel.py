"""The microkernel, for one register tile of any contraction.

acc[point] += first[point, step] * second[point, step]
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from stridewise.core.dtypes import F32
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index, bounds
from stridewise.passes.kernels.gemm.nest import Nest
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.pairs import dot
from stridewise.passes.targets.cpu.view import View

# Unrolling the innermost loop up to about this many FMAs hides its own instructions.
_FMAS_PER_ITERATION = 64
Multiply = Callable[[Value, Value, Value], Value]


@dataclass(frozen=True, eq=False)
class TileVector:
    """One accumulator of a register tile: where it starts, and how many of its lanes are valid."""

    position: Mapping[str, int]
    count: Index


def tile_points(tile: Mapping[str, Index], lane: str, lanes: int) -> list[TileVector]:
    """Return the vectors that cover a register tile.

    A size that is known only at run time must be along the lanes, and less than a vector.
    """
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
    nest: Nest | None = None,
) -> dict[TileVector, Value]:
    """Emit the reduction loops of one register tile, and return its accumulators.

    The first axis of `reduction` is outermost. Each `unroll` factor must divide its extent.
    With a `nest`, the operands are its two, which may hold pairs.
    """
    acc = dict.fromkeys(points, b.zero(nest.dtype.accumulator if nest else F32, b.lanes))
    multiply: Multiply = b.fma
    if nest and nest.paired:
        dtypes = [nest.dtypes[tensor.kind] for tensor in nest.operands]
        multiply = partial(dot, b, b.target, dtypes, nest.members)
    if 0 in reduction.values():
        return acc
    loops, unroll = _plan_loops(operands, reduction, unroll, len(points))
    steps = [dict(zip(unroll, at)) for at in itertools.product(*map(range, unroll.values()))]
    with b.reduce(loops, acc) as at:
        start = {axis: index * unroll.get(axis, 1) for axis, index in at.items()}
        _multiply(b, [view.at(start) for view in operands], lane, steps, acc, multiply)
    return acc


def _plan_loops(
    operands: Sequence[View], reduction: Mapping[str, Index], unroll: Mapping[str, int], fmas: int
) -> tuple[dict[str, Index], dict[str, int]]:
    """Return the trip counts and the unroll factors of the reduction loops.

    Loops that follow each other in memory are merged, and a light innermost one is unrolled.
    """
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
            divisors = (n for n in range(1, max(most, 3) + 1) if trips % n == 0)
            factor = max(n for n in divisors if n <= most or n == trips)
            loops[axis], unroll = trips // factor, {axis: factor}
    return loops, unroll


def _multiply(
    b: CpuBuilder,
    operands: Sequence[View],
    lane: str,
    steps: Sequence[Mapping[str, int]],
    acc: dict[TileVector, Value],
    multiply: Multiply,
) -> None:
    """Emit the FMAs of one unrolled iteration, loading each distinct vector once.

    The operand with fewer vectors stays in registers. One that has edges never does, since its
    products with the padding are skipped.
    """

    def address(view: View, step: Mapping[str, int], point: TileVector) -> tuple[int, Index]:
        coordinates = (*step.items(), *point.position.items())
        offset = sum(view.stride(axis) * at for axis, at in coordinates)
        return offset, point.count if view.stride(lane) and not view.padded else b.lanes

    def load(view: View, at: tuple[int, Index]) -> Value:
        return view.shifted(at[0]).load(b, lane, at[1])

    products = list(itertools.product(steps, acc))
    held, streamed = sorted(
        operands, key=lambda v: (len(v.edges), len({address(v, *each) for each in products}))
    )
    uses, order = defaultdict(list), 1 if streamed is operands[0] else -1
    for step, point in products:
        shifts = tuple(
            sum(n * {**step, **point.position}.get(axis, 0) for axis, n in edge.steps.items())
            for edge in streamed.edges
        )
        uses[address(streamed, step, point), shifts].append((address(held, step, point), point))
    # An edge that all products share is tested once, and the others before each load.
    varying = [len(set(shifts)) > 1 for shifts in zip(*(shifts for _, shifts in uses))]

    def inside(shifts: Sequence[int], vary: bool) -> Condition:
        edges = zip(streamed.edges, shifts, varying)
        return b.all(*(b.within(e.coordinate + n, e.size) for e, n, v in edges if v == vary))

    registers: dict[tuple[int, Index], Value] = {}
    with b.when(inside(next(iter(uses))[1], vary=False), acc):
        for (at, shifts), partners in uses.items():
            if (valid := inside(shifts, vary=True)) is False:
                continue
            for partner, _ in partners:
                if partner not in registers:
                    registers[partner] = load(held, partner)
            fed = {point: acc[point] for _, point in partners}
            with b.when(valid, fed):
                value = load(streamed, at)
                for partner, point in partners:
                    first, second = (value, registers[partner])[::order]
                    fed[point] = multiply(first, second, fed[point])
            acc.update(fed)
