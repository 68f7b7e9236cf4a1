"""Stencil kernels on the CPU. Vectors run along the channels, or else along the rows of a pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from iree.compiler.dialects import arith

from stridewise.core.dtypes import F32
from stridewise.core.sizes import smallest
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, share_of, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels import stencil
from stridewise.passes.kernels.stencil import Element, Formula, Sliding, StencilGenerator
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops

_LEAST_FOR_A_WORKGROUP = 8192
_CHANNELS = 1
_LONGEST_STEP = 4


@dataclass(frozen=True)
class _Row(Element):
    """A vector of results along the last axis, whose reads are bounds-checked lane by lane."""

    step: int = 1

    def read(self, operand: int, spatial: Sequence[Index]) -> tuple[Value, Condition]:
        b, spec, span = self.b, self.specs[operand], self.lanes * self.step
        *outer, (start, length) = zip(spatial, spec.shape[2:])
        before, within = (b.mask(b.clamp(end - start, 0, span), span) for end in (0, length))
        inside = arith.xori(before, within)
        row_exists = b.all(*(b.within(at, size) for at, size in outer))
        position = (*self.position[:2], *(b.clamp(at, 0, size - 1) for at, size in outer), start)
        values = b.load_where(self.buffers[operand], stencil.offset_in(spec, position), inside)
        exists = b.select(row_exists, Value(inside), Value(b.mask(0, span)))
        taken = range(0, span, self.step)
        return b.convert(b.shuffle(values, values, taken), spec.dtype, F32), b.shuffle(
            exists, exists, taken
        )


class CpuStencils(StencilGenerator[CpuTarget]):
    """Generates CPU kernels for ops with a formula for each result, such as pools and resizes."""

    def loops(self, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
        result = specs[-1]
        *outer, middle, inner = result.memory_shape
        vectors = all(spec.order[-1] == _CHANNELS for spec in specs)
        in_rows = all(spec.order[-1] == len(spec.shape) - 1 for spec in specs)
        slides = in_rows and isinstance(formula, Sliding) and formula.step <= _LONGEST_STEP
        make = partial(_Row, step=formula.step) if slides else Element  # type: ignore[attr-defined]
        rows = math.prod(outer)
        worthwhile = ceil_div(result.elements, _LEAST_FOR_A_WORKGROUP)
        workgroups = smallest(rows, worthwhile, self.target.most_workgroups)

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            lanes = b.lanes if vectors or slides else 1
            for row in b.loop(*share_of(b.workgroup, workgroups, rows)):
                start = unflatten(row, outer)
                for step in b.loop(middle):
                    for first, count in b.pieces(inner, lanes):
                        position = result.permutation.inverse()((*start, step, first))
                        element = make(b, position, specs, buffers, lanes, count)
                        element.write(formula(element))

        return cpu_loops(self.target, workgroups, emit)
