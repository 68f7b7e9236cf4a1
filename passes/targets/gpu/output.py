"""How a workgroup picks its phase of a product, and stores its results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, unflatten
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.gemm.addressing import Phases, Position, addressing
from stridewise.passes.kernels.gemm.epilogue import apply_epilogue
from stridewise.passes.kernels.gemm.nest import Nest
from stridewise.passes.kernels.gemm.phases import PhaseAt, phase_families
from stridewise.passes.targets.gpu.builder import GpuBuilder


def select_phase(b: GpuBuilder, nest: Nest, number: Index) -> Iterator[dict[str, PhaseAt]]:
    """Emits the caller's code once for each family of phases. `number` picks one phase."""
    first = 0
    for family in phase_families(nest.phases):
        sizes = [len(phases) for phases in family.values()]
        with b.when(b.within(number - first, math.prod(sizes))):
            members = unflatten(b.clamp(number - first, 0, math.prod(sizes) - 1), sizes)
            yield {axis: PhaseAt.of(b, family[axis], at) for axis, at in zip(family, members)}
        first += math.prod(sizes)


@dataclass(frozen=True)
class Output:
    """Stores results through the epilogue, whose tensors are `extras`."""

    nest: Nest
    buffer: Buffer
    epilogue: Term | None
    extras: Sequence[Buffer]

    def store(
        self,
        b: GpuBuilder,
        phases: Phases,
        split: Index,
        run: Sequence[tuple[Position, Value]],
        valid: Condition,
    ) -> None:
        """`run` has the `buffer.width` neighbours of one access."""
        nest, first = self.nest, run[0][0]
        result = addressing(nest, nest.result, phases)
        extras = [addressing(nest, nest.result, phases, strides) for strides in nest.extras]
        with b.when(b.all(valid, result.exists(b, first))):
            values = []
            for position, value in run:
                pairs = zip(self.extras, extras)
                operands = (b.read(buffer, at.offset.at(position))[0] for buffer, at in pairs)
                values.append(apply_epilogue(b, self.epilogue, value, operands))
            b.write(values, self.buffer, result.offset.at(first) + split * nest.result.elements)
