"""Pointwise kernels. Vectors run along the channels, where those are innermost."""

import math
from collections.abc import Sequence

from stridewise.passes.backends.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, share_of, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ops.pointwise import Element, Formula, PointwiseGenerator
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import CpuTarget
from stridewise.sizes import smallest

_LEAST_FOR_A_WORKGROUP = 8192
_CHANNELS = 1


class CpuPointwise(PointwiseGenerator[CpuTarget]):
    def loops(self, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
        result = specs[-1]
        *outer, middle, inner = result.memory_shape
        vectors = all(spec.order[-1] == _CHANNELS for spec in specs)
        rows = math.prod(outer)
        workgroups = smallest(
            rows, ceil_div(result.elements, _LEAST_FOR_A_WORKGROUP), 8 * self.target.cores
        )

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            lanes = b.lanes if vectors else 1
            for row in b.loop(*share_of(b.workgroup, workgroups, rows)):
                start = unflatten(row, outer)
                for step in b.loop(middle):
                    for first, count in b.pieces(inner, lanes):
                        position = result.permutation.inverse()((*start, step, first))
                        element = Element(b, position, specs, buffers, lanes, count)
                        element.write(formula(element))

        return cpu_loops(self.target, workgroups, emit)
