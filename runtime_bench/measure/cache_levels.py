"""Builds pointer-chasing chains, and infers cache sizes and the line size from their latencies.

Latency steps up far more sharply at the end of a cache than bandwidth steps down.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from stridewise.runtime_bench.profiles.ceilings import Point

Links: TypeAlias = npt.NDArray[np.int32]

_SMALLEST_BYTES = 4096
# A line of 64 bytes has a word for each ring.
_LINE_WORDS = 16
_STRIPE_BYTES = (8, 16, 32, 64, 128, 256)
# The change from one point to the next that counts as a step.
_CACHE_STEP, _LINE_STEP = 1.4, 1.15


class Ring(NamedTuple):
    """A cycle of indices for a pointer chase: its first index and its number of links."""

    start: int
    length: int


def link_rings(links: Links) -> dict[int, Ring]:
    """Write a randomly ordered ring through every line of each working set, doubling in size."""
    sizes = [size for n in range(_LINE_WORDS) if (size := _SMALLEST_BYTES << n) <= links.nbytes]
    shuffled = np.random.default_rng(0).permutation
    return {
        size: _ring(links, shuffled(size // 4 // _LINE_WORDS) * _LINE_WORDS + word)
        for word, size in enumerate(sizes)
    }


def link_stripes(links: Links, cache_bytes: int) -> dict[int, Ring]:
    """Write a ring for each stripe width, to find the size of a cache line.

    Each ring goes through the even stripes of one region and the odd ones of the next. Either
    region nearly fills the cache. Both fit once a stripe is a whole line, and not before.
    """
    region = min(cache_bytes, links.nbytes // 2 // len(_STRIPE_BYTES)) * 7 // 8
    rings, shuffled = {}, np.random.default_rng(0).permutation
    for number, width in enumerate(_STRIPE_BYTES):
        even = np.arange(0, region, 2 * width) + number * 2 * region
        rings[width] = _ring(links, shuffled(np.concatenate([even, even + region + width])) // 4)
    return rings


def _ring(links: Links, places: npt.NDArray[np.int64]) -> Ring:
    links[places] = np.roll(places, -1)
    return Ring(int(places[0]), len(places))


def implied_caches(latencies: Sequence[Point]) -> tuple[int, ...]:
    """Return the cache sizes: the working sets after which latency rises most steeply."""
    # A larger working set is never truly faster, so a point above a later one is noise.
    floor = [min(later.value for later in latencies[at:]) for at in range(len(latencies))]
    rises = [0, *(after / before for before, after in itertools.pairwise(floor)), 0]
    return tuple(
        point.bytes
        for point, earlier, rise, later in zip(latencies, rises, rises[1:], rises[2:])
        if rise > _CACHE_STEP and rise > earlier and rise >= later
    )


def with_last_level(caches: Sequence[int], reads: Sequence[Point]) -> tuple[int, ...]:
    """Return cache sizes in which an L3 reaches as far as reads stay well above memory's rate.

    Latency alone ends it too early, where the TLB runs out first.
    """
    memory = reads[-1].value
    beyond = (point for point in reads if len(caches) > 2 and point.bytes >= caches[-1])
    if not (fast := [point for point in beyond if point.value > _CACHE_STEP * memory]):
        return tuple(caches)
    # A working set of twice the cache still hits it in part, and so reads between the two rates.
    least = (2 * statistics.median(point.value for point in fast) + memory) / 3
    return (*caches[:-1], max(point.bytes for point in fast if point.value > least))


def implied_line(stripes: Sequence[Point]) -> int | None:
    """Return the line size: the stripe width at which latency falls most steeply, if it does."""
    fall, width = max((a.value / b.value, b.bytes) for a, b in itertools.pairwise(stripes))
    return width if fall > _LINE_STEP else None
