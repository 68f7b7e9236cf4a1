"""Which accesses to memory are ordered before which: a vector clock for each warp.

Time here is the number of an access, in the order in which the simulator happened to run them.
"""

import numpy as np

from stridewise.runtime_bench.simulator.lanes import WARP, Array, Mask, in_teams

SEEN, FENCED = range(2)


class History:
    """What outlasts a batch: the PTX line of each access, and when each block last released."""

    def __init__(self, blocks: int) -> None:
        self.lines = [0]
        self.released = np.zeros(blocks, np.int32)


class Clocks:
    def __init__(self, history: History, first: int, blocks: int, threads: int) -> None:
        self.history, self.first, self.threads = history, first, threads
        warps = threads // WARP
        self.known = np.zeros((blocks, warps, 2, warps), np.int32)
        """[block, warp, SEEN, other]: up to when the other warp's accesses come before this one's.

        With FENCED, up to when a proxy fence also lies between them.
        """
        self._own = np.einsum("bww->bw", self.known[:, :, SEEN])
        self.floor = np.zeros(blocks, np.int32)
        """Each block's last barrier of all threads. What is older needs no closer look."""
        self.lowest_floor = 0
        self.acquired = np.zeros(blocks, np.int32)
        self.alike = True
        """Whether all blocks have synchronized in the same way so far."""

    @property
    def now(self) -> int:
        return len(self.history.lines) - 1

    def tick(self, line: int) -> int:
        self.history.lines.append(line)
        return self.now

    def ordered(self, blocks: Array, threads: Array, others: Array, times: Array) -> Array:
        """Whether what the others did at those times comes before what the threads do now."""
        seen = self.known[blocks, threads // WARP, SEEN, others // WARP]
        return np.asarray((threads == others) | (times <= seen))

    def sync_warps(self, mask: Mask) -> None:
        self._own[... if mask is None else self._warps(mask)] = self.now

    def sync_blocks(self, blocks: Array | None) -> None:
        chosen = slice(None) if blocks is None else blocks
        self.alike &= blocks is None or bool(blocks.all())
        self.known[chosen, :, SEEN] = self.now
        self.known[chosen, :, FENCED] = self.known[chosen, :, FENCED].max(axis=1, keepdims=True)
        self.floor[chosen] = self.now
        self.lowest_floor = int(self.floor.min())

    def offer(self, mask: Array) -> Array:
        """What these threads pass on by arriving at a barrier, for each block."""
        warps = self._warps(mask)
        offered: Array = np.where(warps[:, :, None, None], self.known, 0).max(axis=1)
        offered[:, SEEN][warps] = self.now
        return offered

    def accept(self, mask: Array, offered: Array) -> None:
        warps = self._warps(mask)[:, :, None, None]
        np.maximum(self.known, offered[:, None], out=self.known, where=warps)

    def fence_proxy(self, mask: Mask) -> None:
        """A fence covers what its thread has seen, and what that thread wrote itself.

        So it covers a warp's own writes only if every lane runs it, or the warp has synchronized.
        """
        some = whole = np.ones_like(self._own, bool)
        if mask is not None:
            some, whole = self._warps(mask), ~self._warps(~mask)
        fenced = self.known[:, :, FENCED]
        np.maximum(fenced, self.known[:, :, SEEN], out=fenced, where=some[:, :, None])
        np.einsum("bww->bw", fenced)[whole] = self.now

    def release(self, mask: Mask) -> None:
        own = self.history.released[self.first : self.first + len(self.floor)]
        np.copyto(own, self.now, where=True if mask is None else mask.any(axis=1))

    def acquire(self, mask: Mask) -> None:
        np.copyto(self.acquired, self.now, where=True if mask is None else mask.any(axis=1))

    def handed_over(self, blocks: Array, others: Array, times: Array) -> Array:
        """Whether the other blocks have released since those times, and these have acquired."""
        released = self.history.released[others] >= times
        return np.asarray(released & (self.acquired[blocks] >= times))

    def _warps(self, mask: Array) -> Array:
        warps = np.asarray(in_teams(mask, self.threads).any(axis=2))
        self.alike &= len(warps) == 1 or bool((warps == warps[:1]).all())
        return np.broadcast_to(warps, self._own.shape)
