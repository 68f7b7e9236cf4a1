"""The instructions for bitwise logic, shifts and bit fields."""

import numpy as np

from stridewise.runtime_bench.simulator import decoder
from stridewise.runtime_bench.simulator.decoder import Decoder, Run
from stridewise.runtime_bench.simulator.lanes import UNSIGNED, Array, join, uniform

LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_ONES_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint32)
_REVERSED_BYTE = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# For each mode of prmt, the selector that each value of the two low bits stands for.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@decoder.instruction(*LOGIC)
def _logic(d: Decoder) -> Run:
    return d.compute(LOGIC[d.name], *[d.need("pred", *decoder.BITS)] * 3)


@decoder.instruction("not")
def _invert(d: Decoder) -> Run:
    return d.compute(np.invert, *[d.need("pred", *decoder.BITS)] * 2)


@decoder.instruction("cnot")
def _is_zero(d: Decoder) -> Run:
    return d.compute(lambda a: (a == 0).astype(a.dtype), *[d.need(*decoder.BITS)] * 2)


@decoder.instruction("lop3")
def _truth_table(d: Decoder) -> Run:
    scalar, table = d.need("b32"), d.constant(d.exactly(5)[4])

    def look_up(a: Array, b: Array, c: Array, _: Array) -> Array:
        result = uniform(0, 32)
        for row in range(8):
            if table >> row & 1:
                minterm = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                result = result | minterm
        return result

    return d.compute(look_up, *[scalar] * 5)


@decoder.instruction("shl", "shr")
def _shift(d: Decoder) -> Run:
    scalar = d.need(*decoder.BITS) if d.name == "shl" else d.need(*decoder.BITS, *decoder.INTEGERS)
    # As on a GPU, numpy's shifts by the width or more leave nothing but the sign.
    shift, bits = (
        np.left_shift if d.name == "shl" else np.right_shift,
        np.uint32(decoder.width(scalar)),
    )
    return d.compute(
        lambda a, by: shift(a, np.minimum(by, bits).astype(a.dtype)), scalar, scalar, "u32"
    )


@decoder.instruction("shf")
def _funnel_shift(d: Decoder) -> Run:
    left, clamps = d.need("l", "r") == "l", d.need("clamp", "wrap") == "clamp"

    def shift(low: Array, high: Array, by: Array) -> Array:
        by = np.minimum(by, 32) if clamps else by & 31
        whole = join([low, high])
        return np.asarray((whole << by >> 32 if left else whole >> by).astype(np.uint32))

    return d.compute(shift, *[d.need("b32")] * 4)


def _low_bits(count: Array, dtype: np.dtype[np.generic]) -> Array:
    return np.asarray(~(~np.zeros((1, 1), dtype) << count.astype(dtype)))


@decoder.instruction("bfe")
def _extract(d: Decoder) -> Run:
    scalar = d.need(*decoder.WORDS)
    bits = decoder.width(scalar)

    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        field = _low_bits(length, a.dtype)
        if scalar[0] == "u":
            return np.asarray(a >> start & field)
        negative = (a >> np.minimum(start + length - 1, bits - 1) & 1 != 0) & (length != 0)
        return np.where(negative, a >> start | ~field, a >> start & field)

    return d.compute(extract, scalar, scalar, "u32", "u32")


@decoder.instruction("bfi")
def _insert(d: Decoder) -> Run:
    def insert(a: Array, into: Array, start: Array, length: Array) -> Array:
        start = (start & 255).astype(a.dtype)
        field = _low_bits(length & 255, a.dtype) << start
        return np.asarray(into & ~field | a << start & field)

    return d.compute(insert, *[d.need("b32", "b64")] * 3, "u32", "u32")


@decoder.instruction("bmsk")
def _bit_mask(d: Decoder) -> Run:
    clamps = d.need("clamp", "wrap") == "clamp"

    def mask(start: Array, length: Array) -> Array:
        start, length = (np.minimum(x, 32) if clamps else x & 31 for x in (start, length))
        return np.asarray(_low_bits(length, start.dtype) << start)

    return d.compute(mask, *[d.need("b32")] * 3)


@decoder.instruction("szext")
def _extend(d: Decoder) -> Run:
    clamps, scalar = d.need("clamp", "wrap") == "clamp", d.need("u32", "s32")

    def extend(a: Array, length: Array) -> Array:
        dropped = (32 - (np.minimum(length, 32) if clamps else length & 31)).astype(a.dtype)
        return np.asarray(a << dropped >> dropped)

    return d.compute(extend, scalar, scalar, "u32")


def _bytes(a: Array) -> Array:
    return np.ascontiguousarray(a).view(np.uint8).reshape(*a.shape, a.itemsize)


def _ones(a: Array) -> Array:
    return np.asarray(_ONES_IN_BYTE[_bytes(a)].sum(axis=-1, dtype=np.uint32))


def bit_length(a: Array) -> Array:
    """Return the number of significant bits in each unsigned value, as `int.bit_length` does."""
    for step in (1, 2, 4, 8, 16, 32):
        a = a | a >> step
    return _ones(a)


@decoder.instruction("popc")
def _population(d: Decoder) -> Run:
    return d.compute(_ones, "u32", d.need("b32", "b64"))


@decoder.instruction("clz")
def _leading_zeros(d: Decoder) -> Run:
    return d.compute(lambda a: 8 * a.itemsize - bit_length(a), "u32", d.need("b32", "b64"))


@decoder.instruction("bfind")
def _highest_bit(d: Decoder) -> Run:
    scalar, as_shift = d.need(*decoder.WORDS), d.flag("shiftamt")

    def find(a: Array) -> Array:
        length = bit_length(np.where(a < 0, ~a, a).view(UNSIGNED[decoder.width(scalar)]))
        return np.where((length > 0) & as_shift, decoder.width(scalar) - length, length - 1)

    return d.compute(find, "u32", scalar)


@decoder.instruction("brev")
def _reverse(d: Decoder) -> Run:
    def reverse(a: Array) -> Array:
        return _REVERSED_BYTE.take(_bytes(a)[..., ::-1]).view(a.dtype)[..., 0]

    return d.compute(reverse, *[d.need("b32", "b64")] * 2)


@decoder.instruction("prmt")
def _permute(d: Decoder) -> Run:
    scalar, mode = d.need("b32"), d.take(*_PERMUTATIONS)

    def permute(a: Array, b: Array, selector: Array) -> Array:
        if mode:
            selector = np.array(_PERMUTATIONS[mode], np.uint32)[selector & 3]
        whole, parts = join([a, b]), []
        for place in range(4):
            choice = selector >> 4 * place
            byte = (whole >> (choice & 7) * 8).astype(np.uint8)
            if (signs := choice & 8 != 0).any():
                byte = np.where(signs, (byte.view(np.int8) >> 7).view(np.uint8), byte)
            parts.append(byte)
        return join(parts)

    return d.compute(permute, *[scalar] * 4)
