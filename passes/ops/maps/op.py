"""A map in the IR, and how a pass writes one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import from_attribute, to_attribute
from stridewise.passes.ir.terms import Term, constant, from_text, index_type, operand, to_text, walk
from stridewise.passes.ops.base import KernelOp
from stridewise.passes.ops.maps.problem import Map, Shape, Walk
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.signatures.spec import dense

LEAVES = ("operand", "fetch", "position")


class Read(NamedTuple):
    """With no tensor, it is the walk's own number that is read."""

    tensor: ir.Value | None
    walk: Walk


@dataclass(frozen=True)
class Formula:
    """A tensor that is not in memory. The leaves of `term` number its `reads`."""

    shape: Shape
    term: Term
    reads: tuple[Read, ...] = ()

    @classmethod
    def of(cls, value: ir.Value) -> Formula:
        shape, dtype = torch_ir.type_of(value)
        return cls(shape, operand(0, dtype), (Read(value, Walk.dense(shape)),))

    @property
    def tensors(self) -> list[ir.Value]:
        return [read.tensor for read in self.reads if read.tensor is not None]

    @property
    def stored(self) -> ir.Value | None:
        """The tensor that holds just these elements, in this order."""
        if self.term.op != "operand":
            return None
        tensor, steps = self.reads[self.term.number]
        whole = math.prod(torch_ir.shape_of(tensor)) == math.prod(self.shape)
        return tensor if whole and steps == Walk.dense(self.shape) else None

    def moved(self, shape: Sequence[int], move: Callable[[Walk], Walk]) -> Formula:
        reads = tuple(Read(tensor, move(steps).within(shape)) for tensor, steps in self.reads)
        return Formula(tuple(shape), self.term, reads)

    def expanded(self, shape: Sequence[int]) -> Formula:
        return self.moved(shape, lambda steps: steps.broadcast(len(shape)))

    def reshaped(self, shape: Sequence[int]) -> Formula | None:
        walks = {steps: steps.reshaped(self.shape, shape) for _, steps in self.reads}
        return self.moved(shape, lambda old: walks[old] or old) if all(walks.values()) else None

    def with_parts(self, parts: Mapping[int, Formula]) -> Formula:
        """Some of its operands, by number, are computed in place. Tensors are numbered first."""
        placed = [(self, t) for t in walk([self.term]) if not _is_part(t, parts)]
        placed += [(part, t) for part in parts.values() for t in walk([part.term])]
        found = dict.fromkeys(owner.reads[t.number] for owner, t in placed if t.op in LEAVES)
        reads = {read: n for n, read in enumerate(sorted(found, key=lambda r: r.tensor is None))}

        def renumbered(owner: Formula, inner: Mapping[int, Formula]) -> Term:
            new: dict[Term, Term] = {}
            for t in walk([owner.term]):
                if _is_part(t, inner):
                    new[t] = renumbered(inner[t.number], {})
                else:
                    number = reads[owner.reads[t.number]] if t.op in LEAVES else t.number
                    new[t] = Term(t.op, t.dtype, map(new.__getitem__, t.args), number)
            return new[owner.term]

        return Formula(self.shape, renumbered(self, parts), tuple(reads))

    def emit(self, into: Read | None = None) -> ir.Value:
        """A new tensor, or the one of `into`, which is changed in place."""
        if 0 in self.shape:
            kind = torch_ir.tensor_type(self.shape, self.term.dtype)
            return into.tensor if into else torch_ir.unwritten(kind)
        own = self.with_parts({})
        return MapOp(
            operands=(*own.tensors, *into[:1]) if into else tuple(own.tensors),
            shape=self.shape,
            term=own.term,
            walks=tuple(read.walk for read in own.reads),
            target=into.walk if into else None,
        ).emit()


def _is_part(term: Term, parts: Mapping[int, Formula]) -> bool:
    return term.op == "operand" and term.number in parts


@dataclass(frozen=True, kw_only=True)
class MapOp(KernelOp):
    """`shape` is that of the grid. With a `target`, the last operand is changed in place."""

    name, has_one_order = "stridewise.map", True

    layouts: tuple[Permutation, ...] = ()
    term: Term
    walks: tuple[Walk, ...]
    target: Walk | None = None

    @classmethod
    def read(cls, op: ir.Operation) -> Self:
        facts = {key: from_attribute(op.attributes[key]) for key in ("shape", "term", "walks")}
        walks = [Walk(start, tuple(steps)) for start, *steps in facts["walks"]]
        target = walks.pop() if "in_place" in op.attributes else None
        return cls(
            operands=tuple(op.operands),
            shape=facts["shape"],
            term=from_text(facts["term"])[0],
            walks=tuple(walks),
            target=target,
        )

    def emit(self) -> ir.Value:
        walks = [(start, *steps) for start, steps in (*self.walks, *filter(None, [self.target]))]
        facts = {
            "name": self.name,
            "shape": self.shape,
            "term": to_text([self.term]),
            "walks": walks,
        }
        attributes = {key: to_attribute(value) for key, value in facts.items()}
        attributes |= {"in_place": ir.UnitAttr.get()} if self.target else {}
        return torch_ir.emit("operator", self._result, *self.operands, **attributes)

    @property
    def _result(self) -> torch_ir.TensorType:
        if self.target:
            return torch_ir.type_of(self.operands[-1])
        return torch_ir.tensor_type(self.shape, self.term.dtype)

    @property
    def formula(self) -> Formula:
        tensors = *self.operands[: -1 if self.target else None], *[None] * len(self.walks)
        return Formula(self.shape, self.term, tuple(map(Read, tensors, self.walks)))

    def problem(self) -> Map:
        kinds = map(torch_ir.type_of, self.formula.tensors)
        operands = tuple(dense(f"input{n}", *kind) for n, kind in enumerate(kinds))
        result, target = dense("result", *self._result), self.target or Walk.dense(self.shape)
        return Map(self.shape, operands, self.walks, self.term, result, target).merged()


class Operands:
    """Numbers the tensors that some terms read. In those terms a `position` is along an axis."""

    def __init__(self) -> None:
        self.values: list[ir.Value] = []

    def read(self, value: ir.Value) -> Term:
        """The element at the same position, with broadcasting."""
        if value not in self.values:
            self.values.append(value)
        return operand(self.values.index(value), torch_ir.dtype_of(value))

    def fetch(self, value: ir.Value, coordinates: Sequence[Term]) -> Term:
        """The element at these coordinates, which have to exist."""
        element, shape = self.read(value), torch_ir.shape_of(value)
        place = constant(0, index_type(math.prod(shape)))
        for coordinate, step in zip(coordinates, Walk.dense(shape).steps):
            place = place + coordinate.to(place.dtype) * step if step else place
        return Term("fetch", element.dtype, [place], element.number)

    def tabulate(self, term: Term, shape: Sequence[int]) -> ir.Value:
        rank, reads, new = len(shape), list[Read](), dict[Term, Term]()
        for t in walk([term]):
            if t.op == "position":
                reads.append(Read(None, Walk(0, tuple(int(a == t.number) for a in range(rank)))))
            elif t.op in LEAVES:
                own = torch_ir.shape_of(self.values[t.number]) if t.op == "operand" else ()
                reads.append(Read(self.values[t.number], Walk.dense(own).broadcast(rank)))
            number = len(reads) - 1 if t.op in LEAVES else t.number
            new[t] = Term(t.op, t.dtype, map(new.__getitem__, t.args), number)
        within = tuple(Read(tensor, steps.within(shape)) for tensor, steps in reads)
        return Formula(tuple(shape), new[term], within).emit()
