"""The floating-point instructions. An .approx instruction gives the correctly rounded value."""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator import exact, floats
from stridewise.runtime_bench.simulator.decoder import (
    FLOATS,
    HALF_TYPES,
    Decoder,
    Run,
    instruction,
    width,
)
from stridewise.runtime_bench.simulator.floats import ROUNDINGS
from stridewise.runtime_bench.simulator.lanes import UNSIGNED, Array, join, split

Function = Callable[..., Array]

_ARITHMETIC_TYPES = (*FLOATS, "f32x2")
_NEAREST: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
_APPROXIMATED: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def _lift(d: Decoder, scalar: str, function: Function, arity: int, rounding: str = "rn") -> Run:
    """Build an instruction from a function of floats, handling .ftz, .sat, .relu and pairs."""
    name = scalar.removesuffix("x2")
    flushes = d.flag("ftz")
    clamp = d.take("sat", "relu") if d.name in ("add", "sub", "mul", "fma", "mad") else None
    if name == "bf16":
        d.since(90 if d.name in ("add", "sub", "mul", "ex2", "tanh") else 80)
    if scalar == "f32x2":
        d.since(100)
    # From sm_100, all operands of an f32 add, sub or fma but the last may be f16 or bf16.
    half = d.take("f16", "bf16") if scalar == "f32" and d.name in ("add", "sub", "fma") else None
    if half:
        d.since(100)
    elif scalar in ("f32", "f64") and rounding == "rn" and not (flushes or clamp):
        return d.compute(function, scalar, *[scalar] * arity)
    names = [*[half or name] * (arity - 1), name]

    def one(*operands: Array) -> Array:
        values = list(map(floats.decode, operands, names))
        result = function(*([floats.flush(v, name) for v in values] if flushes else values))
        if clamp:
            result = floats.saturate(result) if clamp == "sat" else floats.rectify(result)
        bits = floats.encode(result, name, rounding)
        if flushes:
            bits = floats.encode(floats.flush(floats.decode(bits, name), name), name)
        return bits

    def pair(*operands: Array) -> Array:
        return join([one(*part) for part in zip(*(split(x, 2) for x in operands))])

    if name == scalar:
        return d.compute(one, scalar, *names)
    return d.compute(pair, scalar, *[scalar] * arity)


def _in_f64(function: Function) -> Function:
    return lambda *values: function(*(value.astype(np.float64) for value in values))


@instruction("add", "sub", "mul", having=_ARITHMETIC_TYPES)
def _arithmetic(d: Decoder) -> Run:
    scalar = d.need(*_ARITHMETIC_TYPES)
    rounding = (d.take("rn") if scalar in HALF_TYPES else d.take(*ROUNDINGS)) or "rn"
    if rounding == "rn":
        # For f16 and bf16, f32 has so many more bits that rounding twice is harmless.
        return _lift(d, scalar, _NEAREST[d.name], 2)
    if scalar == "f64":
        return _lift(d, scalar, exact.by_fractions(d.name, rounding), 2)
    sign = -1 if d.name == "sub" else 1
    function = np.multiply if d.name == "mul" else lambda a, b: exact.odd_sum(a, sign * b, rounding)
    return _lift(d, scalar, _in_f64(function), 2, rounding)


@instruction("fma", "mad", having=_ARITHMETIC_TYPES)
def _fused(d: Decoder) -> Run:
    scalar = d.need(*_ARITHMETIC_TYPES)
    rounding = d.need("rn") if scalar in HALF_TYPES else d.need(*ROUNDINGS)
    if scalar == "f64":
        nearest = rounding == "rn"
        return _lift(d, scalar, exact.fma64 if nearest else exact.by_fractions("fma", rounding), 3)
    if scalar not in HALF_TYPES and rounding == "rn":
        return _lift(d, scalar, exact.fma32, 3)
    return _lift(d, scalar, _in_f64(lambda a, b, c: exact.odd_sum(a * b, c, rounding)), 3, rounding)


@instruction("div", "rcp", "sqrt", having=("f32", "f64"))
def _quotient(d: Decoder) -> Run:
    scalar, arity = d.need("f32", "f64"), 2 if d.name == "div" else 1
    how = d.need(*ROUNDINGS, "approx", *["full"] * (d.name == "div"))
    if d.name == "div" and how == "approx":
        return _lift(d, scalar, _divide_approximately, 2)
    if how in ("rn", "approx", "full"):
        return _lift(d, scalar, _NEAREST[d.name], arity)
    if scalar == "f64":
        return _lift(d, scalar, exact.by_fractions(d.name, how), arity)
    return _lift(d, scalar, _in_f64(_NEAREST[d.name]), arity, how)


def _divide_approximately(a: Array, b: Array) -> Array:
    """Divide as div.approx does: by a reciprocal, which is flushed to zero for a huge divisor."""
    return np.where(np.abs(b) > 2.0**126, a * (np.sign(b) * 0), a / b)


@instruction(*_APPROXIMATED)
def _transcendental(d: Decoder) -> Run:
    d.need("approx")
    others = {"ex2": HALF_TYPES, "tanh": HALF_TYPES, "rsqrt": ("f64",)}.get(d.name, ())
    scalar, function = d.need("f32", *others), _APPROXIMATED[d.name]
    return _lift(d, scalar, lambda a: function(a.astype(np.float64)).astype(a.dtype), 1)


@instruction("abs", "neg", having=FLOATS)
def _sign(d: Decoder) -> Run:
    return _lift(d, d.need(*FLOATS), np.abs if d.name == "abs" else np.negative, 1)


@instruction("min", "max", having=FLOATS)
def _extreme(d: Decoder) -> Run:
    scalar, keeps_nan, signs = d.need(*FLOATS), d.flag("NaN"), d.flag("xorsign")
    smaller = d.name == "min"
    if signs:
        d.need("abs")
        d.since(86)

    def choose(a: Array, b: Array) -> Array:
        if signs:
            negative = np.signbit(a) ^ np.signbit(b)
            chosen = extreme(np.abs(a), np.abs(b), smaller, keeps_nan)
            return np.where(negative, -chosen, chosen)
        return extreme(a, b, smaller, keeps_nan)

    if len(d.operands) == 4 and scalar == "f32":
        d.since(100)
        return _lift(d, scalar, lambda a, b, c: choose(choose(a, b), c), 3)
    return _lift(d, scalar, choose, 2)


def extreme(a: Array, b: Array, smaller: bool, keeps_nan: bool = False) -> Array:
    """Return the minimum if `smaller`, or else the maximum. Unlike in numpy, -0 is less than +0."""
    pick = ((np.fmax, np.fmin), (np.maximum, np.minimum))[keeps_nan][smaller]
    x, y = (value.view(UNSIGNED[8 * value.itemsize]) for value in (a, b))
    return np.where(a == b, (x | y if smaller else x & y).view(a.dtype), pick(a, b))


@instruction("copysign")
def _copy_sign(d: Decoder) -> Run:
    scalar = d.need("f32", "f64")
    return d.compute(lambda sign, value: np.copysign(value, sign), scalar, scalar, scalar)


@instruction("testp")
def _classify(d: Decoder) -> Run:
    scalar = d.need("f32", "f64")
    smallest = np.finfo(f"f{width(scalar) // 8}").tiny
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= smallest) | (a == 0)),
        "subnormal": lambda a: (np.abs(a) < smallest) & (a != 0),
    }
    return d.compute(tests[d.need(*tests)], "pred", scalar)
