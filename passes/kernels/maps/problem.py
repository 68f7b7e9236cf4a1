"""A map as generators see it, and the strides and offsets through which it accesses memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import I32, I64
from stridewise.core.layout import merged_axes
from stridewise.core.permutation import Permutation
from stridewise.core.sizes import common_factor, dimensions
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.terms import Term, walk

Shape = tuple[int, ...]
# The leaf that reads the element which an in-place map is about to replace.
PREVIOUS = "previous"
_PUT = "put"
# Any other op of a term is one instruction.
_INSTRUCTIONS = {"div": 4, "sqrt": 4, "rough_reciprocal": 4, "rough_exp": 12, "exp": 20}
_INSTRUCTIONS |= {"tanh": 20, "log": 25, "erf": 25}


def put(value: Term, shift: Term, unit: int = 0) -> Term:
    """Return a map's whole term, which writes `value` so many elements beyond its target.

    The shift is the same at every position, and is a multiple of `unit`. If it is negative, nothing
    is written.
    """
    return Term(_PUT, value.dtype, (value, shift), unit)


def parts_of_put(term: Term) -> tuple[Term, Term | None, int]:
    """Return the arguments of `put`. A term that is no put has no shift."""
    return (*term.args, term.number) if term.op == _PUT else (term, None, 0)  # type: ignore[return-value]


class Strided(NamedTuple):
    """An offset and a stride for each axis, which give each position of a grid a flat index."""

    offset: int
    strides: Shape

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Strided:
        """Return the strides of a contiguous row-major tensor, with 0 along axes of size 1."""
        return cls(0, Permutation.identity(len(shape)).strides(shape)).within(shape)

    def within(self, shape: Sequence[int]) -> Strided:
        """Return these strides with 0 along the axes where `shape` is 1."""
        return Strided(self.offset, tuple(step * (n != 1) for step, n in zip(self.strides, shape)))

    def broadcast(self, rank: int) -> Strided:
        """Return these strides with leading zeros added, up to `rank`."""
        return Strided(self.offset, (0,) * (rank - len(self.strides)) + self.strides)

    def at(self, position: Sequence[Index]) -> Index:
        """Return the flat index of a position."""
        return self.offset + sum(at * step for at, step in zip(position, self.strides))

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Strided | None:
        """Return the strides after a reshape from `old` to `new`, or None if it needs a copy.

        As in torch's `view`, each new axis has to lie within a run of old axes that can be merged.
        """
        runs, steps, covered = merged_axes(zip(old, self.strides)), [], 1
        for size in reversed(new):
            if size != 1 and len(runs) > 1 and covered == runs[-1][0]:
                covered = 1
                runs.pop()
            steps.append(covered * runs[-1][1] if size != 1 else 0)
            covered *= size
        return Strided(self.offset, tuple(steps[::-1])) if len(runs) <= 1 else None


def work_in(term: Term) -> list[Term]:
    """Return the subterms that take an instruction: all but the leaves and the casts."""
    return [each for each in walk([term]) if each.args and each.op != "cast"]


def instructions_in(term: Term) -> int:
    """Estimate the instructions that a term takes for one element."""
    return sum(_INSTRUCTIONS.get(each.op, 1) for each in work_in(term))


@dataclass(frozen=True)
class Map:
    """A term that is evaluated at each position of the grid `shape`.

    A leaf's number is an index into `walks`, which holds strides and offsets, the operands' first.
    An `operand` leaf loads the element at its strided index, a `fetch` loads the one at its
    argument, and a `position` is the strided index itself. The result is written through `target`,
    and the rest of that tensor is left as it is.
    """

    shape: Shape
    operands: tuple[TensorSpec, ...]
    accesses: tuple[Strided, ...]
    term: Term
    result: TensorSpec
    target: Strided

    def merged(self) -> Map:
        """Return the same map on the fewest axes, and at least one."""
        every = *self.accesses, self.target
        axes = merged_axes(zip(self.shape, *(each.strides for each in every)))
        shape, *strides = zip(*axes or [(1, *[0] * len(every))])
        *accesses, target = (Strided(each.offset, own) for each, own in zip(every, strides))
        return replace(self, shape=shape, accesses=tuple(accesses), target=target)

    @cached_property
    def along_rows(self) -> dict[Term, tuple[int, int]]:
        """The (step, factor) of each subterm that is affine along the last axis.

        The step is its change from one element to the next. The factor divides its value at the
        start of any row.
        """
        found: dict[Term, tuple[int, int]] = {}
        for term in walk([self.term]):
            args = [found[arg] for arg in term.args if arg in found]
            if len(args) == len(term.args) and (own := self._along_rows(term, args)):
                found[term] = own
        return found

    def _along_rows(self, term: Term, args: list[tuple[int, int]]) -> tuple[int, int] | None:
        if term.op in ("position", "operand"):
            start, (*outer, step) = self.accesses[term.number]
            if term.op == "position":
                return step, common_factor(start, *outer)
            return None if step else (0, 1)
        match term.op if term.dtype in (I32, I64) else None, args:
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
    def bytes_moved(self) -> list[int]:
        """The bytes that it reads of each operand and of the old result, and those it writes."""
        written = math.prod(self.shape) * self.result.dtype.itemsize
        read = [0] * (len(self.operands) + 1)
        for each in walk([self.term]):
            if each.op in ("operand", "fetch"):
                taken = zip(self.shape, self.accesses[each.number].strides)
                roams = any(t.op in ("operand", "position") for t in walk(each.args))
                count = math.prod(n for n, step in taken if step or roams)
                read[each.number] += count * each.dtype.itemsize
            elif each.op == PREVIOUS:
                read[-1] = written
        return [*read, written]

    @property
    def dispatch(self) -> Dispatch:
        """The name, tensors, flops and bytes of the launch."""
        terms, elements = walk([self.term]), math.prod(self.shape)
        steps = sum(each.is_float and each.op != "fetch" for each in work_in(self.term))
        gathers = any(each.op == "fetch" for each in terms)
        computes = steps or (work_in(self.term) and not gathers)
        label = "elementwise" if computes else "gather" if gathers else "copy"
        return Dispatch(
            f"{label if self.accesses else 'fill'}_{dimensions(self.shape)}",
            "compute" if computes else "copy",
            flops=steps * elements,
            bytes=sum(self.bytes_moved),
            operands=(*self.operands, self.result),
        )
