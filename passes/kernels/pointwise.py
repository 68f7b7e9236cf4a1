"""Kernels in which each element of the result is computed by itself, for every target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stridewise.passes.kernels.builder import Buffer, Builder, Value
from stridewise.passes.kernels.cpu.launches import cpu_loops
from stridewise.passes.kernels.cpu.view import CpuBuilder
from stridewise.passes.kernels.gpu.builder import GpuBuilder
from stridewise.passes.kernels.gpu.launches import gpu_loops
from stridewise.passes.kernels.index import Condition, Index, ceil_div, unflatten
from stridewise.passes.kernels.library import Loops
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import CpuTarget, GpuTarget, Target

_GPU_THREADS = 128
_LEAST_FOR_A_WORKGROUP = 8192
_CHANNELS = 1


@dataclass(frozen=True)
class Element:
    """One element of the result, or on a CPU a vector of `count` channels from it on."""

    b: Builder
    position: Sequence[Index]
    specs: Sequence[TensorSpec]
    buffers: Sequence[Buffer]
    lanes: int = 1
    count: Index | None = None

    def constant(self, number: float) -> Value:
        return self.b.constant(number, self.lanes)

    def read(self, operand: int, spatial: Sequence[Index]) -> tuple[Value, Condition]:
        """At this batch and channel. The value is arbitrary unless the position exists."""
        b, spec = self.b, self.specs[operand]
        pairs = list(zip(spatial, spec.shape[2:]))
        position = (*self.position[:2], *(b.clamp(at, 0, size - 1) for at, size in pairs))
        value = b.load(self.buffers[operand], _offset(spec, position), self.lanes, self.count)
        return value, b.all(*(b.within(at, size) for at, size in pairs))

    def write(self, value: Value) -> None:
        self.b.store(value, self.buffers[-1], _offset(self.specs[-1], self.position), self.count)


Formula = Callable[[Element], Value]


def pointwise(target: Target, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
    """`specs` ends with the result. All have the same batch and channels."""
    if isinstance(target, CpuTarget):
        return _on_cpu(target, specs, formula)
    return _on_gpu(target, specs, formula)


def _offset(spec: TensorSpec, position: Sequence[Index]) -> Index:
    return sum(at * stride for at, stride in zip(position, spec.strides))


def _on_cpu(target: CpuTarget, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
    result = specs[-1]
    *outer, middle, inner = result.memory_shape
    vectors = all(spec.order[-1] == _CHANNELS for spec in specs)
    rows = math.prod(outer)
    workgroups = min(rows, ceil_div(result.elements, _LEAST_FOR_A_WORKGROUP), 8 * target.cores)

    def emit(b: CpuBuilder, *buffers: Buffer) -> None:
        group, lanes = b.workgroup_id(workgroups), b.lanes if vectors else 1
        for row in b.loop(group * rows // workgroups, (group + 1) * rows // workgroups):
            start = unflatten(row, outer)
            for step in b.loop(middle):
                for first, count in b.pieces(inner, lanes):
                    position = result.permutation.inverse()((*start, step, first))
                    element = Element(b, position, specs, buffers, lanes, count)
                    element.write(formula(element))

    return cpu_loops(target, workgroups, emit)


def _on_gpu(target: GpuTarget, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
    result = specs[-1]

    def emit(b: GpuBuilder, buffers: Sequence[Buffer]) -> None:
        number = b.workgroup * _GPU_THREADS + b.thread
        with b.when(b.less(number, result.elements)):
            position = result.permutation.inverse()(unflatten(number, result.memory_shape))
            element = Element(b, position, specs, buffers)
            element.write(formula(element))

    workgroups = ceil_div(result.elements, _GPU_THREADS)
    return gpu_loops(target, workgroups, _GPU_THREADS, max(s.elements for s in specs), emit)
