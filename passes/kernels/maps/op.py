"""The map op, and the helpers with which passes build and fuse maps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from iree.compiler import ir

from stridewise.core.permutation import Permutation
from stridewise.core.sizes import is_static
from stridewise.core.spec import dense
from stridewise.passes.ir import terms, torch_ir
from stridewise.passes.ir.modules import from_attribute, to_attribute
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.maps.problem import Map, Shape, Strided
from stridewise.passes.kernels.op import KernelOp
from stridewise.passes.kernels.verifying import expect, expect_operands

LEAVES = ("operand", "fetch", "position")


class Read(NamedTuple):
    """A strided access to a tensor. With no tensor, the computed offset itself is the value."""

    tensor: ir.Value | None
    strided: Strided


@dataclass(frozen=True)
class Formula:
    """A lazy tensor: a term for each element, which is not in memory until it is emitted.

    Each leaf of `term` holds the index of one of the `reads`.
    """

    shape: Shape
    term: Term
    reads: tuple[Read, ...] = ()

    @classmethod
    def of(cls, value: ir.Value) -> Formula:
        """Return the formula that reads a stored tensor as it is."""
        shape, dtype = torch_ir.type_of(value)
        return cls(shape, terms.operand(0, dtype), (Read(value, Strided.dense(shape)),))

    @property
    def tensors(self) -> list[ir.Value]:
        """The tensor of each read that has one."""
        return [read.tensor for read in self.reads if read.tensor is not None]

    @property
    def stored(self) -> ir.Value | None:
        """The tensor that already holds exactly these elements in this order, or None."""
        if self.term.op != "operand":
            return None
        tensor, steps = self.reads[self.term.number]
        whole = math.prod(torch_ir.shape_of(tensor)) == math.prod(self.shape)
        return tensor if whole and steps == Strided.dense(self.shape) else None

    def viewed(self, shape: Sequence[int], view: Callable[[Strided], Strided]) -> Formula:
        """Return a view with this shape, where `view` gives each read's new strides and offset."""
        reads = tuple(Read(tensor, view(steps).within(shape)) for tensor, steps in self.reads)
        return Formula(tuple(shape), self.term, reads)

    def expanded(self, shape: Sequence[int]) -> Formula:
        """Return this formula broadcast to `shape`."""
        return self.viewed(shape, lambda steps: steps.broadcast(len(shape)))

    def reshaped(self, shape: Sequence[int]) -> Formula | None:
        """Return this formula in another shape, or None if strides cannot express the reshape."""
        new = {steps: steps.reshaped(self.shape, shape) for _, steps in self.reads}
        return self.viewed(shape, lambda old: new[old] or old) if all(new.values()) else None

    def with_parts(self, parts: Mapping[int, Formula]) -> Formula:
        """Return this formula with some operands, by number, replaced by their own formulas.

        The reads are renumbered, without repeats or unused ones, so that those of tensors come
        first.
        """
        placed = [(self, t) for t in terms.walk([self.term]) if not _is_part(t, parts)]
        placed += [(part, t) for part in parts.values() for t in terms.walk([part.term])]
        found = dict.fromkeys(owner.reads[t.number] for owner, t in placed if t.op in LEAVES)
        reads = {read: n for n, read in enumerate(sorted(found, key=lambda r: r.tensor is None))}

        def renumbered(owner: Formula, inner: Mapping[int, Formula]) -> Term:
            def rule(t: Term) -> Term:
                if _is_part(t, inner):
                    return renumbered(inner[t.number], {})
                return _numbered(t, reads[owner.reads[t.number]]) if t.op in LEAVES else t

            return terms.rewritten([owner.term], rule)[0]

        return Formula(self.shape, renumbered(self, parts), tuple(reads))

    def emit(self, into: Read | None = None) -> ir.Value:
        """Emit the map, and return a new tensor, or that of `into`, which it updates in place."""
        if 0 in self.shape:
            kind = torch_ir.tensor_type(self.shape, self.term.dtype)
            return into.tensor if into else torch_ir.unwritten(kind)
        own = self.with_parts({})
        return MapOp(
            operands=(*own.tensors, *into[:1]) if into else tuple(own.tensors),
            shape=self.shape,
            term=own.term,
            accesses=tuple(read.strided for read in own.reads),
            target=into.strided if into else None,
        ).emit()


def _numbered(leaf: Term, number: int) -> Term:
    return Term(leaf.op, leaf.dtype, leaf.args, number)


def _is_part(term: Term, parts: Mapping[int, Formula]) -> bool:
    return term.op == "operand" and term.number in parts


@dataclass(frozen=True, kw_only=True)
class MapOp(KernelOp):
    """A map in the IR. `shape` is its grid, and `walks` the strides and offset of each read.

    With a `target`, it writes through those strides into its last operand, in place.
    """

    name, has_one_order = "stridewise.map", True

    layouts: tuple[Permutation, ...] = ()
    term: Term
    accesses: tuple[Strided, ...]
    target: Strided | None = None

    @classmethod
    def read(cls, op: ir.Operation) -> Self:
        facts = {key: from_attribute(op.attributes[key]) for key in ("shape", "term", "walks")}
        accesses = [Strided(start, tuple(steps)) for start, *steps in facts["walks"]]
        target = accesses.pop() if "in_place" in op.attributes else None
        return cls(
            operands=tuple(op.operands),
            shape=facts["shape"],
            term=terms.from_text(facts["term"])[0],
            accesses=tuple(accesses),
            target=target,
        )

    def emit(self) -> ir.Value:
        accesses = [
            (start, *steps) for start, steps in (*self.accesses, *filter(None, [self.target]))
        ]
        term = terms.to_text([self.term])
        facts = {"name": self.name, "shape": self.shape, "term": term, "walks": accesses}
        attributes = {key: to_attribute(value) for key, value in facts.items()}
        attributes |= {"in_place": ir.UnitAttr.get()} if self.target else {}
        return torch_ir.emit("operator", *self.result_types(), *self.operands, **attributes)

    def result_types(self) -> list[torch_ir.TensorType]:
        if self.target:
            return [torch_ir.type_of(self.operands[-1])]
        return [torch_ir.tensor_type(self.shape, self.term.dtype)]

    def verify(self) -> None:
        formula = self.formula
        expect_operands([self.term], list(map(torch_ir.dtype_of, formula.tensors)))
        written = [Read(self.operands[-1], self.target)] if self.target else []
        for tensor, (start, steps) in (*formula.reads, *written):
            reaches = [(size - 1) * step for size, step in zip(self.shape, steps, strict=True)]
            if tensor and is_static(start, *reaches, count := math.prod(torch_ir.shape_of(tensor))):
                low, high = (start + sum(end(n, 0) for n in reaches) for end in (min, max))
                expect(low >= 0 and high < count, "its strides lead outside a tensor")

    @property
    def formula(self) -> Formula:
        """The values that this op computes, as a lazy tensor."""
        tensors = *self.operands[: -1 if self.target else None], *[None] * len(self.accesses)
        return Formula(self.shape, self.term, tuple(map(Read, tensors, self.accesses)))

    def problem(self) -> Map:
        kinds = map(torch_ir.type_of, self.formula.tensors)
        operands = tuple(dense(f"input{n}", *kind) for n, kind in enumerate(kinds))
        result = dense("result", *self.result_types()[0])
        target = self.target or Strided.dense(self.shape)
        return Map(self.shape, operands, self.accesses, self.term, result, target).merged()


class Operands:
    """Numbers the tensors that terms read while a pass builds them, and emits the map.

    In those terms a `position` is the coordinate along an axis of the grid.
    """

    def __init__(self) -> None:
        self.values: list[ir.Value] = []

    def read(self, value: ir.Value) -> Term:
        """Return the term for a tensor's element at the same position, with broadcasting."""
        # Two views of one tensor in one shape are the same operand.
        key = torch_ir.without_views(value), torch_ir.shape_of(value)
        keys = [(torch_ir.without_views(each), torch_ir.shape_of(each)) for each in self.values]
        if key not in keys:
            self.values.append(value)
        return terms.operand([*keys, key].index(key), torch_ir.dtype_of(value))

    def fetch(self, value: ir.Value, coordinates: Sequence[Term]) -> Term:
        """Return the term for a tensor's element at these coordinates, which must be in bounds."""
        element, shape = self.read(value), torch_ir.shape_of(value)
        place = terms.constant(0, terms.index_type(math.prod(shape)))
        for coordinate, step in zip(coordinates, Strided.dense(shape).strides):
            place = place + coordinate.to(place.dtype) * step if step else place
        return Term("fetch", element.dtype, [place], element.number)

    def tabulate(self, term: Term, shape: Sequence[int]) -> ir.Value:
        """Emit the map that evaluates `term` at each position of `shape`."""
        rank, reads = len(shape), list[Read]()

        def rule(t: Term) -> Term:
            if t.op == "position":
                reads.append(Read(None, Strided(0, tuple(int(a == t.number) for a in range(rank)))))
            elif t.op in LEAVES:
                own = torch_ir.shape_of(self.values[t.number]) if t.op == "operand" else ()
                reads.append(Read(self.values[t.number], Strided.dense(own).broadcast(rank)))
            return _numbered(t, len(reads) - 1) if t.op in LEAVES else t

        (term,) = terms.rewritten([term], rule)
        within = tuple(Read(tensor, steps.within(shape)) for tensor, steps in reads)
        return Formula(tuple(shape), term, within).emit()
