"""Stencil kernels, such as pooling and resizing, on a GPU."""

from collections.abc import Sequence

from stridewise.core.sizes import common_factor
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels.stencil import Element, Formula, StencilGenerator
from stridewise.passes.targets.gpu.builder import GpuBuilder, thread_for_each, widest_access

_CHANNELS = 1


class GpuStencils(StencilGenerator[GpuTarget]):
    """Generates stencils with a thread for each element, or for each vector of channels."""

    def loops(self, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
        result, lanes = specs[-1], 1
        if all(spec.order[-1] == _CHANNELS for spec in specs):
            lanes = common_factor(widest_access(self.target, specs), result.shape[_CHANNELS])
        *outer, inner = result.memory_shape

        def emit(b: GpuBuilder, number: Index, *buffers: Buffer) -> None:
            *start, vector = unflatten(number, [*outer, inner // lanes])
            position = result.permutation.inverse()((*start, vector * lanes))
            element = Element(b, position, specs, buffers, lanes)
            element.write(formula(element))

        widths = [lanes] * len(specs)
        return thread_for_each(self.target, result.elements // lanes, specs, widths, emit)
