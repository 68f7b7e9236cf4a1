"""Converts between matrices and the MMA fragments that a warp's lanes hold in registers.

Lane 4g + q holds parts of row g, and of row g + 8 if there are 16 rows. Along a row, the four lanes
of a quad alternate, each with a run of neighbouring elements.
"""

import numpy as np

from stridewise.runtime_bench.simulator import floats
from stridewise.runtime_bench.simulator.decoder import DTYPES
from stridewise.runtime_bench.simulator.lanes import UNSIGNED, WARP, Array, expand

ELEMENT_BITS = {name: each.bits for name, each in floats.FORMATS.items()} | {"s8": 8, "u8": 8}


def elements(raw: Array, name: str) -> Array:
    """Unpack the numbers along the last axis. Integers become f32, where their sums are exact."""
    if name in ("s8", "u8"):
        return raw.view(DTYPES[name]).astype(np.float32)
    return floats.decode(raw.view(UNSIGNED[ELEMENT_BITS[name]]), name)


def _assemble(registers: list[Array], threads: int, row_groups: int, run: int) -> Array:
    """Arrange fragment registers as (blocks, warps, rows, registers along a row).

    Consecutive runs of `run` registers alternate between the `row_groups` groups of 8 rows.
    """
    blocks, warps = max(map(len, registers)), threads // WARP
    shape = blocks, warps, row_groups, 8, len(registers) // (row_groups * run), 4, run
    matrix = np.empty(shape, registers[0].dtype)
    for number, register in enumerate(registers):
        lanes = expand(register, (len(register), threads)).reshape(-1, warps, 8, 4)
        along, row_group = divmod(number // run, row_groups)
        matrix[:, :, row_group, :, along, :, number % run] = lanes
    return matrix.reshape(blocks, warps, 8 * row_groups, -1)


def operand(registers: list[Array], threads: int, rows: int, name: str) -> Array:
    """Return the matrix A, or B transposed, from its fragments, as (blocks, warps, rows, K)."""
    return elements(_assemble(registers, threads, rows // 8, 1), name)


def to_accumulators(registers: list[Array], threads: int, rows: int, name: str) -> Array:
    """Return the accumulator matrix from its fragments, as (blocks, warps, rows, columns)."""
    if name == "f16":
        return operand(registers, threads, rows, name)
    return _assemble(registers, threads, rows // 8, 2).view(DTYPES[name])


def from_accumulators(acc: Array, name: str) -> Array:
    """Return the fragments of an accumulator matrix, as (registers, blocks, threads)."""
    blocks, warps, rows, _ = acc.shape
    raw = floats.encode(acc, name).view(np.uint32) if name == "f16" else acc
    parts = raw.reshape(blocks, warps, rows // 8, 8, -1, 4, 1 if name == "f16" else 2)
    registers = np.ascontiguousarray(parts.transpose(4, 2, 6, 0, 1, 3, 5))
    return registers.reshape(-1, blocks, warps * WARP).view(UNSIGNED[8 * raw.itemsize])


def accumulate(product: Array, acc: Array, name: str, saturates: bool) -> Array:
    """Return `product + acc` as the type `name` holds it. This may overwrite `product`."""
    if name == "s32":
        total = product.astype(np.int64) + acc
        return np.asarray(np.clip(total, -(2**31), 2**31 - 1) if saturates else total, np.int32)
    # Add in place where possible, since a new array of this size costs page faults.
    total = np.add(product, acc, out=product if len(product) >= len(acc) else None)
    return total.astype(np.float16).astype(np.float32) if name == "f16" else total
