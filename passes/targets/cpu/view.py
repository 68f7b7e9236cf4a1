"""Strided windows on flat memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stridewise.core.sizes import typical
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, bounds
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.gemm.epilogue import apply_epilogue
from stridewise.passes.targets.cpu.builder import CpuBuilder


@dataclass(frozen=True)
class Edge:
    """A coordinate that moves with the loops, and is in the tensor only from 0 up to `size`."""

    coordinate: Index
    steps: Mapping[str, int]
    size: int

    def at(self, position: Mapping[str, Index]) -> Edge:
        moved = sum(position.get(axis, 0) * step for axis, step in self.steps.items())
        return replace(self, coordinate=self.coordinate + moved)


@dataclass(frozen=True)
class Panels:
    """An axis that is cut into pieces of `width` neighbours, which lie `stride` apart."""

    axis: str
    width: int
    stride: int


@dataclass(frozen=True)
class View:
    """An axis that has no stride here is broadcast.

    A `padded` view is our own memory, where a vector may be read past the end of its row.
    Beyond its `edges` lies padding, which has no memory.
    """

    buffer: Buffer
    offset: Index
    strides: Mapping[str, int]
    padded: bool = False
    edges: Sequence[Edge] = ()
    panels: Panels | None = None

    def stride(self, axis: str) -> int:
        return self.strides.get(axis, 0)

    def distance(self, axis: str) -> int:
        """For ordering axes."""
        return typical(self.stride(axis))

    def at(self, position: Mapping[str, Index]) -> View:
        moved = sum(index * self.stride(axis) for axis, index in position.items())
        if panels := self.panels:
            moved += position.get(panels.axis, 0) // panels.width * (panels.stride - panels.width)
        edges = [edge.at(position) for edge in self.edges]
        return View(self.buffer, self.offset + moved, self.strides, self.padded, edges, panels)

    def shifted(self, elements: Index) -> View:
        return replace(self, offset=self.offset + elements)

    def load(self, b: CpuBuilder, lane: str, count: Index) -> Value:
        """A vector along `lane`. Its lanes from `count` on hold anything."""
        stride, lanes = self.stride(lane), b.lanes
        if stride == 0:
            return b.broadcast(b.load(self.buffer, self.offset), lanes)
        if stride == 1:
            return b.load(self.buffer, self.offset, lanes, None if self.padded else count)
        if stride == 2 and self.padded:
            halves = (b.load(self.buffer, self.offset + start, lanes) for start in (0, lanes))
            return b.shuffle(next(halves), next(halves), range(0, 2 * lanes, 2))
        offsets = (self.offset + b.min(number, count - 1) * stride for number in range(lanes))
        return b.pack([b.load(self.buffer, offset) for offset in offsets])

    def store(self, b: CpuBuilder, value: Value, lane: str, count: Index) -> None:
        stride = self.stride(lane)
        if stride == 1:
            b.store(value, self.buffer, self.offset, count)
            return
        for number in range(bounds(count)[1]):
            with b.when(b.less(number, count)):
                b.store(b.lane(value, number), self.buffer, self.offset + number * stride)


@dataclass(frozen=True)
class Epilogue:
    """The term to apply before the store, and views of the extra tensors that it reads."""

    term: Term | None = None
    extras: Sequence[View] = ()

    def at(self, position: Mapping[str, Index]) -> Epilogue:
        return Epilogue(self.term, [extra.at(position) for extra in self.extras])

    def apply(self, b: CpuBuilder, value: Value, lane: str, count: Index) -> Value:
        return apply_epilogue(b, self.term, value, (e.load(b, lane, count) for e in self.extras))


NO_EPILOGUE = Epilogue()
