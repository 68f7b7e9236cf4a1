"""Estimates the cycles of a tiling under given blocks, and settles what follows from them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from stridewise.passes.backends.cpu.memo import remembered
from stridewise.passes.backends.cpu.plan import Plan
from stridewise.passes.backends.cpu.schedule import IN_PLACE, CpuSchedule, Placement
from stridewise.passes.backends.cpu.tiles import Tiling, loop_extents
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.ops.products.nest import Tensor, tap_axis

_LINE_BYTES = 64
_L1_BYTES = 24 * 1024
USABLE_L2 = 0.7
# The part of the last cache level that a thread can count on.
LAST_LEVEL_BYTES = 6 * 2**20
# Cycles for a byte from beyond L2, and from L2.
_FAR_BYTE, _NEAR_BYTE = 0.09, 0.006
# How much more a byte from L2 costs when each step lands on another line, and what a far one
# gains when a block is crossed in narrow strips.
_SCATTERED, _SLIVER_BYTE = 2.5, 0.03
# What it costs to start on a new stretch of memory, in far bytes.
_READ_START_BYTES, _WRITE_START_BYTES = 96, 400
# For a packed byte: to read it in order, to pass it between cores, and to go to main memory, where
# a model's weights are too.
_STREAMED_BYTE, _SHARED_BYTE, _MEMORY_BYTE = 0.035, 0.25, 0.15
# The share of a far read that the multiplies do not hide, when they do the reading.
_EXPOSED = 0.6
# Cycles for a vector.
_COPY, _MASKED_STORE = 1.5, 8.0
_TRANSFORM = {"windowed": 2.3, "plain": 1.7, "filter": 1.8}
# The share of the multiplies' time that testing for the padding takes, for each axis.
_EDGE_TESTS = 0.1
# Cycles for a row of a copy, a block, and a launch on the team.
_ROW, _BLOCK, _LAUNCH = 5, 150, 6000
# Memory beyond the operands, as a multiple of them, for problems that are large enough to care.
_SCRATCH_LIMIT, _SMALL_SCRATCH_BYTES = 3.5, 2**18


class Estimate(NamedTuple):
    cycles: float
    model: CostModel
    costs: Sequence[_Cost]
    lanes_outer: bool

    @property
    def schedule(self) -> CpuSchedule:
        """Few of the thousands of estimates are asked for theirs."""
        return self.model.schedule(self.costs, self.lanes_outer)

    @property
    def packed_bytes(self) -> int:
        return sum(cost.arena_bytes for cost in self.costs)


class _Cost(NamedTuple):
    """One way of placing a tensor."""

    placement: Placement
    cycles: float
    cache_bytes: int
    arena_bytes: int = 0


class CostModel:
    """Of one tiling under one choice of blocks."""

    def __init__(self, tiling: Tiling, block: Mapping[str, int], frozen_filter: bool) -> None:
        self.tiling, self.nest, self.target = tiling, tiling.nest, tiling.target
        self.plan = Plan(self.nest, tiling.lane, self.target.lanes, tiling.tile[tiling.lane], block)
        self.frozen = self.nest.filter if frozen_filter else None
        self.multiplying = tiling.cycles(block)
        self.threads = self.target.cores if self.multiplying > 2 * _LAUNCH else 1
        blocks, self.splits = self.plan.result_blocks, 1
        if self.nest.computes_filter and blocks < 4 * self.threads:
            self.splits = min(self.plan.chunks, self.threads // math.gcd(blocks, self.threads))
        self.items = blocks * self.splits
        shared = max(self.plan.reuse(operand) for operand in self.nest.operands)
        # Several workgroups for a thread even out noise, but each stages a shared block anew.
        rounds = max(1, min(8, self.items // shared // self.threads))
        self.workgroups = min(self.items, rounds * self.threads) if self.threads > 1 else 1

    def estimate(self, packed: tuple[bool, ...]) -> Estimate:
        """`packed` says which operands are. The other tensors get their cheaper placement."""
        nest, plan = self.nest, self.plan
        tensors = (*nest.operands, nest.result)
        costs = list(map(self._cheapest_placement, tensors, (*packed, False)))
        streaming, lanes_outer = self._best_walk(*(cost.placement == IN_PLACE for cost in costs))
        cycles = self.multiplying + streaming + sum(cost.cycles for cost in costs)
        cycles += _BLOCK * plan.result_blocks * plan.chunks
        cached = sum(cost.cache_bytes for cost in costs)
        cycles *= 1 + 0.35 * max(0, cached / (USABLE_L2 * self.target.l2_bytes) - 1)
        extra = sum(cost.arena_bytes for cost in costs)
        if self.splits > 1:
            extra += (parts := self.splits * 4 * nest.result.size)
            cycles += 2 * _FAR_BYTE * parts + _LAUNCH * self.threads
        extra += self.threads * sum(c.cache_bytes for c in costs if c.placement == "staged")
        allowed = _SCRATCH_LIMIT * sum(nest.itemsize(tensor) * tensor.size for tensor in tensors)
        cycles *= max(1, extra / max(allowed, _SMALL_SCRATCH_BYTES)) ** 2
        return Estimate(cycles * self._busiest_share, self, costs, lanes_outer)

    def schedule(self, costs: Sequence[_Cost], lanes_outer: bool) -> CpuSchedule:
        tensors = (*self.nest.operands, self.nest.result)
        return CpuSchedule(
            winograd=self.nest.winograd,
            lane=self.tiling.lane,
            tile=self.tiling.tile,
            unroll=self.tiling.unroll,
            block=self.plan.block,
            placements=tuple(cost.placement for cost in costs),
            lanes_outer=lanes_outer,
            splits=self.splits,
            workgroups=self.workgroups,
            prefetch=any(map(self._worth_prefetching, tensors, costs)),
            paired=self.nest.paired,
        )

    def _worth_prefetching(self, tensor: Tensor, cost: _Cost) -> bool:
        """The multiplies wait for what they read from afar, while a copy's loads overlap."""
        large = tensor.size * self.nest.itemsize(tensor) > self.target.l2_bytes * self.threads
        if tensor is self.nest.result:
            # Each row of such a tile is a stream of stores of its own.
            return cost.placement == IN_PLACE and large and self.tiling.lane in self.nest.phases
        return self._outgrows_caches(cost.arena_bytes) or (
            cost.placement == IN_PLACE and large and len(self.tiling.tile) > 1
        )

    @cached_property
    def _busiest_share(self) -> float:
        """The part of the work that falls to the thread with the most."""
        plan, extents = self.plan, self.nest.extents
        whole = math.prod(plan.size(a) / extents[a] for a in plan.counts_of(self.nest.result))
        item = whole * ceil_div(plan.chunks, self.splits) / plan.chunks
        even = 1 / self.threads
        return min(ceil_div(self.items, self.threads) * item, even + item * (1 - even))

    @remembered
    def _cheapest_placement(self, tensor: Tensor, packed: bool) -> _Cost:
        return min(self._placements(tensor, packed), key=lambda cost: cost.cycles)

    def _placements(self, tensor: Tensor, packed: bool) -> Iterator[_Cost]:
        plan, nest = self.plan, self.nest
        spans = plan.spans(tensor)
        touched = math.prod(spans.values()) * self.nest.itemsize(tensor)
        # Blocks at the edges are smaller, so count in whole ones.
        distinct = math.prod(nest.extents[a] / plan.size(a) for a in plan.counts_of(tensor))
        visits = distinct * self._repeats(tensor)
        run = self._run_bytes(tensor, spans)
        wasted = _WRITE_START_BYTES if tensor is nest.result else _READ_START_BYTES
        fetch = _FAR_BYTE * touched * (1 + wasted / run)
        held = 4 * plan.layout(tensor).elements
        moving = self._moving(tensor, spans, run)
        if packed:
            reads = distinct if self._stays_cached(held * distinct) else visits
            cycles = _STREAMED_BYTE * held * reads
            if tensor is self.frozen:
                yield _Cost("packed", cycles + _MEMORY_BYTE * held * distinct, held)
            else:
                if self._outgrows_caches(held * distinct):
                    cycles += _MEMORY_BYTE * held * (distinct + self._far_reads(tensor, distinct))
                cycles += (moving + fetch + _SHARED_BYTE * held) * distinct + _LAUNCH * self.threads
                yield _Cost("packed", cycles, held, int(held * distinct))
            return
        fetches = distinct if self._stays_cached(touched * distinct) else visits
        transit = 4 * plan.staged_layout(tensor).elements // 2 if nest.winograd else 0
        yield _Cost("staged", moving * visits + fetch * fetches, held + touched // 2 + transit)
        if plan.allows_in_place(tensor) and (awkward := self._in_place(tensor)) is not None:
            lines = touched * round_up(run, _LINE_BYTES) // run
            yield _Cost(IN_PLACE, awkward + _EXPOSED * fetch * fetches, lines)

    def _outgrows_caches(self, nbytes: float) -> bool:
        return nbytes > LAST_LEVEL_BYTES * self.threads

    def _far_reads(self, tensor: Tensor, distinct: float) -> float:
        """Blocks come from memory again on each pass of a loop that has too many inside it."""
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
        """How often each block of `tensor` is brought in."""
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
        """The longest stretch of a block that is contiguous in the tensor's own memory."""
        run = 1
        for axis in reversed(tensor.memory_order):
            access = tensor.axes[axis]
            if access.size > 1 and access.stride == run:
                run *= min(spans[axis], access.size)
        return run * self.nest.itemsize(tensor)

    def _moving(self, tensor: Tensor, spans: Mapping[str, int], run_bytes: int) -> float:
        """Cycles to stage one block whose bytes are at hand."""
        plan, lanes = self.plan, self.target.lanes
        elements = math.prod(spans.values())
        channels = "k" if "k" in spans else "c"
        own = next((a for a in reversed(tensor.memory_order) if spans[a] > 1), channels)
        inner = plan.vector_axis(tensor) or own
        row = spans[inner]
        vectors = elements / row * ceil_div(row, lanes)
        if inner != own and row > 1:
            run = run_bytes // self.nest.itemsize(tensor)
            cycles = vectors * (_COPY + 0.75 * math.log2(lanes)) * round_up(run, lanes) / run
        elif tensor.axes[inner].stride > 1:
            cycles = vectors * lanes
        else:
            cycles = vectors * _COPY + _ROW * elements / row
        if row % lanes:
            cycles += _MASKED_STORE * elements / row
        if self.nest.winograd:
            weight = _TRANSFORM[tensor.kind] * (self.nest.winograd + 2) / 6
            cycles += weight * plan.layout(tensor).elements / lanes
        return cycles

    def _in_place(self, tensor: Tensor) -> float | None:
        """Cycles lost by using the tensor where it lies; none if vectors cannot reach it."""
        nest, tiling, lanes = self.nest, self.tiling, self.target.lanes
        lane = tensor.axes.get(tiling.lane)
        if lane and lane.size > 1 and lane.stride * lane.step != 1:
            return None
        ragged = bool(lane and nest.extents[tiling.lane] % lanes)
        if tensor is nest.result:
            rows = tensor.size / nest.extents[tiling.lane] * self.plan.chunks
            return _MASKED_STORE * rows * ragged
        ready = nest.dtype == "float32" or tensor.apart == 1
        share = 0.1 * ragged + (0 if ready else 0.15 if lane else 0.8) * (1 + nest.paired)
        if overhanging := self.plan.overhanging(tensor):
            held = tiling.loads(nest.operands[1])
            if len(tiling.tile) > 1 and tiling.sums + held >= self.target.registers:
                return None
            spread = {*tiling.tile, *tiling.unroll}
            share += _EDGE_TESTS * (1 + sum(bool({a, tap_axis(a)} & spread) for a in overhanging))
        _, reduction = loop_extents(nest)
        walked = next(
            (a for a in reversed([*reduction]) if reduction[a] > 1 and a in tensor.axes), None
        )
        step_bytes = tensor.axes[walked].stride * self.nest.itemsize(tensor) if walked else 0
        # Long steps outrun the prefetcher and the TLB, and round ones crowd a few cache sets.
        share += 0.25 * (step_bytes >= 2048) + 0.15 * (step_bytes >= 512 and step_bytes % 512 == 0)
        share += 0.04 * (step_bytes > _LINE_BYTES)
        for axis, size in tiling.tile.items():
            if axis != tiling.lane and axis in tensor.axes:
                apart = (
                    tensor.axes[axis].stride * tensor.axes[axis].step * self.nest.itemsize(tensor)
                )
                share += 0.2 * (size * math.gcd(apart, 4096) / 4096 > 6)
        return share * self.multiplying

    def _crossing(self, tensor: Tensor, lanes_outer: bool) -> float:
        """Cycles lost when tiles take a sliver of several rows, which no prefetcher foresees."""
        plan = self.plan
        visits = plan.result_blocks * (1 if tensor is self.nest.result else plan.chunks)
        touched = math.prod(plan.spans(tensor).values()) * self.nest.itemsize(tensor) * visits
        slivers = (
            (len(self.tiling.tile) > 1) * _LINE_BYTES / (plan.width * self.nest.itemsize(tensor))
        )
        return _SLIVER_BYTE * touched * (lanes_outer + slivers)

    @remembered
    def _best_walk(self, *unmoved: bool) -> tuple[float, bool]:
        """Its cycles, and whether it has the lanes outermost. `unmoved` is for each tensor."""
        return min((self._streaming(outer, unmoved), outer) for outer in (True, False))

    @cached_property
    def _walk(self) -> tuple[int, list[str], int, float]:
        """A block's depth, the loops that step through it, and its tiles across and down."""
        tiling, plan = self.tiling, self.plan
        outputs, reduction = loop_extents(self.nest)
        sizes = {**plan.block, "u": math.prod(plan.tile_counts.values())}
        depth = math.prod(min(n, sizes.get(axis, n)) for axis, n in reduction.items())
        steps = [a for a, n in reduction.items() if n > tiling.unroll.get(a, 1)]
        rows = math.prod(min(n, sizes.get(a, n)) for a, n in outputs.items() if a != tiling.lane)
        down = rows / math.prod(n for axis, n in tiling.tile.items() if axis != tiling.lane)
        return depth, steps, ceil_div(plan.size(tiling.lane), plan.width), down

    def _streaming(self, lanes_outer: bool, unmoved: Sequence[bool]) -> float:
        """Cycles lost to operands that come from L2 for every tile, as they do not stay in L1."""
        tiling, plan, nest = self.tiling, self.plan, self.nest
        depth, steps, across, down = self._walk
        streamed = ragged = 0.0
        for tensor, in_place in zip((*nest.operands, nest.result), unmoved):
            strides = tensor.strides if in_place else plan.layout(tensor).strides
            has_lanes = tiling.lane in tensor.axes
            if in_place and has_lanes and across > 1:
                ragged += self._crossing(tensor, lanes_outer)
            if tensor is nest.result:
                break
            nbytes = tiling.loads(tensor) * 4 * (self.target.lanes if has_lanes else 1)
            step = 4 * next((strides[a] for a in reversed(steps) if a in strides), 1)
            scattered = step > max(nbytes, _LINE_BYTES)
            if scattered:
                apart = (n for a, n in tiling.tile.items() if strides.get(a, 0) * 4 >= _LINE_BYTES)
                nbytes = max(round_up(nbytes, _LINE_BYTES), _LINE_BYTES * math.prod(apart))
            stays = has_lanes == lanes_outer and nbytes * depth / tiling.steps_at_once <= _L1_BYTES
            uses = (down if has_lanes else across) if stays else 1
            streamed += nbytes * (_SCATTERED if scattered else 1) / max(uses, 1)
        fmas = tiling.sums * tiling.steps_at_once
        return _NEAR_BYTE * streamed / (fmas / 2) * self.multiplying + ragged
