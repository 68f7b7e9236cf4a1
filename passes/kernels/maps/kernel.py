"""The target-independent part of a map's kernel. A backend only assigns elements to workers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.evaluation import as_stored, with_lanes
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.ir.terms import Term
from stridewise.passes.ir.torch_ir import element_type
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.maps.problem import Map


class MapGenerator(Generator[Map, T]):
    """The base of each backend's map generator, which supplies only the kernel's loops."""

    family = Map

    @abstractmethod
    def loops(self, problem: Map) -> Loops:
        """Return a kernel body that covers the map's grid with `Elements`."""

    def lower(
        self, library: KernelLibrary, problem: Map, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        body = self.loops(replace(problem, term=as_stored([problem.term])[0]))
        return library.launch(Launch(problem, problem.dispatch, body), operands)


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
        b, target = self._b, self._problem.target
        (value,) = b.evaluate([self._problem.term], {}, self._special)
        value, at = Value(with_lanes(value, self._lanes)), target.at(self._position)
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
