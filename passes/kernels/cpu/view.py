"""Strided windows on flat memory, and the builder that CPU kernels use."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, memref, vector

from stridewise.passes.kernels.builder import Buffer, Builder, Value, lanes_of
from stridewise.passes.kernels.epilogue import apply_epilogue
from stridewise.passes.kernels.index import Index, bounds
from stridewise.passes.targets import CpuTarget

TRANSLATION = "pipeline = #iree_cpu.pipeline<Default>"

# These round to the exponents of zero and of infinity.
_EXP_RANGE = (-88, 89)
# Adding it leaves the nearest integer, with a float's bias, in the lowest bits.
_ROUNDS_TO_AN_EXPONENT = 1.5 * 2**23 + 127
# A minimax fit within ln(2) / 2 of zero, to a relative error of 1e-7.
_EXP_TERMS = (0.0082902294, 0.0418983901, 0.166676401, 0.499991461, 0.999999705, 1.0)


class CpuBuilder(Builder):
    # Generators unroll as far as the registers allow, and LLVM going further spills them.
    loop_attributes = {"loop_annotation": "#llvm.loop_annotation<unroll = <disable = true>>"}  # noqa: RUF012

    def __init__(self, target: CpuTarget) -> None:
        super().__init__()
        self.lanes = target.lanes

    def exp(self, value: Value) -> Value:
        """Half the instructions of IREE's. It gives 0 below -87.7, and infinity from 88.4."""
        low, high = (self.like(value, limit) for limit in _EXP_RANGE)
        value = self.select(self.below(value, low), low, value)
        value = self.select(self.below(high, value), high, value)
        rounder = self.like(value, _ROUNDS_TO_AN_EXPONENT)
        rounded = self.fma(value, self.like(value, 1 / math.log(2)), rounder)
        rest = self.fma(self.sub(rounded, rounder), self.like(value, -math.log(2)), value)
        series = self.like(value, _EXP_TERMS[0])
        for term in _EXP_TERMS[1:]:
            series = self.fma(series, rest, self.like(value, term))
        words = self._shaped(ir.IntegerType.get_signless(32), lanes_of(value))
        power = arith.shli(arith.bitcast(words, rounded), self.splat(words, 23))
        return self.mul(series, arith.bitcast(value.type, power))

    def prefetch(self, buffer: Buffer, at: Index) -> None:
        """Into L2. It never faults, wherever `at` points."""
        memref.prefetch(buffer.memref, [self.address(at)], False, 2, True)

    def stream(self, value: Value, memory: Value, at: Index) -> None:
        """Stores a whole register past the caches. `at` has to be aligned to one."""
        vector.store(value, memory, [self.address(at)], nontemporal=True, alignment=4 * self.lanes)

    def scratch(self, elements: int) -> Buffer:
        """Memory of this thread's own. It is not cleared between workgroups."""
        return self.allocate(elements, "#iree_codegen.workgroup_local")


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
    """The steps to apply on the way out, and views of the tensors that they read."""

    steps: Sequence[str] = ()
    extras: Sequence[View] = ()

    def at(self, position: Mapping[str, Index]) -> Epilogue:
        return Epilogue(self.steps, [extra.at(position) for extra in self.extras])

    def apply(self, b: CpuBuilder, value: Value, lane: str, count: Index) -> Value:
        return apply_epilogue(b, self.steps, value, (e.load(b, lane, count) for e in self.extras))


NO_EPILOGUE = Epilogue()
