"""Index arithmetic that stays in Python for as long as it can.

An `Index` is an int, or an affine expression in run-time variables of known range. Operators
simplify it in Python, and ops are emitted only when a value is needed. The ranges decide many
comparisons, minima and remainders at compile time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.core.sizes import Size, Symbol, ends, is_static

# The upper bound of a size that is known only at run time.
UNBOUNDED = 2**62


@dataclass(frozen=True, eq=False)
class Variable:
    """A value known only at run time, and the range that it stays in."""

    value: ir.Value
    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Affine:
    """A sum of scaled variables and a constant.

    The constant is added last, so that it folds into the addressing mode of a load. It, and each
    scale, may be a `Size`.
    """

    math: IndexMath
    terms: tuple[tuple[Variable, int], ...]
    constant: int

    def __add__(self, other: Index) -> Index:
        if not isinstance(other, Affine):
            return Affine(self.math, self.terms, self.constant + other)
        scales = dict(self.terms)
        for variable, scale in other.terms:
            scales[variable] = scales.get(variable, 0) + scale
        terms = tuple(term for term in scales.items() if term[1])
        constant = self.constant + other.constant
        return Affine(self.math, terms, constant) if terms else constant

    __radd__ = __add__

    def __mul__(self, factor: Index) -> Index:
        if isinstance(factor, Affine):
            return self.math.times(self, factor)
        terms = tuple((variable, scale * factor) for variable, scale in self.terms)
        return Affine(self.math, terms, self.constant * factor) if factor else 0

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index) -> Index:
        """Divide an index that is not negative. `%` has the same restriction."""
        if not isinstance(divisor, Affine) and self._steps_by(divisor):
            terms = tuple((variable, scale // divisor) for variable, scale in self.terms)
            return Affine(self.math, terms, self.constant // divisor)
        return self.math.quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Index:
        return self.math.quotient(dividend, self)

    def __mod__(self, divisor: int) -> Index:
        if self._steps_by(divisor):
            return self.constant % divisor
        low, high = bounds(self)
        inside = low >= 0 and high < bounds(divisor)[0]
        return self if inside else self.math.remainder(self, divisor)

    def _steps_by(self, divisor: int) -> bool:
        whole = all(scale % divisor == 0 for _, scale in self.terms)
        return whole and (is_static(divisor) or not self.constant)


Index: TypeAlias = int | Affine
# A condition is a Python bool where the ranges of its operands already decide it.
Condition: TypeAlias = bool | ir.Value


def bounds(index: Index) -> tuple[int, int]:
    """Return inclusive lower and upper bounds on an index."""
    if not isinstance(index, Affine):
        return ends(index)
    low, high = ends(index.constant)
    for variable, scale in index.terms:
        corners = [end * n for end in (variable.low, variable.high) for n in ends(scale)]
        low, high = low + min(corners), high + max(corners)
    return low, high


def static_offset(index: Index) -> int:
    """Return an index's static constant term, which can be an instruction's immediate offset."""
    constant = index.constant if isinstance(index, Affine) else index
    return constant if is_static(constant) else 0


def ceil_div(dividend: int, divisor: int) -> int:
    """Return the quotient, rounded up. The operands may be dynamic sizes."""
    return (dividend + divisor - 1) // divisor if dividend != divisor or not divisor else 1


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return ceil_div(size, multiple) * multiple


def unflatten(index: Index, sizes: Sequence[int]) -> list[Index]:
    """Return the row-major coordinates of a flat index."""
    coordinates: list[Index] = []
    for size in reversed(sizes[1:]):
        coordinates.append(index % size)
        index //= size
    return [index, *reversed(coordinates)][: len(sizes)]


def delinearize(index: Index, extents: Mapping[str, int]) -> dict[str, Index]:
    """Return a flat index's position along each axis of `extents`, the last one fastest."""
    return dict(zip(extents, unflatten(index, list(extents.values()))))


class IndexMath:
    """Emits index operations, each once in the innermost region that needs it."""

    def __init__(self, symbols: Mapping[Symbol, ir.Value] | None = None) -> None:
        self._symbols = symbols or {}
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self.index_type = ir.IndexType.get()

    @contextmanager
    def inside(self, block: ir.Block) -> Iterator[None]:
        """Emit into `block`. Values that `once` caches there are forgotten on leaving it."""
        self._scopes.append({})
        with ir.InsertionPoint(block):
            yield
        self._scopes.pop()

    def once(self, key: Hashable, emit: Callable[[], Any]) -> Any:
        """Return the value that is in scope under `key`, and call `emit` only if there is none."""
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        return self._scopes[-1].setdefault(key, emit())

    def variable(self, value: ir.Value, low: int, high: int) -> Index:
        """Return a run-time value as an index that lies from `low` to `high`, inclusive."""
        low, high = ends(low)[0], ends(high)[1]
        return low if low == high else Affine(self, ((Variable(value, low, high), 1),), 0)

    def from_index(self, value: ir.Value, count: int, low: int = 0) -> Index:
        """Return an index for a value in [low, count), whose type may be wider or narrower."""
        if value.type != self.index_type:
            value = arith.index_castui(self.index_type, value)
        return self.variable(value, low, count - 1)

    def address(self, index: Index) -> ir.Value:
        """Emit an index in MLIR's `index` type, for a load or a store.

        The constant is added after widening, so that it still folds into the addressing mode.
        """
        wide = ir.IndexType.get()
        if self.index_type == wide:
            return self.value(index)
        constant = static_offset(index)
        rest = index - constant
        base = self.once(("wide", _key(rest)), lambda: arith.index_cast(wide, self.value(rest)))
        return arith.addi(base, arith.constant(wide, constant)) if constant else base

    def value(self, index: Index) -> ir.Value:
        """Emit the ops that compute an index, and return its value, of type `index_type`."""
        if isinstance(index, Size):
            return self.once(index, lambda: self.value(index.computed(self._symbol, self.max)))
        if isinstance(index, int):
            return self.once(("index", index), lambda: arith.constant(self.index_type, index))
        return self.once(_key(index), lambda: self._materialize(index))

    def _symbol(self, symbol: Symbol) -> Index:
        given = self._symbols[symbol]
        return self.once(symbol, lambda: self.from_index(given, symbol.high + 1, symbol.low))  # type: ignore[no-any-return]

    def _materialize(self, index: Affine) -> ir.Value:
        *outer, (variable, scale) = index.terms
        if index.constant:
            return arith.addi(self.value(index - index.constant), self.value(index.constant))
        last = variable.value if scale == 1 else arith.muli(variable.value, self.value(scale))
        return arith.addi(self.value(Affine(self, tuple(outer), 0)), last) if outer else last

    def apply(self, op: Callable[..., ir.Value], a: Index, b: Index, low: int, high: int) -> Index:
        """Emit `op(a, b)`, which the caller knows to lie between `low` and `high`."""
        if low == high:
            return low
        result: Index = self.once(
            (op, _key(a), _key(b)),
            lambda: self.variable(op(self.value(a), self.value(b)), low, high),
        )
        return result

    def times(self, a: Index, b: Index) -> Index:
        """Return `a * b`. It emits a multiplication only if both hold variables."""
        if not (isinstance(a, Affine) and isinstance(b, Affine)):
            return a * b
        corners = [x * y for x in bounds(a) for y in bounds(b)]
        return self.apply(arith.muli, a, b, min(corners), max(corners))

    def quotient(self, a: Index, b: Index) -> Index:
        """Return `a // b`, for indices that are not negative."""
        (low, high), (fewest, most) = bounds(a), bounds(b)
        return self.apply(arith.divui, a, b, max(low, 0) // max(most, 1), high // max(fewest, 1))

    def remainder(self, a: Index, b: Index) -> Index:
        """Return `a % b`, for indices that are not negative."""
        return self.apply(arith.remui, a, b, 0, bounds(b)[1] - 1)

    def min(self, a: Index, b: Index) -> Index:
        """Return the smaller index, with no op if their ranges decide it."""
        return self._extreme(arith.minsi, min, a, b)

    def max(self, a: Index, b: Index) -> Index:
        """Return the larger index, with no op if their ranges decide it."""
        return self._extreme(arith.maxsi, max, a, b)

    def _extreme(self, op: Any, pick: Callable[[int, int], int], a: Index, b: Index) -> Index:
        low, high = bounds(a - b)
        if low >= 0 or high <= 0:
            return a if pick(low + high, 0) == low + high else b
        return self.apply(op, a, b, *map(pick, bounds(a), bounds(b)))

    def clamp(self, index: Index, low: Index, high: Index) -> Index:
        """Return the index limited to the range from `low` to `high`, inclusive."""
        return self.min(self.max(index, low), high)

    def less(self, a: Index, b: Index) -> Condition:
        """Return the condition `a < b`."""
        low, high = bounds(a - b)
        if high < 0 or low >= 0:
            return high < 0
        return self._compare(arith.CmpIPredicate.slt, a, b)

    def within(self, index: Index, size: Index) -> Condition:
        """Return the condition `0 <= index < size`."""
        if bounds(index)[0] >= 0:
            return self.less(index, size)
        if bounds(index)[1] < 0:
            return False
        return self._compare(arith.CmpIPredicate.ult, index, size)

    def _compare(self, predicate: Any, a: Index, b: Index) -> ir.Value:
        key = (predicate.name, _key(a), _key(b))
        return self.once(key, lambda: arith.cmpi(predicate, self.value(a), self.value(b)))

    def all(self, *conditions: Condition) -> Condition:
        """Return the condition that all of these hold."""
        return _combine(arith.andi, True, conditions)

    def any(self, *conditions: Condition) -> Condition:
        """Return the condition that at least one of these holds."""
        return _combine(arith.ori, False, conditions)

    def negated(self, condition: Condition) -> Condition:
        """Return the condition that this one does not hold."""
        if isinstance(condition, bool):
            return not condition
        return arith.xori(condition, arith.constant(condition.type, 1))

    def choose(self, condition: Condition, a: Index, b: Index) -> Index:
        """Return the index `a` if the condition holds, and otherwise `b`."""
        if isinstance(condition, bool):
            return a if condition else b
        chosen = arith.select(condition, self.value(a), self.value(b))
        both = (*bounds(a), *bounds(b))
        return self.variable(chosen, min(both), max(both))

    def lookup(self, table: Sequence[int], position: Index) -> Index:
        """Return `table[position]`, computed by arithmetic and selects rather than a load."""
        if isinstance(position, int):
            return table[position]
        step = table[1] - table[0]
        entry = table[0] + position * step
        for at in range(2, len(table)):
            if jump := table[at] - table[at - 1] - step:
                entry += self.choose(self.less(position, at), 0, jump)
        return entry


def _key(index: Index) -> Hashable:
    return (index.terms, index.constant) if isinstance(index, Affine) else index


def _combine(op: Any, neutral: bool, conditions: Sequence[Condition]) -> Condition:
    result: Condition = neutral
    for condition in conditions:
        if not isinstance(condition, bool):
            result = condition if isinstance(result, bool) else op(result, condition)
        elif condition != neutral:
            return condition
    return result


def share_of(taker: Index, takers: int, items: int) -> tuple[Index, Index]:
    """Split `items` into `takers` nearly equal ranges, and return the start and stop of one."""
    return taker * items // takers, (taker + 1) * items // takers
