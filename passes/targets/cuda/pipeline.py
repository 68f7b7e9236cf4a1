"""The multistage main loop of a tensor-core GEMM.

Shared memory holds a ring of stages for each operand. The prologue starts the cp.async copies of
the first few K steps. Each step then waits for its own copies, passes a barrier, and multiplies,
while it starts the copies of a later step into a stage that has become free.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from stridewise.core.sizes import ends, is_static
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, ceil_div
from stridewise.passes.kernels.gemm.addressing import Phases, Position
from stridewise.passes.targets.cuda.dimension import divide
from stridewise.passes.targets.cuda.mma import SLICE_BYTES, Accumulators, Mma, StageTile
from stridewise.passes.targets.cuda.shared_tiles import SharedTiles
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS, SIDES, K

# Up to this many of a halo's taps are unrolled, so that their shifts and K offsets are constants.
_MOST_UNROLLED = 16


class Pipeline:
    """Emits one workgroup's loop over K, for one family of phases.

    With a halo, consecutive steps are the taps that share one tile of the image.
    """

    def __init__(
        self,
        mma: Mma,
        memory: Index,
        operands: Sequence[Buffer],
        phases: Phases,
        place: Position,
        share: tuple[Index, Index] | None = None,
    ) -> None:
        """Prepare the loop for the block at `place`. `share` is its first step and their count."""
        self.mma, self.b, self.phases = mma, mma.b, phases
        self.tiling = tiling = mma.tiling
        gemm = tiling.gemm
        k_size = gemm.dimensions(phases)[K].size
        self.steps = tiling.steps(k_size)
        self.first_step, self.count = share or (place["split"] * self.steps, self.steps)
        step_bytes = min(ends(k_size)[1], gemm.line) * gemm.element_bytes
        self.slices = ceil_div(step_bytes, SLICE_BYTES)
        self.taps = gemm.halo_taps(phases)
        self.ahead = tiling.ahead(self.steps)
        self.rings = {}
        for side, buffer in zip(SIDES, operands):
            self.rings[side] = SharedTiles(self.b, tiling, side, memory, buffer, phases, place)
            memory += tiling.stages[side] * tiling.tile_bytes(side)

    def start(self) -> None:
        """Emit the prologue."""
        if self.steps and self.tiling.gemm.halo:
            self._fetch_halo(0)
        for first in range(self.ahead):
            with self.b.when(self.count is self.steps or self.b.less(first, self.count)):
                self._fetch(first)
            self.b.commit_copies()

    def run(self) -> Accumulators:
        """Emit the main loop, which follows the prologue, and return the finished accumulators."""
        b, mma = self.b, self.mma
        acc = mma.zeros()
        if not self.steps:
            return acc
        together = self.taps.size if self.taps.size <= _MOST_UNROLLED else 1
        for turn in b.loop(self.count // together, carried=acc):
            for number in range(together):
                self._step(acc, turn * together + number)
        mma.finish(acc)
        if not is_static(self.steps):
            # There may have been fewer steps than the copies that were started ahead.
            b.await_copies(0)
        return acc

    def _step(self, acc: Accumulators, step: Index) -> None:
        self.b.await_copies(self.ahead - 1)
        self.mma.publish()
        self.b.barrier()
        tiles = [self._tile(side, step) for side in self.tiling.sides]
        self.mma.multiply(acc, tiles, self.slices, partial(self._refill, step))

    def _refill(self, step: Index) -> None:
        """Start the copies that are due during `step`.

        Every step commits a group, even an empty one, so that all wait for the same count.
        """
        b = self.b
        if (remains := b.less(step + self.ahead, self.count)) is not False:
            with b.when(remains):
                self._fetch(step + self.ahead)
        if self.tiling.gemm.halo:
            number, tap = divide(step, self.taps.size)
            # By this tap, every warp is done with the image's previous tile.
            free = b.within(tap - int(self.tiling.schedule.overlap), 1)
            if (due := b.all(free, b.less(number + 1, self.steps // self.taps.size))) is not False:
                with b.when(due):
                    self._fetch_halo(number + 1)
        b.commit_copies()

    def _fetch(self, step: Index) -> None:
        """Start the copies of one K step, except for the image if it has a halo."""
        stage = divide(step, self.tiling.stages[COLUMNS])[1]
        if self.tiling.gemm.halo:
            self.rings[COLUMNS].fill(stage, self._k_offset(*divide(step, self.taps.size)))
        else:
            step = self.first_step + self.b.assume_below(step, self.steps)
            if self.count is not self.steps:
                step = self.b.assume_below(step, self.steps)
            for ring in self.rings.values():
                ring.fill(stage, step * self.tiling.gemm.line)

    def _fetch_halo(self, number: Index) -> None:
        """Start the copies of the image's tile `number`, with its halo."""
        self.rings[ROWS].fill(divide(number, 2)[1], self._k_offset(number, 0))

    def _k_offset(self, number: Index, tap: Index) -> Index:
        """Return the K index at which a tap of the image's tile `number` begins."""
        gemm = self.tiling.gemm
        channels = gemm.nest.extents["c"]
        number = self.b.assume_below(number, self.steps // self.taps.size)
        outer_tap, part = divide(number, channels // gemm.line)
        return (outer_tap * self.taps.size + tap) * channels + part * gemm.line

    def _tile(self, side: str, step: Index) -> StageTile:
        """Return the shared-memory tile that one side reads in `step`."""
        ring, stages = self.rings[side], self.tiling.stages[side]
        if not self.tiling.has_halo(side):
            return StageTile(ring, ring.start_of(divide(step, stages)[1]))
        number, tap = divide(step, self.taps.size)
        shift = self.b.settled(self.taps.dot(tap, self.tiling.gemm.halo_steps(self.phases)))
        return StageTile(ring, ring.start_of(divide(number, 2)[1]), shift)
