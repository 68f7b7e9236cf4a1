"""Sizes that are known only at the call. Needs neither torch nor IREE.

Arithmetic on them gives an int wherever the result is fixed. Two are equal only if they are always
equal, and an ordering that their ranges do not decide raises. So code that was written for ints
takes its general path, or refuses: it never follows the example.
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
    """Something depends on the value of a size that changes."""


@dataclass(frozen=True, repr=False)
class Symbol:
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
        return _of(self)

    @property
    def range(self) -> str:
        if self.high >= LARGEST_SIZE:
            return f"at least {self.low}"
        return f"from {self.low} to {self.high}"


@dataclass(frozen=True, repr=False)
class _Quotient:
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
    over_zero: int

    def __repr__(self) -> str:
        return f"max({self.over_zero!r},0)"

    def __str__(self) -> str:
        return f"max({self.over_zero},0)"


@dataclass(frozen=True, repr=False)
class _Clamped:
    size: int
    low: int
    high: int

    def __repr__(self) -> str:
        return f"clamp({self.size!r},{self.low},{self.high})"

    def __str__(self) -> str:
        return f"clamp({self.size},{self.low},{self.high})"


# None is ever negative.
_Atom = Symbol | _Quotient | _Excess | _Clamped
_Terms = Mapping[tuple[_Atom, ...], Any]

if TYPE_CHECKING:
    # It goes wherever a size does. But it is no int, which `range` or MLIR would silently accept.
    _Base = int
else:
    _Base = object


def _numeric(method: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    def checked(self: Any, other: Any) -> Any:
        if isinstance(other, float):
            self.__float__()
        return method(self, other) if isinstance(other, int | Size) else NotImplemented

    return checked


def _ordering(holds: Callable[[int, int], bool]) -> Callable[[Any, Any], bool]:
    def compare(a: int, b: int) -> bool:
        at_least, at_most = (holds(end, 0) for end in ends(a - b))
        if at_least != at_most:
            raise DynamicShapeError(f"it depends on whether {a} is less or more than {b}")
        return at_least

    return _numeric(compare)


class Size(_Base):
    """A polynomial in symbols, quotients and maxima."""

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
        """With each symbol's example and range, as `read_size` takes it."""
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
        raise DynamicShapeError(f"it needs a fixed size in place of {self}")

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
        return math.ceil(_least(self.terms)), -math.ceil(_least(_terms(-self)))

    @functools.cached_property
    def example(self) -> int:
        return int(self.computed(lambda symbol: symbol.example))

    def computed(
        self,
        value_of: Callable[[Symbol], Any],
        maximum: Any = max,
        factor: Callable[[int], Any] | None = None,
    ) -> Any:
        """In any kind of number that has +, * and //. `factor` may give a factor's value whole."""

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
        for atom in (atom for atoms in self.terms for atom in atoms):
            yield from [atom] if isinstance(atom, Symbol) else symbols_in(atom)


def is_static(*sizes: object) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def ends(size: int) -> tuple[int, int]:
    """The least and the most that it can be."""
    return size.ends if isinstance(size, Size) else (size, size)


def fits(size: int, bits: int) -> bool:
    """Whether a signed integer of that width holds it in every call."""
    return -(1 << bits - 1) <= ends(size)[0] and ends(size)[1] < 1 << bits - 1


def compared_in(size: int) -> Iterator[int]:
    """Yield what it divides or compares. Those parts must not wrap, while sums and products may."""
    for atom in (atom for atoms in _terms(size) for atom in atoms):
        for part in () if isinstance(atom, Symbol) else vars(atom).values():
            if isinstance(part, Size):
                yield from (part, *compared_in(part))


def example(size: int) -> int:
    """For choices that bear on speed alone."""
    return size.example if isinstance(size, Size) else size


def typical(size: int) -> int:
    """As `example`, but not 1 unless it always is, since an axis of size 1 drops out of a plan."""
    return max(size.example, 2) if isinstance(size, Size) else size


def as_typical(value: T) -> T:
    return _mapped(value, typical)  # type: ignore[no-any-return]


def at_most(a: int, b: int) -> bool:
    """Whether a <= b in every call."""
    return ends(b - a)[0] >= 0


def largest(first: int, *others: int) -> int:
    for other in others:
        if not at_most(other, first):
            lead = next(iter(_terms(first - other).values()))
            low, high = (other, first) if lead > 0 else (first, other)
            first = other if at_most(first, other) else low + _of(_Excess(high - low))
    return first


def smallest(*sizes: int) -> int:
    return -largest(*(-size for size in sizes))


def clamped(size: int, low: int, high: int = LARGEST_SIZE) -> int:
    """Arithmetic does not look inside it, so a long chain of sizes stays short."""
    if not 0 <= low <= high:
        raise ValueError(f"no size is from {low} to {high}")
    if is_static(size) or low == high:
        return low if low == high else min(max(size, low), high)
    return _of(_Clamped(size, low, high))


def common_factor(*sizes: int) -> int:
    """The largest int that is known to divide them all."""
    return math.gcd(*(scale for size in sizes for scale in _terms(size).values()))


def dimensions(sizes: Iterable[int]) -> str:
    """For a kernel's name."""
    return "x".join(str(size) if is_static(size) else "N" for size in sizes)


def symbols_in(value: object) -> list[Symbol]:
    """Anywhere in nested dataclasses and collections, in order of name."""
    return sorted({symbol for size in sizes_in(value) for symbol in size.symbols()}, key=str)


def sizes_in(value: object) -> list[Size]:
    found: list[Size] = []
    _mapped(value, lambda size: found.append(size) or size)  # type: ignore[func-returns-value]
    return list(dict.fromkeys(found))


def with_sizes(value: T, values: Mapping[str, int] | None = None) -> T:
    """With ints for all the sizes in it: by default those of the example."""

    @functools.cache
    def fixed(size: Size) -> Any:
        return size.example if values is None else size.computed(lambda s: values[s.name])

    return _mapped(value, fixed)  # type: ignore[no-any-return]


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
    """What holds no size stays the same object."""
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
    """From its `repr`. The text is parsed, and never run."""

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
    if example(divisor) < 0:
        return -dividend // -divisor
    if isinstance(divisor, Size):
        if (exact := _exact_quotient(dividend, divisor)) is not None:
            return exact
        # Kernels divide without a sign.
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
    exact = _exact_quotient(dividend, divisor) if isinstance(divisor, Size) else dividend // divisor
    return _of(_Quotient(dividend, divisor)) if exact is None else exact


def _exact_quotient(dividend: int, divisor: Size) -> int | None:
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
    """By each term's own range, or else with a quotient replaced by its rational bound."""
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
