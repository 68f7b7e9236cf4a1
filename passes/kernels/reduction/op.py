"""A fold in the IR, and how a pass writes one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from iree.compiler import ir

from stridewise.core.dtypes import F32
from stridewise.core.permutation import Permutation
from stridewise.core.sizes import is_static
from stridewise.core.spec import dense
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import from_attribute, to_attribute
from stridewise.passes.ir.terms import Term, from_text, substituted, to_text, walk
from stridewise.passes.kernels.elementwise.reading import CASTS
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.op import KernelOp
from stridewise.passes.kernels.reduction.problem import (
    Reduction,
    Shape,
    expand_m2,
    identity,
    levels,
    renumbered,
)
from stridewise.passes.kernels.verifying import expect, expect_operands

Result = tuple[Term, Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class ReductionOp(KernelOp):
    """`shape` is that of the grid. Every tensor has its rank, and its axes in the same order."""

    name, has_one_order = "stridewise.fold", True

    layouts: tuple[Permutation, ...] = ()
    label: str
    spans: Shape
    terms: tuple[Term, ...]
    results: tuple[Shape, ...]

    @classmethod
    def read(cls, op: ir.Operation) -> Self:
        facts = {key: from_attribute(op.attributes[key]) for key in ("label", "shape", "spans")}
        terms, results = from_text(op.attributes["terms"].value), map(torch_ir.shape_of, op.results)
        return cls(operands=tuple(op.operands), terms=terms, results=tuple(results), **facts)

    def emit_all(self) -> list[ir.Value]:
        fold, places = self.problem().pruned()
        facts = {"name": self.name, "label": self.label, "shape": self.shape, "spans": self.spans}
        attributes = {
            key: to_attribute(v) for key, v in (facts | {"terms": to_text(fold.terms)}).items()
        }
        operands = [self.operands[place] for place in places]
        return torch_ir.create("torch.operator", self.result_types(), operands, attributes)

    def result_types(self) -> list[torch_ir.TensorType]:
        return [
            torch_ir.tensor_type(s, t.dtype) for s, t in zip(self.results, self.terms, strict=True)
        ]

    def verify(self) -> None:
        expect(len(self.spans) == len(self.shape), "it needs a span for each axis")
        expect_operands(self.terms, list(map(torch_ir.dtype_of, self.operands)))
        for shape in (*map(torch_ir.shape_of, self.operands), *self.results):
            sizes = zip(shape, self.shape, strict=True)
            fits = all(not is_static(n, whole) or whole % n == 0 for n, whole in sizes)
            expect(fits, f"a tensor of shape {shape} does not tile its grid, {self.shape}")

    def reordered(self, layout: Permutation, operands: Sequence[ir.Value]) -> Self:
        return replace(
            self,
            operands=tuple(operands),
            shape=layout(self.shape),
            spans=layout(self.spans),
            terms=renumbered(self.terms, dict(enumerate(layout.inverse()))),
            results=tuple(map(layout, self.results)),
        )

    def problem(self) -> Reduction:
        operands = (
            dense(f"input{n}", self._in_grid(torch_ir.shape_of(v)), torch_ir.dtype_of(v))
            for n, v in enumerate(self.operands)
        )
        results = (
            dense(f"result{n}", self._in_grid(s), t.dtype)
            for n, (s, t) in enumerate(zip(self.results, self.terms))
        )
        return Reduction(
            self.label, self.shape, self.spans, tuple(operands), tuple(results), self.terms
        )

    def _in_grid(self, shape: Shape) -> Shape:
        """Sizes that torch has found to be equal may be written differently."""
        axes = zip(shape, self.shape, self.spans)
        return tuple(
            n if is_static(n, size) or n in (1, size // span) else size for n, size, span in axes
        )

    def over_nothing(self) -> list[ir.Value]:
        """For a grid with no elements."""
        tensors, terms = Operands(), expand_m2(self.terms)
        tensors.values = list(self.operands)
        known = {t: t.like(math.prod(self.spans)) for t in walk(terms) if t.op == "count"}
        known |= {t: identity(t.op, t.dtype) for t in itertools.chain(*levels(terms))}
        return list(map(tensors.tabulate, substituted(terms, known), self.results))


class Reducing(Operands):
    """Collects the operands of a fold while its terms are written."""

    def __init__(self, label: str, shape: Sequence[int], axes: Iterable[int] = ()) -> None:
        """The groups span `axes`, unless `spans` is then changed."""
        super().__init__()
        self.label, self.shape = label, tuple(shape) or (1,)
        reduced = {axis % len(self.shape) for axis in axes}
        self.spans = [size if axis in reduced else 1 for axis, size in enumerate(self.shape)]

    @property
    def kept(self) -> Shape:
        """The shape of a tensor with an element for each group."""
        return tuple(size // span if span else 1 for size, span in zip(self.shape, self.spans))

    @property
    def count(self) -> int:
        return math.prod(self.spans)

    def input(self, value: ir.Value, shape: Sequence[int] | None = None) -> Term:
        """Seen in this shape, and widened."""
        cast = torch_ir.producer(value, *CASTS)
        if cast and torch_ir.dtype_of(value) == F32 and torch_ir.holds_floats(cast.operands[0]):
            value = cast.operands[0]
        value = (
            torch_ir.with_rank(value, len(self.shape))
            if shape is None
            else torch_ir.view(value, shape)
        )
        return self.read(value).widened()

    def emit(self, *results: Result) -> list[ir.Value]:
        terms, shapes = (term for term, _ in results), (tuple(shape) for _, shape in results)
        op = ReductionOp(
            operands=tuple(self.values),
            shape=self.shape,
            label=self.label,
            spans=tuple(self.spans),
            terms=tuple(terms),
            results=tuple(shapes),
        )
        return op.over_nothing() if 0 in self.shape else op.emit_all()

    def replace(self, olds: Iterable[ir.Value], *results: Result) -> None:
        """Each of `olds` that is read becomes a result, in its own shape and type."""
        wanted = [
            (old, new)
            for old, new in zip(olds, results)
            if any(old.uses) and torch_ir.is_tensor(old)
        ]
        if wanted:
            made = self.emit(
                *((term.to(torch_ir.dtype_of(old)), shape) for old, (term, shape) in wanted)
            )
            for (old, _), new in zip(wanted, made):
                old.replace_all_uses_with(torch_ir.view(new, torch_ir.shape_of(old)))


def wide(term: Term) -> Term:
    """Integers are reduced in at least 32 bits."""
    return term.to(term.dtype.accumulator)
