"""One kernel for a fold. A backend says only who visits which elements."""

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
    """An element, or `count` neighbours along the last axis, in a vector of `lanes`."""

    # Its group, and its place in the whole grid.
    parts: Sequence[Index]
    position: Sequence[Index]
    lanes: int = 1
    count: Index | None = None

    def moved(self, axis: int, by: Index) -> Spot:
        return replace(self, position=[at + by * (n == axis) for n, at in enumerate(self.position)])


Step = Callable[[Spot], list[Value]]


class ReductionKernel(ABC):
    def __init__(self, b: Builder, fold: Reduction, buffers: Sequence[Buffer]) -> None:
        self.b, self.fold, self._buffers = b, fold, buffers
        self._terms = expand_m2(as_stored(fold.terms))

    @abstractmethod
    def groups(self) -> Iterator[Spot]:
        """The first element of each group that this worker has a part in."""

    @abstractmethod
    def reduce(self, group: Spot, reductions: Sequence[Term], step: Step) -> list[Value]:
        """`step` gives what each reduction takes from an element."""

    @abstractmethod
    def elements(self, group: Spot, carried: dict[Any, Value]) -> Iterator[Spot]:
        """This worker's share, which for a scan is all of them, in order."""

    def leads(self) -> Condition:
        """Whether this worker writes what its group has in common."""
        return True

    def emit(self) -> None:
        fold, varying = self.fold, self.fold.varying(self._terms)
        for group in self.groups():
            known: dict[Term, ir.Value] = {}
            for level in levels(self._terms):
                elements = [term.args[0] for term in level]
                self._values([t for t in walk(elements) if t not in varying], known, group)
                known |= zip(
                    level, self.reduce(group, level, partial(self._apart, elements, known))
                )
            self._values([t for t in walk(self._terms) if t not in varying], known, group)
            by_element = [n for n, spec in enumerate(fold.results) if fold.varies(spec)]
            with self.b.when(self.leads()):
                self._write(
                    [n for n in range(len(fold.results)) if n not in by_element], dict(known), group
                )
            if by_element:
                self._write_elements(by_element, known, group)

    def extent(self, group: Spot, axis: int) -> Index:
        size, span = self.fold.shape[axis], self.fold.spans[axis]
        return self.b.min(span, size - group.parts[axis] * span)

    def start_of(self, reduction: Term, lanes: int) -> Value:
        return Value(with_lanes(self._formula(identity(reduction.op, reduction.dtype)), lanes))

    def combined(self, reduction: Term, a: Value, b: Value) -> Value:
        return self._formula(
            COMBINE[reduction.op](*(operand(n, reduction.dtype) for n in (0, 1))), a, b
        )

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
                given = (
                    carried[scan, "total"],
                    carried[scan, "lost"],
                    *self._values(scan.args[:1], here, spot),
                )
                value, *state = (self._formula(term, *given) for term in _scan_step(scan))
                here[scan], (carried[scan, "total"], carried[scan, "lost"]) = value, state
            self._write(results, here, spot)

    def _write(self, results: Sequence[int], known: dict[Term, ir.Value], spot: Spot) -> None:
        b, fold = self.b, self.fold
        for number, value in zip(
            results, self._values([self._terms[n] for n in results], known, spot)
        ):
            spec, buffer = fold.results[number], self._buffers[len(fold.operands) + number]
            repeated = (at for at, size in zip(spot.position, spec.shape) if size == 1)
            with b.when(b.all(*(b.less(at, 1) for at in repeated))):
                value = Value(with_lanes(value, self._lanes(spec, spot)))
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
        b, fold = self.b, self.fold
        if term.op == "operand":
            spec = fold.operands[term.number]
            return b.load(
                self._buffers[term.number],
                self._offset(spec, spot),
                self._lanes(spec, spot),
                spot.count,
            )
        if term.op == "count":
            size = functools.reduce(b.times, (self.extent(spot, a) for a in range(len(fold.shape))))
            return self._number(size, term.dtype)
        if term.op == "position":
            first = self._number(spot.position[term.number], term.dtype)
            if spot.lanes == 1 or term.number < len(fold.shape) - 1:
                return first
            steps = [arith.constant(first.type, lane) for lane in range(spot.lanes)]
            first = with_lanes(first, spot.lanes)
            return arith.addi(first, vector.from_elements(first.type, steps))
        return None

    def _number(self, index: Index, dtype: DType) -> Value:
        whole = index_type(max(map(example, (self.fold.group_size, *self.fold.shape))))
        return self._formula(
            operand(0, whole).to(dtype), self.b.to_integer(index, element_type(whole))
        )

    def _lanes(self, spec: TensorSpec, spot: Spot) -> int:
        return spot.lanes if spec.shape[-1] == self.fold.shape[-1] else 1

    def _offset(self, spec: TensorSpec, spot: Spot) -> Index:
        axes = zip(spec.shape, spec.strides, self.fold.shape, spot.position, spot.parts)
        return sum(
            (at if n == size else part) * stride for n, stride, size, at, part in axes if n != 1
        )


def _scan_step(scan: Term) -> tuple[Term, Term, Term]:
    """Its value, and the next total and what rounding has lost of that, by Knuth's two-sum."""
    total, lost, element = (operand(n, scan.dtype) for n in range(3))
    after = COMBINE[SCANS[scan.op]](total, element)
    if scan.op != "cumsum" or not scan.is_float:
        return total if scan.number else after, after, lost
    taken = after - total
    lost_after = lost + ((total - (after - taken)) + (element - taken))
    rounded, rest = (total, lost) if scan.number else (after, lost_after)
    return where(abs(rest) < math.inf, rounded + rest, rounded), after, lost_after
