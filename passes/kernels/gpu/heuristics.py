"""Chooses a GPU schedule from a problem's shape and the size of the card."""

import math
from collections.abc import Iterator
from dataclasses import replace

from stridewise.passes.kernels.gpu.addressing import VECTOR, vector_width
from stridewise.passes.kernels.gpu.direct import Direct
from stridewise.passes.kernels.gpu.gemm import Gemm
from stridewise.passes.kernels.gpu.matrix import MatrixConv, matrix_splits
from stridewise.passes.kernels.gpu.schedule import (
    DirectSchedule,
    GemmSchedule,
    GpuSchedule,
    MatrixSchedule,
)
from stridewise.passes.kernels.index import ceil_div
from stridewise.passes.kernels.nest import Nest, nest_of, tap_axis
from stridewise.passes.kernels.problem import ConvProblem
from stridewise.passes.targets import GpuTarget

# Rows, columns, and each thread's share of them.
_BLOCKS = (
    (128, 128, 8, 8),
    (128, 64, 8, 8),
    (64, 128, 8, 8),
    (128, 32, 8, 4),
    (64, 64, 8, 4),
    (64, 64, 4, 4),
    (128, 16, 4, 4),
    (64, 32, 4, 4),
    (32, 32, 4, 4),
    (128, 8, 4, 4),
    (32, 32, 2, 2),
)
# The threads that keep one multiprocessor's arithmetic busy, and that hide its memory's latency.
_COMPUTING_THREADS, _STREAMING_THREADS = 256, 1024
# A longer chain of f32 additions would use up the error bound.
_LONGEST_SUM = 2**14
_SHORTEST_SPLIT = 64
_MOST_SUMS = 36
_MATRIX_SIDE = 16


def choose_gpu_schedule(problem: ConvProblem, target: GpuTarget) -> GpuSchedule:
    return matrix_schedule(problem, target) or choose_portable_schedule(problem, target)


def matrix_schedule(problem: ConvProblem, target: GpuTarget) -> MatrixSchedule | None:
    """None where the matrix units would mostly multiply padding, or IREE cannot use them."""
    conv = MatrixConv(problem, matrix_splits(problem, target.processors))
    channels = (problem.image_channels, problem.feature_channels)
    positions = problem.batch * math.prod(window.features for window in problem.windows)
    roomy = min(channels) > 1 and min(max(channels), positions) >= _MATRIX_SIDE
    if problem.dtype in target.matrix_types and roomy and conv.is_expressible():
        return MatrixSchedule(conv.splits)
    return None


def choose_portable_schedule(
    problem: ConvProblem, target: GpuTarget
) -> GemmSchedule | DirectSchedule:
    nest = nest_of(problem)
    narrow = nest.extents["k"] <= VECTOR or (nest.extents["g"] > 1 and nest.extents["k"] <= 8)
    if narrow:
        return direct_schedule(nest, target)
    return min(gemm_schedules(nest, target), key=lambda s: _gemm_cost(Gemm(nest, s), target))


def gemm_schedules(nest: Nest, target: GpuTarget) -> Iterator[GemmSchedule]:
    for block in _BLOCKS:
        # With 64 sums, a deeper prefetch would not stay in registers.
        schedule = GemmSchedule(*block, depth=8 if block[2] * block[3] > 32 else 16)
        gemm = Gemm(nest, schedule)
        if gemm.shared_bytes > target.shared_memory_bytes:
            schedule = replace(schedule, depth=8)
            gemm = Gemm(nest, schedule)
        fits = gemm.shared_bytes <= target.shared_memory_bytes
        if fits and schedule.threads <= target.workgroup_threads:
            threads = math.prod(gemm.grid.values()) * schedule.threads
            wanted = 2 * _COMPUTING_THREADS * target.processors
            yield replace(schedule, splits=_splits(nest, threads, wanted, gemm.size("depth")))


def _splits(nest: Nest, threads: int, wanted_threads: int, steps: int) -> int:
    if not nest.computes_filter:
        return 1
    filling = min(wanted_threads // threads, steps // _SHORTEST_SPLIT)
    return max(filling, ceil_div(steps, _LONGEST_SUM))


def _gemm_cost(gemm: Gemm, target: GpuTarget) -> float:
    """Issue slots on the busiest multiprocessor, counting padded rows and columns."""
    schedule = gemm.schedule
    products = schedule.thread_rows * schedule.thread_columns
    shared_reads = 2 * (schedule.thread_rows + schedule.thread_columns)
    sides = zip((schedule.rows, schedule.columns), gemm.nest.operands)
    fetching = sum(n * (4 + 20 / gemm.width(tensor)) for n, tensor in sides) / schedule.threads
    steps = ceil_div(gemm.size("depth"), schedule.depth * schedule.splits) * schedule.depth
    thread = steps * (max(products, shared_reads) + fetching) + 12 * products
    workgroups = ceil_div(math.prod(gemm.grid.values()), target.processors)
    whole_subgroups = ceil_div(schedule.threads, target.subgroup_size) * target.subgroup_size
    return thread * max(workgroups * whole_subgroups, _COMPUTING_THREADS)


def direct_schedule(nest: Nest, target: GpuTarget) -> DirectSchedule:
    """A thread takes a vector of channels, and slides along an axis that its neighbours do not."""
    extents, threads = nest.extents, min(128, target.workgroup_threads)
    tile = {"k": min(extents["k"], VECTOR)}
    if nest.windowed.innermost == "g" and vector_width(nest, nest.windowed, ["g"]) > 1:
        tile = {"g": VECTOR}
    spatial = [axis for axis in nest.windowed.memory_order if axis in nest.phases]
    sliding = next((axis for axis in reversed(spatial) if axis != nest.windowed.innermost), None)
    slide = {sliding: min(extents[sliding], 4)} if sliding else {}
    taps: dict[str, int] = {}
    for axis in sorted(nest.phases, key=lambda axis: axis != sliding):
        if math.prod((*tile.values(), *taps.values(), extents[tap_axis(axis)])) <= _MOST_SUMS:
            taps[tap_axis(axis)] = extents[tap_axis(axis)]
    if not nest.computes_filter:
        if nest.windowed.innermost == "c" and extents["c"] % VECTOR == 0:
            taps = {"c": VECTOR} | dict(list(taps.items())[:1])
        return DirectSchedule(threads, tile | slide, taps)
    schedule = DirectSchedule(threads, tile | taps, slide, sharers=threads)
    while Direct(nest, schedule).shared_bytes > target.shared_memory_bytes:
        threads //= 2
        schedule = replace(schedule, threads=threads, sharers=threads)
    direct = Direct(nest, schedule)
    tiles = math.prod(direct.tiles.values())
    steps = math.prod(ceil_div(extents[axis], slide.get(axis, 1)) for axis in direct.reduction)
    # Channels-last tiles are neighbours in memory, so a subgroup's worth go side by side.
    abreast = 1 if nest.windowed.innermost in direct.reduction else min(32, _power_of_two(tiles))
    sharers = max(1, min(threads // abreast, _power_of_two(steps)))
    wanted = _STREAMING_THREADS * target.processors
    splits = _splits(nest, tiles * sharers, wanted, 8 * ceil_div(steps, sharers))
    return replace(schedule, sharers=sharers, splits=splits)


def _power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)
