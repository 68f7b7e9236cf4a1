"""The event counters of a launch, and the counting of sectors and shared-memory wavefronts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

import numpy as np

from stridewise.runtime_bench.simulator.lanes import WARP, Array, Mask

SECTOR = 32
BANK_WIDTH = 4
BANKS = 32

# While a kernel runs, its counters are a plain list, a "tally". These are the fields' indices.
INSTRUCTIONS, MATRIX_INSTRUCTIONS, GLOBAL_BYTES, GLOBAL_SECTORS, WAVEFRONTS, CONFLICTS = range(6)


@dataclass(frozen=True, eq=False)
class Counters(Mapping[str, int]):
    """The event counts of a kernel. Read a count as an attribute or by its name."""

    instructions: int = 0
    matrix_instructions: int = 0
    global_bytes: int = 0
    global_sectors: int = 0
    shared_wavefronts: int = 0
    bank_conflicts: int = 0

    def __getitem__(self, name: str) -> int:
        count: int = vars(self)[name]
        return count

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))

    def __hash__(self) -> int:
        return hash(tuple(self.values()))

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*(mine + theirs for mine, theirs in zip(self.values(), other.values())))


def sectors(addresses: Array, mask: Mask) -> int:
    """Return the number of distinct 32-byte sectors that each warp touches, summed over warps.

    An aligned access never spans two sectors.
    """
    return int(np.count_nonzero(_distinct(addresses // SECTOR, mask, WARP)[1]))


def wavefronts(addresses: Array, mask: Mask, size: int) -> tuple[int, int]:
    """Return the number of wavefronts of a shared-memory access, and of bank conflicts.

    A warp is served in phases of as many lanes as fill the 32 banks. A phase takes one wavefront
    for each distinct word in its busiest bank, and all but the first are conflicts.
    """
    width = max(size, BANK_WIDTH)
    lanes = BANKS * BANK_WIDTH // width
    words, first = _distinct(addresses // width, mask, lanes)
    banks = words % lanes + np.arange(0, words.size, lanes)[:, None]
    passes = np.bincount(banks[first], minlength=words.size).reshape(-1, lanes).max(axis=1)
    total = int(passes.sum())
    return total, total - int(np.count_nonzero(passes))


def _distinct(items: Array, mask: Mask, lanes: int) -> tuple[Array, Array]:
    """Sort the items of each group of lanes, and mark the first occurrence of each value."""
    if mask is not None:
        items = np.where(mask, items, -1)
    items = np.sort(items.reshape(-1, lanes), axis=1)
    flat = items.reshape(-1)
    first = np.empty(items.shape, bool)
    np.not_equal(flat[1:], flat[:-1], out=first.reshape(-1)[1:])
    first[:, 0] = True
    return items, first if mask is None else first & (items >= 0)
