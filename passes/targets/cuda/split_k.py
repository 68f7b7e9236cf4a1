"""Adds the parts of a split reduction, in a fixed order, and applies the epilogue."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from stridewise.core.sizes import typical
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, delinearize
from stridewise.passes.ir.terms import Term
from stridewise.passes.targets.cuda.dimension import divide
from stridewise.passes.targets.cuda.implicit_gemm import ImplicitGemm
from stridewise.passes.targets.cuda.output import (
    PARTIAL_WIDTH,
    Result,
    partial_elements,
    partial_extents,
)
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.cuda.tiling import WARP
from stridewise.passes.targets.gpu.output import select_phase

THREADS = 128
# Loads that a thread has in flight, and the threads that keep a multiprocessor's memory busy.
_TOGETHER, _BUSY_THREADS = 8, 1024
# Eight would leave less than a sector of halves for a warp to write.
_MOST_SHARERS = 8


@dataclass(frozen=True)
class SplitKReduction:
    product: ImplicitGemm
    splits: int
    processors: int

    @property
    def width(self) -> int:
        return min(self.product.result_width, PARTIAL_WIDTH)

    @cached_property
    def sharers(self) -> int:
        """Lanes that take turns through the splits, where the result is too small for the card."""
        vectors, sharers = typical(partial_elements(self.product)) // PARTIAL_WIDTH, 1
        while (
            sharers < _MOST_SHARERS
            and self.splits > sharers * _TOGETHER
            and vectors * sharers < _BUSY_THREADS * self.processors
        ):
            sharers *= 2
        return sharers

    @cached_property
    def _vectors(self) -> dict[str, int]:
        extents = partial_extents(self.product)
        return {
            "g": extents["g"],
            "slow": extents["slow"],
            "fast": extents["fast"] // PARTIAL_WIDTH,
        }

    @cached_property
    def grid(self) -> dict[str, int]:
        parts = ceil_div(math.prod(self._vectors.values()) * self.sharers, THREADS)
        return {"phase": len(self.product.every_phase), "part": parts}

    def emit(self, b: PtxBuilder, *buffers: Buffer, epilogue: Term | None) -> None:
        partials, *extras, total = buffers
        place, count = delinearize(b.workgroup, self.grid), math.prod(self._vectors.values())
        abreast = WARP // self.sharers
        warp, lane = divide(place["part"] * THREADS + b.thread, WARP)
        sharer, member = divide(lane, abreast)
        vector = warp * abreast + member
        first = (place["phase"] * count + b.min(vector, count - 1)) * PARTIAL_WIDTH
        turns = ceil_div(self.splits, self.sharers)
        rounds = ceil_div(turns, 2 * _TOGETHER)
        together = ceil_div(turns, rounds)
        sums = dict.fromkeys(range(PARTIAL_WIDTH), b.constant(0))
        for round_ in b.loop(rounds, carried=sums):
            splits = [
                (round_ * together + turn) * self.sharers + sharer for turn in range(together)
            ]
            offsets = [first + split * partial_elements(self.product) for split in splits]
            parts = [b.read(partials, at, b.less(n, self.splits)) for at, n in zip(offsets, splits)]
            for part in parts:
                sums.update({at: b.add(sums[at], value) for at, value in enumerate(part)})
        for level in range(self.sharers.bit_length() - 1):
            sums = {at: b.add(v, b.exchange(v, abreast << level)) for at, v in sums.items()}
        position, wanted = (
            delinearize(vector, self._vectors),
            b.all(b.less(vector, count), b.less(sharer, 1)),
        )
        for phases in select_phase(b, self.product.nest, place["phase"]):
            result = Result(b, self.product, total, self.width, epilogue, extras, phases, position)
            for at in range(0, PARTIAL_WIDTH, self.width):
                spot = result.spot(position["slow"], position["fast"] * PARTIAL_WIDTH + at, wanted)
                result.store(spot, [sums[at + lane] for lane in range(self.width)])
