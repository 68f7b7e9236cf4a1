"""Math functions as terms, built from the few primitives that every target computes well.

Each is valid over its whole domain, including NaNs and infinities.
"""

import itertools
import math

from stridewise.core.dtypes import BOOL, F32, F64, I32, I64, signed
from stridewise.passes.ir.terms import Term, constant, maximum, minimum, where

INF, NAN, _LN2 = math.inf, math.nan, math.log(2)
_TINY = 2.0**-126
# These are the first 192 bits of 1 / (2 pi), after a word of zeros.
_TURNS_IN_A_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
_LARGEST_MULTIPLIED_POWER = 64
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def native(op: str, x: Term) -> Term:
    """Apply IREE's own version of a math op, but keep a NaN.

    Some of IREE's approximations clamp their argument, and lose a NaN that way.
    """
    return where(x.is_nan(), x, x.apply(op))


def exp(x: Term) -> Term:
    """Return e ** x, keeping a NaN."""
    return native("exp", x)


def sqrt(x: Term) -> Term:
    """Return the square root, as the target computes it."""
    return x.apply("sqrt")


def floor(x: Term) -> Term:
    """Round towards minus infinity."""
    return x.apply("floor")


def is_negative(x: Term) -> Term:
    """Return whether the sign bit is set, as it also is for -0.0."""
    return x.bits_as(signed(x.dtype.bits)) < 0


def with_sign(magnitude: Term, model: Term) -> Term:
    """Return `magnitude` with the sign of `model`, as C's `copysign` does."""
    return where(is_negative(model), -abs(magnitude), abs(magnitude))


def trunc(x: Term) -> Term:
    """Round towards zero, keeping the sign of a zero."""
    return with_sign(floor(abs(x)), x)


def nearest(x: Term) -> Term:
    """Round to the nearest integer, with ties to even."""
    below = floor(abs(x))
    rest, odd = abs(x) - below, floor(below * 0.5).ne(below * 0.5)
    return with_sign(where((rest > 0.5) | (rest.eq(0.5) & odd), below + 1, below), x)


def log(x: Term) -> Term:
    """Return the natural logarithm.

    A subnormal is scaled up first, because IREE would take it for the smallest normal number.
    """
    small = x < _TINY
    inside = where(small, x * 2.0**24, x).apply("log") - where(small, x.like(24 * _LN2), 0)
    return where(x > 0, where(x.eq(INF), x, inside), where(x.eq(0), x.like(-INF), NAN))


def log2(x: Term) -> Term:
    """Return the base-2 logarithm.

    In f32 it is exact for powers of two, which matters when a program rounds it down.
    """
    if x.dtype != F32:
        return log(x) / _LN2
    exponent = (x.bits_as(I32) - 0x3F3504F3) >> 23
    near_one = (x.bits_as(I32) - (exponent << 23)).bits_as(x.dtype)
    normal = near_one.apply("log") / _LN2 + exponent.to(x.dtype)
    return where((x >= _TINY) & (x < INF), normal, log(x) / _LN2)


def log10(x: Term) -> Term:
    """Return the base-10 logarithm, which is exact for powers of ten."""
    rough = log(x) / math.log(10)
    return where(x.eq(power(x.like(10), whole := nearest(rough))), whole, rough)


def log1p(x: Term) -> Term:
    """Return log(1 + x). Near zero it sums the series of 2 * atanh(x / (2 + x))."""
    s = x / (2 + x)
    series = 2 * s * _polynomial(s * s, [1 / n for n in range(1, 17 if x.dtype == F64 else 9, 2)])
    return where(abs(x) < 0.2, series, log(1 + x))


def expm1(x: Term) -> Term:
    """Return exp(x) - 1. Near zero it sums the Taylor series."""
    terms = 13 if x.dtype == F64 else 7
    series = x * _polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return where(abs(x) < 0.35, series, exp(x) - 1)


def sigmoid(x: Term) -> Term:
    """Return 1 / (1 + exp(-x)), using the fast exponential."""
    return (1 + (-x).apply("rough_exp")).apply("rough_reciprocal")


def gaussian(x: Term) -> Term:
    """Return exp(-x * x / 2), using the fast exponential."""
    return (x * x * -0.5).apply("rough_exp")


def normal_cdf(x: Term) -> Term:
    """Return the normal distribution's CDF to within 1e-7 (Abramowitz and Stegun, 7.1.26)."""
    t = (abs(x) * (0.3275911 / math.sqrt(2)) + 1).apply("rough_reciprocal")
    tail = t * _polynomial(t, [term / 2 for term in _ERFC_TERMS]) * gaussian(x)
    return where(x < 0, tail, 1 - tail)


def erfc(x: Term) -> Term:
    """Return 1 - erf(x). For large x, Laplace's continued fraction avoids the cancellation."""
    fraction = x
    for step in range(18, 0, -1):
        fraction = x + step / 2 / fraction
    return where(x > 1.5, exp(-x * x) / (fraction * math.sqrt(math.pi)), 1 - native("erf", x))


def sine(x: Term, quarters: int = 0) -> Term:
    """Return sin(x + quarters * pi / 2), where `quarters` is 0, or 1 for the cosine.

    In f32 it uses Payne and Hanek's range reduction: the significand times the 64 bits of 1 / (2
    pi) that matter at its exponent gives the fraction of a turn exactly, however large x is.
    """
    if x.dtype != F32:
        return x.apply(("sin", "cos")[quarters])
    bits = abs(x).bits_as(I32)
    significand, start = bits & 0x7FFFFF | 0x800000, maximum((bits >> 23) - 118, 0)
    word, shift = start >> 5, start & 31
    words = [constant(_TURNS_IN_A_RADIAN[n], I32) for n in range(3)]
    for first in range(1, 5):
        words = [where(word >= first, _TURNS_IN_A_RADIAN[first + n], words[n]) for n in range(3)]
    high, low = (
        a << shift | b.apply("shr_unsigned", 1).apply("shr_unsigned", 31 - shift)
        for a, b in itertools.pairwise(words)
    )
    turn = significand * high + _high_word(significand, low)
    finer = (significand * low).apply("shr_unsigned", 8).to(x.dtype) * 2.0**-24
    angle = ((turn << 2 >> 2).to(x.dtype) + finer) * (math.tau / 2**32)
    is_small = abs(x) < math.pi / 4
    angle = where(is_small, abs(x), angle)
    quarter = where(is_small, 0, (turn + 2**29) >> 30) + quarters
    even = _polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    odd = _polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])
    value = where(quarter & 1, even, angle * odd)
    flips = (quarter & 2).to(BOOL) if quarters else (quarter & 2).to(BOOL) ^ is_negative(x)
    return where(abs(x) < INF, where(flips, -value, value), NAN)


def _high_word(a: Term, b: Term) -> Term:
    """Return the high 32 bits of an unsigned product, from 16-bit parts.

    IREE cannot vectorize the op that does this directly.
    """
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x.apply("shr_unsigned", 16)) for x in (a, b))
    middle = a1 * b0 + (a0 * b0).apply("shr_unsigned", 16)
    carried = (middle & 0xFFFF) + a0 * b1
    return a1 * b1 + middle.apply("shr_unsigned", 16) + carried.apply("shr_unsigned", 16)


def atan2(y: Term, x: Term) -> Term:
    """Return the angle of the point (x, y), from the arctangent of a ratio of at most 1."""
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    angle = native("atan", where(high.eq(0), 0, where(low.eq(high), 1, low / high)))
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return with_sign(where(is_negative(x), math.pi - angle, angle), y)


def sinh(x: Term) -> Term:
    """Return the hyperbolic sine, through `expm1` so that it is accurate near zero."""
    grown = expm1(abs(x))
    return with_sign(where(abs(x) > 20, cosh(x), 0.5 * (grown + grown / (grown + 1))), x)


def cosh(x: Term) -> Term:
    """Return the hyperbolic cosine, through exp(|x| / 2) so that it does not overflow early."""
    root = exp(0.5 * abs(x))
    return 0.5 * root * root + 0.5 / root / root


def asinh(x: Term) -> Term:
    """Return the inverse hyperbolic sine. For large |x| it is log(2|x|), to avoid overflow."""
    near = log1p(abs(x) + x * x / (1 + sqrt(1 + x * x)))
    return with_sign(where(abs(x) > 1e9, log(abs(x)) + _LN2, near), x)


def acosh(x: Term) -> Term:
    """Return the inverse hyperbolic cosine, or NaN below 1."""
    return where(x > 1e9, log(x) + _LN2, where(x < 1, NAN, log1p(x - 1 + sqrt((x - 1) * (x + 1)))))


def power(x: Term, y: Term) -> Term:
    """Return x ** y. Small integer powers are multiplied out, so that 2 ** 3 is exactly 8."""
    if y.known in (0.5, -0.5):
        return sqrt(x) if y.known > 0 else 1 / sqrt(x)
    if y.known is not None and y.known % 1 == 0 and abs(y.known) <= _LARGEST_MULTIPLIED_POWER:
        return whole_power(x if y.known >= 0 else 1 / x, constant(abs(y.known), I32))
    whole, size = floor(y).eq(y), abs(x)
    small = whole & (abs(y) < _LARGEST_MULTIPLIED_POWER)
    product = whole_power(size, where(small, abs(y), 0).to(I32), bits=6)
    small &= (y >= 0) | (product < INF)
    general = where(size.eq(1), 1, exp(y * log(size)))
    value = where(small, where(y < 0, 1 / product, product), general)
    value = where(is_negative(x) & whole & floor(y * 0.5).ne(y * 0.5), -value, value)
    return where((x < 0) & (x > -INF) & ~whole, NAN, value)


def whole_power(x: Term, exponent: Term, bits: int = 63) -> Term:
    """Return x to a non-negative integer power, by repeated squaring.

    Of an exponent that is not a constant, only the lowest `bits` bits count.
    """
    result = x.like(1)
    for bit in range(bits if exponent.known is None else exponent.known.bit_length()):
        if exponent.known is None:
            result = where(exponent >> bit & 1, result * x, result)
        elif exponent.known >> bit & 1:
            result *= x
        x *= x
    return result


def fmod(x: Term, y: Term) -> Term:
    """Return the exact remainder of x / y, with the sign of x.

    A GPU's own remainder uses one rounded quotient, so this removes a mantissa's worth of the
    quotient at a time.
    """
    whole, width, steps = (I64, 52, 20) if x.dtype == F64 else (I32, 23, 6)
    rest, step = abs(x), abs(y)
    for _ in range(steps if y.known is None or abs(y.known) > 1e-4 else 2 * steps):
        exponent = (rest.bits_as(whole) & -(1 << width)) - ((width - 1) << width)
        mantissa = step.bits_as(whole) & ((1 << width) - 1)
        scaled = maximum(step, (mantissa | exponent).bits_as(x.dtype))
        scaled = where(exponent > 0, scaled, step)
        rest = (-floor(rest / scaled)).apply("fma", scaled, rest)
        rest = where(rest < 0, rest + scaled, where(rest >= scaled, rest - scaled, rest))
    return where(abs(x) < step, x, with_sign(rest, x))


def _polynomial(x: Term, coefficients: list[float]) -> Term:
    """Evaluate a polynomial by Horner's rule. The coefficients start with the constant one."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
