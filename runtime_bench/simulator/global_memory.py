"""Global memory as a batch of blocks sees it. Constants and parameters are regions of it too."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

import numpy as np

from stridewise.runtime_bench.simulator.counters import GLOBAL_BYTES, GLOBAL_SECTORS, sectors
from stridewise.runtime_bench.simulator.global_races import GlobalRaces
from stridewise.runtime_bench.simulator.lanes import Array, Fault, both, differ, expand
from stridewise.runtime_bench.simulator.regions import Region
from stridewise.runtime_bench.simulator.spaces import MemoryRequest, Target


class GlobalMemory:
    """A state space made of regions, with checks of bounds, write permission and races."""

    def __init__(self, regions: list[Region], races: GlobalRaces, counted: bool) -> None:
        self.regions = sorted(regions, key=lambda region: region.start)
        self.starts = [region.start for region in self.regions]
        self.races, self.shape, self.counted = races, races.shape, counted

    def load(self, request: MemoryRequest) -> Array:
        """Count a load, and return the item that each thread reads."""
        self.count(request, request.size)
        return self.fetch(request)

    def fetch(self, request: MemoryRequest) -> Array:
        """Return the item that each thread reads, without counting the load."""
        values: Array | None = None
        for region, part in self._by_region(request):
            if region.stored_to:
                self.races.read(region, part)
            items, first = region.items(request.size)
            found = items.take(part.addresses // request.size - first, mode="clip")
            if values is None:
                values = found
            else:
                values[part.mask] = found[part.mask]
        assert values is not None
        return values

    def store(self, request: MemoryRequest, values: Array) -> None:
        """Count a store, and write each active thread's item."""
        self.count(request, request.size)
        for region, part in self._by_region(request):
            items, places = self._writable(region, part)
            stored = np.ascontiguousarray(part.pick(values, self.shape))
            changes = partial(_changes, items, places, stored)
            overlapping = self.races.write(region, part, changes)
            items.put(places, stored)
            if overlapping and not request.strong and (lost := changes()).any():
                culprits = np.zeros(self.shape, bool)
                culprits.put(self._threads(part)[np.isin(places, places[lost][:1])], True)
                problem = f"race: threads store different values to one place in {region.name}"
                raise Fault(problem, culprits)

    def targets(self, request: MemoryRequest) -> list[Target]:
        """Count and check an atomic access, and return where it lands in each region."""
        self.count(request, request.size)
        targets = []
        for region, part in self._by_region(request):
            items, places = self._writable(region, part)
            self.races.write(region, part, partial(np.ones, len(places), bool))
            targets.append(Target(items, places, self._threads(part)))
        return targets

    def count(self, request: MemoryRequest, sizes: Array | int) -> None:
        """Add a request's sectors, and `sizes` bytes for each active thread, to its tally."""
        if not self.counted:
            return
        addresses, mask = request.addresses, request.mask
        if isinstance(sizes, int):
            asked = sizes * int(addresses.size if mask is None else np.count_nonzero(mask))
        else:
            asked = int(request.pick(sizes, addresses.shape).sum())
        copies = self.shape[0] // len(addresses)
        request.tally[GLOBAL_BYTES] += asked * copies
        request.tally[GLOBAL_SECTORS] += sectors(addresses, mask) * copies

    def _threads(self, request: MemoryRequest) -> Array:
        numbers = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape)
        return request.pick(numbers, self.shape)

    def _writable(self, region: Region, request: MemoryRequest) -> tuple[Array, Array]:
        addresses, size = request.addresses, request.size
        if region.writable != [(region.start, region.end)]:
            allowed = np.zeros(addresses.shape, bool)
            for start, end in region.writable:
                allowed |= (addresses >= start) & (addresses <= end - size)
            if both(request.mask, ~allowed).any():
                raise request.fault(~allowed, f"writes to {region.name}, which is read-only")
        items, first = region.items(size)
        return items, request.pick(addresses, self.shape) // size - first

    def _by_region(self, request: MemoryRequest) -> list[tuple[Region, MemoryRequest]]:
        addresses, size = request.addresses, request.size
        used = request.pick(addresses, addresses.shape)
        low, high = int(used.min()), int(used.max())
        number = bisect_right(self.starts, low) - 1
        if number >= 0 and high + size <= self.regions[number].end:
            return [(self.regions[number], request)]
        parts, stray = [], np.ones(addresses.shape, bool)
        for region in self.regions:
            in_bounds = (addresses >= region.start) & (addresses <= region.end - size)
            inside = both(request.mask, in_bounds)
            stray &= ~inside
            if inside.any():
                parts.append((region, replace(request, mask=inside)))
        stray = both(request.mask, stray)
        if stray.any():
            raise request.fault(stray, f"is out of bounds{self._near(int(addresses[stray][0]))}")
        return parts

    def _near(self, address: int) -> str:
        def distance(region: Region) -> int:
            return max(region.start - address, address - region.end + 1, 0)

        region = min(self.regions, key=distance, default=None)
        if region is None or distance(region) >> 38:
            return ": it is near no argument"
        offset = address - region.start
        return f": it is at byte {offset} of {region.name}, which has {len(region.data)}"


def _changes(items: Array, places: Array, values: Array) -> Array:
    return differ(items.take(places), expand(values, places.shape))
