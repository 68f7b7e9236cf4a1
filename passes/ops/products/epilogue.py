"""What happens to a result between its last multiply and its store, on every target."""

import math
from collections.abc import Callable, Iterator, Sequence

from stridewise.passes.ir.builder import Builder, Value

# Abramowitz and Stegun, 7.1.26: erfc to within 1.5e-7. Not every backend has the function.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _clamp(b: Builder, x: Value, low: float, high: float | None = None) -> Value:
    """A NaN fails both tests, and so stays."""
    x = b.select(b.below(x, b.like(x, low)), b.like(x, low), x)
    return x if high is None else b.select(b.below(b.like(x, high), x), b.like(x, high), x)


def _scaled(b: Builder, x: Value, factor: float, addend: float = 0) -> Value:
    return b.fma(x, b.like(x, factor), b.like(x, addend))


def _sigmoid(b: Builder, x: Value) -> Value:
    return b.div(b.like(x, 1), _scaled(b, b.exp(_scaled(b, x, -1)), 1, 1))


def _gelu(b: Builder, x: Value) -> Value:
    t = b.div(b.like(x, 1), _scaled(b, b.abs(x), _ERFC_SCALE / math.sqrt(2), 1))
    series = b.like(x, _ERFC_TERMS[0] / 2)
    for term in _ERFC_TERMS[1:]:
        series = b.fma(series, t, b.like(x, term / 2))
    tail = b.mul(series, b.exp(_scaled(b, b.mul(x, x), -0.5)))
    return b.mul(x, b.select(b.below(x, b.like(x, 0)), tail, _scaled(b, tail, -1, 1)))


def _gelu_tanh(b: Builder, x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return b.mul(x, _sigmoid(b, b.mul(x, _scaled(b, b.mul(x, x), 0.044715 * slope, slope))))


ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "relu": lambda b, x: _clamp(b, x, 0),
    "relu6": lambda b, x: _clamp(b, x, 0, 6),
    "sigmoid": _sigmoid,
    "silu": lambda b, x: b.mul(x, _sigmoid(b, x)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "hardswish": lambda b, x: b.mul(x, _clamp(b, _scaled(b, x, 1 / 6, 0.5), 0, 1)),
}


def apply_epilogue(
    b: Builder, steps: Sequence[str], value: Value, extras: Iterator[Value]
) -> Value:
    """A step is an activation, or "add" or "mul", which take the next element from `extras`."""
    for step in steps:
        if step in ACTIVATIONS:
            value = ACTIVATIONS[step](b, value)
        else:
            value = {"add": b.add, "mul": b.mul}[step](value, next(extras))
    return value
