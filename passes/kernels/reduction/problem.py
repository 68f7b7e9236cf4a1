"""A fold: terms over a grid of elements, which may reduce or scan the group that each lies in."""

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
    substituted,
    walk,
)

COMBINE: dict[str, Callable[[Term, Term], Term]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
}
# The sum of the squared distances from the mean.
M2 = "spread"
REDUCTIONS = (*COMBINE, M2)
# Their arguments are the element and a start. With a `number`, each leaves out its own element.
SCANS = {"cumsum": "sum", "cumprod": "prod"}

Shape = tuple[int, ...]


def identity(op: str, dtype: DType) -> Term:
    low, high = dtype.limits
    return constant({"prod": 1, "max": low, "min": high}.get(op, 0), dtype)


def count(dtype: DType) -> Term:
    """Of the elements in the group."""
    return Term("count", dtype)


def expand_m2(terms: Sequence[Term]) -> tuple[Term, ...]:
    """In two passes: the squares less the squared mean would cancel."""
    changes = {}
    for term in (each for each in walk(terms) if each.op == M2):
        centred = term.args[0] - term.args[0].apply("sum") / count(term.dtype)
        changes[term] = (centred * centred).apply("sum")
    return substituted(terms, changes)


def levels(terms: Sequence[Term]) -> list[list[Term]]:
    """The reductions that can share a pass over the elements, in order."""
    depth: dict[Term, int] = {}
    for term in walk(terms):
        depth[term] = max((depth[arg] for arg in term.args), default=0) + (term.op in REDUCTIONS)
    passes = range(1, max(depth.values()) + 1)
    return [[t for t in depth if t.op in REDUCTIONS and depth[t] == number] for number in passes]


def renumbered(terms: Sequence[Term], axes: Mapping[int, int]) -> tuple[Term, ...]:
    """An axis that is left out had size 1."""
    found = (term for term in walk(terms) if term.op == "position")
    return substituted(
        terms,
        {t: position(axes[t.number], t.dtype) if t.number in axes else t.like(0) for t in found},
    )


class _GridAxis(NamedTuple):
    size: int
    span: int
    tensors: Shape
    # Its number, if a term reads positions along it.
    counted: int | None = None

    @property
    def kind(self) -> object:
        """Neighbours of one kind can be one axis."""
        if self.counted is not None or self.span not in (1, self.size):
            return object()
        return self.span == 1, [size == 1 for size in self.tensors]


@dataclass(frozen=True)
class Reduction:
    """A group is `spans` neighbours along each axis; only the last one may be cut short.

    Tensors are row-major. One that is smaller than `shape` along an axis repeats each element.
    """

    label: str
    shape: Shape
    spans: Shape
    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    terms: tuple[Term, ...]

    @property
    def parts(self) -> Shape:
        """The groups along each axis."""
        return tuple(map(ceil_div, self.shape, self.spans))

    @property
    def group_size(self) -> int:
        return math.prod(self.spans)

    @property
    def scans(self) -> list[Term]:
        return [term for term in walk(self.terms) if term.op in SCANS]

    def varies(self, spec: TensorSpec) -> bool:
        """Within a group."""
        return any(
            span != 1 and n == size for n, size, span in zip(spec.shape, self.shape, self.spans)
        )

    def varying(self, terms: Sequence[Term]) -> set[Term]:
        """Those among them and their arguments that differ within a group."""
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
        varying, elements = self.varying(self.terms), math.prod(self.shape)
        steps = [t for t in walk(self.terms) if t.args and t.is_float and t.op != "cast"]
        each = sum(
            3 if t.op == M2 else t in varying or t.op in REDUCTIONS or self.group_size == 1
            for t in steps
        )
        name = f"{self.label}_{dimensions(self.shape)}"
        tensors = *self.operands, *self.results
        return Dispatch.over(
            name, "compute", tensors, flops=each * elements, written=len(self.results)
        )

    def pruned(self) -> tuple[Reduction, list[int]]:
        """Without the operands that no term reads, and the places of those that are left."""
        read = sorted((t for t in walk(self.terms) if t.op == "operand"), key=lambda t: t.number)
        terms = substituted(self.terms, {t: operand(n, t.dtype) for n, t in enumerate(read)})
        places = [term.number for term in read]
        return replace(
            self, operands=tuple(self.operands[at] for at in places), terms=terms
        ), places

    def merged(self) -> Reduction:
        """On the fewest axes, each of them kept or reduced whole, unless it is cut unevenly."""
        axes: list[_GridAxis] = []
        for axis in self._pieces():
            if axes and axes[-1].kind == axis.kind:
                size, span, outer, _ = axes.pop()
                axis = _GridAxis(
                    size * axis.size,
                    span * axis.span,
                    tuple(map(operator.mul, outer, axis.tensors)),
                )
            axes.append(axis)
        specs = *self.operands, *self.results
        shape, spans, sizes, counted = zip(*axes or [_GridAxis(1, 1, (1,) * len(specs))])
        tensors = tuple(dense(spec.name, own, spec.dtype) for spec, own in zip(specs, zip(*sizes)))
        terms = renumbered(self.terms, {old: new for new, old in enumerate(counted)})
        return Reduction(
            self.label,
            shape,
            spans,
            tensors[: len(self.operands)],
            tensors[len(self.operands) :],
            terms,
        )

    def _pieces(self) -> Iterator[_GridAxis]:
        counted = {term.number for term in walk(self.terms) if term.op == "position"}
        for number, (size, span) in enumerate(zip(self.shape, self.spans)):
            sizes = tuple(spec.shape[number] for spec in (*self.operands, *self.results))
            if size != 1 and (size % span or number in counted):
                yield _GridAxis(size, span, sizes, number if number in counted else None)
                continue
            outer = max({size // span, *sizes} - {size}, default=1, key=typical)
            if outer != 1:
                yield _GridAxis(
                    outer,
                    outer if span == size else 1,
                    tuple(
                        min(n, outer, key=typical)
                        for n in (outer if n == size else n for n in sizes)
                    ),
                )
            if (inner := size // outer) != 1:
                yield _GridAxis(
                    inner,
                    1 if span == 1 else inner,
                    tuple(inner if n == size else 1 for n in sizes),
                )
