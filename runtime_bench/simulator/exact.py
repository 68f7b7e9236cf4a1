"""Addition, FMA and other arithmetic with a single rounding in any mode, which numpy lacks.

The main tool is round-to-odd: an inexact f64 result takes the neighbour whose last bit is 1.
Rounding that to a narrower format then gives the same as rounding the exact result once.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from stridewise.runtime_bench.simulator.lanes import Array


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum and its exact rounding error, by Knuth's TwoSum."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _to_odd(nearest: Array, error: Array) -> Array:
    """Turn a result that was rounded to nearest, with its error, into one rounded to odd."""
    nudge = (error != 0) & np.isfinite(error) & (nearest.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def odd_sum(a: Array, b: Array, rounding: str = "rn") -> Array:
    """Return the f64 sum rounded to odd. `rounding` only decides the sign of a zero."""
    total = _to_odd(*_two_sum(a, b))
    # An exact cancellation gives -0 when rounding down, and +0 otherwise.
    return np.where(total == 0, -(-a - b), total) if rounding == "rm" else total


def fma32(a: Array, b: Array, c: Array) -> Array:
    """Return `a * b + c` in f32, rounded once to nearest.

    The product is exact in f64. Rounding twice errs only at a tie or among the subnormals, so only
    those cases take round-to-odd.
    """
    product = a.astype(np.float64) * b.astype(np.float64)
    total = product + c.astype(np.float64)
    try:
        with np.errstate(under="raise"):
            result: Array = total.astype(np.float32)
    except FloatingPointError:
        return odd_sum(product, c.astype(np.float64)).astype(np.float32)
    ties = total.view(np.uint64).astype(np.uint32) << np.uint32(3) == 1 << 31
    if np.count_nonzero(ties):
        at = np.divmod(np.flatnonzero(ties), ties.shape[1])
        product, c = (x[at[0] % x.shape[0], at[1] % x.shape[1]] for x in (product, c))
        result[at] = odd_sum(product, c.astype(np.float64))
    return result


def fma64(a: Array, b: Array, c: Array) -> Array:
    """Return `a * b + c` in f64, rounded once to nearest.

    This is Boldo and Melquiond's emulation, with fractions where its terms would leave the range.
    """
    a, b, c = np.broadcast_arrays(a, b, c)
    (a_high, a_low), (b_high, b_low), product = _veltkamp_split(a), _veltkamp_split(b), a * b
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    high, low = _two_sum(c, product)
    tail = odd_sum(low, lost)
    result = np.where(tail == 0, high, high + tail)
    extreme = ~np.isfinite(result) | ((np.abs(product) < 2.0**-900) & (a != 0) & (b != 0))
    if extreme.any():
        result[extreme] = by_fractions("fma", "rn")(a[extreme], b[extreme], c[extreme])
    return result


def _veltkamp_split(value: Array) -> tuple[Array, Array]:
    """Split an f64 into high and low parts whose products with other such parts are exact."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def by_fractions(name: str, rounding: str) -> Callable[..., Array]:
    """Return a function that computes an f64 operation in any rounding mode, with fractions.

    It works element by element and is slow, but kernels seldom need it.
    """

    def one(*numbers: float) -> float:
        if name == "fma" and math.isinf(numbers[2]) and all(map(math.isfinite, numbers[:2])):
            return numbers[2]
        plain = float(_OPERATIONS[name](*map(np.float64, numbers)))
        divides_by_zero = name in ("div", "rcp") and numbers[-1] == 0
        if divides_by_zero or not all(map(math.isfinite, numbers)):
            return plain
        if name == "sqrt":
            if not plain > 0:
                return plain
            return _directed(plain, Fraction(numbers[0]) - Fraction(plain) ** 2, rounding)
        value = _OPERATIONS[name](*map(Fraction, numbers))
        if value == 0:
            cancels = rounding == "rm" and name in ("add", "sub", "fma") and numbers[-1] != 0
            return -0.0 if cancels else plain
        try:
            nearest = float(value)
        except OverflowError:
            sign = 1 if value > 0 else -1
            return _directed(sign * math.inf, Fraction(-sign), rounding)
        return _directed(nearest, value - Fraction(nearest), rounding)

    return np.vectorize(one, otypes=[np.float64])


def _directed(nearest: float, error: Fraction, rounding: str) -> float:
    if rounding == "rz":
        rounding = "rm" if math.copysign(1, nearest) > 0 else "rp"
    if rounding == "rm" and error < 0:
        return math.nextafter(nearest, -math.inf)
    if rounding == "rp" and error > 0:
        return math.nextafter(nearest, math.inf)
    return nearest


_OPERATIONS: dict[str, Callable[..., Fraction]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
    "rcp": lambda a: 1 / a,
    "sqrt": lambda a: np.sqrt(a),
}
