"""Expressions on single elements, written as Python. They know nothing of loops or targets."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from stridewise.passes.signatures.spec import ELEMENT_BYTES
from stridewise.passes.targets import HALVES
from stridewise.sizes import Size, compared_in, example, fits, read_size

FLOATS = ("float32", "float64", *HALVES)
Like: TypeAlias = "Term | float"

_made: weakref.WeakValueDictionary[object, Term] = weakref.WeakValueDictionary()


def _binary(
    op: str, swapped: bool = False, dtype: str | None = None
) -> Callable[[Term, Like], Term]:
    def method(self: Term, other: Like) -> Term:
        pair = self, self.like(other)
        return Term(op, dtype or self.dtype, pair[::-1] if swapped else pair)

    return method


class Term:
    """Equal terms are one object. `number` is a constant's value, an input's place, or an axis.

    A term of a half type is held in f32, rounded. `/` and `%` of integers round towards zero.
    """

    op: str
    dtype: str
    args: tuple[Term, ...]
    number: Any

    def __new__(cls, op: str, dtype: str, args: Iterable[Term] = (), number: Any = None) -> Term:
        args = tuple(args)
        if (term := _made.get(key := (op, dtype, args, repr(number)))) is None:
            term = _made[key] = super().__new__(cls)
            term.op, term.dtype, term.args, term.number = op, dtype, args, number
        return term

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __truediv__, __rtruediv__, __mod__ = (
        _binary("div"),
        _binary("div", swapped=True),
        _binary("rem"),
    )
    # For sizes, which divide only what is not negative.
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", dtype="bool"), _binary("lt", True, "bool")
    __le__, __ge__ = _binary("le", dtype="bool"), _binary("le", True, "bool")
    eq, ne = _binary("eq", dtype="bool"), _binary("ne", dtype="bool")

    def __mul__(self, other: Like) -> Term:
        other = self.like(other)
        if 1 in (self.known, other.known):
            return self if other.known == 1 else other
        return Term("mul", self.dtype, (self, other))

    __rmul__ = __mul__

    def __neg__(self) -> Term:
        return self.apply("neg") if self.is_float else 0 - self

    def __invert__(self) -> Term:
        return self ^ -1

    def __abs__(self) -> Term:
        return self.apply("abs") if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value yet: use `where`")

    def __repr__(self) -> str:
        return to_text([self])

    def with_each_size(self, change: Callable[[Size], int]) -> Term:
        sizes = (term for term in walk([self]) if term.op == "size")
        return substituted([self], {t: constant(change(t.number), t.dtype) for t in sizes})[0]

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def known(self) -> Any:
        """Its value, if it is a constant."""
        return self.number if self.op == "constant" else None

    def like(self, other: Like) -> Term:
        if not isinstance(other, Term):
            return constant(other, self.dtype)
        if other.dtype != self.dtype:
            raise TypeError(f"expected {self.dtype}, got {other.dtype}")
        return other

    def apply(self, op: str, *others: Like) -> Term:
        return Term(op, self.dtype, (self, *map(self.like, others)))

    def to(self, dtype: str) -> Term:
        return self if dtype == self.dtype else Term("cast", dtype, [self])

    def bits_as(self, dtype: str) -> Term:
        return Term("bitcast", dtype, [self])

    def widened(self) -> Term:
        return self.to(computed_in(self.dtype))

    def is_nan(self) -> Term:
        return self.ne(self) if self.is_float else constant(False, "bool")


def computed_in(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def constant(number: Like, dtype: str) -> Term:
    """Integers wrap, as torch's do.

    A size is a constant for the length of a call. It is computed in 64 bits, unless 32 are asked
    for, or are enough over its whole range.
    """
    if isinstance(number, Size):
        is_narrow = dtype == "int32" or _fits_32_bits(number)
        number = Term("size", "int32", number=number) if is_narrow else _in_64_bits(number)
    if isinstance(number, Term):
        return number.to(dtype)
    if dtype == "bool":
        return Term("constant", dtype, number=int(bool(number)))
    if dtype in HALVES:
        return constant(number, "float32").to(dtype)
    if dtype in FLOATS:
        return Term("constant", dtype, number=float(number))
    low, high = limits(dtype)
    return Term("constant", dtype, number=(int(number) - low) % (high - low + 1) + low)


def _fits_32_bits(size: int) -> bool:
    """One more bit lets `(n + 1) // 2` pass. A GPU refuses the sizes at which that would wrap."""
    return fits(size, 32) and all(fits(part, 33) for part in compared_in(size))


def _in_64_bits(size: Size) -> Term:
    """Some GPUs emulate 64 bits, and cannot divide them, so factors stay narrow if they can."""

    def factor(part: int) -> Term | None:
        return constant(part, "int64") if _fits_32_bits(part) else None

    term: Term = size.computed(lambda symbol: factor(symbol.size), maximum, factor)
    return term


def limits(dtype: str) -> tuple[Any, Any]:
    if dtype in FLOATS:
        return -float("inf"), float("inf")
    count = 2 if dtype == "bool" else 256 ** ELEMENT_BYTES[dtype]
    return (-count // 2, count // 2 - 1) if dtype.startswith("int") else (0, count - 1)


def operand(place: int, dtype: str) -> Term:
    return Term("operand", dtype, number=place)


def position(axis: int, dtype: str = "int32") -> Term:
    return Term("position", dtype, number=axis)


def where(condition: Term, yes: Like, no: Like) -> Term:
    model = yes if isinstance(yes, Term) else no
    assert isinstance(model, Term)
    return Term("select", model.dtype, (condition.to("bool"), model.like(yes), model.like(no)))


def maximum(a: Term, b: Like) -> Term:
    """A NaN wins, here and in `minimum`."""
    return where((a > b) | a.is_nan(), a, b)


def minimum(a: Term, b: Like) -> Term:
    return where((a < b) | a.is_nan(), a, b)


def walk(terms: Iterable[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """Each once, and after its arguments. Those of a term that is a `stop` are left out."""
    seen: dict[Term, None] = {}
    waiting = [(term, False) for term in terms][::-1]
    while waiting:
        term, opened = waiting.pop()
        if opened or stop(term):
            seen[term] = None
        elif term not in seen:
            waiting += [(term, True), *((arg, False) for arg in reversed(term.args))]
    return list(seen)


def substituted(terms: Sequence[Term], changes: Mapping[Term, Term]) -> tuple[Term, ...]:
    new = dict(changes)
    for term in walk(terms, changes.__contains__):
        if term not in new:
            new[term] = Term(term.op, term.dtype, map(new.__getitem__, term.args), term.number)
    return tuple(new[term] for term in terms)


def to_text(terms: Sequence[Term]) -> str:
    """Steps such as `add float32 null 0 1`, which name earlier ones by number, then the results."""
    place = {term: str(number) for number, term in enumerate(walk(terms))}
    steps = ([t.op, t.dtype, _spelled(t.number), *map(place.__getitem__, t.args)] for t in place)
    return "; ".join(map(" ".join, [*steps, [place[term] for term in terms]]))


def _spelled(number: object) -> str:
    return repr(number) if isinstance(number, Size) else json.dumps(number)


def from_text(text: str) -> tuple[Term, ...]:
    *steps, results = map(str.split, text.split(";"))
    terms: list[Term] = []
    for op, dtype, number, *args in steps:
        read = read_size if op == "size" else json.loads
        terms.append(Term(op, dtype, (terms[int(arg)] for arg in args), read(number)))
    return tuple(terms[int(number)] for number in results)


def index_type(size: int) -> str:
    """For places in a tensor. A call is refused whose tensors outgrow the example's type."""
    return "int32" if example(size) < 2**31 else "int64"


def clamped_index(index: Term, size: int, wraps: bool) -> Term:
    index = where(index < 0, index + size, index) if wraps else index
    return minimum(maximum(index, 0), size - 1)
