"""Pointwise kernels, with a thread for each element, or for each vector of channels."""

import math
from collections.abc import Sequence

from stridewise.passes.backends.gpu.builder import GpuBuilder, gpu_loops, widest_access
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ops.pointwise import Element, Formula, PointwiseGenerator
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import GpuTarget

_THREADS, _CHANNELS = 128, 1


class GpuPointwise(PointwiseGenerator[GpuTarget]):
    def loops(self, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
        result, lanes = specs[-1], 1
        if all(spec.order[-1] == _CHANNELS for spec in specs):
            lanes = math.gcd(widest_access(self.target, specs), result.shape[_CHANNELS])
        *outer, inner = result.memory_shape

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            number = b.workgroup * _THREADS + b.thread
            with b.when(b.less(number, result.elements // lanes)):
                *start, vector = unflatten(number, [*outer, inner // lanes])
                position = result.permutation.inverse()((*start, vector * lanes))
                element = Element(b, position, specs, buffers, lanes)
                element.write(formula(element))

        workgroups, largest = (
            ceil_div(result.elements, lanes * _THREADS),
            max(s.elements for s in specs),
        )
        return gpu_loops(self.target, workgroups, _THREADS, largest, emit, [lanes] * len(specs))
