"""Where sums go: through the epilogue into the result, or into a split's partial sums."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stridewise.core.dtypes import KERNEL_FLOATS
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, round_up
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.gemm.addressing import (
    Linear,
    Phases,
    Position,
    addressing,
    loop_extents,
)
from stridewise.passes.kernels.gemm.epilogue import apply_epilogue
from stridewise.passes.targets.cuda.implicit_gemm import ImplicitGemm
from stridewise.passes.targets.cuda.ptx import PtxBuilder

PARTIAL_WIDTH = 4


@dataclass(frozen=True)
class StoreSite:
    """The first of the neighbours that one store writes, and what the epilogue reads for each."""

    offset: Index
    valid: Condition
    extras: Sequence[Sequence[Value]] = ()


def extra_widths(product: ImplicitGemm, width: int, extras: Sequence[TensorSpec]) -> list[int]:
    """For each of the epilogue's tensors: `width` if it lies as the result does, or else one."""
    nest, axes = product.nest, product.sides[product.result_order[1]].axes

    def is_vector(strides: Mapping[str, int], phases: Phases) -> bool:
        where = addressing(nest, nest.result, phases, strides)
        return where.is_vector(axes, loop_extents(nest, phases), width)

    return [
        width
        if spec.dtype in KERNEL_FLOATS and all(is_vector(strides, p) for p in product.every_phase)
        else 1
        for strides, spec in zip(nest.extras, extras)
    ]


@dataclass(frozen=True)
class Result:
    b: PtxBuilder
    product: ImplicitGemm
    buffer: Buffer
    width: int
    epilogue: Term | None
    extras: Sequence[Buffer]
    phases: Phases
    place: Position

    def spot(self, slow: Index, fast: Index, wanted: Condition) -> StoreSite:
        b, product, nest = self.b, self.product, self.product.nest
        dimensions = [product.sides[side] for side in product.result_order]

        def at(linear: Linear, further: int = 0) -> Index:
            halves = zip(dimensions, (slow, fast + further))
            group = self.place["g"] * linear.scales.get("g", 0)
            return linear.constant + group + sum(d.weigh(i, linear.scales) for d, i in halves)

        where = addressing(nest, nest.result, self.phases)
        valid = b.all(
            wanted,
            *(d.contains(b, index, gaps=False) for d, index in zip(dimensions, (slow, fast))),
            *(b.within(at(guard), size) for guard, size in where.guards),
        )
        extras = []
        for buffer, strides in zip(self.extras, nest.extras):
            offset = addressing(nest, nest.result, self.phases, strides).offset
            firsts = range(0, self.width, buffer.width)
            extras.append([v for i in firsts for v in b.read(buffer, at(offset, i), valid)])
        return StoreSite(at(where.offset), valid, extras)

    def store(self, spot: StoreSite, sums: Sequence[Value]) -> None:
        values = [
            apply_epilogue(self.b, self.epilogue, total, (extra[lane] for extra in spot.extras))
            for lane, total in enumerate(sums)
        ]
        self.store_words(spot, self.b.narrowed(values, self.buffer.dtype))

    def store_words(self, spot: StoreSite, words: Sequence[Value]) -> None:
        self.b.store_global(self.b.locate(self.buffer, spot.offset), words, spot.valid)


def partial_extents(product: ImplicitGemm) -> dict[str, int]:
    """One split's sums lie as the GEMM sees them, so that any result takes whole vectors."""
    slow, fast = (product.sides[side].size for side in product.result_order)
    outer = {"phase": len(product.every_phase), "g": product.nest.extents["g"]}
    return {**outer, "slow": slow, "fast": round_up(fast, PARTIAL_WIDTH)}


def partial_elements(product: ImplicitGemm) -> int:
    return math.prod(partial_extents(product).values())


@dataclass(frozen=True)
class PartialSums:
    b: PtxBuilder
    product: ImplicitGemm
    buffer: Buffer
    place: Position
    width: int = PARTIAL_WIDTH

    def spot(self, slow: Index, fast: Index, wanted: Condition) -> StoreSite:
        b, extents = self.b, partial_extents(self.product)
        position, offset = {**self.place, "slow": slow, "fast": fast}, self.place["split"]
        for axis, extent in extents.items():
            offset = offset * extent + position[axis]
        return StoreSite(
            offset, b.all(wanted, b.less(slow, extents["slow"]), b.less(fast, extents["fast"]))
        )

    def store(self, spot: StoreSite, sums: Sequence[Value]) -> None:
        self.b.store_global(self.b.locate(self.buffer, spot.offset), sums, spot.valid)
