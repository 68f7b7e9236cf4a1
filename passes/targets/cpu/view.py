"""Strided views of flat buffers, with named axes, and the epilogue that is applied at a store."""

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
    """A bounds check: a coordinate that moves with the loops, and is valid in [0, `size`)."""

    coordinate: Index
    steps: Mapping[str, int]
    size: int

    def at(self, position: Mapping[str, Index]) -> Edge:
        """Return the edge with its coordinate advanced to the loops' `position`."""
        moved = sum(position.get(axis, 0) * step for axis, step in self.steps.items())
        return replace(self, coordinate=self.coordinate + moved)


@dataclass(frozen=True)
class Panels:
    """The split of an axis into panels of `width` contiguous elements, which lie `stride` apart."""

    axis: str
    width: int
    stride: int


@dataclass(frozen=True)
class View:
    """An offset into a buffer, with a stride for each named axis. Any other axis is broadcast.

    A `padded` view is our own memory, where a vector may be read past the end of its row. Beyond a
    view's `edges` lies the convolution's padding, which has no memory.
    """

    buffer: Buffer
    offset: Index
    strides: Mapping[str, int]
    padded: bool = False
    edges: Sequence[Edge] = ()
    panels: Panels | None = None

    def stride(self, axis: str) -> int:
        """Return the stride of `axis` in elements, which is 0 if it is broadcast."""
        return self.strides.get(axis, 0)

    def distance(self, axis: str) -> int:
        """Return the stride of `axis` at typical sizes, as a key for ordering axes."""
        return typical(self.stride(axis))

    def at(self, position: Mapping[str, Index]) -> View:
        """Return the view that starts at `position` in this one."""
        moved = sum(index * self.stride(axis) for axis, index in position.items())
        if panels := self.panels:
            moved += position.get(panels.axis, 0) // panels.width * (panels.stride - panels.width)
        edges = [edge.at(position) for edge in self.edges]
        return View(self.buffer, self.offset + moved, self.strides, self.padded, edges, panels)

    def shifted(self, elements: Index) -> View:
        """Return the view with `elements` added to its offset."""
        return replace(self, offset=self.offset + elements)

    def load(self, b: CpuBuilder, lane: str, count: Index) -> Value:
        """Load a vector along `lane`. Its lanes from `count` on are undefined."""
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
        """Store the first `count` lanes of `value` along `lane`."""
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
        """Return the epilogue with each of its views moved to `position`."""
        return Epilogue(self.term, [extra.at(position) for extra in self.extras])

    def apply(self, b: CpuBuilder, value: Value, lane: str, count: Index) -> Value:
        """Return the term applied to `value` and to the matching vector of each extra tensor."""
        return apply_epilogue(b, self.term, value, (e.load(b, lane, count) for e in self.extras))


NO_EPILOGUE = Epilogue()
