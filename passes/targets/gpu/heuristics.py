"""The default schedule of a portable kernel, from the problem's shape and the size of the GPU."""

import math
from collections.abc import Iterator
from dataclasses import replace

from stridewise.core.dtypes import F32
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.kernels.gemm.addressing import VECTOR, vector_width
from stridewise.passes.kernels.gemm.nest import Nest, nest_of, tap_axis
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.gpu.gemm_plan import Gemm, K, gemm_for
from stridewise.passes.targets.gpu.matrix_units import UNITS, unit_for
from stridewise.passes.targets.gpu.schedule import DirectSchedule, GemmSchedule, GpuSchedule
from stridewise.passes.targets.gpu.unstaged import Unstaged

# Each entry is a workgroup's rows and columns, then those of a thread, or with MMAs of a subgroup.
_FMA_BLOCKS = (
    ((128, 128), (8, 8)),
    ((128, 64), (8, 8)),
    ((64, 128), (8, 8)),
    ((128, 32), (8, 4)),
    ((64, 64), (8, 4)),
    ((64, 64), (4, 4)),
    ((128, 16), (4, 4)),
    ((64, 32), (4, 4)),
    ((32, 32), (4, 4)),
    ((128, 8), (4, 4)),
    ((32, 32), (2, 2)),
)
_MATRIX_BLOCKS = (
    ((128, 128), (64, 32)),
    ((128, 64), (64, 32)),
    ((128, 64), (32, 32)),
    ((64, 64), (32, 32)),
    ((128, 32), (32, 32)),
    ((128, 16), (32, 16)),
    ((32, 32), (16, 16)),
    ((32, 32), (8, 8)),
)
# A thread can hold this many accumulators and prefetched words beside its addresses.
_MOST_LIVE_VALUES = 112
# MMAs are at least this many times as fast as FMAs.
_MATRIX_SPEED_UP = 8
# The threads that keep one multiprocessor's arithmetic busy, and that hide its memory's latency.
_COMPUTING_THREADS, _STREAMING_THREADS = 256, 1024
# A longer chain of f32 additions would use up the error bound.
LONGEST_SUM = 2**14
_SHORTEST_SPLIT = 64
_MOST_ACCUMULATORS = 36
# With fewer weights for each tap of a group, an MMA would multiply little but zeros.
_FEWEST_WEIGHTS = 16


def choose_portable_schedule(problem: GemmProblem, target: GpuTarget) -> GpuSchedule:
    """Return the cheapest GEMM schedule, or an unstaged one if there are too few channels."""
    unit = unit_for(nest := nest_of(problem), target)
    groups, inputs, outputs = (nest.extents[axis] for axis in "gck")
    if unit and min(inputs, outputs) > 1 and inputs * outputs >= _FEWEST_WEIGHTS:
        # Small subgroups may have too few registers for any block.
        candidates = [*gemm_schedules(nest, target, unit.name)] or [*gemm_schedules(nest, target)]
    elif outputs > (2 * VECTOR if groups > 1 else VECTOR):
        candidates = [*gemm_schedules(nest, target)]
    else:
        return direct_schedule(nest, target)
    return min(candidates, key=lambda s: gemm_cost(gemm_for(nest, target, s), target))


def gemm_schedules(
    nest: Nest, target: GpuTarget, unit: str | None = None
) -> Iterator[GemmSchedule]:
    """Yield a schedule for each block shape that the target can hold, with its longest K step."""
    for block, tile in _MATRIX_BLOCKS if unit else _FMA_BLOCKS:
        if unit and min(tile) < max(UNITS[unit].sides):
            continue
        block_ks = (32, 16) if unit else (8,) if tile == (8, 8) else (16, 8)
        gemms = (gemm_for(nest, target, GemmSchedule(block, tile, n, unit)) for n in block_ks)
        if gemm := next((gemm for gemm in gemms if gemm_fits(gemm, target)), None):
            threads = math.prod(gemm.grid.values()) * gemm.threads
            wanted = 2 * _COMPUTING_THREADS * target.processors
            yield replace(gemm.schedule, splits=_splits(nest, threads, wanted, gemm.size(K)))


def _accesses(gemm: Gemm) -> float:
    """Return the number of loads from global memory that a thread makes per element of K."""
    operands = zip(gemm.schedule.block, gemm.nest.operands)
    return sum(side / gemm.width(tensor) for side, tensor in operands) / gemm.threads


def gemm_fits(gemm: Gemm, target: GpuTarget) -> bool:
    """Return whether a GEMM stays within the target's shared memory, threads and registers."""
    accumulators = math.prod(gemm.schedule.block) / gemm.threads
    # Each access in flight holds its data and its address.
    live = accumulators + 3 * _accesses(gemm) * gemm.schedule.depth
    if _spills_on_radv(gemm, target) or (gemm.unit and gemm.schedule.depth < gemm.unit.depth):
        return False
    has_memory = gemm.shared_bytes <= target.shared_memory_bytes
    return has_memory and gemm.threads <= target.workgroup_threads and live <= _MOST_LIVE_VALUES


def _spills_on_radv(gemm: Gemm, target: GpuTarget) -> bool:
    """Return whether RADV would spill cooperative matrices on RDNA3, which has 64 lanes.

    The largest tile does, in long K steps, if channels-first data is gathered element by element.
    """
    nest, schedule = gemm.nest, gemm.schedule
    if not (target.backend == "vulkan" and gemm.unit and gemm.unit.lanes == 64):
        return False
    gathers = gemm.dimensions(nest.windowed)[1] != K and gemm.width(nest.windowed) == 1
    is_largest = schedule.tile == (64, 32) and schedule.depth > 16
    return is_largest and gathers and not nest.computes_filter


def _splits(nest: Nest, threads: int, wanted_threads: int, steps: int) -> int:
    """Return the split-K factor that fills the GPU and bounds the rounding error.

    Only weight gradients are split.
    """
    if not nest.computes_filter:
        return 1
    filling = min(wanted_threads // threads, steps // _SHORTEST_SPLIT)
    return max(filling, ceil_div(steps, LONGEST_SUM))


def gemm_cost(gemm: Gemm, target: GpuTarget) -> float:
    """Estimate the issue slots of the busiest multiprocessor, counting padded rows and columns."""
    schedule = gemm.schedule
    accumulators = math.prod(schedule.block) / gemm.threads
    multiplying = max(accumulators, 2 * sum(schedule.tile))
    if gemm.unit:
        multiplying = max(accumulators / _MATRIX_SPEED_UP, 2 * sum(schedule.tile) / gemm.unit.lanes)
    fetching = 20 * _accesses(gemm) + 2 * sum(schedule.block) / gemm.threads
    steps = ceil_div(gemm.size(K), schedule.depth * schedule.splits) * schedule.depth
    thread = steps * (multiplying + fetching) + 12 * accumulators
    workgroups = ceil_div(math.prod(gemm.grid.values()), target.processors)
    whole_subgroups = ceil_div(gemm.threads, target.subgroup_size) * target.subgroup_size
    return thread * max(workgroups * whole_subgroups, _COMPUTING_THREADS)


def direct_schedule(nest: Nest, target: GpuTarget) -> DirectSchedule:
    """Return the default schedule of the unstaged kernel.

    A thread takes a vector of channels, and slides along a spatial axis other than the one that its
    neighbours lie along.
    """
    extents, threads = nest.extents, min(128, target.workgroup_threads)
    tile = {"k": min(extents["k"], VECTOR)}
    if nest.windowed.innermost == "g" and vector_width(nest, nest.windowed, ["g"]) > 1:
        tile = {"g": VECTOR}
    spatial = [axis for axis in nest.windowed.memory_order if axis in nest.phases]
    sliding = next((axis for axis in reversed(spatial) if axis != nest.windowed.innermost), None)
    slide = {sliding: _slide(nest, sliding, "g" in tile)} if sliding else {}
    taps: dict[str, int] = {}
    for axis in sorted(nest.phases, key=lambda axis: axis != sliding):
        accumulators = math.prod((*tile.values(), *taps.values(), extents[tap_axis(axis)]))
        if accumulators <= _MOST_ACCUMULATORS:
            taps[tap_axis(axis)] = extents[tap_axis(axis)]
    if not nest.computes_filter:
        if nest.windowed.innermost == "c" and extents["c"] % VECTOR == 0:
            taps = {"c": VECTOR} | dict(list(taps.items())[:1])
        return DirectSchedule(threads, tile | slide, taps)
    schedule = DirectSchedule(threads, tile | taps, slide, sharers=threads)
    while Unstaged(nest, schedule).shared_bytes > target.shared_memory_bytes:
        threads //= 2
        schedule = replace(schedule, threads=threads, sharers=threads)
    unstaged = Unstaged(nest, schedule)
    tiles = math.prod(unstaged.tiles.values())
    steps = math.prod(ceil_div(extents[axis], slide.get(axis, 1)) for axis in unstaged.reduction)
    # Channels-last tiles are neighbours in memory, so a subgroup's worth go side by side.
    abreast = 1 if nest.windowed.innermost in unstaged.reduction else min(32, _floor_pow2(tiles))
    sharers = max(1, min(threads // abreast, _floor_pow2(steps)))
    if "g" in tile and nest.dtype != F32 and tiles > abreast:
        # Spread the tiles evenly, so that the last workgroup has few idle threads.
        even = ceil_div(tiles, ceil_div(tiles, abreast))
        more = replace(schedule, sharers=2 * sharers, threads=2 * sharers * even)
        fits = Unstaged(nest, more).shared_bytes <= target.shared_memory_bytes
        sharers *= 1 + (fits and sharers < steps and more.threads <= 3 * threads // 2)
        schedule = replace(schedule, threads=sharers * even)
    wanted = _STREAMING_THREADS * target.processors
    splits = _splits(nest, tiles * sharers, wanted, 8 * ceil_div(steps, sharers))
    return replace(schedule, sharers=sharers, splits=splits)


def _slide(nest: Nest, axis: str, in_vectors: bool) -> int:
    """Return how many positions along `axis` share their loads.

    f16 and bf16 take more, because each element that is loaded must also be widened.
    """
    extent, wide = nest.extents[axis], nest.extents[tap_axis(axis)] > 3 or nest.computes_filter
    lengths = (8, 7) if in_vectors and wide and nest.dtype != F32 else (4,)
    return min(extent, min(lengths, key=lambda length: -extent % length))


def _floor_pow2(most: int) -> int:
    """Return the largest power of two that is at most `most`."""
    return 1 << (most.bit_length() - 1)
