"""The reduction op, `stridewise.fold`, and the helper with which passes build one."""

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
    """A reduction in the IR, with a result for each of its terms.

    `shape` is that of the grid. Every tensor has the grid's rank, and its axes in the same order.
    """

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
        """Emit the op without the operands that no term reads, and return its results."""
        problem, places = self.problem().pruned()
        facts = {"name": self.name, "label": self.label, "shape": self.shape, "spans": self.spans}
        facts["terms"] = to_text(problem.terms)
        attributes = {key: to_attribute(value) for key, value in facts.items()}
        operands = [self.operands[place] for place in places]
        return torch_ir.create("torch.operator", self.result_types(), operands, attributes)

    def result_types(self) -> list[torch_ir.TensorType]:
        pairs = zip(self.results, self.terms, strict=True)
        return [torch_ir.tensor_type(shape, term.dtype) for shape, term in pairs]

    def verify(self) -> None:
        expect(len(self.spans) == len(self.shape), "it needs a span for each axis")
        expect_operands(self.terms, list(map(torch_ir.dtype_of, self.operands)))
        for shape in (*map(torch_ir.shape_of, self.operands), *self.results):
            sizes = zip(shape, self.shape, strict=True)
            fits = all(not is_static(n, whole) or whole % n == 0 for n, whole in sizes)
            expect(fits, f"a tensor of shape {shape} does not tile its grid, {self.shape}")

    def reordered(self, layout: Permutation, operands: Sequence[ir.Value]) -> Self:
        """Return the op with its axes permuted by `layout`, on operands that are in that order."""
        return replace(
            self,
            operands=tuple(operands),
            shape=layout(self.shape),
            spans=layout(self.spans),
            terms=renumbered(self.terms, dict(enumerate(layout.inverse()))),
            results=tuple(map(layout, self.results)),
        )

    def problem(self) -> Reduction:
        operands = tuple(
            dense(f"input{n}", self._in_grid(torch_ir.shape_of(v)), torch_ir.dtype_of(v))
            for n, v in enumerate(self.operands)
        )
        results = tuple(
            dense(f"result{n}", self._in_grid(s), t.dtype)
            for n, (s, t) in enumerate(zip(self.results, self.terms))
        )
        return Reduction(self.label, self.shape, self.spans, operands, results, self.terms)

    def _in_grid(self, shape: Shape) -> Shape:
        """Rewrite a tensor's dynamic sizes as the grid's own.

        Sizes that torch has found to be equal may be written differently.
        """
        axes = zip(shape, self.shape, self.spans)
        return tuple(
            n if is_static(n, size) or n in (1, size // span) else size for n, size, span in axes
        )

    def over_nothing(self) -> list[ir.Value]:
        """Emit the results for an empty grid as maps, with each reduction as its identity."""
        tensors, terms = Operands(), expand_m2(self.terms)
        tensors.values = list(self.operands)
        known = {t: t.like(math.prod(self.spans)) for t in walk(terms) if t.op == "count"}
        known |= {t: identity(t.op, t.dtype) for t in itertools.chain(*levels(terms))}
        return list(map(tensors.tabulate, substituted(terms, known), self.results))


class Reducing(Operands):
    """A builder for a reduction op, which collects its operands while a pass writes its terms."""

    def __init__(self, label: str, shape: Sequence[int], axes: Iterable[int] = ()) -> None:
        """Start a reduction over `axes` of the grid `shape`. Assign `spans` for other groups."""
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
        """The number of elements in a group."""
        return math.prod(self.spans)

    def input(self, value: ir.Value, shape: Sequence[int] | None = None) -> Term:
        """Return the term for an element of `value`, with f16 and bf16 widened to f32.

        The tensor is viewed in `shape`, or else broadcast to the grid.
        """
        value = before_widening(value)
        if shape is None:
            return self.read(torch_ir.with_rank(value, len(self.shape))).widened()
        return self.read(torch_ir.view(value, shape)).widened()

    def emit(self, *results: Result) -> list[ir.Value]:
        """Emit the reduction, and return a tensor for each (term, shape)."""
        op = ReductionOp(
            operands=tuple(self.values),
            shape=self.shape,
            label=self.label,
            spans=tuple(self.spans),
            terms=tuple(term for term, _ in results),
            results=tuple(tuple(shape) for _, shape in results),
        )
        return op.over_nothing() if 0 in self.shape else op.emit_all()

    def replace(self, olds: Iterable[ir.Value], *results: Result) -> None:
        """Emit the results, and replace each of `olds` that has a use with its own.

        A result is cast and viewed to the type of the value that it replaces.
        """
        wanted = [
            (old, (term.to(torch_ir.dtype_of(old)), shape))
            for old, (term, shape) in zip(olds, results)
            if any(old.uses) and torch_ir.is_tensor(old)
        ]
        if wanted:
            made = self.emit(*(result for _, result in wanted))
            for (old, _), new in zip(wanted, made):
                old.replace_all_uses_with(torch_ir.view(new, torch_ir.shape_of(old)))


def before_widening(value: ir.Value) -> ir.Value:
    """Return the f16 or bf16 tensor of which this one is an f32 copy, or else this one."""
    cast = torch_ir.producer(torch_ir.without_views(value), *CASTS)
    if cast and torch_ir.dtype_of(value) == F32 and torch_ir.holds_floats(cast.operands[0]):
        return torch_ir.view(cast.operands[0], torch_ir.shape_of(value))
    return value


def wide(term: Term) -> Term:
    """Cast a term to its accumulator dtype, so that integers are reduced in at least 32 bits."""
    return term.to(term.dtype.accumulator)
