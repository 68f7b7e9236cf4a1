"""The split-K reduction, which adds the partial sums and applies the epilogue.

A split-K GEMM cuts K into parts, so that a small result still fills the GPU. Each part writes
partial sums to a workspace. This second kernel adds them in a fixed order, with no atomics, so
results repeat exactly.
"""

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
# The loads that a thread has in flight, and the threads that keep a multiprocessor's memory busy.
_TOGETHER, _BUSY_THREADS = 8, 1024
# More would leave a warp less than a sector of f16 or bf16 to write.
_MOST_SHARERS = 8


@dataclass(frozen=True)
class SplitKReduction:
    """Emits the kernel that adds `splits` sets of partial sums into a GEMM's result."""

    gemm: ImplicitGemm
    splits: int
    processors: int

    @property
    def width(self) -> int:
        """The number of elements in one store to the result."""
        return min(self.gemm.result_width, PARTIAL_WIDTH)

    @cached_property
    def sharers(self) -> int:
        """The lanes that divide one vector's splits, where the result is too small for the GPU."""
        vectors, sharers = typical(partial_elements(self.gemm)) // PARTIAL_WIDTH, 1
        while (
            sharers < _MOST_SHARERS
            and self.splits > sharers * _TOGETHER
            and vectors * sharers < _BUSY_THREADS * self.processors
        ):
            sharers *= 2
        return sharers

    @cached_property
    def _vectors(self) -> dict[str, int]:
        extents = partial_extents(self.gemm)
        vectors = extents["fast"] // PARTIAL_WIDTH
        return {"g": extents["g"], "slow": extents["slow"], "fast": vectors}

    @cached_property
    def grid(self) -> dict[str, int]:
        """The number of workgroups along each axis of the launch."""
        parts = ceil_div(math.prod(self._vectors.values()) * self.sharers, THREADS)
        return {"phase": len(self.gemm.every_phase), "part": parts}

    def emit(self, b: PtxBuilder, *buffers: Buffer, epilogue: Term | None) -> None:
        """Emit the kernel, given the partial sums, the epilogue's tensors and the result."""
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
        acc = dict.fromkeys(range(PARTIAL_WIDTH), b.zero(partials.dtype))
        for round_ in b.loop(rounds, carried=acc):
            splits = [(round_ * together + n) * self.sharers + sharer for n in range(together)]
            offsets = [first + split * partial_elements(self.gemm) for split in splits]
            parts = [b.read(partials, at, b.less(n, self.splits)) for at, n in zip(offsets, splits)]
            for part in parts:
                acc.update({at: b.add(acc[at], value) for at, value in enumerate(part)})
        for level in range(self.sharers.bit_length() - 1):
            acc = {at: b.add(v, b.exchange(v, abreast << level)) for at, v in acc.items()}
        position = delinearize(vector, self._vectors)
        wanted = b.all(b.less(vector, count), b.less(sharer, 1))
        for phases in select_phase(b, self.gemm.nest, place["phase"]):
            result = Result(b, self.gemm, total, self.width, epilogue, extras, phases, position)
            for at in range(0, PARTIAL_WIDTH, self.width):
                site = result.site(position["slow"], position["fast"] * PARTIAL_WIDTH + at, wanted)
                result.store(site, [acc[at + lane] for lane in range(self.width)])
