"""Chains of loads whose times show a device's caches, and what their curves imply.

Latency steps up far more sharply at the end of a cache than bandwidth steps down.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from stridewise.runtime_bench.profiles.ceilings import Point

Links: TypeAlias = npt.NDArray[np.int32]

_SMALLEST_BYTES = 4096
# A line of 64 bytes has a word for each ring.
_LINE_WORDS = 16
_PAIR_BLOCK_BYTES = 512
# By the bytes between a pair. All rings share their blocks, so that only the distance differs.
_LOWER_WORD = {4: 0, 8: 2, 16: 3, 32: 5, 64: 6, 128: 8, 256: 9}
# The rise from one point to the next that counts as a step.
_CACHE_STEP, _LINE_STEP = 1.4, 1.15


class Ring(NamedTuple):
    start: int
    length: int


def link_rings(links: Links) -> dict[int, Ring]:
    """For working sets that double, a ring through every line, in an order that is not foreseen."""
    sizes = [size for n in range(_LINE_WORDS) if (size := _SMALLEST_BYTES << n) <= links.nbytes]
    shuffled = np.random.default_rng(0).permutation
    return {
        size: _ring(links, shuffled(size // 4 // _LINE_WORDS) * _LINE_WORDS + word)
        for word, size in enumerate(sizes)
    }


def link_pairs(links: Links, span_bytes: int) -> dict[int, Ring]:
    """For each distance, a ring of pairs of loads. The second is a hit if they share a line."""
    count = min(span_bytes, links.nbytes) // _PAIR_BLOCK_BYTES
    blocks = np.random.default_rng(0).permutation(count) * (_PAIR_BLOCK_BYTES // 4)
    # Downwards, since prefetchers fetch the next line up.
    return {
        distance: _ring(links, (blocks[:, None] + [word + distance // 4, word]).ravel())
        for distance, word in _LOWER_WORD.items()
    }


def _ring(links: Links, places: npt.NDArray[np.int64]) -> Ring:
    links[places] = np.roll(places, -1)
    return Ring(int(places[0]), len(places))


def implied_caches(latencies: Sequence[Point]) -> tuple[int, ...]:
    """The working sets after which latency rises most steeply."""
    rises = [0, *(after / before for before, after in itertools.pairwise(_floor(latencies))), 0]
    return tuple(
        point.bytes
        for point, earlier, rise, later in zip(latencies, rises, rises[1:], rises[2:])
        if rise > _CACHE_STEP and rise > earlier and rise >= later
    )


def implied_line(pairs: Sequence[Point]) -> int | None:
    """The first distance at which a pair takes two misses."""
    floor = _floor(pairs)
    return next((p.bytes for p, value in zip(pairs, floor) if value > _LINE_STEP * floor[0]), None)


def _floor(curve: Sequence[Point]) -> list[float]:
    """Neither curve can truly fall, so a point above a later one is noise."""
    return [min(later.value for later in curve[at:]) for at in range(len(curve))]
