"""A map, and the walks by which its grid goes through memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from stridewise.passes.artifact import Dispatch
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.terms import Term, walk
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.signatures.spec import ELEMENT_BYTES, TensorSpec
from stridewise.sizes import common_factor, dimensions

Shape = tuple[int, ...]


class Walk(NamedTuple):
    """A number for each place in a grid: `start`, and a step along each axis."""

    start: int
    steps: Shape

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Walk:
        return cls(0, Permutation.identity(len(shape)).strides(shape)).within(shape)

    def within(self, shape: Sequence[int]) -> Walk:
        """No step is taken along an axis of size 1."""
        return Walk(self.start, tuple(step * (n != 1) for step, n in zip(self.steps, shape)))

    def broadcast(self, rank: int) -> Walk:
        return Walk(self.start, (0,) * (rank - len(self.steps)) + self.steps)

    def at(self, position: Sequence[Index]) -> Index:
        return self.start + sum(at * step for at, step in zip(position, self.steps))

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Walk | None:
        """None unless each new axis lies within a run of old ones that count on in step."""
        runs: list[tuple[int, int]] = []
        for size, step in zip(old, self.steps):
            if size != 1:
                joins = runs and runs[-1][1] == size * step
                runs.append((size * (runs.pop()[0] if joins else 1), step))
        steps, covered = [], 1
        for size in reversed(new):
            if size != 1 and len(runs) > 1 and covered == runs[-1][0]:
                covered = 1
                runs.pop()
            steps.append(covered * runs[-1][1] if size != 1 else 0)
            covered *= size
        return Walk(self.start, tuple(steps[::-1])) if len(runs) <= 1 else None


def work_in(term: Term) -> list[Term]:
    return [each for each in walk([term]) if each.args and each.op != "cast"]


@dataclass(frozen=True)
class Map:
    """In `term`, a leaf's number is that of a walk. The first walks are the operands'.

    An `operand` is the element at its walk, a `fetch` the one at its argument, and a `position` the
    walk's own number. The result is written along `target`; the rest of it is left as it is.
    """

    shape: Shape
    operands: tuple[TensorSpec, ...]
    walks: tuple[Walk, ...]
    term: Term
    result: TensorSpec
    target: Walk

    def merged(self) -> Map:
        """On the fewest axes, and at least one."""
        axes: list[tuple[int, Shape]] = []
        every = *self.walks, self.target
        for size, *steps in zip(self.shape, *(each.steps for each in every)):
            if size != 1:
                joins = axes and axes[-1][1] == tuple(size * step for step in steps)
                axes.append((size * (axes.pop()[0] if joins else 1), tuple(steps)))
        shape, columns = zip(*axes or [(1, (0,) * len(every))])
        *walks, target = (Walk(each.start, own) for each, own in zip(every, zip(*columns)))
        return replace(self, shape=shape, walks=tuple(walks), target=target)

    @cached_property
    def along_rows(self) -> dict[Term, tuple[int, int]]:
        """For each term that takes even steps along the last axis: that step, and a factor of what
        it is at the start of any row.
        """
        found: dict[Term, tuple[int, int]] = {}
        for term in walk([self.term]):
            args = [found[arg] for arg in term.args if arg in found]
            if len(args) == len(term.args) and (own := self._along_rows(term, args)):
                found[term] = own
        return found

    def _along_rows(self, term: Term, args: list[tuple[int, int]]) -> tuple[int, int] | None:
        if term.op in ("position", "operand"):
            start, (*outer, step) = self.walks[term.number]
            if term.op == "position":
                return step, common_factor(start, *outer)
            return None if step else (0, 1)
        match term.op if term.dtype in ("int32", "int64") else None, args:
            case "constant" | "size", []:
                return 0, common_factor(term.number)
            case "cast", [only]:
                return only
            case "add", [(step, factor), (other_step, other_factor)]:
                return step + other_step, math.gcd(factor, other_factor)
            case "mul", [(step, factor), (0, scale)] if term.args[1].op in ("constant", "size"):
                return step * term.args[1].number, factor * scale
        return None if any(step for step, _ in args) else (0, 1)

    @property
    def dispatch(self) -> Dispatch:
        terms, elements = walk([self.term]), math.prod(self.shape)
        steps = sum(each.is_float and each.op != "fetch" for each in work_in(self.term))
        moved = elements * ELEMENT_BYTES[self.result.dtype]
        for each in (term for term in terms if term.op in ("operand", "fetch")):
            taken = zip(self.shape, self.walks[each.number].steps)
            count = math.prod(n for n, step in taken if step or each.op == "fetch")
            moved += count * ELEMENT_BYTES[each.dtype]
        gathers = any(each.op == "fetch" for each in terms)
        computes = steps or (work_in(self.term) and not gathers)
        label = "elementwise" if computes else "gather" if gathers else "copy"
        return Dispatch(
            f"{label if self.walks else 'fill'}_{dimensions(self.shape)}",
            "compute" if computes else "copy",
            flops=steps * elements,
            bytes=moved,
            operands=(*self.operands, self.result),
        )
