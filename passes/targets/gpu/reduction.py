"""Reductions, norms and scans on a GPU.

Several threads, the *sharers*, take turns through the elements of one group. They then combine
their partial results as a tree, through shared memory.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from stridewise.core.dtypes import F32, I32
from stridewise.core.sizes import common_factor, is_static, typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, ceil_div, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.reduction.generator import ReductionGenerator
from stridewise.passes.kernels.reduction.kernel import ReductionKernel, Spot, Step
from stridewise.passes.kernels.reduction.problem import Reduction
from stridewise.passes.targets.gpu.builder import (
    GpuBuilder,
    gpu_loops,
    has_subgroups,
    widest_access,
)

_THREADS, _NEIGHBOURS, _FAN_IN = 256, 32, 16
# These count the elements of one thread: the fewest that are worth its part in the tree, a usual
# share, and the most that it adds in one chain.
_LEAST_EACH, _USUAL_EACH, _MOST_EACH = 4, 16, 128
_FEWEST_FOR_VECTORS, _KEPT_LANES = 2**12, 4


class GpuReductions(ReductionGenerator[GpuTarget]):
    """Generates reductions in which a workgroup takes one or more whole groups."""

    def chunk_size(self, problem: Reduction, forced: bool) -> int | None:
        steps = _in_vectors(problem, self._lanes(problem))
        sharers = self._sharers(steps)
        each, threads = steps.group_size // sharers, math.prod(steps.parts) * sharers
        idle = threads // self._threads < self.target.processors and each > 2 * _USUAL_EACH
        # Longer chunks leave fewer partial results, as long as they still fill the GPU.
        plenty = threads * each >= 4 * _USUAL_EACH * self._threads * self.target.processors
        size = sharers * _USUAL_EACH * (1 + plenty) * problem.group_size // steps.group_size
        return size if forced or idle or each > _MOST_EACH else None

    def loops(self, problem: Reduction) -> Loops:
        lanes, threads = self._lanes(problem), self._threads
        sharers = self._sharers(steps := _in_vectors(problem, lanes))
        workgroups = ceil_div(math.prod(steps.parts) * sharers, threads)
        subgroup = self.target.subgroup_size if has_subgroups(self.target, threads) else 1

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            _GpuKernel(b, problem, buffers, threads, sharers, lanes, subgroup).emit()

        specs = *problem.operands, *problem.results
        widths = [lanes if spec.shape[-1] == problem.shape[-1] else 1 for spec in specs]
        return gpu_loops(self.target, workgroups, threads, math.prod(problem.shape), emit, widths)

    def _lanes(self, problem: Reduction) -> int:
        """Return the vector width along the last axis.

        Where that axis is not reduced, each lane needs accumulators of its own, so it is narrower.
        """
        size, span = problem.shape[-1], problem.spans[-1]
        rows = [spec for spec in (*problem.operands, *problem.results) if spec.shape[-1] == size]
        if not rows or problem.scans or typical(math.prod(problem.shape)) < _FEWEST_FOR_VECTORS:
            return 1
        most = span if span != 1 else _KEPT_LANES * (problem.group_size != 1)
        return common_factor(widest_access(self.target, rows), size, most)

    @property
    def _threads(self) -> int:
        return min(_THREADS, self.target.workgroup_threads)

    def _sharers(self, problem: Reduction) -> int:
        """Return how many threads share a group.

        Neighbouring threads read neighbouring elements, either of one group or of one group each.
        """
        if problem.scans:
            return 1
        # Groups that are small in the example may grow.
        size = typical(problem.group_size)
        size = size if is_static(problem.group_size) else max(size, _LEAST_EACH * _NEIGHBOURS)
        if problem.spans[-1] != 1:
            wanted = max(size // _LEAST_EACH, min(size, _NEIGHBOURS))
            return min(_ceil_pow2(wanted), self._threads)
        abreast = min(_ceil_pow2(typical(math.prod(problem.parts))), _NEIGHBOURS)
        return min(_ceil_pow2(size // _LEAST_EACH), self._threads // abreast)


def _in_vectors(problem: Reduction, lanes: int) -> Reduction:
    """Return the reduction with each vector of `lanes` counted as one element."""
    grids = problem.shape, problem.spans
    shape, spans = ((*outer, ceil_div(last, lanes)) for *outer, last in grids)
    return replace(problem, shape=shape, spans=spans)


def _ceil_pow2(least: int) -> int:
    """Return the smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


class _GpuKernel(ReductionKernel):
    """The reduction kernel as one GPU thread sees it."""

    b: GpuBuilder

    def __init__(
        self,
        b: GpuBuilder,
        problem: Reduction,
        buffers: Sequence[Buffer],
        threads: int,
        sharers: int,
        lanes: int,
        subgroup: int,
    ) -> None:
        super().__init__(b, problem, buffers)
        self._subgroup = subgroup
        self._threads, self._sharers, abreast = threads, sharers, threads // sharers
        self._width, self._steps = lanes, _in_vectors(problem, lanes)
        if self._steps.spans[-1] != 1:
            seat, self._sharer, self._pitch = b.thread // sharers, b.thread % sharers, 1
        else:
            seat, self._sharer, self._pitch = b.thread % abreast, b.thread // abreast, abreast
        number, groups = b.workgroup * abreast + seat, math.prod(self._steps.parts)
        # A thread with no group repeats the last one, since all have to meet at the barriers.
        self._exists, self._group = b.less(number, groups), b.min(number, groups - 1)

    def groups(self) -> Iterator[Spot]:
        *outer, last = unflatten(self._group, self._steps.parts)
        lanes = 1 if self.problem.spans[-1] != 1 else self._width
        parts = [*outer, last * lanes]
        yield Spot(parts, [part * span for part, span in zip(parts, self.problem.spans)], lanes)

    def leads(self) -> Condition:
        return self.b.all(self._exists, self.b.less(self._sharer, 1))

    def elements(self, group: Spot, carried: dict[Any, Value]) -> Iterator[Spot]:
        with self.b.when(self._exists):
            yield from self._share(group, carried)

    def reduce(self, group: Spot, reductions: Sequence[Term], step: Step) -> list[Value]:
        b, totals = self.b, {r: self.start_of(r, self._width) for r in reductions}
        for spot in self._share(group, totals):
            totals |= {r: self.combined(r, totals[r], v) for r, v in zip(reductions, step(spot))}
        lanes = {r: [b.lane(v, n) for n in range(self._width)] for r, v in totals.items()}
        if group.lanes == 1:
            return self._across_sharers({r: self._tree(r, own) for r, own in lanes.items()})
        found = [self._across_sharers(dict(zip(lanes, each))) for each in zip(*lanes.values())]
        return [b.pack(own) for own in zip(*found)]

    def _across_sharers(self, totals: dict[Term, Value]) -> list[Value]:
        """Combine the sharers' partial results, and give every sharer the totals."""
        b, left = self.b, self._sharers
        first = b.thread - self._sharer * self._pitch
        # Sharers that are neighbours in a subgroup meet by shuffles, with no barrier.
        can_shuffle = self._pitch == 1 and all(r.dtype in (F32, I32) for r in totals)
        near = min(left, self._subgroup) if can_shuffle else 1
        while left > near:
            memories = {r: b.shared(self._threads, r.dtype) for r in totals}
            for reduction, memory in memories.items():
                b.store(totals[reduction], memory, b.thread)
            b.barrier()
            ways = min(left // near, _FAN_IN)
            left //= ways
            peers = (self._sharer % left + way * left for way in range(ways))
            places = [first + peer * self._pitch for peer in peers]
            for reduction, memory in memories.items():
                totals[reduction] = self._tree(reduction, [b.load(memory, at) for at in places])
        while left > 1:
            left //= 2
            for r, value in totals.items():
                totals[r] = self.combined(r, value, b.shuffled(value, left, self._subgroup))
        return [*totals.values()]

    def _tree(self, reduction: Term, values: list[Value]) -> Value:
        """Combine values pairwise. Their number is a power of two."""
        while len(values) > 1:
            values = [self.combined(reduction, *pair) for pair in zip(values[::2], values[1::2])]
        return values[0]

    def _share(self, group: Spot, carried: dict[Any, Value]) -> Iterator[Spot]:
        """Yield this thread's elements of a group. Only its outermost axis can be cut short."""
        b, spans = self.b, self._steps.spans
        size = functools.reduce(b.times, (self.extent(group, axis) for axis in range(len(spans))))
        steps = size // (self._width // group.lanes)
        for number in b.loop(self._sharer, steps, carried, self._sharers):
            *outer, last = unflatten(number, spans)
            position = [at + by for at, by in zip(group.position, (*outer, last * self._width))]
            yield Spot(group.parts, position, self._width)
