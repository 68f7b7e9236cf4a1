"""Defines the op `stridewise.random_bits`: a random word for each element, from a counter.

The generator is Threefry-2x32 with 13 rounds, which pass BigCrush (Salmon et al., "Parallel Random
Numbers: As Easy as 1, 2, 3"). It needs only 32-bit sums, rotations and xors, which every GPU has.
The op is pure: a seed and an element's place decide its word, so any kernel can draw it again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_ROUNDS, _ROTATIONS, _PARITY = 13, (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA

_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define("random_bits(Tensor seed, SymInt[] shape, int draw) -> Tensor")
RANDOM_BITS = torch.ops.stridewise.random_bits.default


def threefry(key: Sequence[Any], x: Any, y: Any) -> tuple[Any, Any]:
    """Return the two random words for the counter (x, y), under a key of two.

    All are int32, as tensors or as terms.
    """
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    x, y = x + keys[0], y + keys[1]
    for done in range(1, _ROUNDS + 1):
        bits = _ROTATIONS[(done - 1) % len(_ROTATIONS)]
        x = x + y
        y = (y << bits | high_bits(y, bits)) ^ x
        if done % 4 == 0:
            turn = done // 4
            x, y = x + keys[turn % 3], y + (keys[(turn + 1) % 3] + turn)
    return x, y


def high_bits(word: Any, count: int) -> Any:
    """Return the top `count` bits of an int32, as a number that is not negative."""
    return word >> 32 - count & (1 << count) - 1


def word_at(key: Sequence[Any], row: Any, column: Any, where: Callable[..., Any]) -> Any:
    """Return the word of one element. `row` counts through all axes but the last.

    Two neighbours take the two words of one counter, so a thread that holds both computes it once.
    """
    even, odd = threefry(key, column >> 1, row)
    return where((column & 1) < 1, even, odd)


def least_kept(chance: float) -> int:
    """Return the word below which dropout drops an element, for a chance between 0 and 1."""
    return min(round(chance * 2**32), 2**32 - 1) - 2**31


def dropout_factors(seed: Tensor, shape: Sequence[int], chance: float) -> tuple[Tensor, float]:
    """Return dropout's mask of the elements that stay, and the scale for them."""
    return RANDOM_BITS(seed, shape, 0) >= least_kept(chance), 1 / (1 - chance)


@torch.library.impl(_library, "random_bits", "CompositeExplicitAutograd")
def _in_torch(seed: Tensor, shape: Sequence[int], draw: int) -> Any:
    """Compute `stridewise.random_bits` eagerly, for a reference or a graph that falls back."""
    counts = math.prod(shape[:-1]), math.prod(shape[-1:])
    rows, columns = (torch.arange(n, dtype=torch.int32, device=seed.device) for n in counts)
    return word_at((seed[0], seed[1] + draw), rows[:, None], columns, torch.where).view(shape)


_library.impl("random_bits", lambda seed, shape, _: seed.new_empty(shape), "Meta")
