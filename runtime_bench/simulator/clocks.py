"""The happens-before order of memory accesses, tracked with a vector clock for each warp.

Time is the sequence number of an access, in the order in which the simulator happened to run them.
Each warp knows, for every warp of its block, the time up to which that warp's accesses happen
before its own. Barriers merge these clocks. Between blocks, only the times of each block's last
release and last acquire are kept.
"""

import numpy as np

from stridewise.runtime_bench.simulator.lanes import WARP, Array, Mask, by_warp

SEEN, FENCED = range(2)


class History:
    """The state that outlasts a batch: each access's PTX line, and each block's last release."""

    def __init__(self, blocks: int) -> None:
        self.lines = [0]
        self.released = np.zeros(blocks, np.int32)


class Clocks:
    """The vector clocks of a batch of blocks."""

    def __init__(self, history: History, first: int, blocks: int, threads: int) -> None:
        self.history, self.first, self.threads = history, first, threads
        warps = threads // WARP
        self.known = np.zeros((blocks, warps, 2, warps), np.int32)
        """The vector clocks, indexed by [block, warp, SEEN or FENCED, other warp].

        SEEN is the time up to which the other warp's accesses happen before this warp's next one.
        FENCED is the time up to which a proxy fence also lies between them.
        """
        self._own = np.einsum("bww->bw", self.known[:, :, SEEN])
        self.floor = np.zeros(blocks, np.int32)
        """The time of each block's last block-wide barrier, which orders all older accesses."""
        self.lowest_floor = 0
        self.acquired = np.zeros(blocks, np.int32)
        self.alike = True
        """Whether all blocks have synchronized in the same way so far."""

    @property
    def now(self) -> int:
        """The time of the latest access."""
        return len(self.history.lines) - 1

    def tick(self, line: int) -> int:
        """Record an access on a PTX line, and return its time."""
        self.history.lines.append(line)
        return self.now

    def ordered(self, blocks: Array, threads: Array, others: Array, times: Array) -> Array:
        """Return whether the accesses by `others` at `times` happen before `threads`' next ones."""
        seen = self.known[blocks, threads // WARP, SEEN, others // WARP]
        return np.asarray((threads == others) | (times <= seen))

    def sync_warps(self, mask: Mask) -> None:
        """Order all earlier accesses within each warp that has a thread in the mask."""
        self._own[... if mask is None else self._warps(mask)] = self.now

    def sync_blocks(self, blocks: Array | None) -> None:
        """Order all earlier accesses within the chosen blocks, or within every block if None."""
        chosen = slice(None) if blocks is None else blocks
        self.alike &= blocks is None or bool(blocks.all())
        self.known[chosen, :, SEEN] = self.now
        self.known[chosen, :, FENCED] = self.known[chosen, :, FENCED].max(axis=1, keepdims=True)
        self.floor[chosen] = self.now
        self.lowest_floor = int(self.floor.min())

    def offer(self, mask: Array) -> Array:
        """Return, for each block, the merged clock that these threads bring to a barrier."""
        warps = self._warps(mask)
        offered: Array = np.where(warps[:, :, None, None], self.known, 0).max(axis=1)
        offered[:, SEEN][warps] = self.now
        return offered

    def accept(self, mask: Array, offered: Array) -> None:
        """Merge a barrier's clock into the clocks of the warps that leave it."""
        warps = self._warps(mask)[:, :, None, None]
        np.maximum(self.known, offered[:, None], out=self.known, where=warps)

    def fence_proxy(self, mask: Mask) -> None:
        """Record a fence.proxy.async by the threads of the mask.

        A fence covers what its thread has seen, and what that thread wrote itself. So it covers a
        warp's own writes only if every lane runs it, or the warp has synchronized.
        """
        some = whole = np.ones_like(self._own, bool)
        if mask is not None:
            some, whole = self._warps(mask), ~self._warps(~mask)
        fenced = self.known[:, :, FENCED]
        np.maximum(fenced, self.known[:, :, SEEN], out=fenced, where=some[:, :, None])
        np.einsum("bww->bw", fenced)[whole] = self.now

    def release(self, mask: Mask) -> None:
        """Record a release by each block that has a thread in the mask."""
        own = self.history.released[self.first : self.first + len(self.floor)]
        np.copyto(own, self.now, where=True if mask is None else mask.any(axis=1))

    def acquire(self, mask: Mask) -> None:
        """Record an acquire by each block that has a thread in the mask."""
        np.copyto(self.acquired, self.now, where=True if mask is None else mask.any(axis=1))

    def handed_over(self, blocks: Array, others: Array, times: Array) -> Array:
        """Return whether, since `times`, blocks `others` have released and `blocks` acquired."""
        released = self.history.released[others] >= times
        return np.asarray(released & (self.acquired[blocks] >= times))

    def _warps(self, mask: Array) -> Array:
        warps = np.asarray(by_warp(mask, self.threads).any(axis=2))
        self.alike &= len(warps) == 1 or bool((warps == warps[:1]).all())
        return np.broadcast_to(warps, self._own.shape)
