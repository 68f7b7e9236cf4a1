"""Pointwise kernels, with a thread for each element."""

from collections.abc import Sequence

from stridewise.passes.backends.gpu.builder import GpuBuilder, gpu_loops
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ops.pointwise import Element, Formula, PointwiseGenerator
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import GpuTarget

_THREADS = 128


class GpuPointwise(PointwiseGenerator[GpuTarget]):
    def loops(self, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
        result = specs[-1]

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            number = b.workgroup * _THREADS + b.thread
            with b.when(b.less(number, result.elements)):
                position = result.permutation.inverse()(unflatten(number, result.memory_shape))
                element = Element(b, position, specs, buffers)
                element.write(formula(element))

        workgroups = ceil_div(result.elements, _THREADS)
        return gpu_loops(self.target, workgroups, _THREADS, max(s.elements for s in specs), emit)
