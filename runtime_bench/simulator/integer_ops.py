"""The integer arithmetic instructions."""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator.decoder import (
    DTYPES,
    INTEGERS,
    WORDS,
    Decoder,
    Run,
    instruction,
    width,
)
from stridewise.runtime_bench.simulator.lanes import UNSIGNED, Array, Fault, join, split
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.operands import CARRY

_PAIRS = ("u16x2", "s16x2")


def _saturated(wide: Array) -> Array:
    return np.asarray(np.clip(wide, -(2**31), 2**31 - 1).astype(np.int32))


def _binary(d: Decoder, scalar: str, function: Callable[[Array, Array], Array]) -> Run:
    if scalar not in _PAIRS:
        return d.compute(function, scalar, scalar, scalar)
    d.since(90)
    element = DTYPES[scalar[:3]]

    def pair(a: Array, b: Array) -> Array:
        parts = zip(split(a, 2), split(b, 2))
        return join([function(x.view(element), y.view(element)) for x, y in parts])

    return d.compute(pair, scalar, scalar, scalar)


@instruction("add", "sub")
def _add(d: Decoder) -> Run:
    if "cc" in d.modifiers:
        return _with_carry(d)
    scalar, function = d.need(*INTEGERS, *_PAIRS), np.add if d.name == "add" else np.subtract
    if scalar == "s32" and d.flag("sat"):
        return _binary(d, scalar, lambda a, b: _saturated(function(a.astype(np.int64), b)))
    return _binary(d, scalar, function)


@instruction("addc", "subc", "madc")
def _with_carry(d: Decoder) -> Run:
    scalar, multiplies, subtracts = d.need(*WORDS), d.name[:3] == "mad", d.name[:3] == "sub"
    product = (_high_half if d.need("lo", "hi") == "hi" else np.multiply) if multiplies else None
    result, *operands = d.exactly(4 if multiplies else 3)
    sources, unsigned = [d.source(x, scalar) for x in operands], UNSIGNED[width(scalar)]
    carry_in = d.source(CARRY, "pred") if d.name.endswith("c") else None
    sink, carry_out = d.sink(result, scalar), d.sink(CARRY if d.flag("cc") else None, "pred")

    def run(machine: Machine) -> None:
        *first, last = (source(machine) for source in sources)
        a, b = (product(*first) if product else first[0]).view(unsigned), last.view(unsigned)
        carry = (carry_in(machine) if carry_in else np.zeros((1, 1), bool)).astype(unsigned)
        if subtracts:
            total, out = a - b - carry, (a < b) | (a - b < carry)
        else:
            total, out = a + b + carry, (a + b < a) | (a + b + carry < carry)
        sink(machine, total)
        carry_out(machine, out)

    return run


def _whole_product(a: Array, b: Array) -> Array:
    wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
    return np.asarray(a.astype(wide) * b.astype(wide))


def _high_half(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return np.asarray((_whole_product(a, b) >> 8 * a.itemsize).astype(a.dtype))
    x, y = a.view(np.uint64), b.view(np.uint64)
    (x_high, x_low), (y_high, y_low) = ((v >> 32, v & 0xFFFFFFFF) for v in (x, y))
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 0xFFFFFFFF) >> 32)
    return np.asarray((high - y * (a < 0) - x * (b < 0)).view(a.dtype))


@instruction("mul", "mad")
def _multiply(d: Decoder) -> Run:
    if "cc" in d.modifiers and d.name == "mad":
        return _with_carry(d)
    part, scalar = d.need("lo", "hi", "wide"), d.need(*INTEGERS)
    if part == "wide" and width(scalar) == 64:
        raise Fault(".wide is for 16 and 32 bits")
    result = f"{scalar[0]}{2 * width(scalar)}" if part == "wide" else scalar
    products: dict[str, Callable[[Array, Array], Array]]
    products = {"lo": np.multiply, "hi": _high_half, "wide": _whole_product}
    product = products[part]
    if d.name == "mul":
        return d.compute(product, result, scalar, scalar)
    if (part, scalar) == ("hi", "s32") and d.flag("sat"):
        return d.compute(
            lambda a, b, c: _saturated(product(a, b).astype(np.int64) + c), *[scalar] * 4
        )
    return d.compute(lambda a, b, c: product(a, b) + c, result, scalar, scalar, result)


@instruction("mul24", "mad24")
def _multiply_24_bits(d: Decoder) -> Run:
    shift, scalar = 16 * (d.need("lo", "hi") == "hi"), d.need("u32", "s32")

    def product(a: Array, b: Array, c: Array | int = 0) -> Array:
        return np.asarray((_whole_product(a << 8 >> 8, b << 8 >> 8) >> shift).astype(a.dtype) + c)

    return d.compute(product, *[scalar] * (3 if d.name == "mul24" else 4))


def _divide(a: Array, b: Array) -> Array:
    """Divide, rounding toward zero.

    Division by zero does not trap, and its result is unspecified.
    """
    quotient = a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b
    return quotient if b.all() else np.where(b == 0, ~np.zeros_like(b), quotient)


@instruction("div", "rem")
def _quotient(d: Decoder) -> Run:
    function = (lambda a, b: a - _divide(a, b) * b) if d.name == "rem" else _divide
    return _binary(d, d.need(*INTEGERS), function)


@instruction("min", "max")
def _extreme(d: Decoder) -> Run:
    scalar, pick = d.need(*INTEGERS, *_PAIRS), np.minimum if d.name == "min" else np.maximum
    if scalar in ("s32", "s16x2") and d.flag("relu"):
        d.since(90)
        return _binary(d, scalar, lambda a, b: np.maximum(pick(a, b), 0))
    return _binary(d, scalar, pick)


@instruction("abs", "neg")
def _sign(d: Decoder) -> Run:
    scalar = d.need("s16", "s32", "s64")
    return d.compute(np.abs if d.name == "abs" else np.negative, scalar, scalar)


@instruction("sad")
def _absolute_difference(d: Decoder) -> Run:
    scalar = d.need(*INTEGERS)
    return d.compute(lambda a, b, c: c + np.where(a < b, b - a, a - b), *[scalar] * 4)


@instruction("dp4a", "dp2a")
def _dot_product(d: Decoder) -> Run:
    count = int(d.name[2])
    skipped = 2 * (count == 2 and d.need("lo", "hi") == "hi")
    left, right = DTYPES[f"{d.need('u32', 's32')[0]}{32 // count}"], d.need("u32", "s32")[0] + "8"

    def dot(a: Array, b: Array, total: Array) -> Array:
        for x, y in zip(split(a, count), split(b, 4)[skipped:]):
            total = total + x.view(left).astype(np.int32) * y.view(DTYPES[right]).astype(np.int32)
        return total

    return d.compute(dot, "s32", "b32", "b32", "s32")
