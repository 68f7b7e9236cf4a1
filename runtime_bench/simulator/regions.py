"""Maps the array arguments of a launch into the simulated address space."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from stridewise.runtime_bench.simulator.lanes import Array

_ALLOCATIONS_START = 1 << 46
_GAP = 1 << 40
"""The least gap between allocations: more than any scaled 32-bit index can reach."""

Span = tuple[int, int]


@dataclass
class Region:
    """A contiguous range of addresses, such as one array or several that overlap."""

    name: str
    start: int
    data: Array
    writable: list[Span]
    stored_to: bool = False
    """Whether the kernel may store here. If not, reads are not tracked for races."""
    stamps: dict[str, Array] = field(default_factory=dict)

    @property
    def end(self) -> int:
        """The address just past the last byte."""
        return self.start + len(self.data)

    def items(self, size: int) -> tuple[Array, int]:
        """Return a view of the aligned items of `size` bytes, and the first's address / `size`."""
        skipped = -self.start % size
        count = (len(self.data) - skipped) // size
        items = self.data[skipped : skipped + count * size].view((np.void, size))
        return items, (self.start + skipped) // size


def place(arrays: dict[int, Array], stored_to: set[int]) -> tuple[list[Region], dict[int, int]]:
    """Assign addresses to arrays, and return the regions and the address of each array.

    Arrays are keyed by their argument's position. Views of one allocation keep their offsets.
    """
    spans = {number: _span(array) for number, array in arrays.items()}
    owners = {number: _span(_owner(array)) for number, array in arrays.items()}
    addresses: dict[int, int] = {}
    regions, base = [], _ALLOCATIONS_START
    for low, high in _merged(owners.values()):
        shift = base - low
        inside = [n for n, (start, end) in owners.items() if low <= start and end <= high]
        addresses |= {number: spans[number][0] + shift for number in inside}
        for start, end in _merged(spans[number] for number in inside):
            members = [n for n in inside if start <= spans[n][0] < spans[n][1] <= end]
            if not members:
                continue
            writable = _merged(spans[n] for n in members if arrays[n].flags.writeable)
            regions.append(
                Region(
                    " and ".join(f"argument {number}" for number in members),
                    start + shift,
                    np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start)),
                    [(first + shift, last + shift) for first, last in writable],
                    not stored_to.isdisjoint(members),
                )
            )
        base += ((high - low) // _GAP + 2) * _GAP
    return regions, addresses


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray) and array.base.flags.forc:
        array = array.base
    return array


def _span(array: Array) -> Span:
    start = array.__array_interface__["data"][0]
    return start, start + array.nbytes


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
