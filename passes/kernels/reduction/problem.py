"""A reduction as generators see it: terms over a grid of elements that is divided into groups.

Besides elementwise ops, a term may reduce or scan the *group* that its element lies in. A layer
norm's groups are its rows, and its output is (x - sum(x) / n) / sqrt(M2(x) / n + eps). A group's
size along an axis is its *span*, which is 1 where the axis is not reduced.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import DType
from stridewise.core.sizes import dimensions, typical
from stridewise.core.spec import TensorSpec, dense
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.terms import (
    Term,
    constant,
    maximum,
    minimum,
    operand,
    position,
    rewritten,
    substituted,
    walk,
)

COMBINE: dict[str, Callable[[Term, Term], Term]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
}
# M2 is the sum of the squared distances from the mean. The IR spells it "spread".
M2 = "spread"
REDUCTIONS = (*COMBINE, M2)
# A scan's arguments are the element and an initial value. With a `number`, it is exclusive.
SCANS = {"cumsum": "sum", "cumprod": "prod"}

Shape = tuple[int, ...]


def identity(op: str, dtype: DType) -> Term:
    """Return the identity element of a reduction, such as 0 for "sum"."""
    low, high = dtype.limits
    return constant({"prod": 1, "max": low, "min": high}.get(op, 0), dtype)


def count(dtype: DType) -> Term:
    """Return the term for the number of elements in the group."""
    return Term("count", dtype)


def expand_m2(terms: Sequence[Term]) -> tuple[Term, ...]:
    """Rewrite each M2 as sum((x - mean)^2).

    That takes two passes, but sum(x^2) - n * mean^2 would lose its digits to cancellation.
    """

    def expanded(term: Term) -> Term:
        if term.op != M2:
            return term
        centred = term.args[0] - term.args[0].apply("sum") / count(term.dtype)
        return (centred * centred).apply("sum")

    return rewritten(terms, expanded)


def levels(terms: Sequence[Term]) -> list[list[Term]]:
    """Group the reductions by the pass over the elements that computes them, in order.

    A reduction that reads another's result belongs to a later pass.
    """
    depth: dict[Term, int] = {}
    for term in walk(terms):
        depth[term] = max((depth[arg] for arg in term.args), default=0) + (term.op in REDUCTIONS)
    passes = range(1, max(depth.values()) + 1)
    return [[t for t in depth if t.op in REDUCTIONS and depth[t] == number] for number in passes]


def renumbered(terms: Sequence[Term], axes: Mapping[int, int]) -> tuple[Term, ...]:
    """Renumber the axes of `position` terms. An axis that `axes` omits had size 1, and gives 0."""
    found = (term for term in walk(terms) if term.op == "position")
    new = {t: position(axes[t.number], t.dtype) if t.number in axes else t.like(0) for t in found}
    return substituted(terms, new)


class _GridAxis(NamedTuple):
    size: int
    span: int
    tensors: Shape
    # The axis's number, if a term reads positions along it.
    counted: int | None = None

    @property
    def kind(self) -> object:
        """A key that is equal for neighbouring axes that can be merged."""
        if self.counted is not None or self.span not in (1, self.size):
            return object()
        return self.span == 1, [size == 1 for size in self.tensors]


@dataclass(frozen=True)
class Reduction:
    """Terms over the grid `shape`, with a result for each term.

    A group is `spans` neighbours along each axis, and only the last group may be cut short. Tensors
    are row-major. One that is smaller than `shape` along an axis repeats each element.
    """

    label: str
    shape: Shape
    spans: Shape
    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    terms: tuple[Term, ...]

    @property
    def parts(self) -> Shape:
        """The number of groups along each axis."""
        return tuple(map(ceil_div, self.shape, self.spans))

    @property
    def group_size(self) -> int:
        """The number of elements in a whole group."""
        return math.prod(self.spans)

    @property
    def scans(self) -> list[Term]:
        """The subterms that are scans."""
        return [term for term in walk(self.terms) if term.op in SCANS]

    def varies(self, spec: TensorSpec) -> bool:
        """Return whether a tensor has more than one element for each group."""
        axes = zip(spec.shape, self.shape, self.spans)
        return any(span != 1 and n == size for n, size, span in axes)

    def varying(self, terms: Sequence[Term]) -> set[Term]:
        """Return the subterms of `terms` whose values differ within a group."""
        found: set[Term] = set()
        for term in walk(terms):
            if term.op == "operand":
                differs = self.varies(self.operands[term.number])
            else:
                differs = term.op in ("position", *SCANS) or not found.isdisjoint(term.args)
            if differs and term.op not in REDUCTIONS:
                found.add(term)
        return found

    @property
    def dispatch(self) -> Dispatch:
        """The name, tensors and flops of the launch."""
        varying, elements = self.varying(self.terms), math.prod(self.shape)
        steps = [t for t in walk(self.terms) if t.args and t.is_float and t.op != "cast"]
        each = sum(
            3 if t.op == M2 else t in varying or t.op in REDUCTIONS or self.group_size == 1
            for t in steps
        )
        name = f"{self.label}_{dimensions(self.shape)}"
        tensors, written = (*self.operands, *self.results), len(self.results)
        return Dispatch.over(name, "compute", tensors, flops=each * elements, written=written)

    def pruned(self) -> tuple[Reduction, list[int]]:
        """Return the problem without unread operands, and the old positions of those that stay."""
        read = sorted((t for t in walk(self.terms) if t.op == "operand"), key=lambda t: t.number)
        terms = substituted(self.terms, {t: operand(n, t.dtype) for n, t in enumerate(read)})
        places = [term.number for term in read]
        operands = tuple(self.operands[at] for at in places)
        return replace(self, operands=operands, terms=terms), places

    def merged(self) -> Reduction:
        """Return the same problem on the fewest axes.

        Each of them is kept or reduced whole, unless the groups divide it unevenly.
        """
        axes: list[_GridAxis] = []
        for axis in self._pieces():
            if axes and axes[-1].kind == axis.kind:
                size, span, outer, _ = axes.pop()
                joined = tuple(map(operator.mul, outer, axis.tensors))
                axis = _GridAxis(size * axis.size, span * axis.span, joined)
            axes.append(axis)
        specs = *self.operands, *self.results
        shape, spans, sizes, counted = zip(*axes or [_GridAxis(1, 1, (1,) * len(specs))])
        tensors = tuple(dense(spec.name, own, spec.dtype) for spec, own in zip(specs, zip(*sizes)))
        terms = renumbered(self.terms, {old: new for new, old in enumerate(counted)})
        operands, results = tensors[: len(self.operands)], tensors[len(self.operands) :]
        return Reduction(self.label, shape, spans, operands, results, terms)

    def _pieces(self) -> Iterator[_GridAxis]:
        counted = {term.number for term in walk(self.terms) if term.op == "position"}
        for number, (size, span) in enumerate(zip(self.shape, self.spans)):
            sizes = tuple(spec.shape[number] for spec in (*self.operands, *self.results))
            if size != 1 and (size % span or number in counted):
                yield _GridAxis(size, span, sizes, number if number in counted else None)
                continue
            outer = max({size // span, *sizes} - {size}, default=1, key=typical)
            if outer != 1:
                own = tuple(outer if n == size else min(n, outer, key=typical) for n in sizes)
                yield _GridAxis(outer, outer if span == size else 1, own)
            if (inner := size // outer) != 1:
                own = tuple(inner if n == size else 1 for n in sizes)
                yield _GridAxis(inner, 1 if span == 1 else inner, own)
