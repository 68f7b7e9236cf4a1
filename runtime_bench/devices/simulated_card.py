"""A card's memory, modules and launch limits. The simulator runs what is launched on it."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stridewise.errors import DeviceError, SimulationError
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.cuda_plan import Triple
from stridewise.runtime_bench.profiles.counters import Counters

Bytes = NDArray[np.uint8]

# All ones is a NaN in every floating-point type.
POISON = 0xFF
_SHARED_BYTES_UNASKED = 48 * 1024
_VECTOR_BYTES = 16


def readable_bytes(nbytes: int) -> int:
    """LLVM widens an aligned load of three elements to four, which cannot fault on a card."""
    return nbytes + -nbytes % _VECTOR_BYTES


class Memory:
    """A device address is the host address of the array that stands for it."""

    def __init__(self) -> None:
        self._allocations: dict[int, Bytes] = {}
        self.shared_with_host: set[int] = set()
        # Memory that is never touched takes no room.
        self.poisons = True

    def allocate(self, nbytes: int) -> int:
        # The simulator aligns an array that owns its data, as a card would an allocation.
        room = readable_bytes(nbytes)
        allocation = np.full(room, POISON, np.uint8) if self.poisons else np.empty(room, np.uint8)
        self._allocations[address := int(allocation.ctypes.data)] = allocation
        return address

    def allocate_shared(self, nbytes: int) -> int:
        self.shared_with_host.add(address := self.allocate(nbytes))
        return address

    def register(self, address: int, nbytes: int) -> None:
        """Host memory, such as a binary's constants, becomes visible to the card."""
        lent = (ctypes.c_uint8 * nbytes).from_address(address)
        self._allocations[address] = np.frombuffer(memoryview(lent), np.uint8)
        self.shared_with_host.add(address)

    def free(self, address: int) -> None:
        del self._allocations[address]
        self.shared_with_host.discard(address)

    def holding(self, address: int) -> tuple[int, Bytes]:
        """The allocation that it lies in, and that one's start. Empty if there is none."""
        for start, allocation in list(self._allocations.items()):
            if 0 <= address - start < allocation.size:
                return start, allocation
        return address, np.empty(0, np.uint8)

    def onward(self, address: int) -> Bytes:
        start, allocation = self.holding(address)
        return allocation[address - start :]

    def span(self, address: int, nbytes: int) -> Bytes:
        if (room := self.onward(address)).size < nbytes:
            raise SimulationError(f"a copy or fill of {nbytes} bytes has room for {room.size}")
        return room[:nbytes]


@dataclass
class Function:
    ptx: str = field(repr=False)
    name: str
    # The bits of each parameter. IREE passes addresses in 64 and constants in 32.
    parameters: tuple[int, ...]
    most_shared_bytes: int = _SHARED_BYTES_UNASKED


@dataclass
class Card:
    """It takes the architecture of whichever binary is being loaded or run."""

    target: GpuTarget
    memory: Memory = field(default_factory=Memory)
    # By kernel, the bytes of each binding, where they are known. A launch has only addresses.
    extents: Mapping[str, Sequence[int]] = field(default_factory=dict)
    launches: list[tuple[str, Counters]] = field(default_factory=list)

    def check_module(self, ptx: str) -> None:
        if not (found := re.search(r"^\s*\.target\s+(sm_(\d+)([af]?))", ptx, re.MULTILINE)):
            raise DeviceError("its PTX names no target")
        needed, own = int(found[2]), int(re.findall(r"\d+", self.target.arch)[0])
        # Plain PTX runs on every later card, `f` on those of its family, and `a` on its own alone.
        last = {"": own, "f": needed // 10 * 10 + 9, "a": needed}[found[3]]
        if not needed <= own <= last:
            raise DeviceError(f"PTX for {found[1]} does not run on {self.target.arch}")

    def function(self, ptx: str, name: str) -> Function:
        if not (entry := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)", ptx)):
            raise DeviceError(f"its PTX has no kernel {name}")
        bits = tuple(map(int, re.findall(r"\.param\s+\.[a-z](\d+)", entry[1])))
        return Function(ptx, name, bits)

    def allow_shared_memory(self, function: Function, nbytes: int) -> None:
        if nbytes > (limit := self.target.shared_memory_bytes):
            raise DeviceError(
                f"{function.name} asks for {nbytes} bytes of shared memory, and "
                f"{self.target.arch} has {limit}"
            )
        function.most_shared_bytes = nbytes

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self.memory.span(to, nbytes)[:] = self.memory.span(source, nbytes)

    def upload(self, to: int, data: bytes) -> None:
        self.memory.span(to, len(data))[:] = np.frombuffer(data, np.uint8)

    def fill(self, width: int, to: int, value: int, count: int) -> None:
        if to % width:
            raise SimulationError(f"a fill of {width}-byte elements is misaligned")
        self.memory.span(to, count * width).view(f"u{width}").fill(value)

    def launch(
        self,
        function: Function,
        grid: Triple,
        block: Triple,
        shared_bytes: int,
        parameters: Sequence[int],
    ) -> None:
        # Only the process that holds the card needs it.
        from stridewise.runtime_bench.simulator.launch import launch

        try:
            # The simulator holds the grid and the block to their limits.
            if shared_bytes > function.most_shared_bytes:
                raise SimulationError(
                    f"the launch takes {shared_bytes} bytes of shared memory, and the kernel was "
                    f"allowed {function.most_shared_bytes}"
                )
            arguments = self._arguments(function, parameters)
            counted = launch(function.ptx, function.name, grid, block, shared_bytes, arguments)
        except SimulationError as error:
            named = function.name in str(error)
            raise SimulationError(str(error) if named else f"{function.name}: {error}") from None
        self.launches.append((function.name, Counters.of(counted)))

    def _arguments(self, function: Function, parameters: Sequence[int]) -> list[Bytes | int]:
        extents = self.extents.get(function.name, ())
        known = iter(extents if len(extents) == function.parameters.count(64) else ())
        return [
            self.memory.onward(value)[: next(known, None)] if bits == 64 else value
            for bits, value in zip(function.parameters, parameters)
        ]
