"""Symbolic sizes for dynamic shapes. Needs neither torch nor IREE.

A `Size` stands in for an int that is known only at the call, as torch's `SymInt` does. It is a
polynomial with integer coefficients over *atoms*: symbols, floor quotients, `max(x, 0)` and clamps.
Each symbol has a range, from which interval arithmetic bounds any size, and an *example*: its value
in the inputs that were traced.

Arithmetic on sizes gives an int wherever the result is static. Two are equal only if they are
always equal, and an ordering that their ranges do not decide raises. So code that was written for
ints takes its general path, or refuses: it never specializes on the example.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from stridewise.errors import UnsupportedError

T = TypeVar("T")
LARGEST_SIZE = 2**31 - 1


class DynamicShapeError(UnsupportedError):
    """Something depends on the value of a dynamic size."""


@dataclass(frozen=True, repr=False)
class Symbol:
    """A named dynamic dimension, with its example value and its inclusive range."""

    name: str
    example: int
    low: int = 1
    high: int = LARGEST_SIZE

    def __repr__(self) -> str:
        usual = (self.low, self.high) == (1, LARGEST_SIZE)
        return f"{self.name}({self.example}{'' if usual else f',{self.low},{self.high}'})"

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        """The symbol as a `Size`, for use in arithmetic."""
        return _of(self)

    @property
    def range(self) -> str:
        """The allowed values in words, for messages."""
        if self.high >= LARGEST_SIZE:
            return f"at least {self.low}"
        return f"from {self.low} to {self.high}"


@dataclass(frozen=True, repr=False)
class _Quotient:
    """The atom `dividend // divisor`."""

    dividend: int
    divisor: int

    def __repr__(self) -> str:
        return self._spelled(repr)

    def __str__(self) -> str:
        return self._spelled(str)

    def _spelled(self, spell: Callable[[object], str]) -> str:
        parts = (spell(each) for each in (self.dividend, self.divisor))
        return f"({'//'.join(text if text.isalnum() else f'({text})' for text in parts)})"


@dataclass(frozen=True, repr=False)
class _Excess:
    """The atom `max(over_zero, 0)`."""

    over_zero: int

    def __repr__(self) -> str:
        return f"max({self.over_zero!r},0)"

    def __str__(self) -> str:
        return f"max({self.over_zero},0)"


@dataclass(frozen=True, repr=False)
class _Clamped:
    """The atom `min(max(size, low), high)`."""

    size: int
    low: int
    high: int

    def __repr__(self) -> str:
        return f"clamp({self.size!r},{self.low},{self.high})"

    def __str__(self) -> str:
        return f"clamp({self.size},{self.low},{self.high})"


# An atom is a factor in one of a polynomial's terms. No atom is ever negative.
_Atom = Symbol | _Quotient | _Excess | _Clamped
# A polynomial maps the atoms of each term to its coefficient. The constant term has no atoms.
_Terms = Mapping[tuple[_Atom, ...], Any]

if TYPE_CHECKING:
    # Type checkers accept a `Size` wherever an int goes. At run time it must not be an int, which
    # `range` or MLIR would silently accept.
    _Base = int
else:
    _Base = object


def _numeric(method: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """Wrap a binary operator so that it takes ints and sizes, and raises for floats."""

    def checked(self: Any, other: Any) -> Any:
        if isinstance(other, float):
            self.__float__()
        return method(self, other) if isinstance(other, int | Size) else NotImplemented

    return checked


def _ordering(holds: Callable[[int, int], bool]) -> Callable[[Any, Any], bool]:
    """Return a comparison operator that raises unless the ranges decide its result."""

    def compare(a: int, b: int) -> bool:
        at_least, at_most = (holds(end, 0) for end in ends(a - b))
        if at_least != at_most:
            raise DynamicShapeError(f"it depends on whether {a} is less or more than {b}")
        return at_least

    return _numeric(compare)


class Size(_Base):
    """A dynamic size: a polynomial in symbols, quotients, maxima and clamps."""

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0])))
        self._text = self._spelled(repr)

    def _spelled(self, spell: Callable[[object], str]) -> str:
        text = ""
        for atoms, scale in self.terms.items():
            factors = [str(abs(scale))] * (abs(scale) != 1 or not atoms) + [*map(spell, atoms)]
            text += "-+"[scale > 0] + "*".join(factors)
        return text.removeprefix("+")

    def __repr__(self) -> str:
        """Return the text that `read_size` takes, with each symbol's example and range."""
        return self._text

    def __str__(self) -> str:
        return self._spelled(str)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return read_size, (self._text,)

    def __index__(self) -> NoReturn:
        raise DynamicShapeError(f"it needs a static size in place of {self}")

    __int__ = __float__ = __index__
    __add__ = __radd__ = _numeric(lambda a, b: _made(_added(_terms(a), _terms(b))))
    __mul__ = __rmul__ = _numeric(lambda a, b: _made(_times(_terms(a), _terms(b))))
    __sub__, __rsub__ = _numeric(lambda a, b: a + -b), _numeric(lambda a, b: b + -a)
    __floordiv__ = _numeric(lambda a, b: _quotient(a, b))
    __rfloordiv__ = _numeric(lambda a, b: _quotient(b, a))
    __mod__ = _numeric(lambda a, b: a - a // b * b)
    __rmod__ = _numeric(lambda a, b: b - b // a * a)
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)

    def __neg__(self) -> int:
        return self * -1

    @functools.cached_property
    def ends(self) -> tuple[int, int]:
        """A lower and an upper bound on its value, both inclusive."""
        return math.ceil(_least(self.terms)), -math.ceil(_least(_terms(-self)))

    @functools.cached_property
    def example(self) -> int:
        """Its value when every symbol has its example value."""
        return int(self.computed(lambda symbol: symbol.example))

    def computed(
        self,
        value_of: Callable[[Symbol], Any],
        maximum: Any = max,
        factor: Callable[[int], Any] | None = None,
    ) -> Any:
        """Evaluate the size in any kind of number that has +, * and //.

        `value_of` gives each symbol's value. `factor` may give the value of a whole atom, or None
        to have it computed from its parts.
        """

        def inner(size: int) -> Any:
            return size.computed(value_of, maximum, factor) if isinstance(size, Size) else size

        def of_atom(atom: _Atom) -> Any:
            if isinstance(atom, Symbol):
                return value_of(atom)
            if factor and (whole := factor(_of(atom))) is not None:
                return whole
            if isinstance(atom, _Quotient):
                return inner(atom.dividend) // inner(atom.divisor)
            if isinstance(atom, _Clamped):
                return -maximum(-maximum(inner(atom.size), atom.low), -atom.high)
            return maximum(inner(atom.over_zero), 0)

        return sum(math.prod(map(of_atom, atoms)) * scale for atoms, scale in self.terms.items())

    def symbols(self) -> Iterator[Symbol]:
        """Yield the symbols that it depends on, possibly with repeats."""
        for atom in (atom for atoms in self.terms for atom in atoms):
            yield from [atom] if isinstance(atom, Symbol) else symbols_in(atom)


def is_static(*sizes: object) -> bool:
    """Return whether none of these is a dynamic size."""
    return not any(isinstance(size, Size) for size in sizes)


def may_be_empty(size: int) -> bool:
    """Return whether a size may be 0 because one of its symbols may. Any other 0 is refused."""
    is_open = isinstance(size, Size) and any(not symbol.low for symbol in size.symbols())
    return is_open and ends(size)[0] <= 0


def ends(size: int) -> tuple[int, int]:
    """Return inclusive lower and upper bounds on a static or dynamic size."""
    return size.ends if isinstance(size, Size) else (size, size)


def fits(size: int, bits: int) -> bool:
    """Return whether a signed integer of that width holds the size in every call."""
    return -(1 << bits - 1) <= ends(size)[0] and ends(size)[1] < 1 << bits - 1


def compared_in(size: int) -> Iterator[int]:
    """Yield the subexpressions of a size that are operands of a division, a maximum or a clamp.

    Those must not overflow, while sums and products may wrap.
    """
    for atom in (atom for atoms in _terms(size) for atom in atoms):
        for part in () if isinstance(atom, Symbol) else vars(atom).values():
            if isinstance(part, Size):
                yield from (part, *compared_in(part))


def example(size: int) -> int:
    """Return a size's value in the traced example. Use it only for choices that affect speed."""
    return size.example if isinstance(size, Size) else size


def typical(size: int) -> int:
    """Return a size's example value, but at least 2 if it is dynamic.

    An axis of size 1 would drop out of a plan.
    """
    return max(size.example, 2) if isinstance(size, Size) else size


def as_typical(value: T) -> T:
    """Return a nested value with each dynamic size replaced by its `typical` value."""
    return _mapped(value, typical)  # type: ignore[no-any-return]


def at_most(a: int, b: int) -> bool:
    """Return whether a <= b provably holds in every call."""
    return ends(b - a)[0] >= 0


def largest(first: int, *others: int) -> int:
    """Return the maximum of some sizes, which stays symbolic unless their ranges decide it."""
    for other in others:
        if not at_most(other, first):
            lead = next(iter(_terms(first - other).values()))
            low, high = (other, first) if lead > 0 else (first, other)
            first = other if at_most(first, other) else low + _of(_Excess(high - low))
    return first


def smallest(*sizes: int) -> int:
    """Return the minimum of some sizes, which stays symbolic unless their ranges decide it."""
    return -largest(*(-size for size in sizes))


def clamped(size: int, low: int, high: int = LARGEST_SIZE) -> int:
    """Return a size limited to the range from `low` to `high`, as one atom.

    Arithmetic does not look inside it, so a long chain of sizes stays short.
    """
    if not 0 <= low <= high:
        raise ValueError(f"no size is from {low} to {high}")
    if is_static(size) or low == high:
        return low if low == high else min(max(size, low), high)
    return _of(_Clamped(size, low, high))


def common_factor(*sizes: int) -> int:
    """Return the largest int that is known to divide all the sizes."""
    return math.gcd(*(scale for size in sizes for scale in _terms(size).values()))


def dimensions(sizes: Iterable[int]) -> str:
    """Return a shape as kernel names spell it, such as `Nx64x56`, with N for a dynamic size."""
    return "x".join(str(size) if is_static(size) else "N" for size in sizes)


def symbols_in(value: object) -> list[Symbol]:
    """Return the symbols anywhere in nested dataclasses and collections, in order of name."""
    return sorted({symbol for size in sizes_in(value) for symbol in size.symbols()}, key=str)


def sizes_in(value: object) -> list[Size]:
    """Return the distinct dynamic sizes anywhere in nested dataclasses and collections."""
    found: list[Size] = []
    _mapped(value, lambda size: found.append(size) or size)  # type: ignore[func-returns-value]
    return list(dict.fromkeys(found))


def with_sizes(value: T, values: Mapping[str, int] | None = None) -> T:
    """Return a nested value with its sizes evaluated at `values`, or else at the example."""

    @functools.cache
    def evaluated(size: Size) -> Any:
        return size.example if values is None else size.computed(lambda s: values[s.name])

    return _mapped(value, evaluated)  # type: ignore[no-any-return]


def evaluator(
    sizes: Iterable[int], symbols: Sequence[Symbol]
) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """Return a fast function from the values of `symbols` to those of `sizes`.

    Every name in the expressions is replaced by an index, so the code holds only arithmetic.
    """
    places = {symbol.name: f"n[{at}]" for at, symbol in enumerate(symbols)}
    text = "".join(f"{size}," for size in sizes)
    text = re.sub(r"[^\W\d]\w*(?![\w(])", lambda name: places[name[0]], text)
    return eval(f"lambda n: ({text})", {"__builtins__": {"max": max, "clamp": clamped}})  # type: ignore[no-any-return]


def _mapped(value: Any, change: Callable[[Size], Any]) -> Any:
    """Apply `change` to each `Size` in a nested value. What holds none stays the same object."""
    if isinstance(value, Size):
        return change(value)
    if hasattr(value, "with_each_size"):
        return value.with_each_size(change)
    old: dict[Any, Any]
    if isinstance(value, tuple | list):
        old = dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        old = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif not isinstance(old := value, dict):
        return value
    new = {key: _mapped(item, change) for key, item in old.items()}
    if all(map(operator.is_, old.values(), new.values())):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(new.values())
    return new if isinstance(value, dict) else type(value)(**new)


_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.FloorDiv: lambda a, b: _unsigned(a, b)}


@functools.lru_cache(maxsize=4096)
def read_size(text: str) -> int:
    """Return the size that has this `repr`. The text is parsed, and never run."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(ast.Name("max"), [left, right]):
                return largest(read(left), read(right))
            case ast.Call(ast.Name(name), args):
                numbers = [*map(read, args)]
                if is_static(*numbers):
                    return Symbol(name, *numbers).size
                if name == "clamp":
                    return clamped(*numbers)
        raise SyntaxError

    try:
        return read(ast.parse(text, mode="eval").body)  # type: ignore[no-any-return]
    except (SyntaxError, TypeError, ZeroDivisionError):
        raise ValueError(f"{text!r} is not a size") from None


def _rank(atoms: tuple[_Atom, ...]) -> tuple[int, list[str]]:
    return -len(atoms), list(map(repr, atoms))


def _of(atom: _Atom) -> int:
    return Size({(atom,): 1})


def _terms(size: int) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): size} if size else {}


def _made(terms: _Terms) -> int:
    """Return a polynomial as a `Size`, or as an int if only its constant term is left."""
    terms = {atoms: scale for atoms, scale in terms.items() if scale}
    return Size(terms) if any(terms) else terms.get((), 0)


def _added(a: _Terms, b: _Terms) -> _Terms:
    return {atoms: a.get(atoms, 0) + b.get(atoms, 0) for atoms in (*a, *b)}


def _times(a: _Terms, b: _Terms) -> _Terms:
    product: dict[tuple[_Atom, ...], int] = {}
    for left, factor in a.items():
        for right, scale in b.items():
            atoms = tuple(sorted((*left, *right), key=repr)) if left and right else left or right
            product[atoms] = product.get(atoms, 0) + factor * scale
    return product


def _quotient(dividend: int, divisor: int) -> int:
    """Return the floor quotient of two sizes, simplified as far as their ranges allow."""
    if example(divisor) < 0:
        return -dividend // -divisor
    if isinstance(divisor, Size):
        if (exact := _exact_quotient(dividend, divisor)) is not None:
            return exact
        divisor = largest(divisor, 1) if may_be_empty(divisor) else divisor
        # Kernels use unsigned division, so the positive and negative parts are divided apart.
        above, below = largest(dividend, 0), largest(-dividend, 0)
        return _unsigned(above, divisor) - (below and _unsigned(below + divisor - 1, divisor))
    whole = _made({atoms: scale // divisor for atoms, scale in _terms(dividend).items()})
    rest = dividend - whole * divisor
    if at_most(rest, divisor - 1):
        return whole
    if (common := math.gcd(divisor, *(n for atoms, n in _terms(rest).items() if atoms))) > 1:
        return whole + rest // common // (divisor // common)
    for atoms, scale in _terms(rest).items():
        match atoms:
            case [_Quotient(inner, int(unit)) as nested] if scale == 1:
                return whole + (inner + (rest - _of(nested)) * unit) // (unit * divisor)
    return whole + _of(_Quotient(rest, divisor))


def _unsigned(dividend: int, divisor: int) -> int:
    """Return the quotient of two sizes that are known not to be negative."""
    exact = _exact_quotient(dividend, divisor) if isinstance(divisor, Size) else dividend // divisor
    return _of(_Quotient(dividend, divisor)) if exact is None else exact


def _exact_quotient(dividend: int, divisor: Size) -> int | None:
    """Return the result of polynomial long division, or None if it leaves a remainder."""
    (lead, unit), quotient = next(iter(divisor.terms.items())), 0
    while dividend:
        first, scale = next(iter(_terms(dividend).items()))
        atoms = list(first)
        for atom in lead:
            if atom not in atoms or scale % unit:
                return None
            atoms.remove(atom)
        step = _made({tuple(atoms): scale // unit})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _least(terms: _Terms) -> Fraction:
    """Return a lower bound on a polynomial.

    It is the better of two: one from each term's own range, and one with a quotient replaced by its
    rational bound.
    """
    plain = sum(
        scale * math.prod(_atom_ends(atom)[scale < 0] for atom in atoms)
        for atoms, scale in terms.items()
    )
    for atoms, scale in sorted(terms.items(), key=lambda term: -len(repr(term[0]))):
        match atoms:
            case [_Quotient(dividend, int(divisor))] if scale:
                bound = _terms(dividend - (divisor - 1) * (scale > 0))
                relaxed = _added({**terms, atoms: 0}, _times(bound, {(): Fraction(scale, divisor)}))
                return max(Fraction(plain), _least(relaxed))
    return Fraction(plain)


def _atom_ends(atom: _Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol | _Clamped):
        return atom.low, atom.high
    if isinstance(atom, _Excess):
        return max(ends(atom.over_zero)[0], 0), ends(atom.over_zero)[1]
    (low, high), (fewest, most) = ends(atom.dividend), ends(atom.divisor)
    return max(low, 0) // most, high // max(fewest, 1)
