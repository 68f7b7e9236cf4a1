"""The target-independent part of a map's kernel. A backend only assigns elements to workers."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeVar

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.core.artifact import Dispatch
from stridewise.core.sizes import common_factor
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.evaluation import as_stored, with_lanes
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.ir.terms import Term
from stridewise.passes.ir.torch_ir import element_type
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.maps.problem import PREVIOUS, Map, parts_of_put

V = TypeVar("V")


class MapGenerator(Generator[Map, T]):
    """The base of each backend's map generator, which supplies only the kernel's loops."""

    family = Map

    @abstractmethod
    def loops(self, problems: Sequence[Map]) -> Loops:
        """Return a kernel body that covers each map's grid with `Elements`.

        Its buffers are the operands of all the maps, and then their results.
        """

    def lower(
        self, library: KernelLibrary, problem: Map, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        return self.lower_together(library, [problem], [operands])

    def lower_together(
        self,
        library: KernelLibrary,
        problems: Sequence[Map],
        operands: Sequence[Sequence[ir.Value]],
    ) -> list[ir.Value]:
        """Emit one launch for independent maps, of which those that work in place come first."""
        pairs = list(zip(problems, operands))
        read = [value for problem, own in pairs for value in own[: len(problem.operands)]]
        updated = [value for problem, own in pairs for value in own[len(problem.operands) :]]
        kernel = Launch(tuple(problems), _described(problems), self.loops(problems))
        return library.launch(kernel, [*read, *updated])


def each_with_its_own(problems: Sequence[Map], items: Sequence[V]) -> Iterator[tuple[Map, list[V]]]:
    """Yield each map of a launch with its share of `items`: its operands', then its result's."""
    operands, results = iter(items), items[-len(problems) :]
    for problem, result in zip(problems, results):
        yield problem, [*itertools.islice(operands, len(problem.operands)), result]


def _described(problems: Sequence[Map]) -> Dispatch:
    each = [problem.dispatch for problem in problems]
    if len(each) == 1:
        return each[0]
    first = min(each, key=lambda dispatch: dispatch.kind == "copy")
    return Dispatch(
        f"{first.name}_and_{len(each) - 1}",
        first.kind,
        flops=sum(dispatch.flops or 0 for dispatch in each),
        bytes=sum(dispatch.bytes or 0 for dispatch in each),
        operands=(*(s for p in problems for s in p.operands), *(p.result for p in problems)),
        written=len(each),
    )


class Elements:
    """Emits a map for `count` neighbours along the last axis from `position`, in one vector."""

    def __init__(
        self,
        b: Builder,
        problem: Map,
        buffers: Sequence[Buffer],
        position: Sequence[Index],
        lanes: int,
        count: Index,
    ) -> None:
        self._b, self._problem, self._buffers = b, problem, buffers
        self._position, self._lanes, self._count = position, lanes, count

    def emit(self) -> None:
        """Emit the loads, the term and the store for these elements."""
        b, at = self._b, self._problem.target.at(self._position)
        term, shift, unit = parts_of_put(self._problem.term)
        if shift is None:
            self._store(term, at)
            return
        value, is_wanted = b.evaluate(
            [shift := as_stored([shift])[0], shift >= 0], {}, self._special
        )
        with b.when(is_wanted):
            moved = b.from_integer(value, self._problem.result.elements)
            # Written as a multiple, so that vector stores are known to be aligned.
            factor = common_factor(unit, self._lanes)
            self._store(term, at + moved // factor * factor if unit else at)

    def _store(self, term: Term, at: Index) -> None:
        b, target = self._b, self._problem.target
        (value,) = b.evaluate(as_stored([term]), {}, self._special)
        value = Value(with_lanes(value, self._lanes))
        if target.strides[-1] == 1 or self._lanes == 1:
            b.store(value, self._buffers[-1], at, self._count)
            return
        for lane in range(self._lanes):
            with b.when(b.less(lane, self._count)):
                b.store(b.lane(value, lane), self._buffers[-1], at + lane * target.strides[-1])

    def _special(self, term: Term, *args: ir.Value) -> ir.Value | None:
        b = self._b
        if term.op == "fetch":
            return self._fetched(term, Value(args[0]))
        if term.op == PREVIOUS:
            target = self._problem.target
            return self._read(-1, target.at(self._position), target.strides[-1])
        if term.op not in ("operand", "position"):
            return None
        strided = self._problem.accesses[term.number]
        at, step = strided.at(self._position), strided.strides[-1]
        if term.op == "operand":
            return self._read(term.number, at, step)
        first = b.to_integer(at, kind := element_type(term.dtype))
        if not step or self._lanes == 1:
            return first
        steps = b.pack([b.to_integer(lane * step, kind) for lane in range(self._lanes)])
        return arith.addi(with_lanes(first, self._lanes), steps)

    def _read(self, number: int, at: Index, step: int) -> ir.Value:
        b, buffer, lanes = self._b, self._buffers[number], self._lanes
        if not step or lanes == 1:
            return b.load(buffer, at)
        if step == 1 and b.takes_vectors(buffer):
            return b.load(buffer, at, lanes, self._count)
        return b.pack([b.load(buffer, at + b.min(n, self._count - 1) * step) for n in range(lanes)])

    def _fetched(self, term: Term, places: Value) -> ir.Value:
        b, elements = self._b, self._problem.operands[term.number].elements
        step, _ = self._problem.along_rows.get(term.args[0], (None, None))
        if step is not None:
            return self._read(term.number, b.from_integer(b.lane(places, 0), elements), step)
        if self._count != self._lanes:
            places = b.select(b.mask(self._count, self._lanes), places, b.splat(places.type, 0))
        each = (b.from_integer(b.lane(places, lane), elements) for lane in range(places.lanes))
        return b.pack([b.load(self._buffers[term.number], at) for at in each])
