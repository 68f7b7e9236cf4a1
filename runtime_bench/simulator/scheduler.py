"""Runs a batch of blocks to completion, with divergence and reconvergence.

Threads at the same instruction form a `Path`, and run as one numpy operation. A divergent branch
splits a path, and paths that reach the same instruction merge. The path of the lowest rank (see
`flow.ranks`) runs first, so that threads reconverge as early as they can.
"""

from typing import Any

import numpy as np

from stridewise.errors import SimulationError
from stridewise.runtime_bench.simulator.barriers import Barriers, Path
from stridewise.runtime_bench.simulator.counters import INSTRUCTIONS
from stridewise.runtime_bench.simulator.decoder import Barrier, Exit, Jump
from stridewise.runtime_bench.simulator.lanes import Array, Fault, both, compact, expand, forbid
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.program import PtxProgram

_ITERATIONS_BETWEEN_CHECKS = 1024


class Scheduler:
    """The queues of a batch's paths, and the loop that runs them."""

    def __init__(
        self, program: PtxProgram, machine: Machine, tallies: list[list[int]], loop_limit: int
    ) -> None:
        self.program, self.machine, self.tallies = program, machine, tallies
        self.loop_limit, self.iterations = loop_limit, 0
        self.snapshot: tuple[int, list[Any]] = 0, []
        self.barriers = Barriers(machine)
        self.ready: dict[int, Path] = {}
        self.parked: dict[int, Path] = {}
        """The paths that wait at an instruction for the rest of their warp or warpgroup."""
        self.polling: list[Path] = []
        """The paths in a loop that may be a spin-wait. All other paths run before them."""
        self.position = 0

    def run(self) -> None:
        """Run until every thread has exited, or raise `SimulationError` at a fault or deadlock."""
        self._queue(Path(0, compact(self.machine.live), set()))
        try:
            while self.ready or self.polling:
                if not self.ready:
                    polling, self.polling = self.polling, []
                    for path in polling:
                        self._queue(path)
                self._advance(self.ready.pop(min(self.ready, key=self.program.ranks.__getitem__)))
            self._forbid_deadlock()
        except Fault as fault:
            raise self._error(fault) from None
        finally:
            # Registers that a wgmma holds refer back to the machine.
            self.machine.registers.clear()

    def _queue(self, path: Path) -> None:
        position, threads, unfenced = path.position, path.threads, path.unfenced
        for others in (self.ready.pop(position, None), self.parked.pop(position, None)):
            if others:
                threads, unfenced = compact(threads | others.threads), unfenced | others.unfenced
        self.ready[position] = Path(position, threads, unfenced)

    def _advance(self, path: Path) -> None:
        """Run a path until its threads diverge, wait or exit, or other paths should go first."""
        machine, program, tallies = self.machine, self.program, self.tallies
        ops, registers, unwritten = program.ops, machine.registers, program.registers
        others = bool(self.ready or self.parked or self.polling or self.barriers.waiting)
        mask = None if path.threads.all() else path.threads
        warps, position = machine.count_warps(mask), path.position
        machine.unfenced = path.unfenced
        while True:
            op, self.position = ops[position], position
            machine.mask, machine.partial = mask, others
            if others and op.waits_for and self._park(op.waits_for(machine)):
                return
            machine.line, machine.tally = op.statement.line, tallies[position]
            machine.tally[INSTRUCTIONS] += warps
            action, following = op.action, position + 1
            skipping = None
            if op.guard:
                holds = op.guard(machine)
                skipping = both(mask, ~holds)
                if not np.count_nonzero(skipping):
                    skipping = None
                elif np.count_nonzero(taking := both(mask, holds)):
                    machine.mask, machine.partial = taking, True
                else:
                    action, skipping = _skip, None
            if callable(action):
                action(machine)
            elif isinstance(action, Jump) and not action.index and skipping is None and not others:
                following = action.targets[0]
                self._count_iteration(following)
            elif not (isinstance(action, Barrier) and self.barriers.pass_together(action)):
                self._divert(action, skipping)
                return
            for index in op.last_reads:
                registers[index] = unwritten[index]
            position = following
            if others and (
                position in program.leaders or position in self.parked or position in self.ready
            ):
                self._queue(Path(position, path.threads, machine.unfenced))
                return

    def _here(self, position: int, threads: Array) -> Path:
        return Path(position, compact(threads), set(self.machine.unfenced))

    def _park(self, waiting: Array) -> bool:
        if not waiting.any():
            return False
        if (rest := self.machine.active & ~waiting).any():
            self.ready[self.position] = self._here(self.position, rest)
        if earlier := self.parked.get(self.position):
            waiting = waiting | earlier.threads
        self.parked[self.position] = self._here(self.position, waiting)
        return True

    def _divert(self, action: Jump | Exit | Barrier, skipping: Array | None) -> None:
        machine, threads = self.machine, self.machine.active
        if skipping is not None:
            self._queue(self._here(self.position + 1, skipping))
        if isinstance(action, Exit):
            machine.live = machine.live & ~threads
            for path in list(self.parked.values()):
                self._queue(path)
        elif isinstance(action, Barrier):
            for path in self.barriers.arrive(action, self._here(self.position, threads)):
                self._queue(Path(path.position + 1, compact(path.threads), path.unfenced))
        elif action.index is None:
            self._jump(action.targets[0], threads)
        else:
            index = action.index(machine)
            forbid(index >= len(action.targets), threads, "the index is past the list of labels")
            for number, target in enumerate(action.targets):
                if (chosen := threads & (index == number)).any():
                    self._jump(target, chosen)

    def _jump(self, target: int, threads: Array) -> None:
        if self._count_iteration(target) and self.machine.polled:
            self.machine.polled = False
            self.polling.append(self._here(target, threads))
        else:
            self._queue(self._here(target, threads))

    def _count_iteration(self, target: int) -> bool:
        """Return whether a jump is a loop's back edge, and if so count it against the limit."""
        if self.program.ranks[target] > self.program.ranks[self.position]:
            return False
        self.iterations += 1
        if self.iterations > self.loop_limit:
            raise Fault(f"endless loop: the kernel has run {self.loop_limit} loop iterations")
        if self.iterations % _ITERATIONS_BETWEEN_CHECKS <= 1 < self.iterations:
            self._forbid_livelock()
        return True

    def _forbid_livelock(self) -> None:
        """Raise a `Fault` if an iteration changed nothing, long before the loop limit would."""
        machine = self.machine
        if self.ready or self.polling or self.barriers.waiting:
            return
        state: list[Any] = [self.position, machine.stores, machine.active, *machine.registers]
        (iteration, before), self.snapshot = self.snapshot, (self.iterations, state)
        if iteration == self.iterations - 1 and all(map(np.array_equal, before, state)):
            raise Fault("endless loop: an iteration changes nothing")

    def _forbid_deadlock(self) -> None:
        for_warp = "waits for threads of its warp or warpgroup that never reach it"
        at_barrier = "waits at a barrier that some threads never reach"
        for paths, problem in (self.parked.values(), for_warp), (self.barriers.waiting, at_barrier):
            for path in paths:
                self.position = path.position
                raise Fault(problem, path.threads)

    def _error(self, fault: Fault) -> SimulationError:
        machine, batch = self.machine, self.machine.batch
        culprits = machine.active if fault.culprits is None else fault.culprits
        culprits = expand(culprits, machine.shape)
        row = int(np.argmax(culprits.any(axis=1)))
        block = tuple(map(int, np.unravel_index(batch.numbers[row], batch.grid, order="F")))
        who = f"{self.program.kernel.name}, block {block}, {_listed(np.flatnonzero(culprits[row]))}"
        return self.program.ops[self.position].statement.error(f"{fault} ({who})")


def _skip(machine: Machine) -> None:
    """Do nothing, in place of an instruction whose guard predicate is false in every thread."""


def _listed(threads: Array) -> str:
    runs = np.split(threads, np.flatnonzero(np.diff(threads) > 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:6]]
    more = f", ... {len(threads)} in all" if len(runs) > 6 else ""
    return f"thread{'s' * (len(threads) > 1)} {', '.join(words)}{more}"
