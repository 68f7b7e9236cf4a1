"""Race detection for shared memory.

Memory is divided into cells. Each keeps the time and thread of its last write, and the time and
lane of each warp's last read. A new access races with an earlier one by another thread if either is
a write and the vector clocks do not order them. A cp.async counts as a write in the far future
until its thread waits for it, and a wgmma keeps reading its operands until its wait.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from stridewise.runtime_bench.simulator.clocks import FENCED, SEEN, Clocks
from stridewise.runtime_bench.simulator.lanes import (
    WARP,
    WARPGROUP,
    Array,
    Fault,
    Mask,
    expand,
    marked,
)
from stridewise.runtime_bench.simulator.spaces import MemoryRequest

CHUNK = 16
_IN_FLIGHT = 1 << 30
"""Added to the time of a copy that has not been waited for."""
_SEVERAL_LANES = -1
_WARPS_IN_GROUP = WARPGROUP // WARP


class Write(IntEnum):
    """The kind of a write to shared memory. `COPY` is a cp.async."""

    PLAIN = 0
    STRONG = 1
    """Atomic or volatile: two such accesses do not race."""
    COPY = 2


@dataclass(frozen=True)
class _Touch:
    """An access as flat arrays, with an entry for each cell that each thread touches."""

    blocks: Array
    threads: Array
    cells: Array

    def __getitem__(self, chosen: Array) -> "_Touch":
        return _Touch(self.blocks[chosen], self.threads[chosen], self.cells[chosen])


class SharedRaces:
    """The race detector for the shared memory of a batch of blocks.

    A cell is as large as the smallest write so far, which loses no precision. Most kernels use the
    same addresses in every block. While they do, one block stands for all.
    """

    last_read: Array
    # These hold, for each cell and warp, when the warp last read the cell and with which lane.
    read_at: Array
    reader: Array

    def __init__(self, clocks: Clocks, shape: tuple[int, int], size: int) -> None:
        self.clocks, self.shape, self.size = clocks, shape, size
        self.rows, self.cell = 1, CHUNK
        cells, self.warps = size // CHUNK, shape[1] // WARP
        self.written_at = np.zeros(cells, np.int32)
        self.writer = np.zeros(cells, np.int16)
        self.written_by = np.zeros(cells, np.int8)
        self.wgmma_reads = np.zeros((cells, shape[1] // WARPGROUP), np.int16)
        """For each cell and warpgroup, how many wgmmas in flight are reading the cell."""
        self.wgmma_in_flight = False
        self._joint_write: tuple[int, _Touch] | None = None
        self._forget_reads()

    def read(self, request: MemoryRequest) -> None:
        """Record a read, and raise a `Fault` if it reads unwritten memory or races with a write."""
        touch = self._touch(request.addresses, request.mask, request.size)
        times = self._written(touch)
        if times.max() > self.clocks.lowest_floor:
            racing = self._unordered_writes(touch, times, request.strong)
            if racing.any():
                racing &= ~self._among_writers(touch, times)
            self._forbid_after_write(touch, racing, "reads")
        if not request.strong:
            self._note_read(touch, self.clocks.tick(request.line))

    def write(self, request: MemoryRequest, kind: Write, changes: Callable[[], Array]) -> bool:
        """Check and record a write, and return whether several threads write the same cell.

        `changes` returns which threads store a new value. Storing the same value again does not
        race with the earlier write, unless that is a copy in flight.
        """
        self._refine(request.size)
        touch = self._touch(request.addresses, request.mask, request.size)
        times = self.written_at[touch.cells]
        if times.max() > self.clocks.lowest_floor:
            racing = self._unordered_writes(touch, times, kind == Write.STRONG)
            if racing.any():
                changed = changes() if self.rows > 1 else np.atleast_2d(changes().any(axis=0))
                racing &= changed[touch.blocks, touch.threads] | (times >= _IN_FLIGHT)
                self._forbid_after_write(touch, racing, "overwrites")
        if self.wgmma_in_flight:
            busy = np.asarray(self.wgmma_reads[touch.cells].any(axis=1))
            if busy.any():
                raise self._fault(touch[busy], "overwrites {}, which a wgmma in flight still reads")
        if self.last_read[touch.cells].max() > self.clocks.lowest_floor:
            self._forbid_after_read(touch)
        now = self.clocks.tick(request.line)
        self.written_at[touch.cells] = now + _IN_FLIGHT * (kind == Write.COPY)
        self.written_by[touch.cells] = kind
        self.writer[touch.cells] = touch.threads
        overlapping = bool((self.writer[touch.cells] != touch.threads).any())
        if overlapping and kind == Write.PLAIN:
            self._joint_write = now, touch
        return overlapping

    def land(self, addresses: Array, mask: Mask, size: int, line: int) -> None:
        """Record a cp.async as written now, when its thread has waited for it."""
        touch = self._touch(addresses, mask, size)
        self.written_at[touch.cells] = self.clocks.tick(line)

    def begin_wgmma(self, chunks: Array, groups: Array, fence_copies: bool) -> None:
        """Check that a wgmma's operand is written, ordered and fenced, and mark it as in use.

        `chunks` has the addresses for each block and warpgroup. `groups` masks the warpgroups.
        """
        touch = self._touch_by_groups(chunks, groups)
        times, group = self._written(touch), touch.threads // WARPGROUP
        known = self.clocks.known[: self.rows, : self.wgmma_reads.shape[1] * _WARPS_IN_GROUP]
        known = known.reshape(self.rows, -1, _WARPS_IN_GROUP, 2, self.warps).min(axis=2)
        if times.max() > known.min():
            writers = self.writer[touch.cells] // WARP
            racing = times > known[touch.blocks, group, SEEN, writers]
            self._forbid_after_write(touch, racing, "reads")
            unfenced = times > known[touch.blocks, group, FENCED, writers]
            if not fence_copies:
                unfenced &= self.written_by[touch.cells] != Write.COPY
            if unfenced.any():
                touch = touch[unfenced]
                problem = f"reads {{}}, which {self._last_write(touch)}, with no fence.proxy.async"
                raise self._fault(touch, f"{problem} between")
        self.wgmma_reads[touch.cells, group] += 1
        self.wgmma_in_flight = True

    def end_wgmma(self, chunks: Array, groups: Array, line: int, last: bool) -> None:
        """Release a wgmma's operand after the wait. `last` says that no other is in flight.

        Each warp knows only of its own wait, so the wgmma counts as a read by each warp.
        """
        touch = self._touch_by_groups(chunks, groups)
        self.wgmma_reads[touch.cells, touch.threads // WARPGROUP] -= 1
        self.wgmma_in_flight = not last
        places = (touch.cells * self.warps + touch.threads // WARP)[:, None]
        places = places + np.arange(_WARPS_IN_GROUP)
        self.last_read[touch.cells] = self.read_at[places] = self.clocks.tick(line)
        self.reader[places] = _SEVERAL_LANES

    def _written(self, touch: _Touch) -> Array:
        times: Array = self.written_at[touch.cells]
        if not times.all():
            raise self._fault(touch[times == 0], "reads {}, which nothing has written")
        return times

    def _among_writers(self, touch: _Touch, times: Array) -> Array:
        """Return which readers stored this value together, and so may each read it back."""
        if not self._joint_write:
            return np.zeros(len(times), bool)
        time, joint = self._joint_write
        mine, theirs = (each.cells * self.shape[1] + each.threads for each in (touch, joint))
        return np.asarray((times == time) & np.isin(mine, theirs))

    def _unordered_writes(self, touch: _Touch, times: Array, strong: bool) -> Array:
        writers = self.writer[touch.cells]
        racing = ~self.clocks.ordered(touch.blocks, touch.threads, writers, times)
        if strong:
            racing &= self.written_by[touch.cells] != Write.STRONG
        return np.asarray(racing | (times >= _IN_FLIGHT))

    def _forbid_after_write(self, touch: _Touch, racing: Array, verb: str) -> None:
        if not racing.any():
            return
        touch = touch[racing]
        if self.written_at[touch.cells[0]] >= _IN_FLIGHT:
            problem = f"{verb} {{}}, which {self._last_write(touch)} and has not waited for"
        else:
            problem = f"race: {verb} {{}}, which {self._last_write(touch)}, with no barrier between"
        raise self._fault(touch, problem)

    def _last_write(self, touch: _Touch) -> str:
        cell = touch.cells[0]
        line = self.clocks.history.lines[self.written_at[cell] % _IN_FLIGHT]
        verb = "copied with cp.async" if self.written_by[cell] == Write.COPY else "wrote"
        return f"thread {self.writer[cell]} {verb} on line {line}"

    def _forbid_after_read(self, touch: _Touch) -> None:
        warps, entries = touch.threads // WARP, np.arange(len(touch.cells))
        times = self.read_at.reshape(-1, self.warps)[touch.cells]
        racing = times > self.clocks.known[touch.blocks, warps, SEEN]
        readers = self.reader[touch.cells * self.warps + warps]
        racing[entries, warps] &= readers != touch.threads % WARP
        if racing.any():
            entry, warp = np.argwhere(racing)[0]
            line = self.clocks.history.lines[times[entry, warp]]
            problem = f"race: overwrites {{}}, which warp {warp} read on line {line}"
            raise self._fault(touch[racing.any(axis=1)], f"{problem}, with no barrier between")

    def _note_read(self, touch: _Touch, now: int) -> None:
        warps, lanes = touch.threads >> 5, (touch.threads & WARP - 1).astype(np.int8)
        places = touch.cells * self.warps + warps
        recent = self.read_at[places] > self.clocks.known[touch.blocks, warps, SEEN, warps]
        several = recent & (self.reader[places] != lanes)
        self.reader[places] = lanes
        several |= self.reader[places] != lanes
        self.reader[places[several]] = _SEVERAL_LANES
        self.last_read[touch.cells] = self.read_at[places] = now

    def _touch(self, addresses: Array, mask: Mask, size: int) -> _Touch:
        if self.rows < self.shape[0] and (len(addresses) > 1 or not self.clocks.alike):
            self._tell_blocks_apart()
        shape = self.rows, addresses.shape[1]
        taking_part = np.ones(shape, bool) if mask is None else expand(mask, shape)
        blocks, threads = taking_part.nonzero()
        cells = (expand(addresses, shape)[taking_part] + blocks * self.size) // self.cell
        if (count := size // self.cell) > 1:
            cells = (cells[:, None] + np.arange(count)).reshape(-1)
            blocks, threads = blocks.repeat(count), threads.repeat(count)
        return _Touch(blocks, threads, cells)

    def _touch_by_groups(self, chunks: Array, groups: Array) -> _Touch:
        shape = max(len(chunks), len(groups)), self.wgmma_reads.shape[1], chunks.shape[2]
        addresses = expand(chunks, shape).reshape(shape[0], -1)
        mask = expand(groups[:, :, None], shape).reshape(shape[0], -1)
        touch = self._touch(addresses, mask, CHUNK)
        return _Touch(touch.blocks, touch.threads // shape[2] * WARPGROUP, touch.cells)

    def _refine(self, size: int) -> None:
        if size < self.cell:
            parts, self.cell = self.cell // size, size
            self._rebuild(lambda table: table.repeat(parts, axis=0))

    def _tell_blocks_apart(self) -> None:
        self.rows = self.shape[0]
        self._rebuild(lambda table: np.concatenate([table] * self.rows))

    def _rebuild(self, grow: Callable[[Array], Array]) -> None:
        self._joint_write = None
        self.written_at, self.writer = grow(self.written_at), grow(self.writer)
        self.written_by, self.wgmma_reads = grow(self.written_by), grow(self.wgmma_reads)
        if self.last_read.max(initial=0) <= self.clocks.lowest_floor:
            self._forget_reads()
            return
        self.last_read = grow(self.last_read)
        self.read_at = grow(self.read_at.reshape(-1, self.warps)).reshape(-1)
        self.reader = grow(self.reader.reshape(-1, self.warps)).reshape(-1)

    def _forget_reads(self) -> None:
        cells = len(self.written_at)
        self.last_read = np.zeros(cells, np.int32)
        self.read_at = np.zeros(cells * self.warps, np.int32)
        self.reader = np.zeros(cells * self.warps, np.int8)

    def _fault(self, touch: _Touch, problem: str) -> Fault:
        place = f"shared memory at {int(touch.cells[0]) * self.cell % self.size:#x}"
        return Fault(problem.format(place), marked(self.shape, touch.blocks, touch.threads))
