"""Models a GPU's memory, modules and launch limits. The PTX simulator runs its kernels."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stridewise.core.artifact import Manifest, plain_symbol
from stridewise.core.targets import GpuTarget, Target
from stridewise.errors import DeviceError, SimulationError
from stridewise.passes.targets.cuda.targets import cuda_target
from stridewise.runtime_bench.devices.session import by_dispatch
from stridewise.runtime_bench.profiles.counters import Counters, with_counters

Bytes = NDArray[np.uint8]
Triple = tuple[int, int, int]

SIMULATED = "cuda-sim"
OUT_OF_ROOM = "the simulated GPU ran out of host memory: use a smaller batch"
# All ones is a NaN in every floating-point type.
POISON = 0xFF
_DEFAULT_SHARED_BYTES = 48 * 1024
_VECTOR_BYTES = 16


def readable_bytes(nbytes: int) -> int:
    """Round a size up to whole vectors.

    LLVM widens an aligned load of three elements to four, which cannot fault on a GPU.
    """
    return nbytes + -nbytes % _VECTOR_BYTES


def host_bytes(address: int, nbytes: int) -> Bytes:
    """Return an array over the host's memory, which is not copied."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * nbytes).from_address(address)), np.uint8)


def simulated_target(target: Target) -> GpuTarget:
    """Return the GPU to simulate for a binary's target: the standard one of its architecture."""
    return cuda_target(target.name.partition(":")[2])


def _extents(manifest: Manifest) -> dict[str, list[int]]:
    """Return the bytes that each kernel of ours may reach through each of its bindings.

    Ours bind their operands in order. IREE's own may bind them in any, and are left out.
    """
    return {
        plain_symbol(dispatch.name): [
            *(readable_bytes(spec.nbytes) for spec in dispatch.operands[:-1]),
            dispatch.operands[-1].nbytes,
        ]
        for dispatch in manifest.dispatches
        if dispatch.operands and "_dispatch_" not in dispatch.name
    }


class Memory:
    """Simulated device memory. A device address is the host address of the array behind it."""

    def __init__(self) -> None:
        self._allocations: dict[int, Bytes] = {}
        # The bytes that are allocated now, and the most that have been.
        self.nbytes = self.peak_bytes = 0

    def allocate(self, nbytes: int) -> int:
        """Allocate memory that is filled with `POISON`, and return its address."""
        # The simulator aligns an array that owns its data, as a GPU would an allocation.
        allocation = np.full(readable_bytes(nbytes), POISON, np.uint8)
        self._add(address := int(allocation.ctypes.data), allocation)
        return address

    def register(self, address: int, nbytes: int) -> None:
        """Make host memory, such as a binary's constants, visible to the GPU."""
        self._add(address, host_bytes(address, nbytes))

    def _add(self, address: int, allocation: Bytes) -> None:
        self._allocations[address] = allocation
        self.nbytes += allocation.size
        self.peak_bytes = max(self.peak_bytes, self.nbytes)

    def free(self, address: int) -> None:
        """Release the allocation or registration that starts at `address`."""
        self.nbytes -= self._allocations.pop(address).size

    def onward(self, address: int) -> Bytes:
        """Return the bytes from an address to its allocation's end, or none if it is stray."""
        for start, allocation in list(self._allocations.items()):
            if 0 <= address - start < allocation.size:
                return allocation[address - start :]
        return np.empty(0, np.uint8)

    def span(self, address: int, nbytes: int) -> Bytes:
        """Return `nbytes` bytes from `address`. Raises if they overrun the allocation."""
        if (room := self.onward(address)).size < nbytes:
            raise SimulationError(f"a copy or fill of {nbytes} bytes has room for {room.size}")
        return room[:nbytes]


@dataclass
class LoadedKernel:
    """A kernel of a loaded PTX module, with its limit on dynamic shared memory."""

    ptx: str = field(repr=False)
    name: str
    # The bits of each parameter. IREE passes addresses in 64 and constants in 32.
    parameters: tuple[int, ...]
    most_shared_bytes: int = _DEFAULT_SHARED_BYTES


@dataclass
class SimulatedGpu:
    """Checks modules and launches as a GPU of the `target` would, and runs them at once."""

    target: GpuTarget
    memory: Memory = field(default_factory=Memory)
    # The bytes of each kernel's bindings, where they are known. A launch has only addresses.
    extents: Mapping[str, Sequence[int]] = field(default_factory=dict)
    launches: list[tuple[str, Counters]] = field(default_factory=list)
    annotated: dict[str, str] = field(default_factory=dict)

    def begin_call(self, manifest: Manifest, resumes: bool = False) -> None:
        """Bound the next launches by the manifest's operands. A new call forgets those so far."""
        self.extents, self.launches = _extents(manifest), self.launches if resumes else []

    def check_call(self, inputs: Sequence[Bytes], buffers: Sequence[tuple[int, int]]) -> None:
        """Raise if the call changed an input, or wrote past the end of a buffer.

        Each buffer is an address and a size, and the inputs' come first.
        """
        names = ", ".join(dict(self.launches))
        if any((self.memory.onward(at)[nbytes:] != POISON).any() for at, nbytes in buffers):
            raise SimulationError(f"a tensor was written to past its end, by one of {names}")
        for position, (given, buffer) in enumerate(zip(inputs, buffers)):
            if not np.array_equal(given, self.memory.span(*buffer)):
                raise SimulationError(f"input {position} was written to, by one of {names}")

    def counters_of(self, manifest: Manifest) -> list[Counters | None]:
        """Return the last call's counters for each of the manifest's dispatches."""
        names = [plain_symbol(dispatch.name) for dispatch in manifest.dispatches]
        return [next(iter(each), None) for each in by_dispatch(names, self.launches)]

    def check_module(self, ptx: str) -> None:
        """Raise `DeviceError` unless the PTX's `.target` can run on this GPU."""
        if not (found := re.search(r"^\s*\.target\s+(sm_(\d+)([af]?))", ptx, re.MULTILINE)):
            raise DeviceError("its PTX names no target")
        needed, own = int(found[2]), int(re.findall(r"\d+", self.target.arch)[0])
        # Plain PTX runs on every later GPU, `f` on those of its family, and `a` on its own alone.
        last = {"": own, "f": needed // 10 * 10 + 9, "a": needed}[found[3]]
        if not needed <= own <= last:
            raise DeviceError(f"PTX for {found[1]} does not run on {self.target.arch}")

    def function(self, ptx: str, name: str) -> LoadedKernel:
        """Look up a kernel in a PTX module, and read the widths of its parameters."""
        if not (entry := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)", ptx)):
            raise DeviceError(f"its PTX has no kernel {name}")
        bits = tuple(map(int, re.findall(r"\.param\s+\.[a-z](\d+)", entry[1])))
        return LoadedKernel(ptx, name, bits)

    def allow_shared_memory(self, function: LoadedKernel, nbytes: int) -> None:
        """Set a kernel's limit on dynamic shared memory, which must be within the GPU's."""
        if nbytes > (limit := self.target.shared_memory_bytes):
            raise DeviceError(
                f"{function.name} asks for {nbytes} bytes of shared memory, and "
                f"{self.target.arch} has {limit}"
            )
        function.most_shared_bytes = nbytes

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Copy bytes between device addresses."""
        self.memory.span(to, nbytes)[:] = self.memory.span(source, nbytes)

    def upload(self, to: int, source: Bytes) -> None:
        """Copy bytes from the host to a device address."""
        self.memory.span(to, source.size)[:] = source

    def download(self, to: Bytes, source: int) -> None:
        """Copy bytes from a device address to the host."""
        to[:] = self.memory.span(source, to.size)

    def fill(self, width: int, to: int, value: int, count: int) -> None:
        """Set `count` elements of `width` bytes each to `value`."""
        if to % width:
            raise SimulationError(f"a fill of {width}-byte elements is misaligned")
        self.memory.span(to, count * width).view(f"u{width}").fill(value)

    def launch(
        self,
        function: LoadedKernel,
        grid: Triple,
        block: Triple,
        shared_bytes: int,
        parameters: Sequence[int],
        is_early: bool = False,
    ) -> None:
        """Run a kernel in the PTX simulator, and record its counters."""
        # Importing it takes a tenth of a second, which listing the devices need not pay.
        from stridewise.runtime_bench.simulator.launch import launch

        try:
            # The simulator itself checks the limits of the grid and the block.
            if shared_bytes > function.most_shared_bytes:
                raise SimulationError(
                    f"the launch takes {shared_bytes} bytes of shared memory, and the kernel was "
                    f"allowed {function.most_shared_bytes}"
                )
            arguments = self._arguments(function, parameters)
            sizes, lines = (grid, block, shared_bytes), dict[int, Any]()
            counted = launch(
                function.ptx, function.name, *sizes, arguments, by_line=lines, early=is_early
            )
        except SimulationError as error:
            named = function.name in str(error)
            raise SimulationError(str(error) if named else f"{function.name}: {error}") from None
        self.launches.append((function.name, Counters.of(counted)))
        if function.name not in self.annotated:
            self.annotated[function.name] = with_counters(function.ptx, lines)

    def _arguments(self, function: LoadedKernel, parameters: Sequence[int]) -> list[Bytes | int]:
        extents = self.extents.get(function.name, ())
        known = iter(extents if len(extents) == function.parameters.count(64) else ())
        return [
            self.memory.onward(value)[: next(known, None)] if bits == 64 else value
            for bits, value in zip(function.parameters, parameters)
        ]
