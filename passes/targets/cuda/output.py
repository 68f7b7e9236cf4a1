"""Stores accumulators to global memory: through the epilogue, or as split-K's partial sums.

The accumulators pass through shared memory, so that a thread stores up to 16 bytes at once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stridewise.core.dtypes import BYTE_TYPES, I32, KERNEL_FLOATS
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
from stridewise.passes.targets.cuda.approximations import approximated
from stridewise.passes.targets.cuda.column_sums import BlockSums
from stridewise.passes.targets.cuda.implicit_gemm import ImplicitGemm
from stridewise.passes.targets.cuda.ptx import PtxBuilder

PARTIAL_WIDTH = 4


@dataclass(frozen=True)
class StoreSite:
    """The place of one vector store, and the values that the epilogue reads for each element."""

    offset: Index
    valid: Condition
    extras: Sequence[Sequence[Value]] = ()


def extra_widths(gemm: ImplicitGemm, width: int, extras: Sequence[TensorSpec]) -> list[int]:
    """Return each epilogue tensor's load width: `width` if it lies as the result does, or 1."""
    nest, axes = gemm.nest, gemm.sides[gemm.result_order[1]].axes

    def is_vector(strides: Mapping[str, int], phases: Phases) -> bool:
        where = addressing(nest, nest.result, phases, strides)
        return where.is_vector(axes, loop_extents(nest, phases), width)

    return [
        width
        if spec.dtype in (*KERNEL_FLOATS, *BYTE_TYPES, I32)
        and all(is_vector(strides, p) for p in gemm.every_phase)
        else 1
        for strides, spec in zip(nest.extras, extras)
    ]


@dataclass(frozen=True)
class Result:
    """The GEMM's result, which is stored through the epilogue, `width` elements at a time."""

    b: PtxBuilder
    gemm: ImplicitGemm
    buffer: Buffer
    width: int
    epilogue: Term | None
    extras: Sequence[Buffer]
    phases: Phases
    place: Position
    sums: BlockSums | None = None

    def site(self, slow: Index, fast: Index, wanted: Condition) -> StoreSite:
        """Locate the store at (`slow`, `fast`), and issue the loads that its epilogue needs."""
        b, gemm, nest = self.b, self.gemm, self.gemm.nest
        dimensions = [gemm.sides[side] for side in gemm.result_order]

        def at(linear: Linear, further: int = 0) -> Index:
            indices = zip(dimensions, (slow, fast + further))
            group = self.place["g"] * linear.scales.get("g", 0)
            return linear.constant + group + sum(d.dot(i, linear.scales) for d, i in indices)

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

    def store(self, site: StoreSite, acc: Sequence[Value]) -> None:
        """Apply the epilogue to accumulators, then narrow and store them."""
        values = [
            apply_epilogue(
                self.b, approximated(self.epilogue), total, (extra[lane] for extra in site.extras)
            )
            for lane, total in enumerate(acc)
        ]
        self.store_words(site, self.b.narrowed(values, self.buffer.dtype))

    def store_words(self, site: StoreSite, words: Sequence[Value]) -> None:
        """Store words that already hold the result's dtype."""
        b = self.b
        b.store_global(b.locate(self.buffer, site.offset), words, site.valid)
        if self.sums:
            self.sums.take(site.valid, b.widened(words, self.buffer.dtype), site.extras)


def partial_extents(gemm: ImplicitGemm) -> dict[str, int]:
    """Return the shape of one split's partial sums.

    They lie as the GEMM sees them, so that they take whole vectors whatever the result's layout.
    """
    slow, fast = (gemm.sides[side].size for side in gemm.result_order)
    outer = {"phase": len(gemm.every_phase), "g": gemm.nest.extents["g"]}
    return {**outer, "slow": slow, "fast": round_up(fast, PARTIAL_WIDTH)}


def partial_elements(gemm: ImplicitGemm) -> int:
    """Return the number of partial sums that one split writes."""
    return math.prod(partial_extents(gemm).values())


@dataclass(frozen=True)
class PartialSums:
    """The workspace that a split-K GEMM writes in place of its `Result`."""

    b: PtxBuilder
    gemm: ImplicitGemm
    buffer: Buffer
    place: Position
    width: int = PARTIAL_WIDTH

    def site(self, slow: Index, fast: Index, wanted: Condition) -> StoreSite:
        """Locate the store at (`slow`, `fast`) in this workgroup's split."""
        b, extents = self.b, partial_extents(self.gemm)
        position, offset = {**self.place, "slow": slow, "fast": fast}, self.place["split"]
        for axis, extent in extents.items():
            offset = offset * extent + position[axis]
        valid = b.all(wanted, b.less(slow, extents["slow"]), b.less(fast, extents["fast"]))
        return StoreSite(offset, valid)

    def store(self, site: StoreSite, acc: Sequence[Value]) -> None:
        """Store accumulators as they are."""
        self.b.store_global(self.b.locate(self.buffer, site.offset), acc, site.valid)
