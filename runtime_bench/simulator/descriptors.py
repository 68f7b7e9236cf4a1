"""Where a wgmma's matrix descriptor says that its operand lies in shared memory."""

from functools import lru_cache

import numpy as np

from stridewise.runtime_bench.simulator.lanes import Array, Fault
from stridewise.runtime_bench.simulator.shared_races import CHUNK

_ROW_BYTES = (CHUNK, 128, 64, 32)
"""For each swizzle mode. The first is no swizzle."""

# The start, the leading and the stride offsets, the base offset and the swizzle mode.
_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 7 << 49 | 3 << 62


@lru_cache(maxsize=1024)
def chunk_addresses(descriptor: int, side: int, transposed: bool) -> Array:
    """The 16-byte chunks of an operand with `side` rows or columns.

    They come in the order of a (side, depth) matrix or, if transposed, of a (depth, side) one.
    """
    if reserved := descriptor & ~_FIELDS:
        raise Fault(f"the matrix descriptor {descriptor:#x} sets the reserved bits {reserved:#x}")
    start, leading, stride = ((descriptor >> at & 0x3FFF) * CHUNK for at in (0, 16, 32))
    row_bytes, base_offset = _ROW_BYTES[descriptor >> 62], descriptor >> 49 & 7
    in_row = row_bytes // CHUNK
    if transposed:
        row, chunk = np.arange(16)[:, None], np.arange(side // 8)
        # Without a swizzle the two offsets swap their roles.
        down, across = (leading, stride) if in_row == 1 else (stride, leading)
    else:
        row, chunk = np.arange(side)[:, None], np.arange(2)
        down, across = stride, leading
    addresses = start + row // 8 * down + row % 8 * row_bytes
    addresses = addresses + chunk // in_row * across + chunk % in_row * CHUNK
    swizzle = ((addresses >> 7) - base_offset) % in_row * CHUNK
    return np.asarray(addresses ^ swizzle).reshape(-1)
