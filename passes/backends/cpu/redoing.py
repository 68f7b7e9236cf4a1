"""Winograd mixes the inputs of a tile, and so spreads a NaN or an infinity. This takes it back."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stridewise.passes.backends.cpu.builder import CpuBuilder
from stridewise.passes.backends.cpu.copying import is_finite
from stridewise.passes.backends.cpu.plan import Plan
from stridewise.passes.backends.cpu.staging import Block
from stridewise.passes.backends.cpu.view import View
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, spread
from stridewise.passes.ops.products.addressing import Phases, Position, addressing, loop_extents
from stridewise.passes.ops.products.nest import Nest
from stridewise.sizes import typical


@dataclass(frozen=True)
class Redo:
    """For one block of the result, which sums the reduction's `chunks` from the first to beyond."""

    b: CpuBuilder
    plan: Plan
    plain: Nest
    operands: Sequence[Buffer]
    numbers: Mapping[str, Index]
    chunks: tuple[Index, Index]

    def where_not_finite(
        self, staged: View, corner: Mapping[str, Index], extents: Mapping[str, Index]
    ) -> None:
        """Each such element is summed again, plainly. A finite one has met no such input."""
        b = self.b
        with b.when(b.negated(is_finite(b, staged, extents))):
            for at in b.loops(extents):
                value = b.load(staged.buffer, offset := staged.at(at).offset)
                with b.when(b.negated(b.below(b.abs(value), b.constant(math.inf)))):
                    for phases, position in self._in_phases({a: corner[a] + at[a] for a in at}):
                        b.store(self._sum(phases, position), staged.buffer, offset)

    def _in_phases(self, element: Position) -> Iterator[tuple[Phases, Position]]:
        """The body runs for the phases that an element of the result is in, at its position."""
        b, axes = self.b, self.plain.result.axes
        for chosen in itertools.product(*self.plain.phases.values()):
            phases = dict(zip(self.plain.phases, chosen))
            strided = {a: axes[a].step for a in phases if a in axes and axes[a].step > 1}
            own = (b.within(element[a] % n - phases[a].first, 1) for a, n in strided.items())
            with b.when(b.all(*own)):
                yield phases, {a: at // strided.get(a, 1) for a, at in element.items()}

    def _sum(self, phases: Phases, position: Position) -> Value:
        b, plan, plain = self.b, self.plan, self.plain
        whole, total = loop_extents(plain, phases), {0: b.constant(0)}
        for chunk in b.loop(*self.chunks, total):
            block = Block.at(b, plan, {**self.numbers, **spread(chunk, plan.chunk_counts)})
            ranges: dict[str, tuple[Index, Index]] = {}
            for axis in sorted(
                whole.keys() - position.keys(), key=lambda axis: (typical(whole[axis]), axis)
            ):
                step = plan.nest.plain.axes[axis].step if axis in plan.nest.transformed else 1
                first, count = (
                    (block.origin[axis], block.extents[axis])
                    if axis in plan.chunk_counts
                    else (0, whole[axis])
                )
                ranges[axis] = first * step, b.min((first + count) * step, whole[axis])
            total[0] = b.add(total[0], self._over(phases, ranges, position))
        return total[0]

    def _over(
        self, phases: Phases, ranges: Mapping[str, tuple[Index, Index]], position: Position
    ) -> Value:
        """A sum stops at its first NaN, so that an input full of them is not slow."""
        b = self.b
        if not ranges:
            return self._product(phases, position)
        (axis, (first, beyond)), *inner = ranges.items()
        total = {0: b.constant(0)}
        for at in b.loop(first, beyond, total):
            with b.when(b.equal(total[0], total[0]) if inner else True, total):
                total[0] = b.add(total[0], self._over(phases, dict(inner), {**position, axis: at}))
        return total[0]

    def _product(self, phases: Phases, position: Position) -> Value:
        """Padding is zeros. An input gradient has none: there the product does not exist."""
        b, zero, factors, inside = self.b, self.b.constant(0), [], []
        for tensor, buffer in zip(self.plain.operands, self.operands):
            where = addressing(self.plain, tensor, phases)
            inside.append(exists := where.exists(b, position))
            factors.append(
                b.select(
                    exists, b.load(buffer, b.choose(exists, where.offset.at(position), 0)), zero
                )
            )
        backward = any(phase.tap_step < 0 for phase in phases.values())
        return b.select(b.all(*inside) if backward else True, b.mul(*factors), zero)
