"""The state of a batch of blocks: registers, memories, and which threads are active."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from stridewise.runtime_bench.simulator.clocks import Clocks, History
from stridewise.runtime_bench.simulator.global_memory import GlobalMemory
from stridewise.runtime_bench.simulator.global_races import GlobalRaces
from stridewise.runtime_bench.simulator.groups import Groups
from stridewise.runtime_bench.simulator.lanes import WARP, Array, Mask, by_warp, expand, forbid
from stridewise.runtime_bench.simulator.regions import Region
from stridewise.runtime_bench.simulator.shared_memory import SharedMemory
from stridewise.runtime_bench.simulator.spaces import LocalMemory, MemoryRequest, Space
from stridewise.runtime_bench.simulator.special_registers import BlockBatch

_NOT_HELD = np.zeros((1, 1), np.int32)


@dataclass(frozen=True)
class Memories:
    """The memory and settings that all the batches of a launch share."""

    regions: list[Region]
    constants: list[Region]
    parameters: Region
    history: History
    smallest_store: int
    shared_end: int
    local_bytes: int
    fence_copies: bool


class Fragments(Protocol):
    """A sequence of register values, which may be computed on demand."""

    def __getitem__(self, position: int, /) -> Array: ...


@dataclass(slots=True, eq=False)
class Held:
    """The content of a register that a wgmma uses, which faults if used before the wait."""

    machine: "Machine"
    groups: Array
    """The wgmma group that each thread must wait for."""
    line: int
    fragments: Fragments
    position: int
    role: tuple[int, int] | None
    """The accumulator's position and the number of accumulators, or None for an A operand."""

    @property
    def value(self) -> Array:
        """The register's bits, with no check."""
        return self.fragments[self.position]

    def over(self, value: Array) -> "Held":
        """Return the same hold on a different value."""
        return Held(self.machine, self.groups, self.line, [value], 0, self.role)

    def check(self, verb: str) -> None:
        """Raise a `Fault` if an active thread has not yet waited for the wgmma."""
        forbid(
            self.groups > self.machine.wgmmas.finished,
            self.machine.mask,
            f"{verb} a register of the wgmma on line {self.line}, which has not been waited for",
        )

    def view(self, dtype: np.dtype[Any]) -> Array:
        """Check that the register may be read, and return its bits as `ndarray.view` would."""
        self.check("reads")
        return self.value.view(dtype)


class Machine:
    """The registers, memories and active mask on which a batch's instructions run."""

    def __init__(
        self, batch: BlockBatch, memories: Memories, registers: list[Array], transient: list[bool]
    ) -> None:
        self.batch, self.memories = batch, memories
        self.blocks, self.threads = self.shape = len(batch.numbers), batch.threads
        self.registers: list[Array | Held] = list(registers)
        self.transient = transient
        self.live: Array = batch.thread < np.prod(batch.block)
        self.mask: Mask = None
        self.partial = False
        """Whether threads outside the mask will go on, and so must keep their registers."""
        self.line = 0
        self.tally: list[int] = []
        self.stores = 0
        """How many instructions have stored registers to memory."""
        self.polled = False
        """Whether the active threads may be spinning: they slept, or did a strong load or atom."""
        self.clocks = Clocks(memories.history, batch.first, *self.shape)
        self.copies: Groups[MemoryRequest] = Groups()
        self.wgmmas: Groups[tuple[Array, int]] = Groups()
        self.unfenced: set[int] = set()
        """The registers that the active threads wrote since their last wgmma.fence."""
        self.ever_fenced = np.zeros((1, 1), bool)
        self.is_early: Array | None = None
        """Under a dependent launch, the threads that have yet to wait for the kernel before."""
        races = GlobalRaces(self.clocks, self.shape, memories.smallest_store)
        constants = [*memories.constants, memories.parameters]
        self.global_memory = GlobalMemory(memories.regions + constants, races, counted=True)
        self.constant_memory = GlobalMemory(constants, races, counted=False)

    @cached_property
    def shared(self) -> SharedMemory:
        """The blocks' shared memory, allocated on first use."""
        return SharedMemory(self.clocks, self.shape, self.memories.shared_end)

    @cached_property
    def local(self) -> LocalMemory:
        """The threads' local memory, allocated on first use."""
        return LocalMemory(self.shape, self.memories.local_bytes)

    def space(self, name: str) -> Space:
        """Return the state space of this name. Constants and parameters share one."""
        if name == "shared":
            return self.shared
        if name == "local":
            return self.local
        if name == "global" and self.is_early is not None:
            forbid(self.is_early, self.mask, "touches global memory before griddepcontrol.wait")
        return self.global_memory if name == "global" else self.constant_memory

    @property
    def active(self) -> Array:
        """The mask of the threads that run the current instruction, as an array even for all."""
        return np.ones((1, 1), bool) if self.mask is None else self.mask

    def write(self, index: int, value: Array) -> None:
        """Write a register in the active threads, or raise a `Fault` if a wgmma still holds it."""
        old = self.registers[index]
        self.unfenced.add(index)
        if isinstance(old, Held):
            old.check("overwrites")
            self.move(index, value, fenced=False)
        elif self.partial and not self.transient[index]:
            self.registers[index] = np.where(self.active, value, old)
        else:
            self.registers[index] = value

    def move(self, index: int, value: Array | Held, fenced: bool) -> None:
        """Write a register even if a wgmma holds it. With `fenced`, it needs no new wgmma.fence."""
        if fenced:
            self.unfenced.discard(index)
        else:
            self.unfenced.add(index)
        if self.partial and not self.transient[index]:
            value = self._merged(value, self.registers[index])
        self.registers[index] = value

    def _merged(self, new: Array | Held, old: Array | Held) -> Array | Held:
        if new is old:
            return new
        values = np.where(self.active, *(x.value if isinstance(x, Held) else x for x in (new, old)))
        held = new if isinstance(new, Held) else old
        if not isinstance(held, Held):
            return values
        groups = (x.groups if isinstance(x, Held) else _NOT_HELD for x in (new, old))
        return Held(self, np.where(self.active, *groups), held.line, [values], 0, held.role)

    def request(
        self, addresses: Array, mask: Mask, size: int, strong: bool = False
    ) -> MemoryRequest:
        """Return the current instruction's memory request, after checking its alignment."""
        shape = max(len(addresses), 1 if mask is None else len(mask)), self.threads
        mask = None if mask is None else expand(mask, shape)
        request = MemoryRequest(expand(addresses, shape), mask, size, self.line, self.tally, strong)
        request.check_alignment()
        return request

    def count_warps(self, mask: Mask) -> int:
        """Return how many warps of the batch have a thread in the mask."""
        if mask is None:
            return self.blocks * self.threads // WARP
        warps = by_warp(mask, self.threads).any(axis=2)
        return int(np.count_nonzero(warps)) * (self.blocks // len(mask))

    def in_partial_groups(self, mask: Array, group_size: int) -> Array:
        """Return the threads of the mask whose warp or warpgroup is not wholly in it."""
        padded = np.zeros((len(mask), -(-self.threads // group_size) * group_size), bool)
        padded[:, : self.threads] = mask
        whole = padded.reshape(len(mask), -1, group_size).all(axis=2)
        return np.asarray(mask & ~whole.repeat(group_size, axis=1)[:, : self.threads])

    def align(self, group_size: int) -> None:
        """Check that whole warps or warpgroups are active, as .sync.aligned needs, and sync them.

        This orders the accesses within each warp, not those between warps.
        """
        if self.mask is not None or self.threads % group_size:
            name = "warp" if group_size == WARP else "warpgroup"
            problem = f"only part of a {name} executes an instruction that needs all of it"
            forbid(self.in_partial_groups(self.active, group_size), None, problem)
        self.clocks.sync_warps(self.mask)
