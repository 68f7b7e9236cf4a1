"""The shared memory of a batch of blocks."""

from dataclasses import replace

import numpy as np

from stridewise.runtime_bench.simulator.clocks import Clocks
from stridewise.runtime_bench.simulator.counters import CONFLICTS, WAVEFRONTS, wavefronts
from stridewise.runtime_bench.simulator.lanes import Array, Fault, Mask, both, differ, expand
from stridewise.runtime_bench.simulator.linker import SHARED_START
from stridewise.runtime_bench.simulator.shared_races import CHUNK, SharedRaces, Write
from stridewise.runtime_bench.simulator.spaces import MemoryRequest, Target

_REMEMBERED_PATTERNS = 4096


class SharedMemory:
    """The shared state space, with checks of bounds and races, and counts of bank conflicts."""

    def __init__(self, clocks: Clocks, shape: tuple[int, int], end: int) -> None:
        self.shape, self.end = shape, end
        self.size = -(-(end + 1) // 128) * 128
        self.data = np.zeros((shape[0], self.size), np.uint8)
        self.races = SharedRaces(clocks, shape, self.size)
        self._wavefronts: dict[tuple[int, bytes], tuple[int, int]] = {}

    def load(self, request: MemoryRequest) -> Array:
        """Check and count a load, and return the item that each thread reads."""
        request = self._admit(request)
        self.races.read(request)
        return self.gather(request.addresses, request.size)

    def store(self, request: MemoryRequest, values: Array) -> None:
        """Check and count a store, and write each active thread's item."""
        self.write(request, values, Write.STRONG if request.strong else Write.PLAIN)

    def write(self, request: MemoryRequest, values: Array, kind: Write) -> MemoryRequest:
        """Do a write of any kind, and return the request as the race detector recorded it."""
        request, values = self._admit(request), expand(values, self.shape)

        def changes() -> Array:
            held = self.gather(request.addresses, request.size)
            return differ(held.reshape(-1), values.reshape(-1)).reshape(self.shape)

        overlapping = self.races.write(request, kind, changes)
        places = request.pick(self._places(request.addresses, request.size), self.shape)
        self.data.view(request.item).put(places, request.pick(values, self.shape))
        if overlapping and kind != Write.STRONG:
            lost = both(request.mask, changes())
            if lost.any():
                raise Fault("race: threads store different values to one place", lost)
        return request

    def targets(self, request: MemoryRequest) -> list[Target]:
        """Check and count an atomic access, which must be strong, and return where it lands."""
        request = self._admit(request)
        everyone = np.ones(self.shape, bool)
        self.races.read(request)
        self.races.write(request, Write.STRONG, lambda: everyone)
        places = request.pick(self._places(request.addresses, request.size), self.shape)
        threads = request.pick(np.arange(everyone.size).reshape(self.shape), self.shape)
        return [Target(self.data.view(request.item).reshape(-1), places, threads)]

    def gather(self, addresses: Array, size: int) -> Array:
        """Read items with no checks. `addresses` has a row for each block, or one for all."""
        items: Array = self.data.view((np.void, size))
        if len(addresses) == 1:
            return np.asarray(items.take(addresses[0] // size, axis=1))
        return items.take(self._places(addresses, size))

    def check_chunks(self, chunks: Array, groups: Array) -> None:
        """Raise a `Fault` if an active warpgroup's wgmma operand is out of bounds."""
        outside = ((chunks < SHARED_START) | (chunks > self.end - CHUNK)) & groups[:, :, None]
        if outside.any():
            address = int(expand(chunks, outside.shape)[outside][0])
            raise Fault(
                f"a descriptor reaches {address:#x}, which is out of bounds: "
                f"shared memory is {SHARED_START:#x} to {self.end:#x}"
            )

    def _places(self, addresses: Array, size: int) -> Array:
        starts = np.arange(0, self.data.size // size, self.size // size)
        return np.asarray(starts.reshape(-1, *[1] * (addresses.ndim - 1)) + addresses // size)

    def _admit(self, request: MemoryRequest) -> MemoryRequest:
        addresses, mask = request.within(SHARED_START, self.end, "shared memory"), request.mask
        if len(addresses) > 1 and _same_rows(addresses) and _same_rows(mask):
            addresses, mask = addresses[:1], None if mask is None else mask[:1]
        request = replace(request, addresses=addresses, mask=mask)
        self._count(request)
        return request

    def _count(self, request: MemoryRequest) -> None:
        addresses, mask, size = request.addresses, request.mask, request.size
        if len(addresses) > 1:
            total, conflicts = wavefronts(addresses, mask, size)
        else:
            key = size, addresses.tobytes() + (b"" if mask is None else mask.tobytes())
            if key not in self._wavefronts:
                if len(self._wavefronts) == _REMEMBERED_PATTERNS:
                    self._wavefronts.clear()
                self._wavefronts[key] = wavefronts(addresses, mask, size)
            total, conflicts = (count * self.shape[0] for count in self._wavefronts[key])
        request.tally[WAVEFRONTS] += total
        request.tally[CONFLICTS] += conflicts


def _same_rows(values: Mask) -> bool:
    return values is None or bool((values == values[:1]).all())
