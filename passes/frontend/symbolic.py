"""Converts torch's symbolic sizes and guards, which are sympy expressions, to our own."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from fractions import Fraction
from typing import Any

import torch

from stridewise.core.artifact import Guard
from stridewise.core.dtypes import DType
from stridewise.core.sizes import (
    LARGEST_SIZE,
    DynamicShapeError,
    Symbol,
    example,
    largest,
    smallest,
)
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.terms import Term, constant, maximum, minimum
from stridewise.passes.kernels.elementwise.functions import power, sqrt
from stridewise.passes.signatures.tensors import spec_of

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
# A reader takes the arguments of a call, and returns the value of one symbol.
_Reader = Callable[[Sequence[Any]], int]
# Rules are keyed by the names of sympy's classes, so that a static graph need not import sympy.
_WHOLE = {
    "Add": lambda *parts: sum(parts),
    "Mul": lambda *parts: math.prod(parts),
    "Max": largest,
    "Min": smallest,
    "Identity": lambda size: size,
    "CeilDiv": lambda a, b: (a + b - 1) // b,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), lambda size, n: math.prod([size] * n)),
}
_FLOATS = {
    "Add": lambda *parts: functools.reduce(operator.add, parts),
    "Mul": lambda *parts: functools.reduce(operator.mul, parts),
    "Max": lambda *parts: functools.reduce(maximum, parts),
    "Min": lambda *parts: functools.reduce(minimum, parts),
    "OpaqueUnaryFn_sqrt": sqrt,
    **dict.fromkeys(("ToFloat", "Identity"), lambda term: term),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "FloatPow"), power),
}
# A float times a size is exact if the float's denominator is at most this.
_FINEST_FACTOR = 2**10


class Symbols:
    """Converts the symbolic values of one graph. `names` may rename torch's symbols.

    torch.compile assumes that each size is 2 or more, and bounds a batch to choose among its
    libraries. With `widened`, a range that starts at 2 starts at 1, and upper bounds are dropped.
    The symbols in `emptiable` may be 0.
    """

    def __init__(
        self,
        shape_env: Any = None,
        names: Mapping[Any, str] | None = None,
        widened: bool = False,
        emptiable: Set[Any] = frozenset(),
    ) -> None:
        self.env, self._names, self._widened = shape_env, names or {}, widened
        self._sizes: dict[Any, int] = {}
        # Our symbol for each of torch's that is read from a tensor.
        self.counted: dict[Any, Symbol] = {}
        self.emptiable = emptiable

    def size(self, value: Any) -> int:
        """Return a `SymInt` as one of our sizes. An int passes through."""
        return self._size(value.node.expr) if isinstance(value, torch.SymInt) else value

    def sources(self, values: Iterable[Any]) -> dict[Symbol, _Reader]:
        """Return a reader for each symbol that is one of `values`, or a size or stride of one."""
        found: dict[Symbol, _Reader] = {}
        for at, value in enumerate(values):
            shown: list[tuple[Any, _Reader]] = [(value, operator.itemgetter(at))]
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                for kind in "size", "stride":
                    own = enumerate(getattr(value, kind)())
                    shown += [(n, functools.partial(_along, at, kind, axis)) for axis, n in own]
            for number, read in shown:
                if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol:
                    found.setdefault(self._symbol(number.node.expr), read)
        return found

    def spec(self, name: str, tensor: torch.Tensor) -> TensorSpec:
        """Return the spec of a traced tensor, whose layout is taken at the example's sizes."""
        shape, strides = (tuple(map(self.size, n)) for n in (tensor.shape, tensor.stride()))
        if self.env is None:
            return spec_of(name, tensor)
        usual = ([*map(example, each)] for each in (shape, strides))
        like = spec_of(name, torch.empty_strided(*usual, dtype=tensor.dtype, device="meta"))
        return TensorSpec(name, shape, like.dtype, like.order)

    def term(self, value: torch.SymFloat, dtype: DType) -> Term:
        """Return a `SymFloat` as an elementwise term that computes it in `dtype`."""

        def of(expr: Any) -> Term:
            if expr.is_number or expr.is_integer:
                return constant(float(expr) if expr.is_number else self._size(expr), dtype)
            return _rule(_FLOATS, expr)(*map(of, expr.args))  # type: ignore[no-any-return]

        return of(value.node.expr)

    def guards(self, conditions: Iterable[Any]) -> Iterator[Guard]:
        """Yield a guard that a call can check for each of these sympy conditions."""
        names = {**self._names, **{s: own.name for s, own in self.counted.items()}}
        for guard in conditions:
            # torch keeps its assertions on counts that a second trace has made anew.
            symbols = self.env.replace(guard).free_symbols
            if any(s.name.startswith("u") and s not in self.counted for s in symbols):
                continue
            stated = self.env.replace(guard) if guard.free_symbols - names.keys() else guard
            stated = stated.xreplace({s: type(s)(name) for s, name in names.items()})
            yield Guard(self._margin(self.env.replace(guard)), f"the model was traced for {stated}")

    def _margin(self, condition: Any) -> int:
        """Return a size that is non-negative exactly when the condition holds."""
        kind = type(condition).__name__
        if kind in ("BooleanTrue", "And", "Or"):
            margins = map(self._margin, condition.args)
            return (largest if kind == "Or" else smallest)(*margins) if condition.args else 0
        if not hasattr(condition, "rel_op"):
            raise DynamicShapeError(f"a call cannot check that {condition}")
        is_of_sign = condition.rel_op in ("<=", ">=") and condition.lts.is_zero
        if is_of_sign and not condition.gts.is_integer and (sizes := _positive_if(condition.gts)):
            return smallest(*map(self._size, sizes)) - 1
        (a, b), (c, d) = map(self._ratio, condition.args)
        over = a * d - c * b
        apart = largest(over, -over)
        margins_by_op = {">=": over, ">": over - 1, "<=": -over, "<": -over - 1}
        return (margins_by_op | {"==": -apart, "!=": apart - 1})[condition.rel_op]

    def _size(self, expr: Any) -> int:
        if expr not in self._sizes:
            self._sizes[expr] = int(expr) if expr.is_Integer else self._converted(expr)
        return self._sizes[expr]

    def _converted(self, expr: Any) -> int:
        kind = type(expr).__name__
        if expr.is_Symbol:
            return self._symbol(expr).size
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            dividend, divisor = self._ratio(expr.args[0])
            return (dividend + (divisor - 1) * (kind == "CeilToInt")) // divisor
        return _rule(_WHOLE, expr)(*map(self._size, expr.args))  # type: ignore[no-any-return]

    def _symbol(self, expr: Any) -> Symbol:
        if expr in self.counted:
            return self.counted[expr]
        if not expr.name.startswith("s"):
            raise DynamicShapeError("a size depends on the data")
        limits, usual = self.env.var_to_range[expr], int(self.env.backed_var_to_val[expr])
        if usual < 0:
            raise DynamicShapeError(f"{usual} is no size")
        low = 1 if self._widened and limits.lower == 2 else int(max(limits.lower, 1))
        low = 0 if expr in self.emptiable and limits.lower <= 0 else low
        high = LARGEST_SIZE if self._widened else int(min(limits.upper, LARGEST_SIZE))
        return Symbol(self._names.get(expr, expr.name), usual, min(low, usual), high)

    def _ratio(self, expr: Any) -> tuple[int, int]:
        """Return a real-valued expression as a numerator and a denominator that are both sizes."""
        if expr.is_number and (exact := Fraction(float(expr))).denominator <= _FINEST_FACTOR:
            return exact.as_integer_ratio()
        with suppress(DynamicShapeError):
            if expr.is_integer:
                return self._size(expr), 1
        kind, parts = type(expr).__name__, list(map(self._ratio, expr.args))
        if kind in ("IntTrueDiv", "FloatTrueDiv"):
            kind, parts = "Mul", [parts[0], parts[1][::-1]]
        dividend, divisor = _rule({"Mul": (1, 1), "ToFloat": (1, 1), "Add": (0, 1)}, expr, kind)
        for a, b in parts:
            dividend = dividend * b + a * divisor if kind == "Add" else dividend * a
            divisor *= b
        return dividend, divisor


def _positive_if(expr: Any) -> list[Any] | None:
    """Return sizes that make a float expression positive if they are, or None if none are known.

    For example, attention's scale is positive if the head dimension is.
    """
    if expr.is_number:
        return [] if expr > 0 else None
    if expr.is_integer:
        return [expr]
    parts = list(map(_positive_if, expr.args))
    if type(expr).__name__ not in _FLOATS or None in parts:
        return None
    return [size for sizes in parts for size in sizes or ()]


def _along(at: int, kind: str, axis: int, values: Sequence[Any]) -> int:
    return getattr(values[at], kind)(axis)  # type: ignore[no-any-return]


def shape_env_of(values: Iterable[Any]) -> Any:
    """Return the `ShapeEnv` of these tensors and numbers, or None if all their sizes are static."""
    for value in values:
        for number in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(number, torch.SymInt) and not number.node.expr.is_number:
                return number.node.shape_env
    return None


def is_surely(condition: Any) -> bool:
    """Return whether a condition is known to hold for all sizes, without adding a guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def _rule(rules: Mapping[str, Any], expr: Any, kind: str | None = None) -> Any:
    if (kind := kind or type(expr).__name__) not in rules:
        raise DynamicShapeError(f"a call cannot compute {expr}")
    return rules[kind]
