"""The term for each elementwise op, with torch's semantics.

A formula's arguments have already been cast to the dtype in which it computes.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

from stridewise.core.dtypes import BOOL
from stridewise.passes.ir.terms import Term, maximum, minimum, where
from stridewise.passes.kernels.elementwise import functions as f
from stridewise.passes.kernels.elementwise.functions import INF

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _add(a: Term, b: Term, alpha: Term | float = 1) -> Term:
    return a | b * alpha if a.dtype == BOOL else a + b * alpha


def _divisor(b: Term) -> Term:
    """Return `b`, or 1 where dividing by it could trap.

    A zero is reported by a separate check, and -1 would overflow the lowest integer.
    """
    return where(b.eq(0) | ((b < 0) & b.eq(-1)), 1, b)


def _fmod(a: Term, b: Term) -> Term:
    return f.fmod(a, b) if a.is_float else a % _divisor(b)


def _rounds_up(a: Term, b: Term) -> Term:
    """Return whether the quotient, rounded towards zero, is above its floor."""
    return _fmod(a, b).ne(0) & ((_fmod(a, b) < 0) ^ (b < 0))


def _divide(a: Term, b: Term, rounding: str | None = None) -> Term:
    if a.is_float and rounding != "floor":
        return f.trunc(a / b) if rounding else a / b
    if a.is_float:
        exact = f.nearest((a - _fmod(a, b)) / b) - _rounds_up(a, b).to(a.dtype)
        return where(b.eq(0), a / b, where(exact.eq(0), f.with_sign(exact, a / b), exact))
    towards_zero = where((b < 0) & b.eq(-1), -a, a / _divisor(b))
    return towards_zero - _rounds_up(a, b).to(a.dtype) if rounding == "floor" else towards_zero


def _power(a: Term, b: Term) -> Term:
    if a.is_float:
        return f.power(a, b)
    inverse = where(abs(a).eq(1), where(b & 1, a, 1), 0)
    return where(b < 0, inverse, f.whole_power(a, b, a.dtype.limits[1].bit_length()))


def _shifted(a: Term, b: Term, left: bool) -> Term:
    width = a.dtype.bits
    fits = (b >= 0) & (b < width)
    if left:
        return where(fits, a << (b & width - 1), 0)
    return where(fits, a >> (b & width - 1), where(a < 0, a.like(-1), 0))


def _clamp(x: Term, low: Term | float | None, high: Term | float | None = None) -> Term:
    """Clamp `x` to the bounds that are given.

    A NaN in `x` fails both comparisons, and so stays. A NaN in a bound makes the result NaN.
    """
    for bound, passes in (low, operator.lt), (high, operator.gt):
        if bound is not None:
            limit = x.like(bound)
            is_number = limit.known is not None and not math.isnan(limit.known)
            beyond = passes(x, limit)
            x = where(beyond if is_number else beyond | limit.is_nan(), limit, x)
    return x


def _rounded(rule: Callable[[Term], Term]) -> Callable[..., Term]:
    def formula(x: Term, decimals: Term | None = None) -> Term:
        if decimals is None or not x.is_float:
            return rule(x) if x.is_float else x
        scale: float = 10.0 ** abs(decimals.known)
        return rule(x * scale) / scale if decimals.known >= 0 else rule(x / scale) * scale

    return formula


def _gelu(x: Term, approximate: str = "none") -> Term:
    return x * (_nearly_normal_cdf(x) if approximate == "tanh" else f.normal_cdf(x))


def _nearly_normal_cdf(x: Term) -> Term:
    return f.sigmoid(x * (x * x * (2 * _GELU_SLOPE * _GELU_CUBIC) + 2 * _GELU_SLOPE))


def _gelu_gradient(dy: Term, x: Term, approximate: str = "none") -> Term:
    if approximate != "tanh":
        return dy * (f.normal_cdf(x) + x * f.gaussian(x) * (1 / math.sqrt(math.tau)))
    share, slope = _nearly_normal_cdf(x), x * x * (6 * _GELU_SLOPE * _GELU_CUBIC) + 2 * _GELU_SLOPE
    return dy * (share + x * (share * (1 - share) * slope))


def _exp2(x: Term) -> Term:
    two, half = x.like(2), f.floor(x * 0.5)
    return where(abs(x) < 128, f.power(two, half) * f.power(two, x - half), f.power(two, x))


def _unless_nan(pick: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    return lambda a, b: where(a.is_nan(), b, where(b.is_nan(), a, pick(a, b)))


def _cosine_of_angle(sine: Term) -> Term:
    return f.sqrt((1 - sine) * (1 + sine))


# Predicates return bools, and compute in the promoted dtype of their operands.
PREDICATES: dict[str, Callable[..., Term]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Term.eq,
    "ne": Term.ne,
    "isnan": Term.is_nan,
    "isinf": lambda x: abs(x).eq(INF) if x.is_float else x.is_nan(),
    "signbit": lambda x: f.is_negative(x) if x.is_float else x < 0,
}
# Every formula, by the op's base name. All but the predicates compute in their result's dtype.
FORMULAS: dict[str, Callable[..., Term]] = {
    **PREDICATES,
    "add": _add,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    **dict.fromkeys(("div", "true_divide"), _divide),
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "fmod": _fmod,
    "remainder": lambda a, b: where(_rounds_up(a, b), _fmod(a, b) + b, _fmod(a, b)),
    "pow": _power,
    "neg": operator.neg,
    "abs": abs,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "copysign": f.with_sign,
    "reciprocal": lambda x: 1 / x,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": _unless_nan(maximum),
    "fmin": _unless_nan(minimum),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _clamp,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "floor": _rounded(f.floor),
    "ceil": _rounded(lambda x: -f.floor(-x)),
    "trunc": _rounded(f.trunc),
    "round": _rounded(f.nearest),
    **{
        f"{kind}_{name.strip('_')}": getattr(operator, name)
        for kind in ("bitwise", "logical")
        for name in ("and_", "or_", "xor")
    },
    **dict.fromkeys(("bitwise_not", "logical_not"), operator.invert),
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], partial(_shifted, left=True)),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], partial(_shifted, left=False)),
    "sqrt": f.sqrt,
    "rsqrt": lambda x: 1 / f.sqrt(x),
    "exp": f.exp,
    "exp2": _exp2,
    "expm1": f.expm1,
    "log": f.log,
    "log2": f.log2,
    "log10": f.log10,
    "log1p": f.log1p,
    "sin": f.sine,
    "cos": lambda x: f.sine(x, 1),
    "tan": lambda x: f.sine(x) / f.sine(x, 1),
    "asin": lambda x: f.atan2(x, _cosine_of_angle(x)),
    "acos": lambda x: f.atan2(_cosine_of_angle(x), x),
    "atan": lambda x: f.atan2(x, x.like(1)),
    "atan2": f.atan2,
    "sinh": f.sinh,
    "cosh": f.cosh,
    "tanh": lambda x: f.native("tanh", x),
    "asinh": f.asinh,
    "acosh": f.acosh,
    "atanh": lambda x: f.with_sign(0.5 * f.log1p(2 * abs(x) / (1 - abs(x))), x),
    "erf": lambda x: f.native("erf", x),
    "erfc": f.erfc,
    "relu": lambda x: _clamp(x, 0),
    "relu6": lambda x: _clamp(x, 0, 6),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "elu": lambda x, alpha, scale, rate: where(x > 0, x, f.expm1(x * rate) * alpha) * scale,
    "sigmoid": f.sigmoid,
    "silu": lambda x: x * f.sigmoid(x),
    "gelu": _gelu,
    "gelu_backward": _gelu_gradient,
    "hardswish": lambda x: x * _clamp(x * (1 / 6) + 0.5, 0, 1),
}
