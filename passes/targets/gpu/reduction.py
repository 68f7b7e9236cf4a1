"""Folds on a GPU. Several threads share each group, and combine what they found as a tree."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler.dialects import vector

from stridewise.core.sizes import common_factor, is_static, typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, ceil_div, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.reduction.generator import ReductionGenerator
from stridewise.passes.kernels.reduction.kernel import ReductionKernel, Spot, Step
from stridewise.passes.kernels.reduction.problem import Reduction
from stridewise.passes.targets.gpu.builder import GpuBuilder, gpu_loops, widest_access

_THREADS, _NEIGHBOURS, _FAN_IN = 256, 32, 16
# Elements for one thread: the fewest worth its part in the tree, a usual share, and the most that
# it adds in one chain.
_LEAST_EACH, _USUAL_EACH, _MOST_EACH = 4, 16, 128
_FEWEST_FOR_VECTORS, _KEPT_LANES = 2**12, 4


class GpuReductions(ReductionGenerator[GpuTarget]):
    def chunk_size(self, fold: Reduction, forced: bool) -> int | None:
        steps = _in_vectors(fold, self._lanes(fold))
        sharers = self._sharers(steps)
        each, threads = steps.group_size // sharers, math.prod(steps.parts) * sharers
        idle = threads // self._threads < self.target.processors and each > 2 * _USUAL_EACH
        # Longer chunks leave fewer totals, as long as they still fill the card.
        plenty = threads * each >= 4 * _USUAL_EACH * self._threads * self.target.processors
        size = sharers * _USUAL_EACH * (1 + plenty) * fold.group_size // steps.group_size
        return size if forced or idle or each > _MOST_EACH else None

    def loops(self, fold: Reduction) -> Loops:
        lanes, threads = self._lanes(fold), self._threads
        sharers = self._sharers(steps := _in_vectors(fold, lanes))
        workgroups = ceil_div(math.prod(steps.parts) * sharers, threads)

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            _GpuKernel(b, fold, buffers, threads, sharers, lanes).emit()

        specs = *fold.operands, *fold.results
        widths = [lanes if spec.shape[-1] == fold.shape[-1] else 1 for spec in specs]
        return gpu_loops(self.target, workgroups, threads, math.prod(fold.shape), emit, widths)

    def _lanes(self, fold: Reduction) -> int:
        """Along the last axis. Where that is kept, each lane has totals of its own to hold."""
        specs, (size, span) = (*fold.operands, *fold.results), (fold.shape[-1], fold.spans[-1])
        rows = [spec for spec in specs if spec.shape[-1] == size]
        if not rows or fold.scans or typical(math.prod(fold.shape)) < _FEWEST_FOR_VECTORS:
            return 1
        widest = widest_access(self.target, rows)
        return common_factor(
            widest, size, span if span != 1 else _KEPT_LANES * (fold.group_size != 1)
        )

    @property
    def _threads(self) -> int:
        return min(_THREADS, self.target.workgroup_threads)

    def _sharers(self, fold: Reduction) -> int:
        """Neighbouring threads read neighbouring elements, in one group or in as many."""
        if fold.scans:
            return 1
        # Groups that are small in the example may grow.
        size = typical(fold.group_size)
        size = size if is_static(fold.group_size) else max(size, _LEAST_EACH * _NEIGHBOURS)
        if fold.spans[-1] != 1:
            wanted = max(size // _LEAST_EACH, min(size, _NEIGHBOURS))
            return min(_power_of_two(wanted), self._threads)
        abreast = min(_power_of_two(typical(math.prod(fold.parts))), _NEIGHBOURS)
        return min(_power_of_two(size // _LEAST_EACH), self._threads // abreast)


def _in_vectors(fold: Reduction, lanes: int) -> Reduction:
    """Its grid, with a vector counted as one element."""
    shape, spans = ((*outer, ceil_div(last, lanes)) for *outer, last in (fold.shape, fold.spans))
    return replace(fold, shape=shape, spans=spans)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class _GpuKernel(ReductionKernel):
    b: GpuBuilder

    def __init__(
        self,
        b: GpuBuilder,
        fold: Reduction,
        buffers: Sequence[Buffer],
        threads: int,
        sharers: int,
        lanes: int,
    ) -> None:
        super().__init__(b, fold, buffers)
        self._threads, self._sharers, abreast = threads, sharers, threads // sharers
        self._width, self._steps = lanes, _in_vectors(fold, lanes)
        if self._steps.spans[-1] != 1:
            seat, self._sharer, self._pitch = b.thread // sharers, b.thread % sharers, 1
        else:
            seat, self._sharer, self._pitch = b.thread % abreast, b.thread // abreast, abreast
        number, groups = b.workgroup * abreast + seat, math.prod(self._steps.parts)
        # A thread with no group repeats the last one, since all have to meet at the barriers.
        self._exists, self._group = b.less(number, groups), b.min(number, groups - 1)

    def groups(self) -> Iterator[Spot]:
        *outer, last = unflatten(self._group, self._steps.parts)
        lanes = 1 if self.fold.spans[-1] != 1 else self._width
        parts = [*outer, last * lanes]
        yield Spot(parts, [part * span for part, span in zip(parts, self.fold.spans)], lanes)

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
        return [
            Value(vector.from_elements(v.type, own)) for v, own in zip(totals.values(), zip(*found))
        ]

    def _across_sharers(self, totals: dict[Term, Value]) -> list[Value]:
        b, left, reductions = self.b, self._sharers, list(totals)
        first = b.thread - self._sharer * self._pitch
        while left > 1:
            memories = {r: b.shared(self._threads, r.dtype) for r in reductions}
            for reduction, memory in memories.items():
                b.store(totals[reduction], memory, b.thread)
            b.barrier()
            ways = min(left, _FAN_IN)
            left //= ways
            places = [
                first + (self._sharer % left + way * left) * self._pitch for way in range(ways)
            ]
            totals = {
                r: self._tree(r, [b.load(memories[r], at) for at in places]) for r in reductions
            }
        return [*totals.values()]

    def _tree(self, reduction: Term, values: list[Value]) -> Value:
        while len(values) > 1:
            values = [self.combined(reduction, *pair) for pair in zip(values[::2], values[1::2])]
        return values[0]

    def _share(self, group: Spot, carried: dict[Any, Value]) -> Iterator[Spot]:
        """Only the outermost axis of a group can be cut short."""
        b, spans = self.b, self._steps.spans
        size = functools.reduce(b.times, (self.extent(group, axis) for axis in range(len(spans))))
        for number in b.loop(
            self._sharer, size // (self._width // group.lanes), carried, self._sharers
        ):
            *outer, last = unflatten(number, spans)
            offsets = *outer, last * self._width
            yield Spot(
                group.parts, [at + by for at, by in zip(group.position, offsets)], self._width
            )
