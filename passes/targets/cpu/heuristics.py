"""Chooses a CPU schedule from a problem's shape and a target's registers, caches and cores.

Register tilings are ranked by the cycles of their FMAs alone. For the promising ones, a local
search over block sizes then minimizes the cost model's estimate.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from stridewise.core.dtypes import BF16, I8
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.kernels.gemm.nest import Nest, nest_of
from stridewise.passes.kernels.gemm.problem import ConvProblem, GemmProblem
from stridewise.passes.targets.cpu.costs import LAST_LEVEL_BYTES, CostModel, Estimate
from stridewise.passes.targets.cpu.schedule import CpuSchedule
from stridewise.passes.targets.cpu.slicing import batch_slice, can_slice
from stridewise.passes.targets.cpu.tiles import RegisterTiling, lane_axes, tilings, widest_tiling
from stridewise.passes.targets.cpu.winograd import is_exact_in_integers

_TILINGS_FOR_EACH_LANE = 2
# A search goes on while this many more steps like its last would bring it this close to the best.
_STEPS_AHEAD, _CLOSE = 2, 1.15


@functools.lru_cache(maxsize=1024)
def choose_cpu_schedule(problem: GemmProblem, target: CpuTarget, winograd: bool) -> CpuSchedule:
    """Return the default schedule, which is the cheapest under the cost model.

    A weight gradient whose packed operands outgrow the caches takes its batch in slices if it can.
    """
    whole = cheapest(problem, target, winograd)
    wanted = ceil_div(whole.packed_bytes, LAST_LEVEL_BYTES * target.cores)
    if wanted > 1 and isinstance(problem, ConvProblem) and problem.computes == "filter":
        counts = (n for n in range(wanted, 4 * wanted) if can_slice(problem, n))
        if slices := next(counts, None):
            schedule = cheapest(batch_slice(problem, slices), target, winograd).schedule
            if schedule.splits == 1:
                return replace(schedule, slices=slices)
    return whole.schedule


def cheapest(problem: GemmProblem, target: CpuTarget, winograd: bool) -> Estimate:
    """Return the lowest estimate that the search over tilings and block sizes finds."""
    found: list[Estimate] = []
    for least, tiling in promising_tilings(problem, target, winograd):
        if found and least / target.cores > found[0].cycles:
            break
        alike = [each for each in found if _family(each.model.tiling) == _family(tiling)]
        if alike:
            # Tilings of one family want much the same blocks, so the search starts from theirs.
            close = [each for each in alike if each.cycles < _CLOSE * found[0].cycles]
            found += (_refitted(each, tiling, problem.frozen_filter) for each in close[:2])
        else:
            to_beat = found[0].cycles if found else math.inf
            found += blockings(tiling, problem.frozen_filter, to_beat)
        found.sort(key=lambda each: each.cycles)
    return found[0]


def _family(tiling: RegisterTiling) -> tuple[object, ...]:
    return tiling.nest.winograd, tiling.nest.paired, tiling.lane, len(tiling.tile) == 1


def _refitted(other: Estimate, tiling: RegisterTiling, frozen_filter: bool) -> Estimate:
    """Search the block sizes of `tiling`, starting from those of a similar tiling's estimate."""
    packed = tuple(cost.placement == "packed" for cost in other.costs[:2])
    return _descend(
        nearest_block(tiling, other.model.plan.block),
        {axis: block_sizes(tiling, axis) for axis in tiling.nest.blocked_axes},
        lambda block: CostModel(tiling, block, frozen_filter).estimate(packed),
    )


def nearest_block(tiling: RegisterTiling, block: Mapping[str, int]) -> dict[str, int]:
    """Return the block sizes that suit `tiling` and are nearest, by ratio, to `block`."""
    return {
        axis: min(block_sizes(tiling, axis), key=lambda n: abs(math.log(n / size)))
        for axis, size in block.items()
    }


def promising_tilings(
    problem: GemmProblem, target: CpuTarget, winograd: bool, each: int = _TILINGS_FOR_EACH_LANE
) -> list[tuple[float, RegisterTiling]]:
    """Return the best few tilings for each algorithm and lane axis, with their cycles.

    The cycles are those of the FMAs alone, and the list is sorted by them.
    """
    plain = nest_of(problem)
    found = []
    nests = [plain, *map(plain.with_winograd, plain.winograd_tiles if winograd else ())]
    if target.has_bf16_dot and plain.dtype == BF16 and plain.pair_axis:
        nests.append(plain.with_pairs())
    if plain.dtype == I8:
        signs = {plain.dtypes[tensor.kind] for tensor in plain.operands}
        cannot_saturate = target.has_vnni or (target.has_integer_dot and problem.narrow_filter)
        nests = [plain.with_pairs(quads=target.has_sdot or (cannot_saturate and len(signs) == 2))]
        # Winograd's 16-bit pairs have no instruction on Arm, so they cannot beat its quads.
        has_arm_quads = target.has_sdot and nests[0].members == 4
        if winograd and is_exact_in_integers(plain) and not has_arm_quads:
            nests.append(plain.with_winograd(2).with_pairs())
    for nest in nests:
        for lane in lane_axes(nest):
            options = tilings(nest, target, lane)
            distinct = {(*t.tile.items(), *t.unroll.items()): t for t in options}
            found += _fastest(distinct.values(), each)
            if lane == "g" or not distinct or len(next(iter(distinct.values())).tile) == 1:
                widest = widest_tiling(nest, target, lane)
                found.append((_cycles_alone(widest), widest))
    return sorted(found, key=lambda pair: pair[0])


def _fastest(options: Iterable[RegisterTiling], count: int) -> list[tuple[float, RegisterTiling]]:
    found: list[tuple[float, RegisterTiling]] = []
    for tiling in sorted(options, key=lambda each: each.least_cycles * _intricacy(each)):
        if len(found) == count and tiling.least_cycles * _intricacy(tiling) > found[-1][0]:
            break
        found = sorted([*found, (_cycles_alone(tiling), tiling)], key=lambda pair: pair[0])[:count]
    return found


def _cycles_alone(tiling: RegisterTiling) -> float:
    return tiling.cycles({}) * _intricacy(tiling)


def _intricacy(tiling: RegisterTiling) -> float:
    """Return a penalty factor, since each tiled axis adds tail code and constrains the blocks."""
    return 1 + 0.02 * len(tiling.tile) + 0.01 * len(tiling.unroll)


def blockings(
    tiling: RegisterTiling, frozen_filter: bool, to_beat: float | None = None
) -> Iterator[Estimate]:
    """Yield a locally best blocking for each block order and each choice of what to pack.

    With cycles `to_beat`, searches that fall far behind the best so far are left unfinished.
    """
    nest = tiling.nest
    ladders = {axis: block_sizes(tiling, axis) for axis in nest.blocked_axes}
    choices = list(itertools.product((False, True), repeat=2))
    if frozen_filter:
        # A model's activations are not copied: that only pays where it saves transforming again.
        choices = [(False, True), (True, True)] if nest.winograd else [(False, True)]

    @functools.cache
    def model(*block: tuple[str, int]) -> CostModel:
        return CostModel(tiling, dict(block), frozen_filter)

    def rate(packed: tuple[bool, ...], block: dict[str, int]) -> Estimate:
        return model(*block.items()).estimate(packed)

    for order, packed in itertools.product(_visiting_orders(nest), choices):
        whole = {axis: ladders[axis][-1] for axis in order}
        rows = {axis: ladders[axis][0] for axis in nest.windowed.memory_order if axis in "ndh"}
        channels = {axis: ladders[axis][0] for axis in "gk"}
        start = whole | (channels if order[0] in "gk" else rows)
        yield (found := _descend(start, ladders, functools.partial(rate, packed), to_beat))
        to_beat = to_beat and min(to_beat, found.cycles)


def block_sizes(tiling: RegisterTiling, axis: str) -> list[int]:
    """Return the multiples of the tile that cut `axis` into nearly equal blocks, ascending."""
    nest = tiling.nest
    extent = nest.extents[axis]
    unit = tiling.tile.get(axis, 1) * tiling.unroll.get(axis, 1)
    if axis in "ck" and ((nest.winograd and tiling.lane != "g") or axis not in tiling.tile):
        # These are the lanes of a copy or a transform.
        unit = max(unit, tiling.target.lanes) if axis == tiling.lane else tiling.target.lanes
    counts = {*range(1, 9), *(n << shift for n in (5, 6, 7, 8) for shift in range(24))}
    return sorted({min(extent, round_up(ceil_div(extent, count), unit)) for count in counts})


def _visiting_orders(nest: Nest) -> list[list[str]]:
    """Return the orders in which blocks may be visited, each with its outermost axis first.

    With k innermost the windowed operand's block is reused, and otherwise the other operand's.
    """
    positions = [axis for axis in nest.windowed.memory_order if axis in ("n", *nest.phases)]
    if nest.computes_filter:
        return [["g", "k", "c", *positions], [*positions, "g", "c", "k"]]
    return [[*positions, "g", "k", "c"], ["g", "k", *positions, "c"]]


def _descend(
    block: dict[str, int],
    ladders: dict[str, list[int]],
    estimate_for: Callable[[dict[str, int]], Estimate],
    to_beat: float | None = None,
) -> Estimate:
    """Take the best change to one axis, or to two in opposite directions, until none helps."""
    seen: dict[tuple[int, ...], Estimate] = {}

    def rate(candidate: dict[str, int]) -> Estimate:
        key = tuple(candidate.values())
        if key not in seen:
            seen[key] = estimate_for(candidate)
        return seen[key]

    def moved(axis: str, factor: float) -> dict[str, int]:
        return {axis: _nearest(rungs[axis], block[axis], factor)}

    rungs = {axis: tuple(ladder) for axis, ladder in ladders.items()}
    free = [axis for axis in block if len(ladders[axis]) > 1]
    while True:
        factors = (0.125, 0.5, 0.99, 1.01, 2, 8)
        moves = [moved(axis, factor) for axis in free for factor in factors]
        best = min((rate(block | move) for move in [{}, *moves]), key=lambda e: e.cycles)
        hoped = best.cycles * (best.cycles / rate(block).cycles) ** _STEPS_AHEAD
        if to_beat and hoped > _CLOSE * to_beat:
            return best
        if best.cycles > 0.998 * rate(block).cycles:
            trades = [moved(up, 2) | moved(down, 0.5) for up in free for down in free if up != down]
            best = min((rate(block | move) for move in [{}, *trades]), key=lambda e: e.cycles)
        if best.cycles > 0.998 * rate(block).cycles:
            return best
        block = dict(best.model.plan.block)


@functools.lru_cache(maxsize=4096)
def _nearest(ladder: tuple[int, ...], size: int, factor: float) -> int:
    """Return the ladder's size nearest to `size * factor`, among those on that side of `size`."""
    wanted, others = size * factor, [n for n in ladder if (n - size) * (factor - 1) > 0]
    return min(others, key=lambda n: max(n / wanted, wanted / n), default=size)
