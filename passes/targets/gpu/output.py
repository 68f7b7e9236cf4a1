"""Selects a workgroup's phase of a convolution, and stores its results through the epilogue."""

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
    """Yield phase `number` once for each family of phases, so that each gets a copy of the code.

    At run time only the copy whose family holds that phase executes.
    """
    first = 0
    for family in phase_families(nest.phases):
        sizes = [len(phases) for phases in family.values()]
        with b.when(b.within(number - first, math.prod(sizes))):
            members = unflatten(b.clamp(number - first, 0, math.prod(sizes) - 1), sizes)
            yield {axis: PhaseAt.of(b, family[axis], at) for axis, at in zip(family, members)}
        first += math.prod(sizes)


@dataclass(frozen=True)
class Output:
    """A portable kernel's result, with its epilogue and the `extras` that the epilogue reads."""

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
        """Apply the epilogue to the `buffer.width` neighbours in `run`, and store them at once."""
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
