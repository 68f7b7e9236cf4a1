"""Copies an operand into the order, and the whole chunks, that the pipeline can read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from stridewise.passes.kernels.builder import Buffer
from stridewise.passes.kernels.cuda.dimension import Dimension
from stridewise.passes.kernels.cuda.product import Operand, Product
from stridewise.passes.kernels.cuda.ptx import PtxBuilder
from stridewise.passes.kernels.gpu.addressing import Linear, addressing
from stridewise.passes.kernels.index import Index, ceil_div, spread

THREADS = 256


@dataclass(frozen=True)
class Packer:
    """A thread gathers one chunk. The packed tensor is a stack of runs."""

    product: Product
    operand: Operand

    @cached_property
    def run(self) -> Dimension:
        axes = self.operand.tensor.axes
        own = {axis: axes[axis].size for axis in self.product.runs[self.operand.along]}
        return Dimension({}, own, self.product.chunk)

    @cached_property
    def stack(self) -> Dimension:
        axes = self.operand.tensor.axes.items()
        return Dimension({axis: at.size for axis, at in axes if axis not in self.run.run})

    @property
    def elements(self) -> int:
        return self.stack.size * self.run.padded_run

    @cached_property
    def _work(self) -> dict[str, int]:
        """Neighbouring threads follow the source's memory, but in pairs that write a sector."""
        assert self.operand.source
        chunks = self.run.padded_run // self.product.chunk
        innermost = self.operand.source.innermost
        if innermost in self.run.run or chunks < 4:
            return {"outer": self.stack.size, "pairs": 1, "inner": 1, "chunk": chunks}
        axes = self.stack.axes
        strides = self.operand.source.strides
        first = min(
            at
            for at, axis in enumerate(axes)
            if axis == innermost
            or (
                self.stack.outer[axis] > 1
                and strides[axis] < min(strides[a] for a in self.run.run if self.run.run[a] > 1)
            )
        )
        inner = math.prod(self.stack.outer[axis] for axis in axes[first:])
        return {
            "outer": self.stack.size // inner,
            "pairs": ceil_div(chunks, 2),
            "inner": inner,
            "chunk": 2,
        }

    @property
    def workgroups(self) -> int:
        return ceil_div(math.prod(self._work.values()), THREADS)

    def emit(self, b: PtxBuilder, buffers: Sequence[Buffer]) -> None:
        (source, packed), product, work = buffers, self.product, self._work
        assert self.operand.source
        unfolded = {axis: product.nest.phases[axis][0] for axis in self.operand.unfolded}
        where = addressing(product.nest, self.operand.source, unfolded)
        number = b.workgroup * THREADS + b.thread
        at = spread(number, work)
        level = at["outer"] * work["inner"] + at["inner"]
        first = (at["pairs"] * work["chunk"] + at["chunk"]) * product.chunk

        def weigh(linear: Linear, index: Index) -> Index:
            halves = self.stack.weigh(level, linear.scales), self.run.weigh(index, linear.scales)
            return linear.constant + b.settled(halves[0]) + halves[1]

        with b.when(b.all(b.less(level, self.stack.size), b.less(first, self.run.padded_run))):
            values = []
            for index in (first + lane for lane in range(product.chunk)):
                guards = (
                    b.within(weigh(guard, index), size)
                    for guard, size in where.guards
                    if set(guard.scales) & set(unfolded)
                )
                valid = b.all(b.less(index, self.run.size), *guards)
                values += b.read_stored(source, weigh(where.offset, index), valid)
            if product.element_bytes == 4:
                words = list(map(b.to_tf32, values))
            else:
                words = [b.paired(*pair) for pair in zip(values[::2], values[1::2])]
            b.store_global(b.locate(packed, level * self.run.padded_run + first), words, True)
