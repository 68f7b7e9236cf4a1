"""Arrays that hold a value for each thread of a batch of blocks, and helpers for them.

A batch is the set of blocks that are simulated side by side. A value is an array that broadcasts to
(blocks, threads), and is never changed in place. An axis along which it does not vary has length 1,
so a uniform value costs what a scalar does.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Mask: TypeAlias = Array | None
"""The active threads, as booleans. None means all threads."""

WARP = 32
WARPGROUP = 128
UNSIGNED: dict[int, np.dtype[Any]] = {1: np.dtype(bool)} | {
    bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)
}
# Unwritten registers and local memory hold this: a NaN in every float type, and no valid address.
GARBAGE = 0x7FF5_7FF5_7FF5_7FF5


class Fault(Exception):
    """An error in an instruction. Whoever catches it adds the line, and names the `culprits`."""

    def __init__(self, message: str, culprits: Mask = None) -> None:
        super().__init__(message)
        self.culprits = culprits


def round_up(size: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def uniform(value: int, bits: int) -> Array:
    """Return an unsigned value of `bits` bits that is the same in every thread."""
    return np.array([[value & (1 << bits) - 1]], UNSIGNED[bits])


def expand(value: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast a value to `shape`, copying it unless it has that shape already."""
    if value.shape == shape:
        return value
    whole = np.empty(shape, value.dtype)
    whole[...] = value
    return whole


def compact(value: Array) -> Array:
    """Shrink to length 1 each axis along which a value turns out not to vary."""
    if len(value) > 1 and (value == value[:1]).all():
        value = value[:1]
    if value.shape[1] > 1 and (value == value[:, :1]).all():
        value = value[:, :1]
    return value


def both(mask: Mask, condition: Array) -> Array:
    """Return the threads of the mask for which the condition holds."""
    return condition if mask is None else mask & condition


def forbid(wrong: Array, mask: Mask, message: str) -> None:
    """Raise a `Fault` that blames the threads of the mask for which `wrong` holds, if any."""
    wrong = both(mask, wrong)
    if np.count_nonzero(wrong):
        raise Fault(message, wrong)


def by_warp(value: Array, threads: int) -> Array:
    """Reshape a value to (blocks, warps, lanes)."""
    return expand(value, (len(value), threads)).reshape(len(value), -1, WARP)


def ballot(condition: Array, threads: int) -> Array:
    """Return, for each thread, the bit mask of the lanes of its warp where the condition holds."""
    packed = np.packbits(by_warp(condition, threads), axis=2, bitorder="little")
    return packed.view("<u4")[:, :, 0].repeat(WARP, axis=1)


def marked(shape: tuple[int, int], blocks: Array, threads: Array) -> Array:
    """Return a mask that is set at the given (block, thread) pairs."""
    mask = np.zeros(shape, bool)
    mask[blocks, threads] = True
    return mask


def differ(first: Array, second: Array) -> Array:
    """Return where two flat arrays of opaque items differ bitwise."""
    size = first.itemsize
    word = UNSIGNED[8 * min(size, 8)]
    unequal = first.view(word) != second.view(word)
    return np.asarray(unequal if size <= 8 else unequal.reshape(len(first), -1).any(axis=1))


def split(packed: Array, count: int) -> list[Array]:
    """Split each value into `count` equal parts, the least significant first."""
    bits = 8 * packed.itemsize // count
    parts = np.ascontiguousarray(packed).view(UNSIGNED[bits]).reshape(*packed.shape, count)
    return [parts[..., number] for number in range(count)]


def join(parts: list[Array]) -> Array:
    """Pack values side by side, the first lowest, into an integer or a wider opaque item."""
    size = parts[0].itemsize
    shape = max(part.shape[0] for part in parts), max(part.shape[1] for part in parts)
    packed = np.empty((*shape, len(parts)), UNSIGNED[8 * size])
    for number, part in enumerate(parts):
        packed[:, :, number] = part.view(packed.dtype)
    total = size * len(parts)
    return packed.view(UNSIGNED.get(8 * total, np.dtype((np.void, total))))[:, :, 0]
