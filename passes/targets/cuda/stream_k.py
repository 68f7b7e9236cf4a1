"""A persistent grid, whose workgroups take one block after another, and stream-K on it.

The blocks that would fill only part of a last wave are *shared*: their K steps, laid end to end,
are cut into equal ranges, one for each sharer. A sharer stores its accumulators as they are, in one
*slot* for each block that its range touches. A second launch adds each block's slots in a fixed
order. So results repeat, and since no workgroup waits for another, nothing can deadlock.
"""

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.ir.launch import flat_spec
from stridewise.passes.targets.cuda.mma import Accumulators, Mma
from stridewise.passes.targets.cuda.output import PARTIAL_WIDTH
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.cuda.tiling import Tiling


class Turn(NamedTuple):
    """One turn of a persistent workgroup: a block, and for stream-K its share of the steps."""

    block: Index
    share: tuple[Index, Index] | None
    is_whole: Condition


@dataclass(frozen=True)
class Turns:
    """The division of a tiling's blocks and steps among a persistent grid."""

    tiling: Tiling

    @property
    def whole(self) -> int:
        """The number of blocks, the first ones, that a single workgroup computes."""
        return self.tiling.blocks - self.tiling.shared_blocks

    @property
    def slots(self) -> TensorSpec:
        """The workspace. A sharer's slot for a shared block is the sum of their numbers."""
        tiling = self.tiling
        count = (tiling.schedule.sharers + tiling.shared_blocks) * self._slot_size
        return flat_spec("partial sums", count, tiling.gemm.nest.dtype.accumulator)

    @property
    def _slot_size(self) -> int:
        return self.tiling.schedule.block[0] * self.tiling.schedule.block[1]

    @property
    def _steps(self) -> int:
        return self.tiling.steps(self.tiling.gemm.k_sizes[0])

    def _range(self, b: PtxBuilder) -> tuple[Index, Index]:
        """Return this workgroup's range among the steps of all the shared blocks."""
        sharers, steps = self.tiling.schedule.sharers, self.tiling.shared_blocks * self._steps
        begin, end = (b.min(b.workgroup + n, sharers) * steps // sharers for n in range(2))
        return begin, end

    def count(self, b: PtxBuilder) -> Index:
        """Return the number of this workgroup's turns."""
        grid, steps = self.tiling.workgroups, self._steps
        if not self.tiling.shared_blocks:
            return (self.whole + grid - 1 - b.workgroup) // grid
        begin, end = self._range(b)
        # An empty range lies at the end of a block.
        return self.whole // grid + (end + steps - 1) // steps - begin // steps

    def turn(self, b: PtxBuilder, number: Index) -> Turn:
        """Return one of this workgroup's turns. Those at whole blocks come first."""
        tiling, steps = self.tiling, self._steps
        own = b.workgroup + number * tiling.workgroups
        if not tiling.shared_blocks:
            return Turn(b.assume_below(own, tiling.blocks), None, True)
        (begin, end), rounds = self._range(b), self.whole // tiling.workgroups
        shared, is_whole = begin // steps + b.max(number - rounds, 0), b.less(number, rounds)
        first = b.choose(is_whole, 0, b.clamp(begin - shared * steps, 0, steps - 1))
        beyond = b.choose(is_whole, steps, b.clamp(end - shared * steps, 0, steps))
        block = b.assume_below(b.choose(is_whole, own, self.whole + shared), tiling.blocks)
        return Turn(block, (first, beyond - first), is_whole)

    def store(self, b: PtxBuilder, acc: Accumulators, slots: Buffer, block: Index) -> None:
        """Store this thread's accumulators in its workgroup's slot for a shared block."""
        values, slot = list(acc.values()), b.workgroup + block - self.whole
        for first in range(0, len(values), PARTIAL_WIDTH):
            address = b.locate(slots, self._offset(b, slot, first))
            b.store_global(address, values[first : first + PARTIAL_WIDTH], True)

    def total(self, mma: Mma, slots: Buffer, shared: Index) -> Accumulators:
        """Return this thread's accumulators for a shared block, summed over its slots."""
        b, acc, sharers = mma.b, mma.zeros(), self.tiling.schedule.sharers
        steps = self.tiling.shared_blocks * self._steps
        edges = shared * self._steps + 1, (shared + 1) * self._steps
        first, last = ((edge * sharers - 1) // steps for edge in edges)
        for sharer in b.loop(first, last + 1, acc):
            for start in range(0, len(acc), PARTIAL_WIDTH):
                part = b.read(slots, self._offset(b, sharer + shared, start))
                acc |= {at: b.add(acc[at], value) for at, value in enumerate(part, start)}
        return acc

    def _offset(self, b: PtxBuilder, slot: Index, first: int) -> Index:
        return slot * self._slot_size + first * self.tiling.threads + b.thread * PARTIAL_WIDTH
