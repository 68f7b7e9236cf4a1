"""The main loop: while one step is multiplied, the copies for the next few are under way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from stridewise.core.sizes import ends, is_static
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, ceil_div
from stridewise.passes.kernels.gemm.addressing import Phases, Position
from stridewise.passes.targets.cuda.dimension import divide
from stridewise.passes.targets.cuda.mma import SLICE_BYTES, Mma, StageTile, Sums
from stridewise.passes.targets.cuda.shared_tiles import SharedTiles
from stridewise.passes.targets.cuda.tiling import Tiling
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, DEPTH, ROWS, SIDES

# A halo's taps are written out, so that their shifts and depths are constants.
_MOST_UNROLLED = 16


class Pipeline:
    """One workgroup's reduction, in one family of phases.

    With a halo, consecutive steps are the taps that share a panel of the image.
    """

    def __init__(
        self,
        multiplier: Mma,
        memory: Index,
        operands: Sequence[Buffer],
        phases: Phases,
        place: Position,
    ) -> None:
        self.multiplier, self.b, self.phases = multiplier, multiplier.b, phases
        self.tiling: Tiling = multiplier.tiling
        tiling, product = self.tiling, self.tiling.product
        depth = product.dimensions(phases)[DEPTH].size
        self.steps = tiling.steps(depth)
        self.first_step = place["split"] * self.steps
        self.slices = ceil_div(
            min(ends(depth)[1], product.line) * product.element_bytes, SLICE_BYTES
        )
        self.taps = product.halo_taps(phases)
        self.ahead = tiling.ahead(self.steps)
        self.panels = {}
        for side, buffer in zip(SIDES, operands):
            self.panels[side] = SharedTiles(self.b, tiling, side, memory, buffer, phases, place)
            memory += tiling.slots[side] * tiling.panel_bytes(side)

    def run(self) -> Sums:
        b, multiplier = self.b, self.multiplier
        sums = multiplier.zeros()
        if not self.steps:
            return sums
        if self.tiling.product.halo:
            self._fetch_halo(0)
        for first in range(self.ahead):
            self._fetch(first)
            b.commit_copies()
        together = self.taps.size if self.taps.size <= _MOST_UNROLLED else 1
        for turn in b.loop(self.steps // together, carried=sums):
            for number in range(together):
                self._step(sums, turn * together + number)
        multiplier.finish(sums)
        if not is_static(self.steps):
            # There may have been fewer steps than the copies that were started ahead.
            b.await_copies(0)
        return sums

    def _step(self, sums: Sums, step: Index) -> None:
        self.b.await_copies(self.ahead - 1)
        self.multiplier.publish()
        self.b.barrier()
        panels = [self._panel(side, step) for side in self.tiling.sides]
        self.multiplier.multiply(sums, panels, self.slices, partial(self._refill, step))

    def _refill(self, step: Index) -> None:
        """Every step commits a group, even an empty one, so that all wait for the same count."""
        b = self.b
        if (remains := b.less(step + self.ahead, self.steps)) is not False:
            with b.when(remains):
                self._fetch(step + self.ahead)
        if self.tiling.product.halo:
            number, tap = divide(step, self.taps.size)
            # By this tap, every warp is done with the panel before.
            free = b.within(tap - int(self.tiling.schedule.overlap), 1)
            if (due := b.all(free, b.less(number + 1, self.steps // self.taps.size))) is not False:
                with b.when(due):
                    self._fetch_halo(number + 1)
        b.commit_copies()

    def _fetch(self, step: Index) -> None:
        slot = divide(step, self.tiling.slots[COLUMNS])[1]
        if self.tiling.product.halo:
            self.panels[COLUMNS].fill(slot, self._depth(*divide(step, self.taps.size)))
        else:
            step = self.first_step + self.b.assume_below(step, self.steps)
            for panels in self.panels.values():
                panels.fill(slot, step * self.tiling.product.line)

    def _fetch_halo(self, number: Index) -> None:
        self.panels[ROWS].fill(divide(number, 2)[1], self._depth(number, 0))

    def _depth(self, number: Index, tap: Index) -> Index:
        """Where a tap of the image's panel `number` begins."""
        product = self.tiling.product
        channels = product.nest.extents["c"]
        number = self.b.assume_below(number, self.steps // self.taps.size)
        outer_tap, part = divide(number, channels // product.line)
        return (outer_tap * self.taps.size + tap) * channels + part * product.line

    def _panel(self, side: str, step: Index) -> StageTile:
        panels, slots = self.panels[side], self.tiling.slots[side]
        if not self.tiling.has_halo(side):
            return StageTile(panels, panels.slot(divide(step, slots)[1]))
        number, tap = divide(step, self.taps.size)
        shift = self.b.settled(self.taps.weigh(tap, self.tiling.product.halo_steps(self.phases)))
        return StageTile(panels, panels.slot(divide(number, 2)[1]), shift)
