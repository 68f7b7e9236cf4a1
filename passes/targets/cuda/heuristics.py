"""The tensor-core schedules that a problem can have, ranked by their estimated time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from stridewise.core.artifact import Options
from stridewise.core.dtypes import F32, FP8_TYPES, I8
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.kernels.gemm.launches import allows_tf32
from stridewise.passes.kernels.gemm.nest import nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.cuda.costs import cost
from stridewise.passes.targets.cuda.implicit_gemm import ImplicitGemm
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule, Unit
from stridewise.passes.targets.cuda.targets import HOPPER_PTX, has_fp8_units
from stridewise.passes.targets.cuda.tiling import Tiling, epilogue_cost, gemm_on_unit
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS

# For wgmma, each entry is the rows of a block and its warps.
_HEIGHTS = ((64, 4), (128, 4), (128, 8), (192, 12), (256, 8), (256, 16))
_WIDEST, _NARROWEST = 256, 64
# For mma.sync, each entry is a block and its warps along M and N.
_BLOCKS = (
    ((256, 128), (4, 2)),
    ((128, 256), (2, 4)),
    ((128, 192), (2, 4)),
    ((256, 64), (4, 1)),
    ((128, 128), (2, 2)),
    ((128, 128), (2, 4)),
    ((128, 96), (2, 2)),
    ((128, 64), (2, 2)),
    ((64, 128), (2, 2)),
    ((128, 48), (4, 1)),
    ((64, 64), (2, 2)),
    ((128, 32), (4, 1)),
    ((32, 128), (1, 4)),
    ((128, 16), (4, 1)),
    ((16, 128), (1, 4)),
    ((32, 32), (2, 2)),
)
_MOST_STAGES = 6
# Below these, most of each instruction would multiply zeros.
_FEWEST_WEIGHTS, _FEWEST_IN_A_GROUP = 16, 16
# Tensor cores truncate as they add, so a longer chain would use up the error bound.
_LONGEST_SUM = 2**16
_MOST_PARTIAL_SUMS = 2**26
_FEWEST_STEPS_IN_A_SPLIT = 2
# So many of the best schedules also get a persistent grid. One workgroup adds up a shared block, so
# that may have only a few sharers.
_MADE_PERSISTENT, _SHARERS_OF_A_BLOCK = 16, 4


def suits_tensor_cores(problem: GemmProblem, target: GpuTarget, options: Options) -> bool:
    """Return whether a problem has a dtype for tensor cores, and enough channels to use them."""
    dtypes = [*target.matrix_types, *[I8] * bool(target.matrix_types)]
    dtypes += FP8_TYPES if has_fp8_units(target) else ()
    if not (problem.dtype in dtypes or allows_tf32(problem, target, options)):
        return False
    groups, *channels = (nest_of(problem).extents[axis] for axis in "gck")
    if groups > 1:
        return min(channels) >= _FEWEST_IN_A_GROUP
    return math.prod(channels) >= _FEWEST_WEIGHTS


@functools.lru_cache(maxsize=256)
def ranked_schedules(problem: GemmProblem, target: GpuTarget) -> list[TensorCoreSchedule]:
    """Return the candidate schedules of a problem, fastest first by the cost model."""
    costs = {tiling: cost(tiling, target) for tiling in _tilings(problem, target)}
    for plain in sorted(costs, key=costs.__getitem__)[:_MADE_PERSISTENT]:
        costs |= {tiling: cost(tiling, target) for tiling in _persistent(plain, target)}
    return list(dict.fromkeys(each.schedule for each in sorted(costs, key=costs.__getitem__)))


def is_valid(problem: GemmProblem, target: GpuTarget, schedule: TensorCoreSchedule) -> bool:
    """Return whether a schedule can run. It must differ from a ranked one only in its numbers."""
    gemm = gemm_on_unit(nest_of(problem), schedule.unit)
    if not 0 <= schedule.halo <= gemm.most_halo or schedule.splits < _fewest_splits(gemm):
        return False
    columns = schedule.block[1]
    grain = _grain(gemm) if schedule.unit == "wgmma" else 16 * schedule.warps[1]
    if not 0 < columns <= _WIDEST or columns % grain or schedule.stages < 2 + schedule.overlap:
        return False
    tiling = Tiling(gemm.with_halo(schedule.halo), schedule, epilogue_cost(problem))
    few = schedule.splits <= max(_most_splits(tiling), _fewest_splits(gemm))
    overlaps = _can_overlap(tiling) or not schedule.overlap
    return few and overlaps and tiling.is_sound and tiling.resident(target) > 0


def _can_overlap(tiling: Tiling) -> bool:
    """Return whether a step's MMAs may still be running when the next step begins.

    That takes wgmma, and not in TF32, which passes through registers that the next step would
    overwrite.
    """
    return tiling.schedule.unit == "wgmma" and tiling.gemm.element_bytes < 4


def _fewest_splits(gemm: ImplicitGemm) -> int:
    """Return the smallest split-K factor that keeps the rounding error within its bound."""
    return max(ceil_div(max(gemm.k_sizes), _LONGEST_SUM), 1)


def _most_splits(tiling: Tiling) -> int:
    """Return the largest split-K factor that leaves splits long enough and partial sums few."""
    gemm = tiling.gemm
    steps = ceil_div(max(gemm.k_sizes), gemm.line)
    return min(steps // _FEWEST_STEPS_IN_A_SPLIT, _MOST_PARTIAL_SUMS // gemm.nest.result.size)


def _tilings(problem: GemmProblem, target: GpuTarget) -> Iterator[Tiling]:
    """Yield the candidates over all instructions, halos, blocks, splits and stage counts."""
    # wgmma would add fp8's products in too few bits. See `WarpMma`.
    takes_wgmma = target.ptx == HOPPER_PTX and problem.dtype not in FP8_TYPES
    units: list[Unit] = ["wgmma"] if takes_wgmma else []
    if not units or problem.dtype == F32:
        # mma.sync takes TF32 in either order, and so may save packing.
        units.append("mma.sync")
    for unit in units:
        plain = gemm_on_unit(nest_of(problem), unit)
        for halo in range(plain.most_halo + 1):
            gemm = plain.with_halo(halo)
            for shape in _shapes(gemm, unit):
                tiling = Tiling(gemm, replace(shape, halo=halo), epilogue_cost(problem))
                for split in _splits(tiling, target):
                    yield from _stage_counts(split, target)


def _shapes(gemm: ImplicitGemm, unit: Unit) -> Iterator[TensorCoreSchedule]:
    """Yield a two-stage schedule for each block shape and arrangement of warps."""
    if unit == "mma.sync":
        swap = gemm.result_order[1] == ROWS
        yield from (TensorCoreSchedule(unit, *shape, 2, swap=swap) for shape in _BLOCKS)
        return
    for swap in (False, True) if gemm.element_bytes < 4 else (False,):
        rows, columns = (gemm.sides[side].size for side in (ROWS, COLUMNS)[:: -1 if swap else 1])
        heights = [(n, warps) for n, warps in _HEIGHTS if n < rows + _HEIGHTS[0][0]]
        for (height, warps), width in itertools.product(heights, _widths(columns, _grain(gemm))):
            yield TensorCoreSchedule(unit, (height, width), (warps, 1), 2, swap=swap)


def _grain(gemm: ImplicitGemm) -> int:
    """Return the number that wgmma's columns are a multiple of."""
    return 16 if gemm.element_bytes == 1 else 8


def _widths(size: int, grain: int) -> list[int]:
    """Return the block widths for wgmma that divide `size` columns nearly evenly.

    wgmma takes any multiple of `grain`, so the blocks can be made to fill their last wave. Where
    there are several blocks, multiples of 16 keep them aligned to sectors.
    """
    counts = {ceil_div(size, width) for width in range(_NARROWEST, _WIDEST + 1, 16)}
    return sorted(
        {round_up(ceil_div(size, count), grain if count == 1 else 16) for count in counts}
    )


def _splits(tiling: Tiling, target: GpuTarget) -> Iterator[Tiling]:
    """Yield the fewest splits that accuracy allows, and those that fill the GPU once or twice."""
    schedule, steps = tiling.schedule, tiling.steps(max(tiling.gemm.k_sizes))
    fewest, most = _fewest_splits(tiling.gemm), _most_splits(tiling)
    filling = (min(turns * target.processors // tiling.workgroups, most) for turns in (1, 2))
    counts = {ceil_div(steps, ceil_div(steps, count)) for count in filling if count > fewest}
    for count in sorted({fewest, *counts}):
        yield tiling if count == 1 else replace(tiling, schedule=replace(schedule, splits=count))


def _persistent(plain: Tiling, target: GpuTarget) -> Iterator[Tiling]:
    """Yield a tiling's forms on a persistent grid, with stream-K and without."""
    if _fewest_splits(plain.gemm) > 1:
        return
    trial = replace(plain, schedule=replace(plain.schedule, splits=1, persistent=plain.blocks))
    steps = trial.steps(plain.gemm.k_sizes[0])
    for tiling in _stage_counts(trial, target):
        grid = target.processors * tiling.resident(target)
        shared = tiling.blocks % grid
        sharers = min(grid, shared * min(_SHARERS_OF_A_BLOCK, steps // _FEWEST_STEPS_IN_A_SPLIT))
        for count in {0, sharers * (sharers > shared)}:
            chosen = replace(
                tiling, schedule=replace(tiling.schedule, persistent=grid, sharers=count)
            )
            if chosen.is_sound and (count or tiling.blocks > grid):
                yield chosen


def _stage_counts(tiling: Tiling, target: GpuTarget) -> Iterator[Tiling]:
    """Yield the tiling with the most stages for each number of resident workgroups."""
    schedule, gemm, fewer = tiling.schedule, tiling.gemm, 0
    enough = ceil_div(tiling.workgroups, target.processors)
    deepest = min(_MOST_STAGES, max(tiling.steps(max(gemm.k_sizes)), 2))
    for stages in range(deepest, 1, -1):
        chosen = replace(schedule, stages=stages, overlap=_can_overlap(tiling) and stages > 3)
        candidate = replace(tiling, schedule=chosen)
        if fewer < (resident := candidate.resident(target)) and candidate.is_sound:
            yield candidate
            fewer = resident
        if fewer >= min(enough, candidate.resident_by_registers):
            return
