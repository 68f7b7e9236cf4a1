"""Decodes a wgmma matrix descriptor into the shared-memory addresses of its operand."""

from functools import lru_cache

import numpy as np

from stridewise.runtime_bench.simulator.lanes import Array, Fault
from stridewise.runtime_bench.simulator.shared_races import CHUNK

_ROW_BYTES = (CHUNK, 128, 64, 32)
"""The bytes in a row, for each swizzle mode. Mode 0 is no swizzle."""

# The fields are the start address, the leading and stride offsets, the base offset and the swizzle.
_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 7 << 49 | 3 << 62


@lru_cache(maxsize=1024)
def chunk_addresses(descriptor: int, side: int, transposed: bool) -> Array:
    """Return the swizzled addresses of an operand's 16-byte chunks.

    `side` is M for A, and N for B. The chunks come in the row-major order of a (side, K) matrix or,
    if transposed, of a (K, side) one.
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
