"""How the lanes of a warp hold a matrix in their registers.

Lane 4g + q holds parts of row g, and of row g + 8 if there are 16. Along a row, the four lanes
of a quad take turns, each with a run of neighbouring elements.
"""

import numpy as np

from stridewise.runtime_bench.simulator import floats
from stridewise.runtime_bench.simulator.decoder import DTYPES
from stridewise.runtime_bench.simulator.lanes import UNSIGNED, WARP, Array, spread

ELEMENT_BITS = {
    "f64": 64,
    "tf32": 32,
    "f16": 16,
    "bf16": 16,
    "e4m3": 8,
    "e5m2": 8,
    "s8": 8,
    "u8": 8,
}


def elements(raw: Array, name: str) -> Array:
    """The numbers packed along the last axis. Integers become f32, where their sums are exact."""
    if name in ("s8", "u8"):
        return raw.view(DTYPES[name]).astype(np.float32)
    return floats.decode(raw.view(UNSIGNED[ELEMENT_BITS[name]]), name)


def _assemble(registers: list[Array], threads: int, halves: int, run: int) -> Array:
    """As (blocks, warps, rows, registers along a row). Runs of registers alternate by halves."""
    blocks, warps = max(map(len, registers)), threads // WARP
    shape = blocks, warps, halves, 8, len(registers) // (halves * run), 4, run
    matrix = np.empty(shape, registers[0].dtype)
    for number, register in enumerate(registers):
        lanes = spread(register, (len(register), threads)).reshape(-1, warps, 8, 4)
        along, half = divmod(number // run, halves)
        matrix[:, :, half, :, along, :, number % run] = lanes
    return matrix.reshape(blocks, warps, 8 * halves, -1)


def operand(registers: list[Array], threads: int, rows: int, name: str) -> Array:
    """A, or B transposed, as (blocks, warps, rows, depth)."""
    return elements(_assemble(registers, threads, rows // 8, 1), name)


def to_sums(registers: list[Array], threads: int, rows: int, name: str) -> Array:
    """Accumulators as (blocks, warps, rows, columns)."""
    if name == "f16":
        return operand(registers, threads, rows, name)
    return _assemble(registers, threads, rows // 8, 2).view(DTYPES[name])


def from_sums(sums: Array, name: str) -> Array:
    """The reverse, as (registers, blocks, threads)."""
    blocks, warps, rows, _ = sums.shape
    raw = floats.encode(sums, name).view(np.uint32) if name == "f16" else sums
    parts = raw.reshape(blocks, warps, rows // 8, 8, -1, 4, 1 if name == "f16" else 2)
    registers = np.ascontiguousarray(parts.transpose(4, 2, 6, 0, 1, 3, 5))
    return registers.reshape(-1, blocks, warps * WARP).view(UNSIGNED[8 * raw.itemsize])


def accumulate(product: Array, sums: Array, name: str, saturates: bool) -> Array:
    if name == "s32":
        total = product.astype(np.int64) + sums
        return np.asarray(np.clip(total, -(2**31), 2**31 - 1) if saturates else total, np.int32)
    # The product is the caller's to give away, and a new array of this size costs page faults.
    total = np.add(product, sums, out=product if len(product) >= len(sums) else None)
    return total.astype(np.float16).astype(np.float32) if name == "f16" else total
