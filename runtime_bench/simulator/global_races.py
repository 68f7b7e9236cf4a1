"""Race detection for global memory.

Memory is divided into cells as large as the kernel's smallest store. A cell keeps a stamp of its
last write, its last read, and the last read by another thread. A stamp packs an access into one
integer: its time, its block among those that ran, its thread, and whether it was strong (atomic or
volatile). Two threads' accesses race if one is a write, not both are strong, and the clocks do not
order them.

Two patterns are allowed. A thread may overwrite an element that other threads of its block loaded
in the same instruction, as Triton does with a tile smaller than the block. All threads may store
over what one of them stored, as IREE's scans do.
"""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator.clocks import Clocks
from stridewise.runtime_bench.simulator.lanes import Array, Fault, marked
from stridewise.runtime_bench.simulator.regions import Region
from stridewise.runtime_bench.simulator.spaces import MemoryRequest

_THREAD_SHIFT, _BLOCK_SHIFT, _TIME_SHIFT = 1, 11, 35
_STRONG = 1
_WHO = (1 << _TIME_SHIFT) - 1 - _STRONG
MOST_BLOCKS = 1 << _TIME_SHIFT - _BLOCK_SHIFT


def _block(stamps: Array) -> Array:
    return np.asarray((stamps & _WHO) >> _BLOCK_SHIFT)


def _thread(stamps: Array) -> Array:
    return np.asarray((stamps & (1 << _BLOCK_SHIFT) - 1) >> _THREAD_SHIFT)


class GlobalRaces:
    """The race detector for the global accesses of a batch of blocks."""

    def __init__(self, clocks: Clocks, shape: tuple[int, int], cell: int) -> None:
        """Set up the detector. `cell` is the size in bytes of the kernel's smallest store."""
        self.clocks, self.shape, self.cell = clocks, shape, cell
        blocks = clocks.first + np.arange(shape[0])[:, None]
        self.who = blocks << _BLOCK_SHIFT | np.arange(shape[1]) << _THREAD_SHIFT

    def read(self, region: Region, request: MemoryRequest) -> None:
        """Record a read, and raise a `Fault` if it races with an earlier write."""
        cells, stamps = self._touch(region, request)
        if "write" in region.stamps:
            earlier = region.stamps["write"][cells]
            racing = self._racing(stamps, earlier)
            self._forbid(region, cells, stamps, earlier, racing, "reads", "wrote")
        if request.strong:
            return
        last, other = self._table(region, "read"), self._table(region, "other read")
        before = last[cells]
        last[cells[::-1]] = stamps[::-1]
        lowest = last[cells]
        shared = lowest != stamps
        other[cells[shared]] = stamps[shared]
        displaced = (before != 0) & ((before ^ lowest) & _WHO != 0)
        other[cells[displaced]] = before[displaced]

    def write(self, region: Region, request: MemoryRequest, changes: Callable[[], Array]) -> bool:
        """Check and record a write, and return whether several threads write the same cell.

        `changes` returns which threads store a new value. Storing the same value again does not
        race with the earlier write.
        """
        cells, stamps = self._touch(region, request)
        written = self._table(region, "write")
        earlier = written[cells]
        racing = self._racing(stamps, earlier)
        if racing.any():
            racing &= changes().repeat(request.size // self.cell)
            # In IREE's scans one thread clears the result, and then all threads store it. That
            # thread replaces its own value too, so every order ends the same.
            racing &= ~np.isin(cells, cells[(stamps ^ earlier) & _WHO == 0])
            self._forbid(region, cells, stamps, earlier, racing, "overwrites", "wrote")
        written[cells] = stamps
        overlapping = bool((written[cells] != stamps).any())
        if "read" in region.stamps:
            last, other = region.stamps["read"][cells], region.stamps["other read"][cells]
            racing = self._racing(stamps, last)
            self._forbid(region, cells, stamps, last, racing, "overwrites", "read")
            racing = self._racing(stamps, other)
            if not overlapping:
                # Where a tile is smaller than its block, Triton has several threads load each
                # element and only the first store it. The others' values are unused.
                racing &= ((last ^ stamps) & _WHO != 0) | ((last ^ other) >> _BLOCK_SHIFT != 0)
            self._forbid(region, cells, stamps, other, racing, "overwrites", "read")
        return overlapping

    def _table(self, region: Region, name: str) -> Array:
        if name not in region.stamps:
            region.stamps[name] = np.zeros(len(region.data) // self.cell + 2, np.int64)
        return region.stamps[name]

    def _touch(self, region: Region, request: MemoryRequest) -> tuple[Array, Array]:
        cells = request.pick(request.addresses, self.shape) // self.cell - region.start // self.cell
        when = self.clocks.tick(request.line) << _TIME_SHIFT | request.strong
        stamps = request.pick(self.who, self.shape) | when
        if (count := request.size // self.cell) > 1:
            return (cells[:, None] + np.arange(count)).reshape(-1), stamps.repeat(count)
        return cells, stamps

    def _racing(self, stamps: Array, earlier: Array) -> Array:
        racing: Array = earlier != 0
        if not racing.any():
            return racing
        racing &= ((stamps ^ earlier) & _WHO != 0) & (stamps & earlier & _STRONG == 0)
        stamps, earlier, clocks = stamps[racing], earlier[racing], self.clocks
        blocks, times = _block(stamps) - clocks.first, earlier >> _TIME_SHIFT
        in_block = clocks.ordered(blocks, _thread(stamps), _thread(earlier), times)
        in_block &= _block(stamps) == _block(earlier)
        across = clocks.handed_over(blocks, _block(earlier), times)
        across &= _block(stamps) != _block(earlier)
        racing[racing.nonzero()] = ~(in_block | across)
        return racing

    def _forbid(
        self,
        region: Region,
        cells: Array,
        stamps: Array,
        earlier: Array,
        racing: Array,
        does: str,
        did: str,
    ) -> None:
        if not racing.any():
            return
        stamps, other = stamps[racing], earlier[racing][0]
        offset = max(int(cells[racing][0]) * self.cell - region.start % self.cell, 0)
        block = "the same" if _block(other) == _block(stamps[0]) else "another"
        line = self.clocks.history.lines[other >> _TIME_SHIFT]
        raise Fault(
            f"race: {does} byte {offset} of {region.name}, which thread {_thread(other)} of "
            f"{block} block {did} on line {line}, with nothing to order the two",
            marked(self.shape, _block(stamps) - self.clocks.first, _thread(stamps)),
        )
