"""The sixteen named barriers of each block, and the threads that wait at them."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from stridewise.runtime_bench.simulator.decoder import Barrier
from stridewise.runtime_bench.simulator.lanes import WARP, Array, Fault, by_warp, expand, forbid
from stridewise.runtime_bench.simulator.machine import Machine

_BARRIERS = 16


@dataclass(frozen=True)
class Path:
    """A set of threads at the same instruction, which the scheduler runs together.

    `unfenced` holds the registers that they wrote since their last wgmma.fence.
    """

    position: int
    threads: Array
    unfenced: set[int]


@dataclass
class _State:
    """One barrier's arrived threads, expected count and merged vector clock, for each block."""

    arrived: Array
    expected: Array
    offered: Array
    waiting: list[Path] = field(default_factory=list)


class Barriers:
    """The state of the barriers in a batch of blocks."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.present = machine.live
        self.states: dict[int, _State] = {}

    @property
    def waiting(self) -> list[Path]:
        """The paths that are blocked at any barrier."""
        return [path for state in self.states.values() for path in state.waiting]

    def pass_together(self, barrier: Barrier) -> bool:
        """Complete a barrier at once if whole blocks arrive together, and return whether they did.

        This is the fast path for the usual case, in which no thread has to wait.
        """
        machine = self.machine
        if barrier.count or self.states:
            return False
        number = barrier.number(machine)
        if number.size > 1 or number.item() >= _BARRIERS:
            return False
        if machine.mask is None:
            machine.clocks.sync_blocks(None)
            return True
        whole = np.asarray((machine.mask | ~self.present).all(axis=1))
        if (whole != machine.mask.any(axis=1)).any():
            return False
        machine.clocks.sync_blocks(expand(whole, (machine.blocks,)))
        return True

    def arrive(self, barrier: Barrier, path: Path) -> list[Path]:
        """Record a path's arrival, and return the paths that may go on, still at their barriers."""
        machine, threads = self.machine, expand(path.threads, self.machine.shape)
        numbers = expand(barrier.number(machine), machine.shape)
        counts = barrier.count(machine) if barrier.count else np.array([[machine.threads]])
        forbid(numbers >= _BARRIERS, threads, f"a block has only {_BARRIERS} barriers")
        wrong = (counts % WARP != 0) | (counts == 0)
        forbid(wrong, threads, "a barrier's count must be a positive multiple of 32")
        released = [] if barrier.waits else [path]
        for number in np.unique(numbers[threads]).tolist():
            here = threads & (numbers == number)
            state = self._enter(number, here, counts)
            if barrier.waits:
                state.waiting.append(Path(path.position, here, set(path.unfenced)))
            released += self._release(state)
            if not state.arrived.any():
                del self.states[number]
        return released

    def _enter(self, number: int, threads: Array, counts: Array) -> _State:
        machine = self.machine
        offered = machine.clocks.offer(threads)
        expected = np.where(threads, counts, 0).max(axis=1)
        state = self.states.setdefault(number, _State(np.zeros_like(threads), expected, offered))
        forbid(state.arrived, threads, f"arrives twice at barrier {number} before it completes")
        begun = state.arrived.any(axis=1)
        state.expected = np.where(begun, state.expected, expected)
        problem = f"threads disagree on the count of barrier {number}"
        forbid(counts != state.expected[:, None], threads, problem)
        state.arrived = state.arrived | threads
        state.offered = np.maximum(state.offered, offered)
        return state

    def _release(self, state: _State) -> list[Path]:
        machine = self.machine
        warps = by_warp(state.arrived | ~self.present, machine.threads).all(axis=2)
        count = np.sum(warps, axis=1) * WARP
        if (excess := count > state.expected).any():
            problem = "more threads arrive at a barrier than its count"
            raise Fault(problem, state.arrived & excess[:, None])
        complete = ((count == state.expected) & (count > 0))[:, None]
        if not complete.any():
            return []
        released, waiting, leaving = [], [], np.zeros(machine.shape, bool)
        for path in state.waiting:
            if (going := path.threads & complete).any():
                released.append(Path(path.position, going, set(path.unfenced)))
                leaving |= going
            if (staying := path.threads & ~complete).any():
                waiting.append(Path(path.position, staying, path.unfenced))
        machine.clocks.accept(leaving, state.offered)
        if (whole := leaving.sum(axis=1) == prod(machine.batch.block)).any():
            machine.clocks.sync_blocks(whole)
        state.waiting, state.arrived = waiting, state.arrived & ~complete
        state.offered = np.where(complete[:, :, None], 0, state.offered)
        return released
