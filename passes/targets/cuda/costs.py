"""Estimates a schedule's time from its waves, its occupancy and its traffic, in cycles."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.targets.cuda.implicit_gemm import LINE_BYTES
from stridewise.passes.targets.cuda.mma import WARPGROUP_ROWS
from stridewise.passes.targets.cuda.tiling import Tiling
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS

# Half-precision multiply-adds in a cycle of one multiprocessor, by the data sheets.
_WGMMA_RATE = 2048
_MMA_RATES = {"sm_80": 1024, "sm_87": 1024, "sm_90": 1280, "sm_100": 1024, "sm_103": 1024}
_USUAL_MMA_RATE = 256
_STEP_DEPTH = 64


@dataclass(frozen=True)
class GpuRates:
    """Fitted by `benchmarks/cuda_schedules.py`. Bytes are for one multiprocessor in one cycle."""

    launch: float = 1508
    shared_bytes: float = 131.3
    l2_bytes: float = 98.3
    memory_bytes: float = 20.6
    stored_bytes: float = 26.7
    # From the start of a workgroup to its first product, and from a copy's start to its arrival.
    startup: float = 662
    latency: float = 1198
    # What a step waits at its barrier, with products in flight and without.
    overlapped_stall: float = 19
    stall: float = 78.5
    # A warp's time for the address and the issue of one copy, plain or gathered.
    copy: float = 12.3
    gathered_copy: float = 41
    # Of a thread's sum on its way out.
    store: float = 3.72
    # The launch that adds the splits, and the bytes of partial sums that it reads.
    adding: float = 2779
    partial_bytes: float = 23.4
    # How sharply the slowest of two things that overlap decides their time.
    step_sharpness: float = 3.82
    block_sharpness: float = 3.03
    memory_sharpness: float = 1.84


@dataclass(frozen=True)
class Work:
    """What a schedule asks of the card. From `products` to `gathered`, in a step of a workgroup."""

    processors: int
    workgroups: int
    resident: int
    steps: float
    longest: int
    ahead: int
    overlap: bool
    products: float
    shared_reads: float
    loaded: float
    copies: float
    gathered: float
    sums: float
    stored: float
    memory: float
    partials: float
    packed: float


def work_of(tiling: Tiling, target: GpuTarget) -> Work:
    product, schedule = tiling.product, tiling.schedule
    (rows, columns), size = schedule.block, product.element_bytes
    steps = [tiling.steps(depth) for depth in product.depths]
    if schedule.unit == "wgmma":
        rate, lines_read = _WGMMA_RATE, rows + rows // WARPGROUP_ROWS * columns
    else:
        rate = _MMA_RATES.get(target.arch, _USUAL_MMA_RATE)
        lines_read = rows * schedule.warps[1] + columns * schedule.warps[0]
    share = {ROWS: 1 / product.mean_halo_taps, COLUMNS: 1}
    lines = {side: min(n, product.sides[side].size) for side, n in tiling.block.items()}
    lines[ROWS] += product.halo_rows
    copies = {side: tiling.copies(side) * share[side] for side in share}
    gathered = copies[ROWS] * product.is_gathered
    split = schedule.splits > 1
    stored = math.prod(min(n, product.sides[side].size) for side, n in tiling.block.items())
    stored *= 4 if split else size
    return Work(
        processors=target.processors,
        workgroups=tiling.workgroups,
        # One that was timed has run, whatever the estimate of its registers says.
        resident=max(tiling.resident(target), 1),
        steps=sum(steps) / len(steps),
        longest=max(steps),
        ahead=tiling.ahead(max(*steps, 1)),
        overlap=schedule.overlap,
        products=rows * columns * _STEP_DEPTH / rate,
        shared_reads=lines_read * LINE_BYTES,
        loaded=sum(lines[side] * share[side] for side in share) * LINE_BYTES,
        copies=sum(copies.values()) - gathered,
        gathered=gathered,
        sums=rows * columns / tiling.threads,
        stored=stored,
        memory=product.memory_bytes,
        partials=stored * tiling.workgroups * split,
        packed=product.packed_bytes,
    )


def cycles(work: Work, rates: GpuRates) -> float:
    """Workgroups on one multiprocessor take turns at its units, and hide each other's waits."""
    shared = (work.shared_reads + work.loaded) / rates.shared_bytes
    step = _slowest(rates.step_sharpness, work.products, shared, work.loaded / rates.l2_bytes)
    issue = work.copies * rates.copy + work.gathered * rates.gathered_copy
    stall = rates.overlapped_stall if work.overlap else rates.stall
    arrival = rates.latency / work.ahead
    lone_step = _slowest(rates.step_sharpness, step + stall, issue + stall, arrival)
    storing = work.stored / rates.stored_bytes
    ends = rates.startup + work.sums * rates.store + storing

    def wave(count: int) -> float:
        alone, busy = ends + work.steps * lone_step, count * (work.steps * step + storing)
        return _slowest(rates.block_sharpness, alone, busy) if count > 1 else count * alone

    whole, rest = divmod(ceil_div(work.workgroups, work.processors), work.resident)
    computing = max(whole * wave(work.resident) + wave(rest), ends + work.longest * lone_step)
    bandwidth = rates.memory_bytes * work.processors
    total = rates.launch + _slowest(rates.memory_sharpness, computing, work.memory / bandwidth)
    if work.partials:
        total += rates.adding + work.partials / rates.partial_bytes / work.processors
    return total + work.packed / bandwidth + rates.launch * bool(work.packed)


def _slowest(sharpness: float, *times: float) -> float:
    """A maximum that the others still add a little to."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def cost(tiling: Tiling, target: GpuTarget) -> float:
    return cycles(work_of(tiling, target), GpuRates())
