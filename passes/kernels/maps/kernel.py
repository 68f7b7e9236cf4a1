"""The target-independent part of a map's kernel. A backend only assigns elements to workers."""

from abc import abstractmethod
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.core.sizes import common_factor
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.evaluation import as_stored, with_lanes
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.ir.terms import Term
from stridewise.passes.ir.torch_ir import element_type
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.maps.group import Bound, MapGroup
from stridewise.passes.kernels.maps.problem import PREVIOUS, Map, parts_of_put


class MapGenerator(Generator[Map, T]):
    """The base of each backend's map generator, which supplies only the kernel's loops."""

    family = Map

    @abstractmethod
    def loops(self, group: MapGroup) -> Loops:
        """Return a kernel body on the group's tensors, which covers each run with `emit_run`."""

    def lower(
        self, library: KernelLibrary, problem: Map, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        return self.lower_together(library, MapGroup.of(problem), operands)

    def lower_together(
        self, library: KernelLibrary, group: MapGroup, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Emit a group's launch, given the tensors that it only reads and then those it updates."""
        return library.launch(Launch(group, group.dispatch, self.loops(group)), operands)


def emit_run(
    b: Builder,
    run: Sequence[Bound],
    buffers: Sequence[Buffer],
    position: Sequence[Index],
    lanes: int,
    count: Index,
) -> None:
    """Emit each map of a run for `count` neighbours along the last axis, from `position` on."""
    for problem, slots in run:
        Elements(b, problem, [buffers[slot] for slot in slots], position, lanes, count).emit()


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
