"""The target-independent part of a reduction's kernel. A backend assigns elements to workers."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from stridewise.core.dtypes import DType
from stridewise.core.sizes import example
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.evaluation import as_stored, with_lanes
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.ir.terms import Term, index_type, operand, walk, where
from stridewise.passes.ir.torch_ir import element_type
from stridewise.passes.kernels.reduction.problem import (
    COMBINE,
    SCANS,
    Reduction,
    expand_m2,
    identity,
    levels,
)


@dataclass(frozen=True)
class Spot:
    """The position of one element, or of `count` neighbours along the last axis in one vector."""

    # The coordinates of its group among the groups, and its own in the whole grid.
    parts: Sequence[Index]
    position: Sequence[Index]
    lanes: int = 1
    count: Index | None = None

    def moved(self, axis: int, by: Index) -> Spot:
        """Return the spot that lies `by` elements further along `axis`, in the same group."""
        return replace(self, position=[at + by * (n == axis) for n, at in enumerate(self.position)])


Step = Callable[[Spot], list[Value]]


class ReductionKernel(ABC):
    """Emits one reduction kernel. A backend's subclass supplies the loops.

    For each group, it makes one pass over the elements for each level of reductions. A last pass
    writes the results that vary within the group.
    """

    def __init__(self, b: Builder, problem: Reduction, buffers: Sequence[Buffer]) -> None:
        self.b, self.problem, self._buffers = b, problem, buffers
        self._terms = expand_m2(as_stored(problem.terms))

    @abstractmethod
    def groups(self) -> Iterator[Spot]:
        """Emit the loops over this worker's groups, and yield each one's first element."""

    @abstractmethod
    def reduce(self, group: Spot, reductions: Sequence[Term], step: Step) -> list[Value]:
        """Emit one pass over a group, and return the value of each reduction.

        `step` emits what each reduction takes from an element.
        """

    @abstractmethod
    def elements(self, group: Spot, carried: dict[Any, Value]) -> Iterator[Spot]:
        """Emit the loops over this worker's share of a group, and yield each spot.

        For a scan the share is the whole group, in order, and the loops carry `carried`.
        """

    def leads(self) -> Condition:
        """Return whether this worker writes the results that have one value for the group."""
        return True

    def emit(self) -> None:
        """Emit the whole body of the kernel."""
        problem, varying = self.problem, self.problem.varying(self._terms)
        for group in self.groups():
            known: dict[Term, ir.Value] = {}
            for level in levels(self._terms):
                elements = [term.args[0] for term in level]
                self._values([t for t in walk(elements) if t not in varying], known, group)
                totals = self.reduce(group, level, partial(self._apart, elements, known))
                known |= zip(level, totals)
            self._values([t for t in walk(self._terms) if t not in varying], known, group)
            by_element = [n for n, spec in enumerate(problem.results) if problem.varies(spec)]
            by_group = [n for n in range(len(problem.results)) if n not in by_element]
            with self.b.when(self.leads()):
                self._write(by_group, dict(known), group)
            if by_element:
                self._write_elements(by_element, known, group)

    def extent(self, group: Spot, axis: int) -> Index:
        """Return a group's size along an axis. The last group may be smaller than the span."""
        size, span = self.problem.shape[axis], self.problem.spans[axis]
        return self.b.min(span, size - group.parts[axis] * span)

    def start_of(self, reduction: Term, lanes: int) -> Value:
        """Emit a reduction's identity, the initial value of its accumulator."""
        return Value(with_lanes(self._formula(identity(reduction.op, reduction.dtype)), lanes))

    def combined(self, reduction: Term, a: Value, b: Value) -> Value:
        """Emit the combination of two partial results of a reduction."""
        left, right = (operand(n, reduction.dtype) for n in (0, 1))
        return self._formula(COMBINE[reduction.op](left, right), a, b)

    def _formula(self, term: Term, *given: Value) -> Value:
        known = {t: given[t.number] for t in walk([term]) if t.op == "operand"}
        return self.b.evaluate([term], known)[0]

    def _write_elements(
        self, results: Sequence[int], known: dict[Term, ir.Value], group: Spot
    ) -> None:
        scans, carried = [t for t in walk(self._terms) if t.op in SCANS], {}
        for scan in scans:
            carried[scan, "total"] = Value(with_lanes(known[scan.args[1]], group.lanes))
            carried[scan, "lost"] = self.start_of(scan, group.lanes)
        for spot in self.elements(group, carried):
            here = dict(known)
            for scan in scans:
                (element,) = self._values(scan.args[:1], here, spot)
                given = carried[scan, "total"], carried[scan, "lost"], element
                value, *state = (self._formula(term, *given) for term in _scan_step(scan))
                here[scan], (carried[scan, "total"], carried[scan, "lost"]) = value, state
            self._write(results, here, spot)

    def _write(self, results: Sequence[int], known: dict[Term, ir.Value], spot: Spot) -> None:
        problem = self.problem
        values = self._values([self._terms[n] for n in results], known, spot)
        for number, value in zip(results, values):
            spec, buffer = problem.results[number], self._buffers[len(problem.operands) + number]
            self.store(Value(with_lanes(value, self._lanes(spec, spot))), spec, buffer, spot)

    def store(self, value: Value, spec: TensorSpec, buffer: Buffer, spot: Spot) -> None:
        """Emit the store of one result. Along an axis that it lacks, only the first place does."""
        b, repeated = self.b, (at for at, size in zip(spot.position, spec.shape) if size == 1)
        with b.when(b.all(*(b.less(at, 1) for at in repeated))):
            b.store(value, buffer, self._offset(spec, spot), spot.count)

    def _apart(
        self, terms: Sequence[Term], known: Mapping[Term, ir.Value], spot: Spot
    ) -> list[Value]:
        return [Value(with_lanes(v, spot.lanes)) for v in self._values(terms, dict(known), spot)]

    def _values(
        self, terms: Sequence[Term], known: dict[Term, ir.Value], spot: Spot
    ) -> list[Value]:
        return self.b.evaluate(terms, known, partial(self._special, spot))

    def _special(self, spot: Spot, term: Term, *args: ir.Value) -> ir.Value | None:
        b, problem = self.b, self.problem
        if term.op == "operand":
            spec, buffer = problem.operands[term.number], self._buffers[term.number]
            return b.load(buffer, self._offset(spec, spot), self._lanes(spec, spot), spot.count)
        if term.op == "count":
            size = functools.reduce(
                b.times, (self.extent(spot, a) for a in range(len(problem.shape)))
            )
            return self._number(size, term.dtype)
        if term.op == "position":
            first = self._number(spot.position[term.number], term.dtype)
            if spot.lanes == 1 or term.number < len(problem.shape) - 1:
                return first
            steps = [arith.constant(first.type, lane) for lane in range(spot.lanes)]
            first = with_lanes(first, spot.lanes)
            return arith.addi(first, vector.from_elements(first.type, steps))
        return None

    def _number(self, index: Index, dtype: DType) -> Value:
        whole = index_type(max(map(example, (self.problem.group_size, *self.problem.shape))))
        integer = self.b.to_integer(index, element_type(whole))
        return self._formula(operand(0, whole).to(dtype), integer)

    def _lanes(self, spec: TensorSpec, spot: Spot) -> int:
        return spot.lanes if spec.shape[-1] == self.problem.shape[-1] else 1

    def _offset(self, spec: TensorSpec, spot: Spot) -> Index:
        axes = zip(spec.shape, spec.strides, self.problem.shape, spot.position, spot.parts)
        return sum(
            (at if n == size else part) * stride for n, stride, size, at, part in axes if n != 1
        )


def _scan_step(scan: Term) -> tuple[Term, Term, Term]:
    """Return the terms for one step of a scan: its output, the next total, and that total's error.

    Operands 0 to 2 are the total, its error and the element. A sum of floats tracks its rounding
    error by Knuth's two-sum.
    """
    total, lost, element = (operand(n, scan.dtype) for n in range(3))
    after = COMBINE[SCANS[scan.op]](total, element)
    if scan.op != "cumsum" or not scan.is_float:
        return total if scan.number else after, after, lost
    taken = after - total
    lost_after = lost + ((total - (after - taken)) + (element - taken))
    rounded, rest = (total, lost) if scan.number else (after, lost_after)
    return where(abs(rest) < math.inf, rounded + rest, rounded), after, lost_after
