"""Reduction kernels on the CPU. Vectors run along the last axis, whether it is reduced or kept.

Where it is kept, a strip is the few vectors of neighbouring columns that are reduced together.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from stridewise.core.sizes import ends, largest, smallest
from stridewise.core.spec import TensorSpec, dense
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, bounds, ceil_div, share_of, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops, reshaped
from stridewise.passes.ir.terms import Term, operand, substituted, walk
from stridewise.passes.kernels.column_sums import ColumnSums, SumsColumns
from stridewise.passes.kernels.reduction.generator import ReductionGenerator, chunked
from stridewise.passes.kernels.reduction.kernel import ReductionKernel, Spot, Step
from stridewise.passes.kernels.reduction.problem import Reduction, levels
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.prefetching import LINE_BYTES

# For accuracy, an accumulator takes at most twice this many values before it joins an outer one.
_BLOCK = 32
# Elements that stay in L1, and the fewest that are worth another thread.
_CHUNK, _LEAST_FOR_A_WORKGROUP = 4096, 16384
# The rows of a strip are far apart, and the prefetcher follows only so many.
_ROWS_IN_A_CHUNK, _MOST_ROWS = 32, 1024
_STRIPS_AHEAD, _ELEMENTS_AHEAD = 4, 2048
_PARTIALS = "column sums"


class CpuReductions(ReductionGenerator[CpuTarget], SumsColumns):
    """Generates CPU kernels for reductions, scans and norms."""

    def chunk_size(self, problem: Reduction, forced: bool) -> int | None:
        in_rows, elements = problem.spans[-1] != 1, math.prod(problem.shape)
        strip = 1 if in_rows else min(problem.shape[-1], _width(self.target, problem))
        pieces = elements // problem.group_size // strip
        fits = 4 * problem.group_size * strip <= self.target.l2_bytes and (
            in_rows or problem.group_size <= _MOST_ROWS
        )
        parallel_enough = pieces >= self.target.cores or elements < 4 * _LEAST_FOR_A_WORKGROUP
        if fits and parallel_enough and not forced:
            return None
        row = math.prod(itertools.islice(reversed(problem.shape), _kept_inside(problem)))
        return 2 * _CHUNK if in_rows else max(_ROWS_IN_A_CHUNK, 2 * _CHUNK // row)

    def loops(self, problem: Reduction) -> Loops:
        whole = all(spec.shape == problem.shape for spec in problem.results)
        if problem.group_size == 1 and whole and not (problem.scans or levels(problem.terms)):
            problem = replace(problem, spans=chunked(problem.shape, _CHUNK))
        width = _width(self.target, problem)
        *outer, last = problem.parts
        counts = (*outer, ceil_div(last, 1 if problem.spans[-1] != 1 else width))
        # A sum of nothing still has to be written.
        worthwhile = largest(ceil_div(math.prod(problem.shape), _LEAST_FOR_A_WORKGROUP), 1)
        workgroups = smallest(math.prod(counts), worthwhile, self.target.most_workgroups)

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            _CpuKernel(b, problem, buffers, width, counts, workgroups).emit()

        return cpu_loops(self.target, workgroups, emit)

    def row_blocks(self, sums: ColumnSums, schedule: None, columns: int) -> int | None:
        own = sums.problem.merged()
        is_by_row = own.shape[1:] == (columns,) and own.spans == (1, columns) and not own.scans
        if not is_by_row or own.results[0].shape != own.shape or self.chunk_size(own, False):
            return None
        blocks = ceil_div(own.shape[0], _BLOCK)
        are_sums = all(term.op == "sum" for term in sums.terms)
        return blocks if are_sums and blocks >= 2 * self.target.cores else None

    def lower_with_sums(
        self, library: KernelLibrary, sums: ColumnSums, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        own = sums.problem.merged()
        shape = ceil_div(own.shape[0], _BLOCK), own.shape[1]
        read = {
            t: operand(t.number - 1, t.dtype) if t.number else own.terms[0]
            for t in walk(sums.terms)
            if t.op == "operand"
        }
        elements = substituted([term.args[0] for term in sums.terms], read)
        problem = replace(
            own,
            operands=own.operands + sums.added,
            results=own.results + tuple(dense(_PARTIALS, shape, t.dtype) for t in elements),
            terms=own.terms + elements,
        )
        workgroups, width = min(shape[0], self.target.most_workgroups), _width(self.target, own)

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            _SummingKernel(b, problem, buffers, width, shape, workgroups).emit()

        kernel = Launch(problem, problem.dispatch, cpu_loops(self.target, workgroups, emit))
        results = library.launch(kernel, operands)
        return [*map(reshaped, results, sums.problem.results), *results[len(own.results) :]]


def _kept_inside(problem: Reduction) -> int:
    return next((n for n, span in enumerate(reversed(problem.spans)) if span != 1), 0)


def _width(target: CpuTarget, problem: Reduction) -> int:
    """Return how many elements to take at once: several registers, to hide the adds' latency."""
    if problem.spans[-1] != 1:
        return min(4 * target.lanes, 1 << (ends(problem.spans[-1])[1].bit_length() - 1))
    whole_row = 1 << (ends(problem.shape[-1])[1] - 1).bit_length()
    return min(target.registers // 8 * target.lanes, whole_row)


class _CpuKernel(ReductionKernel):
    b: CpuBuilder

    def __init__(
        self,
        b: CpuBuilder,
        problem: Reduction,
        buffers: Sequence[Buffer],
        width: int,
        counts: Sequence[int],
        workgroups: int,
    ) -> None:
        super().__init__(b, problem, buffers)
        self._width, self._counts, self._workgroups = width, counts, workgroups
        self._axes = [axis for axis, span in enumerate(problem.spans) if span != 1]
        self._row = len(problem.shape) - 1 if problem.spans[-1] != 1 else None

    def groups(self) -> Iterator[Spot]:
        b, problem, total, width = self.b, self.problem, math.prod(self._counts), self._width
        for number in b.loop(*share_of(b.workgroup, self._workgroups, total)):
            *outer, last = parts = unflatten(number, self._counts)
            starts = [part * span for part, span in zip(parts, problem.spans)]
            if self._row is not None:
                yield Spot(parts, starts)
                continue
            whole, rest = problem.shape[-1] // width, problem.shape[-1] % width
            for taken, count in (b.less(last, whole), width), (b.less(whole - 1, last), rest):
                if taken is not False and count:
                    with b.when(taken):
                        column = last * width
                        yield Spot([*outer, column], [*starts[:-1], column], width, count)

    def reduce(self, group: Spot, reductions: Sequence[Term], step: Step) -> list[Value]:
        totals = self._over(self._axes, group, reductions, step)
        if self._row is None:
            return totals
        pairs = zip(reductions, totals)
        return [self.b.across_lanes(functools.partial(self.combined, r), v) for r, v in pairs]

    def _over(
        self, axes: Sequence[int], spot: Spot, reductions: Sequence[Term], step: Step
    ) -> list[Value]:
        if not axes:
            self._fetch_ahead(spot)
            return step(spot)
        b, axis, width = self.b, axes[0], self._width
        stride, extent = width if axis == self._row else 1, self.extent(spot, axis)

        def take(totals: dict[Term, Value], values: Iterable[Value]) -> None:
            totals |= {r: self.combined(r, totals[r], v) for r, v in zip(reductions, values)}

        def stretch(first: Index, beyond: Index, block: int) -> dict[Term, Value]:
            totals = {r: self.start_of(r, width) for r in reductions}
            for at in b.loop(first, beyond, totals, block):
                if block > 1:
                    take(totals, stretch(at, b.min(at + block, beyond), 1).values())
                else:
                    moved = replace(spot.moved(axis, at * stride), lanes=width)
                    take(totals, self._over(axes[1:], moved, reductions, step))
            return totals

        whole, rest = extent // stride, extent % stride
        totals = stretch(0, whole, _BLOCK if bounds(whole)[1] > 2 * _BLOCK else 1)
        if bounds(rest)[1]:
            with b.when(b.less(0, rest), totals):
                values = step(replace(spot.moved(axis, whole * stride), lanes=width, count=rest))
                masked = (
                    b.select(b.mask(rest, width), v, self.start_of(r, width))
                    for r, v in zip(reductions, values)
                )
                take(totals, masked)
        return [*totals.values()]

    def _fetch_ahead(self, spot: Spot) -> None:
        """Prefetch the operands ahead of `spot`.

        The hardware prefetcher stops at each page, and loses track of a strip's rows.
        """
        ahead = _STRIPS_AHEAD * self._width if self._row is None else _ELEMENTS_AHEAD
        for spec, buffer in zip(self.problem.operands, self._buffers):
            if spec.shape == self.problem.shape:
                for line in range(0, spot.lanes, LINE_BYTES // spec.dtype.itemsize):
                    self.b.prefetch(buffer, self._offset(spec, spot) + ahead + line)

    def elements(self, group: Spot, carried: dict[Any, Value]) -> Iterator[Spot]:
        row = None if carried else self._row
        outer = {axis: self.extent(group, axis) for axis in self._axes if axis != row}
        with self.b.reduce(outer, carried) as at:
            spot = functools.reduce(lambda moved, step: moved.moved(*step), at.items(), group)
            if row is None:
                yield spot
                return
            lanes = min(self._width, 2 * self.b.lanes)
            for start, count in self.b.pieces(self.extent(group, row), lanes):
                yield replace(spot.moved(row, start), lanes=lanes, count=count)


class _SummingKernel(_CpuKernel):
    """A reduction of rows, which adds some of its results up over each block of rows."""

    def groups(self) -> Iterator[Spot]:
        b, (rows, columns), results = self.b, self.problem.shape, self.problem.results
        for block in b.loop(*share_of(b.workgroup, self._workgroups, self._counts[0])):
            self._start = block * columns
            for spec, buffer in zip(results, self._buffers[-len(results) :]):
                for at, count in b.pieces(columns, b.lanes) if spec.name == _PARTIALS else ():
                    b.store(b.constant(0, b.lanes), buffer, self._start + at, count)
            for row in b.loop(block * _BLOCK, b.min((block + 1) * _BLOCK, rows)):
                yield Spot([row, 0], [row, 0])

    def store(self, value: Value, spec: TensorSpec, buffer: Buffer, spot: Spot) -> None:
        if spec.name != _PARTIALS:
            super().store(value, spec, buffer, spot)
            return
        b, at = self.b, self._start + spot.position[1]
        b.store(b.add(b.load(buffer, at, spot.lanes, spot.count), value), buffer, at, spot.count)
