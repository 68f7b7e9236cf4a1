"""The CPU cost model: estimates the cycles of a register tiling under a choice of block sizes.

The estimate is the time of the FMAs, plus that of moving each tensor under its placement, scaled up
for L2 overflow, excess scratch and load imbalance. The model also settles the rest of the schedule:
placements, loop order, split-K, workgroups and prefetching.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from stridewise.core.targets import MANY_CORES
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.kernels.gemm.nest import Tensor, tap_axis
from stridewise.passes.targets.cpu.memo import remembered
from stridewise.passes.targets.cpu.plan import Plan
from stridewise.passes.targets.cpu.prefetching import LINE_BYTES
from stridewise.passes.targets.cpu.rates import rates_of
from stridewise.passes.targets.cpu.schedule import IN_PLACE, CpuSchedule, Placement
from stridewise.passes.targets.cpu.tiles import RegisterTiling, loop_extents

_L1_BYTES = 24 * 1024
# The part of the last cache level that a thread can count on.
LAST_LEVEL_BYTES = 6 * 2**20
# Cycles that are worth a second thread, and the most that staging again may add to the multiplies.
_WORTH_THREADS, _RESTAGING = 12_000, 0.015
# A kernel with this many cycles for each of many cores gives up this share of speed to fill them.
_WORTH_A_CORE, _FOR_MANY_CORES = 40_000, 0.06
# Memory beyond the operands, as a multiple of them, for problems that are large enough to care.
_SCRATCH_LIMIT, _SMALL_SCRATCH_BYTES = 3.5, 2**18


class Estimate(NamedTuple):
    """The estimated cycles of one candidate, with the placements and loop order that give them."""

    cycles: float
    model: CostModel
    costs: Sequence[_Cost]
    lanes_outer: bool

    @property
    def schedule(self) -> CpuSchedule:
        """The candidate as a schedule. It is built on demand, as few of the thousands need one."""
        return self.model.schedule(self.costs, self.lanes_outer)

    @property
    def packed_bytes(self) -> int:
        """The bytes of arena that the packed operands take."""
        return sum(cost.arena_bytes for cost in self.costs)


class _Cost(NamedTuple):
    """The cycles and the memory that one placement of a tensor costs."""

    placement: Placement
    cycles: float
    cache_bytes: int
    arena_bytes: int = 0


class CostModel:
    """The cost model of one register tiling under one choice of block sizes."""

    def __init__(
        self, tiling: RegisterTiling, block: Mapping[str, int], frozen_filter: bool
    ) -> None:
        self.tiling, self.nest, self.target = tiling, tiling.nest, tiling.target
        self.plan = Plan(self.nest, tiling.lane, self.target.lanes, tiling.tile[tiling.lane], block)
        self.rates = rates_of(self.target)
        self._tensors = (*self.nest.operands, self.nest.result)
        self.frozen = self.nest.filter if frozen_filter else None
        self.multiplying = tiling.cycles(block)
        self.threads = self.target.cores if self.multiplying > _WORTH_THREADS else 1
        blocks, self.splits = self.plan.result_blocks, 1
        if self.nest.computes_filter and blocks < 4 * self.threads:
            self.splits = min(self.plan.chunks, self.threads // math.gcd(blocks, self.threads))
        self.items = blocks * self.splits
        shared = max(self.plan.reuse(operand) for operand in self.nest.operands)
        # Several workgroups for a thread even out noise, but each stages a shared block anew.
        rounds = max(1, min(8, self.items // shared // self.threads))
        self.workgroups = min(self.items, rounds * self.threads) if self.threads > 1 else 1

    def estimate(self, packed: tuple[bool, ...]) -> Estimate:
        """Estimate the cycles with the `packed` operands packed, and the rest placed cheapest."""
        found = self._total(list(map(self._cheapest_placement, self._tensors, (*packed, False))))
        wanted = min(MANY_CORES, self.multiplying / _WORTH_A_CORE)
        idle = max(0, 1 - self.items / max(wanted, 1))
        return found._replace(cycles=found.cycles * (1 + _FOR_MANY_CORES * idle))

    def cycles_with(self, placements: Sequence[Placement]) -> float:
        """Return the estimated cycles with the operands and the result in the given placements."""
        costs = [
            next(c for c in self._placements(tensor, wanted == "packed") if c.placement == wanted)
            for tensor, wanted in zip(self._tensors, placements)
        ]
        return self._total(costs).cycles

    def _total(self, costs: Sequence[_Cost]) -> Estimate:
        nest, plan, rates = self.nest, self.plan, self.rates
        streaming, lanes_outer = self._best_loop_order(
            *(cost.placement == IN_PLACE for cost in costs)
        )
        cycles = self.multiplying + streaming + sum(cost.cycles for cost in costs)
        cycles += rates.block * plan.result_blocks * plan.chunks
        cached = sum(cost.cache_bytes for cost in costs)
        cycles *= 1 + rates.overflow * max(0, cached / (rates.usable_l2 * self.target.l2_bytes) - 1)
        extra = sum(cost.arena_bytes for cost in costs)
        if self.splits > 1:
            extra += (parts := self.splits * 4 * nest.result.size)
            cycles += 2 * rates.far_byte * parts + rates.launch * self.threads
        extra += self.threads * sum(c.cache_bytes for c in costs if c.placement == "staged")
        allowed = _SCRATCH_LIMIT * sum(nest.itemsize(each) * each.size for each in self._tensors)
        cycles *= max(1, extra / max(allowed, _SMALL_SCRATCH_BYTES)) ** 2
        waiting = rates.straggling / self._workgroups_for(costs) * (self.threads > 1)
        return Estimate(cycles * (self._busiest_share + waiting), self, costs, lanes_outer)

    def _workgroups_for(self, costs: Sequence[_Cost]) -> int:
        """Choose the number of workgroups: many, if it is cheap for each to restage a block."""
        again = self.rates.block + sum(
            cost.cycles / self.workgroups
            for operand, cost in zip(self.nest.operands, costs)
            if cost.placement == "staged" and self.plan.reuse(operand) > 1
        )
        affordable = int(_RESTAGING * self.multiplying / again) // self.threads * self.threads
        return max(self.workgroups, min(self.items, self.target.most_workgroups, affordable))

    def schedule(self, costs: Sequence[_Cost], lanes_outer: bool) -> CpuSchedule:
        """Return the schedule for these placements and this loop order."""
        return CpuSchedule(
            winograd=self.nest.winograd,
            lane=self.tiling.lane,
            tile=self.tiling.tile,
            unroll=self.tiling.unroll,
            block=self.plan.block,
            placements=tuple(cost.placement for cost in costs),
            lanes_outer=lanes_outer,
            splits=self.splits,
            workgroups=self._workgroups_for(costs),
            prefetch=any(map(self._worth_prefetching, self._tensors, costs)),
            paired=self.nest.paired,
            quads=self.nest.members == 4,
        )

    def _worth_prefetching(self, tensor: Tensor, cost: _Cost) -> bool:
        """Return whether prefetching `tensor` pays.

        FMAs stall on what they read from beyond the cache, whereas a copy's loads overlap.
        """
        large = tensor.size * self.nest.itemsize(tensor) > self.target.l2_bytes * self.threads
        if tensor is self.nest.result:
            # Each row of such a tile is a stream of stores of its own.
            return cost.placement == IN_PLACE and large and self.tiling.lane in self.nest.phases
        return self._outgrows_caches(cost.arena_bytes) or (
            cost.placement == IN_PLACE and large and len(self.tiling.tile) > 1
        )

    @cached_property
    def _busiest_share(self) -> float:
        """The fraction of the work that falls to the busiest thread."""
        plan, extents = self.plan, self.nest.extents
        whole = math.prod(plan.size(a) / extents[a] for a in plan.counts_of(self.nest.result))
        item = whole * ceil_div(plan.chunks, self.splits) / plan.chunks
        even = 1 / self.threads
        return min(ceil_div(self.items, self.threads) * item, even + item * (1 - even))

    @remembered
    def _cheapest_placement(self, tensor: Tensor, packed: bool) -> _Cost:
        return min(self._placements(tensor, packed), key=lambda cost: cost.cycles)

    def _placements(self, tensor: Tensor, packed: bool) -> Iterator[_Cost]:
        """Yield the cost of packing `tensor`, or else those of staging it and using it in place."""
        plan, nest, rates = self.plan, self.nest, self.rates
        spans = plan.spans(tensor)
        touched = math.prod(spans.values()) * nest.itemsize(tensor)
        # Blocks at the edges are smaller, so count in whole ones.
        distinct = math.prod(nest.extents[a] / plan.size(a) for a in plan.counts_of(tensor))
        visits = distinct * self._repeats(tensor)
        run = self._run_bytes(tensor, spans)
        wasted = rates.write_start_bytes if tensor is nest.result else rates.read_start_bytes
        fetch = rates.far_byte * touched * (1 + wasted / run)
        held = 4 * plan.layout(tensor).elements
        moving = self._moving(tensor, spans, run)
        if packed:
            reads = distinct if self._stays_cached(held * distinct) else visits
            cycles = rates.streamed_byte * held * reads
            if tensor is self.frozen:
                yield _Cost("packed", cycles + rates.memory_byte * held * distinct, held)
            else:
                if self._outgrows_caches(held * distinct):
                    transfers = distinct + self._far_reads(tensor, distinct)
                    cycles += rates.memory_byte * held * transfers
                packing = moving + fetch + rates.shared_byte * held
                cycles += packing * distinct + rates.launch * self.threads
                yield _Cost("packed", cycles, held, int(held * distinct))
            return
        fetches = distinct if self._stays_cached(touched * distinct) else visits
        transit = 4 * plan.staged_layout(tensor).elements // 2 if nest.winograd else 0
        yield _Cost("staged", moving * visits + fetch * fetches, held + touched // 2 + transit)
        if plan.allows_in_place(tensor) and (awkward := self._in_place(tensor)) is not None:
            lines = touched * round_up(run, LINE_BYTES) // run
            yield _Cost(IN_PLACE, awkward + rates.exposed * fetch * fetches, lines)

    def _outgrows_caches(self, nbytes: float) -> bool:
        return nbytes > LAST_LEVEL_BYTES * self.threads

    def _far_reads(self, tensor: Tensor, distinct: float) -> float:
        """Count the reads of packed blocks from main memory.

        Blocks are read again on each iteration of a loop whose body outgrows the caches.
        """
        counts = self.plan.counts_of(self.nest.result) | self.plan.chunk_counts
        passes, beyond = 1, self.plan.layout(tensor).elements * 4.0
        for axis, count in reversed(counts.items()):
            if axis in tensor.axes:
                beyond *= count
            elif self._outgrows_caches(2 * beyond):
                passes *= count
        return distinct * passes

    def _stays_cached(self, nbytes: float) -> bool:
        return nbytes < self.target.l2_bytes / 3

    def _repeats(self, tensor: Tensor) -> float:
        """Return how often each block of `tensor` is brought in."""
        if tensor is self.nest.result:
            return self.splits
        plan = self.plan
        passes = math.prod(n for axis, n in plan.counts.items() if axis not in tensor.axes)
        reuse = plan.reuse(tensor)
        if reuse == 1:
            return passes
        starts = (self.items * group // self.workgroups for group in range(self.workgroups))
        restarts = sum(1 for start in starts if start % reuse)
        return passes / reuse + restarts / math.prod(plan.counts_of(tensor).values())

    def _run_bytes(self, tensor: Tensor, spans: Mapping[str, int]) -> int:
        """Return the bytes of a block's longest contiguous run in the tensor's own memory."""
        run = 1
        for axis in reversed(tensor.memory_order):
            access = tensor.axes[axis]
            if access.size > 1 and access.stride == run:
                run *= min(spans[axis], access.size)
        return run * self.nest.itemsize(tensor)

    def _moving(self, tensor: Tensor, spans: Mapping[str, int], run_bytes: int) -> float:
        """Return the cycles to stage one block whose bytes are already in the cache."""
        plan, lanes = self.plan, self.target.lanes
        elements = math.prod(spans.values())
        channels = "k" if "k" in spans else "c"
        own = next((a for a in reversed(tensor.memory_order) if spans[a] > 1), channels)
        inner = plan.vector_axis(tensor) or own
        row = spans[inner]
        vectors = elements / row * ceil_div(row, lanes)
        if inner != own and row > 1:
            run = run_bytes // self.nest.itemsize(tensor)
            transposing = self.rates.copy + self.rates.shuffle * math.log2(lanes)
            cycles = vectors * transposing * round_up(run, lanes) / run
        elif tensor.axes[inner].stride > 1:
            cycles = vectors * min(lanes, 2 * row)
        else:
            cycles = vectors * self.rates.copy + self.rates.row * elements / row
        if row % lanes:
            cycles += self.rates.masked_store * elements / row
        if self.nest.winograd:
            points = self.nest.winograd + self.nest.winograd_taps - 1
            weight = getattr(self.rates, f"{tensor.kind}_transform") * points / 6
            cycles += weight * plan.layout(tensor).elements / lanes
        return cycles

    def _in_place(self, tensor: Tensor) -> float | None:
        """Return the cycles lost by using the tensor in place, or None if that is not possible."""
        nest, tiling, lanes = self.nest, self.tiling, self.target.lanes
        lane = tensor.axes.get(tiling.lane)
        if lane and lane.size > 1 and lane.stride * lane.step != 1:
            return None
        ragged = bool(lane and nest.extents[tiling.lane] % lanes)
        if tensor is nest.result:
            rows = tensor.size / nest.extents[tiling.lane] * self.plan.chunks
            return self.rates.masked_store * rows * ragged
        ready = nest.itemsize(tensor) == 4 and (not tensor.pairing or tensor.pairing.is_word)
        share = 0.1 * ragged + (0 if ready else 0.15 if lane else 0.8) * (1 + nest.paired)
        if overhanging := self.plan.overhanging(tensor):
            held = tiling.loads(nest.operands[1])
            if len(tiling.tile) > 1 and tiling.accumulators + held >= self.target.registers:
                return None
            in_tile = {*tiling.tile, *tiling.unroll}
            tests = 1 + sum(bool({a, tap_axis(a)} & in_tile) for a in overhanging)
            share += self.rates.edge_tests * tests
        _, reduction = loop_extents(nest)
        looped = [axis for axis, n in reduction.items() if n > 1 and axis in tensor.axes]
        step_bytes = tensor.axes[looped[-1]].stride * nest.itemsize(tensor) if looped else 0
        # Long steps outrun the prefetcher and the TLB, and round ones crowd a few cache sets.
        awkward = 0.25 * (step_bytes >= 2048) + 0.15 * (step_bytes >= 512 and step_bytes % 512 == 0)
        awkward += 0.04 * (step_bytes > LINE_BYTES)
        for axis, size in tiling.tile.items():
            if axis != tiling.lane and axis in tensor.axes:
                apart = tensor.axes[axis].stride * tensor.axes[axis].step * nest.itemsize(tensor)
                awkward += 0.2 * (size * math.gcd(apart, 4096) / 4096 > 6)
        return (share + self.rates.awkward_strides * awkward) * self.multiplying

    def _crossing(self, tensor: Tensor, lanes_outer: bool) -> float:
        """Return the cycles lost when tiles take slivers of rows, which no prefetcher foresees."""
        plan, itemsize = self.plan, self.nest.itemsize(tensor)
        visits = plan.result_blocks * (1 if tensor is self.nest.result else plan.chunks)
        touched = math.prod(plan.spans(tensor).values()) * itemsize * visits
        slivers = (len(self.tiling.tile) > 1) * LINE_BYTES / (plan.width * itemsize)
        return self.rates.sliver_byte * touched * (lanes_outer + slivers)

    @remembered
    def _best_loop_order(self, *are_in_place: bool) -> tuple[float, bool]:
        """Return the better loop order's cycles, and whether it has the lane axis outermost."""
        return min((self._streaming(outer, are_in_place), outer) for outer in (True, False))

    @cached_property
    def _block_loops(self) -> tuple[int, list[str], int, float]:
        """A block's K extent, its reduction loops, and its numbers of tiles across and down."""
        tiling, plan = self.tiling, self.plan
        outputs, reduction = loop_extents(self.nest)
        sizes = {**plan.block, "u": math.prod(plan.tile_counts.values())}
        k_steps = math.prod(min(n, sizes.get(axis, n)) for axis, n in reduction.items())
        steps = [a for a, n in reduction.items() if n > tiling.unroll.get(a, 1)]
        rows = math.prod(min(n, sizes.get(a, n)) for a, n in outputs.items() if a != tiling.lane)
        down = rows / math.prod(n for axis, n in tiling.tile.items() if axis != tiling.lane)
        return k_steps, steps, ceil_div(plan.size(tiling.lane), plan.width), down

    def _streaming(self, lanes_outer: bool, are_in_place: Sequence[bool]) -> float:
        """Return the cycles lost to operands that miss L1, and come from L2 for every tile."""
        tiling, plan, nest = self.tiling, self.plan, self.nest
        k_steps, steps, across, down = self._block_loops
        streamed = ragged = 0.0
        for tensor, in_place in zip(self._tensors, are_in_place):
            strides = tensor.strides if in_place else plan.layout(tensor).strides
            has_lanes = tiling.lane in tensor.axes
            if in_place and has_lanes and across > 1:
                ragged += self._crossing(tensor, lanes_outer)
            if tensor is nest.result:
                break
            nbytes = tiling.loads(tensor) * 4 * (self.target.lanes if has_lanes else 1)
            step = 4 * next((strides[a] for a in reversed(steps) if a in strides), 1)
            scattered = step > max(nbytes, LINE_BYTES)
            if scattered:
                apart = (n for a, n in tiling.tile.items() if strides.get(a, 0) * 4 >= LINE_BYTES)
                nbytes = max(round_up(nbytes, LINE_BYTES), LINE_BYTES * math.prod(apart))
            stays = (
                has_lanes == lanes_outer and nbytes * k_steps / tiling.steps_at_once <= _L1_BYTES
            )
            uses = (down if has_lanes else across) if stays else 1
            streamed += nbytes * (self.rates.scattered if scattered else 1) / max(uses, 1)
        fmas = tiling.accumulators * tiling.steps_at_once
        return self.rates.near_byte * streamed / (fmas / 2) * self.multiplying + ragged
