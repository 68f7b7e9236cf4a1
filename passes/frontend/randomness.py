"""Random tensors from a counter-based generator, as elementwise ops that fuse like any others.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., "Parallel Random Numbers: As Easy as
1, 2, 3"). It needs only 32-bit sums, rotations and xors, which every GPU has.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_ROTATIONS, _PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA
_FRACTION_BITS = 24


def threefry(key: Tensor, x: Tensor, y: Tensor | int) -> tuple[Tensor, Tensor]:
    """Return the two random words for the counter (x, y), under a key of two. All are int32."""
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    x, y = x + keys[0], y + keys[1]
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            x = x + y
            y = (y << bits | _high_bits(y, bits)) ^ x
        x, y = x + keys[(group + 1) % 3], y + (keys[(group + 2) % 3] + (group + 1))
    return x, y


def _high_bits(word: Tensor, count: int) -> Tensor:
    return word >> 32 - count & (1 << count) - 1


class Key:
    """The seed of one call. Each tensor that it draws is independent of the others."""

    def __init__(self, seed: Tensor) -> None:
        self._seed, self._draws = seed, itertools.count()

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Return f32 numbers from 0 up to 1."""
        return self._pair(shape)[0]

    def normal(self, shape: Sequence[int]) -> Tensor:
        """Return f32 numbers of the standard normal distribution, by Box and Muller's transform."""
        radius, angle = self._pair(shape)
        return ((1 - radius).log() * -2).sqrt() * (angle * (2 * math.pi)).cos()

    def _pair(self, shape: Sequence[int]) -> list[Tensor]:
        places = torch.arange(math.prod(shape), dtype=torch.int32, device=self._seed.device)
        words = threefry(self._seed, places.view(shape), next(self._draws))
        return [_high_bits(each, _FRACTION_BITS).float() * 2.0**-_FRACTION_BITS for each in words]
