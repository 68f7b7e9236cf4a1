"""The cost model of tensor-core GEMMs, which estimates a schedule's time in cycles.

A K step takes the longest of its MMAs, its shared-memory traffic and its loads from L2. A workgroup
that is alone on a multiprocessor also waits for barriers and memory, while several hide each
other's waits. Workgroups run in waves. Device memory, packing and split-K come on top.

The model holds no table of shapes. A block unlike those that were timed counts as a little slower,
and so does a persistent grid.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.targets.cuda.implicit_gemm import LINE_BYTES
from stridewise.passes.targets.cuda.mma import WARPGROUP_ROWS
from stridewise.passes.targets.cuda.tiling import Tiling
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS

# The f16 multiply-adds in one cycle of one multiprocessor, according to the data sheets.
_WGMMA_RATE = 2048
_MMA_RATES = {"sm_80": 1024, "sm_87": 1024, "sm_90": 1280, "sm_100": 1024, "sm_103": 1024}
_USUAL_MMA_RATE = 256
_STEP_K, _LANES = 64, 128
# The blocks and the warps of the wgmma kernels that were timed. The model is less sure of others,
# so each doubling away from these counts as this much slower. So does a persistent grid.
_TIMED = (
    (64, 64, 4),
    (64, 128, 4),
    (64, 192, 4),
    (64, 256, 4),
    (128, 32, 4),
    (128, 64, 4),
    (128, 64, 8),
    (128, 128, 4),
    (128, 128, 8),
    (128, 192, 8),
    (128, 256, 8),
    (256, 64, 8),
    (256, 128, 8),
)
_PER_DOUBLING, _IF_PERSISTENT = 1.04, 1.1


@dataclass(frozen=True)
class GpuRates:
    """The model's constants, as fitted by `benchmarks/cuda_schedules.py`.

    Times are in cycles. A field that ends in `bytes` is a rate per multiprocessor and cycle.
    """

    launch: float = 1508
    shared_bytes: float = 131.3
    l2_bytes: float = 98.3
    memory_bytes: float = 20.6
    stored_bytes: float = 26.7
    # The time from a workgroup's start to its first MMA, and from a copy's start to its arrival.
    startup: float = 662
    latency: float = 1198
    # A step's wait at its barrier, with MMAs in flight and without.
    overlapped_stall: float = 19
    stall: float = 78.5
    # A warp's time for the address and the issue of one copy, plain or gathered.
    copy: float = 12.3
    gathered_copy: float = 41
    # The time to store one of a thread's accumulators.
    store: float = 3.72
    # The launch of the split-K reduction, and the rate at which it reads partial sums.
    split_k_launch: float = 2779
    partial_bytes: float = 23.4
    # How sharply the slowest of two things that overlap decides their time.
    step_sharpness: float = 3.82
    block_sharpness: float = 3.03
    memory_sharpness: float = 1.84


@dataclass(frozen=True)
class Work:
    """The work that a schedule gives the GPU, in terms that do not depend on the fitted rates."""

    processors: int
    workgroups: int
    # The workgroups that share a multiprocessor.
    resident: int
    # A workgroup's K steps, on average and in the longest phase, and those it prefetches.
    steps: float
    longest: int
    ahead: int
    overlap: bool
    # In one K step of a workgroup: the cycles of MMAs, the bytes read from shared memory and from
    # L2, and the plain and the gathered copies of each thread.
    mma_cycles: float
    shared_reads: float
    loaded: float
    copies: float
    gathered: float
    # The accumulators of a thread, and the bytes that a workgroup stores.
    accumulators: float
    stored: float
    # The bytes of the whole GEMM: its tensors, split-K's partial sums, and the traffic of packing.
    memory: float
    partials: float
    packed: float
    # The cycles in which a workgroup's epilogue takes all of a multiprocessor's issue slots.
    epilogue: float = 0
    # On a persistent grid, `workgroups` counts the blocks that are not shared. Under stream-K each
    # sharer has so many more steps, and a shared block so many slots.
    is_persistent: bool = False
    sharers: int = 0
    shared_steps: float = 0
    slots: float = 0


def work_of(tiling: Tiling, target: GpuTarget) -> Work:
    """Count the work of a tiling on a target."""
    gemm, schedule = tiling.gemm, tiling.schedule
    (rows, columns), size = schedule.block, gemm.element_bytes
    steps = [tiling.steps(k_size) for k_size in gemm.k_sizes]
    if schedule.unit == "wgmma":
        rate, lines_read = _WGMMA_RATE, rows + rows // WARPGROUP_ROWS * columns
    else:
        rate = _MMA_RATES.get(target.arch, _USUAL_MMA_RATE)
        lines_read = rows * schedule.warps[1] + columns * schedule.warps[0]
    share = {ROWS: 1 / gemm.mean_halo_taps, COLUMNS: 1}
    lines = {side: min(n, gemm.sides[side].size) for side, n in tiling.block.items()}
    split = schedule.splits > 1
    stored = math.prod(lines.values()) * (4 if split else size)
    lines[ROWS] += gemm.halo_rows
    copies = {side: tiling.copies(side) * share[side] for side in share}
    gathered = copies[ROWS] * gemm.is_gathered
    return Work(
        processors=target.processors,
        workgroups=tiling.blocks - tiling.shared_blocks,
        # A schedule that was timed has run, whatever the estimate of its registers says.
        resident=max(tiling.resident(target), 1),
        steps=sum(steps) / len(steps),
        longest=max(steps),
        ahead=tiling.ahead(max(*steps, 1)),
        overlap=schedule.overlap,
        mma_cycles=rows * columns * _STEP_K / rate,
        shared_reads=lines_read * LINE_BYTES,
        loaded=sum(lines[side] * share[side] for side in share) * LINE_BYTES,
        copies=sum(copies.values()) - gathered,
        gathered=gathered,
        accumulators=rows * columns / tiling.threads,
        stored=stored,
        memory=gemm.memory_bytes,
        partials=stored * tiling.blocks * split,
        packed=gemm.packed_bytes,
        epilogue=rows * columns * tiling.epilogue / _LANES * (not split),
        is_persistent=bool(schedule.persistent),
        sharers=schedule.sharers,
        shared_steps=tiling.shared_blocks * steps[0] / max(schedule.sharers, 1),
        slots=schedule.sharers / tiling.shared_blocks + 1 if schedule.sharers else 0,
    )


def cycles(work: Work, rates: GpuRates) -> float:
    """Return the estimated cycles of some work, including any packing and split-K launches.

    Workgroups on one multiprocessor take turns at its units, and hide each other's waits.
    """
    shared = (work.shared_reads + work.loaded) / rates.shared_bytes
    step = _smooth_max(rates.step_sharpness, work.mma_cycles, shared, work.loaded / rates.l2_bytes)
    issue = work.copies * rates.copy + work.gathered * rates.gathered_copy
    stall = rates.overlapped_stall if work.overlap else rates.stall
    arrival = rates.latency / work.ahead
    lone_step = _smooth_max(rates.step_sharpness, step + stall, issue + stall, arrival)
    storing = work.stored / rates.stored_bytes
    ends = work.accumulators * rates.store + storing + work.epilogue
    # A persistent workgroup hides each start but its first under an epilogue.
    each, once = (0, rates.startup) if work.is_persistent else (rates.startup, 0)

    def wave(count: int, steps: float = work.steps) -> float:
        alone = each + ends + steps * lone_step
        busy = count * max(steps * step + storing, work.epilogue)
        return _smooth_max(rates.block_sharpness, alone, busy) if count > 1 else count * alone

    whole, rest = divmod(ceil_div(work.workgroups, work.processors), work.resident)
    computing = once + whole * wave(work.resident) + wave(rest)
    computing += wave(ceil_div(work.sharers, work.processors), work.shared_steps)
    if work.workgroups:
        computing = max(computing, rates.startup + ends + work.longest * lone_step)
    bandwidth = rates.memory_bytes * work.processors
    total = rates.launch + _smooth_max(rates.memory_sharpness, computing, work.memory / bandwidth)
    if work.partials:
        total += rates.split_k_launch + work.partials / rates.partial_bytes / work.processors
    if work.sharers:
        # A slot's f32 sums are written, and read again, by one multiprocessor each time.
        total += rates.split_k_launch + ends + work.slots * 2 * work.stored / rates.stored_bytes
    return total + work.packed / bandwidth + rates.launch * bool(work.packed)


def _smooth_max(sharpness: float, *times: float) -> float:
    """Return the p-norm of overlapping times: a maximum that the others still add a little to."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def cost(tiling: Tiling, target: GpuTarget) -> float:
    """Return a tiling's estimated cycles under the fitted rates, with a margin for the untimed."""
    schedule, doubt = tiling.schedule, _IF_PERSISTENT if tiling.schedule.persistent else 1
    if schedule.unit == "wgmma":
        own = *schedule.block, schedule.warps[0]
        away = min(sum(abs(math.log2(a / b)) for a, b in zip(own, timed)) for timed in _TIMED)
        doubt *= _PER_DOUBLING**away
    return cycles(work_of(tiling, target), GpuRates()) * doubt
