"""Terms: expressions on single elements, written with Python's operators.

A *term* is a node in a DAG of scalar ops, whose leaves are constants, sizes, operands' elements and
positions. Elementwise ops, epilogues and reductions are all written as terms. They know nothing of
loops or targets: `evaluation.py` emits them as MLIR.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from stridewise.core.dtypes import BOOL, F32, I32, I64, DType
from stridewise.core.sizes import Size, compared_in, example, fits, read_size

Like: TypeAlias = "Term | float"
# As the `number` of a cast, this says that the narrower type holds the value.
LOSSLESS = 1

_made: weakref.WeakValueDictionary[object, Term] = weakref.WeakValueDictionary()


def _binary(
    op: str, swapped: bool = False, dtype: DType | None = None
) -> Callable[[Term, Like], Term]:
    def method(self: Term, other: Like) -> Term:
        pair = self, self.like(other)
        return Term(op, dtype or self.dtype, pair[::-1] if swapped else pair)

    return method


class Term:
    """An op on other terms. Terms are interned, so equal ones are the same object.

    `number` is a constant's value, an operand's index, or an axis. An f16 or bf16 term is held in
    f32, rounded. `/` and `%` of integers round towards zero.
    """

    op: str
    dtype: DType
    args: tuple[Term, ...]
    number: Any

    def __new__(cls, op: str, dtype: DType, args: Iterable[Term] = (), number: Any = None) -> Term:
        args = tuple(args)
        if (term := _made.get(key := (op, dtype, args, repr(number)))) is None:
            term = _made[key] = super().__new__(cls)
            term.op, term.dtype, term.args, term.number = op, dtype, args, number
        return term

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __mod__ = _binary("rem")
    # `//` is for sizes, whose dividends are never negative, so truncating division serves.
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", dtype=BOOL), _binary("lt", True, BOOL)
    __le__, __ge__ = _binary("le", dtype=BOOL), _binary("le", True, BOOL)
    eq, ne = _binary("eq", dtype=BOOL), _binary("ne", dtype=BOOL)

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

    @staticmethod
    def parse(text: str) -> Term:
        """Return the term that has this `repr`."""
        return from_text(text)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Term.parse, (repr(self),)

    def with_args(self, args: Iterable[Term]) -> Term:
        """Return the same op on other arguments."""
        return Term(self.op, self.dtype, args, self.number)

    def with_each_size(self, change: Callable[[Size], int]) -> Term:
        """Return the term with `change` applied to each dynamic size in it."""
        sizes = (term for term in walk([self]) if term.op == "size")
        return substituted([self], {t: constant(change(t.number), t.dtype) for t in sizes})[0]

    @property
    def is_float(self) -> bool:
        """Whether its dtype is a floating-point type."""
        return self.dtype.is_float

    @property
    def known(self) -> Any:
        """Its value, if it is a constant."""
        return self.number if self.op == "constant" else None

    def like(self, other: Like) -> Term:
        """Return a number as a constant of this term's dtype. A term must already have it."""
        if not isinstance(other, Term):
            return constant(other, self.dtype)
        if other.dtype != self.dtype:
            raise TypeError(f"expected {self.dtype}, got {other.dtype}")
        return other

    def apply(self, op: str, *others: Like) -> Term:
        """Return the named op on this term and any others, with the same dtype."""
        return Term(op, self.dtype, (self, *map(self.like, others)))

    def to(self, dtype: DType) -> Term:
        """Return the term converted to `dtype`."""
        if self.op == "cast" and self.number == LOSSLESS and dtype != self.dtype:
            return self.args[0].to(dtype)
        return self if dtype == self.dtype else Term("cast", dtype, [self])

    def bits_as(self, dtype: DType) -> Term:
        """Return the term's bits reinterpreted as `dtype`."""
        return Term("bitcast", dtype, [self])

    def widened(self) -> Term:
        """Return the term as f32 if it is f16 or bf16, and otherwise unchanged."""
        return self.to(self.dtype.widened)

    def is_nan(self) -> Term:
        """Return a bool term that is true where this one is NaN."""
        return self.ne(self) if self.is_float else constant(False, BOOL)


def constant(number: Like, dtype: DType) -> Term:
    """Return the term for a number or a size in `dtype`. Integers wrap, as torch's do.

    A size is a constant for the length of a call. It is computed in 64 bits, unless 32 are asked
    for, or are enough over its whole range.
    """
    if isinstance(number, Size):
        is_narrow = dtype == I32 or _fits_32_bits(number)
        number = Term("size", I32, number=number) if is_narrow else _in_64_bits(number)
    if isinstance(number, Term):
        return number.to(dtype)
    if dtype == BOOL:
        return Term("constant", dtype, number=int(bool(number)))
    if dtype.is_narrow_float:
        return constant(number, F32).to(dtype)
    if dtype.is_float:
        return Term("constant", dtype, number=float(number))
    low, high = dtype.limits
    return Term("constant", dtype, number=(int(number) - low) % (high - low + 1) + low)


def _fits_32_bits(size: int) -> bool:
    """Return whether a size can be computed in 32 bits over its whole range.

    Its subexpressions get one more bit, which lets `(n + 1) // 2` pass. A GPU refuses the sizes at
    which that would wrap.
    """
    return fits(size, 32) and all(fits(part, 33) for part in compared_in(size))


def _in_64_bits(size: Size) -> Term:
    """Return a size as an i64 term, whose factors are computed in 32 bits where they fit.

    Some GPUs emulate 64-bit integers, and cannot divide them.
    """

    def factor(part: int) -> Term | None:
        return constant(part, I64) if _fits_32_bits(part) else None

    term: Term = size.computed(lambda symbol: factor(symbol.size), maximum, factor)
    return term


def operand(place: int, dtype: DType) -> Term:
    """Return the term for the current element of the operand with this index."""
    return Term("operand", dtype, number=place)


def position(axis: int, dtype: DType = I32) -> Term:
    """Return the term for the current element's coordinate along an axis."""
    return Term("position", dtype, number=axis)


def where(condition: Term, yes: Like, no: Like) -> Term:
    """Return `yes` where the condition holds and `no` elsewhere. One of them must be a term."""
    model = yes if isinstance(yes, Term) else no
    assert isinstance(model, Term)
    return Term("select", model.dtype, (condition.to(BOOL), model.like(yes), model.like(no)))


def maximum(a: Term, b: Like) -> Term:
    """Return the larger of two terms, or NaN if either is NaN."""
    return where((a > b) | a.is_nan(), a, b)


def minimum(a: Term, b: Like) -> Term:
    """Return the smaller of two terms, or NaN if either is NaN."""
    return where((a < b) | a.is_nan(), a, b)


def walk(terms: Iterable[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """Return the terms and their subterms in topological order: each once, after its arguments.

    It does not descend into a term for which `stop` is true.
    """
    seen: dict[Term, None] = {}
    waiting = [(term, False) for term in terms][::-1]
    while waiting:
        term, opened = waiting.pop()
        if opened or stop(term):
            seen[term] = None
        elif term not in seen:
            waiting += [(term, True), *((arg, False) for arg in reversed(term.args))]
    return list(seen)


def unrounded(term: Term) -> Term:
    """Return a term without its final rounding to f16 or bf16, which a store does by itself."""
    rounds = term.op == "cast" and term.args[0].dtype == term.dtype.widened
    return term.args[0] if rounds else term


def rewritten(terms: Sequence[Term], rule: Callable[[Term], Term]) -> tuple[Term, ...]:
    """Rebuild terms from their leaves up. `rule` gets each one with its arguments rewritten."""
    new: dict[Term, Term] = {}
    for term in walk(terms):
        new[term] = rule(term.with_args(map(new.__getitem__, term.args)))
    return tuple(new[term] for term in terms)


def substituted(terms: Sequence[Term], changes: Mapping[Term, Term]) -> tuple[Term, ...]:
    """Replace each subterm that is a key of `changes`. What replaces it is not searched again."""
    new = dict(changes)
    for term in walk(terms, changes.__contains__):
        if term not in new:
            new[term] = term.with_args(map(new.__getitem__, term.args))
    return tuple(new[term] for term in terms)


def to_text(terms: Sequence[Term]) -> str:
    """Serialize terms as a list of steps, followed by the numbers of the results.

    A step such as `add float32 null 0 1` names its arguments by the numbers of earlier steps.
    """
    place = {term: str(number) for number, term in enumerate(walk(terms))}
    steps = ([t.op, t.dtype, _spelled(t.number), *map(place.__getitem__, t.args)] for t in place)
    return "; ".join(map(" ".join, [*steps, [place[term] for term in terms]]))


def _spelled(number: object) -> str:
    return repr(number) if isinstance(number, Size) else json.dumps(number)


def from_text(text: str) -> tuple[Term, ...]:
    """Return the terms that `to_text` serialized."""
    *steps, results = map(str.split, text.split(";"))
    terms: list[Term] = []
    for op, dtype, number, *args in steps:
        read = read_size if op == "size" else json.loads
        terms.append(Term(op, DType(dtype), (terms[int(arg)] for arg in args), read(number)))
    return tuple(terms[int(number)] for number in results)


def index_type(size: int) -> DType:
    """Return the dtype for indices into so many elements: i32 if the example fits, else i64.

    A call whose tensors outgrow the example's type is refused.
    """
    return I32 if example(size) < 2**31 else I64


def clamped_index(index: Term, size: int, wraps: bool) -> Term:
    """Return an index clamped to [0, size). With `wraps`, a negative one counts from the end."""
    index = where(index < 0, index + size, index) if wraps else index
    return minimum(maximum(index, 0), size - 1)
