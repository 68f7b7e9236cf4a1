"""Attention for one or a few queries, split along the keys, as in FlashDecoding.

With few queries there is nothing to tile, and the time is that of reading the keys and values. So a
workgroup takes one *split* of one head's keys, for all the *rows* that read them: each query of
each head in the group. It leaves each row's maximum m, its sum l = sum(exp(S - m)), and
O = exp(S - m) V. A reduction then combines the splits:

    w = exp(m - max(m)),  result = sum(w * O) / sum(w * l)

Keys that the mask hides with minus infinity are not read, so a cache costs only what it holds.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from iree.compiler import ir

from stridewise.core.dtypes import F32
from stridewise.core.sizes import at_most, is_static
from stridewise.core.spec import TensorSpec, dense
from stridewise.core.targets import Target
from stridewise.passes.ir.index import Index, ceil_div
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops, reshaped
from stridewise.passes.ir.terms import Term, operand, where
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.kernels.attention_sources import AttentionInPlace, OperandSource, Sourced
from stridewise.passes.kernels.maps.problem import Strided
from stridewise.passes.kernels.reduction.generator import ReductionGenerator
from stridewise.passes.kernels.reduction.problem import Reduction

T = TypeVar("T", bound=Target)
_MOST_QUERIES = 7


@dataclass(frozen=True)
class Decoding:
    """A problem for few queries, with the number of keys in a split."""

    problem: AttentionProblem
    sources: tuple[OperandSource, ...]
    keys: int

    @property
    def splits(self) -> int:
        """The number of splits. With just one, the kernel writes the result itself."""
        whole = self.problem.sizes["k"]
        return 1 if at_most(whole, self.keys) else ceil_div(whole, self.keys)

    @property
    def rows(self) -> int:
        """The number of queries that read each key."""
        return self.problem.group * self.problem.sizes["q"]

    @property
    def grid(self) -> tuple[int, ...]:
        """The batch's axes, the last of which counts the heads of the keys, and then the splits."""
        return *self.problem.operands[1].shape[:-2], self.splits

    @property
    def written(self) -> tuple[TensorSpec, ...]:
        """The result, or else O, m and l for each split, in the result's memory order."""
        result = self.problem.result
        if self.splits == 1:
            return (result,)
        per_row = replace(result, shape=(*result.shape[:-1], 1))
        parts = {"weighted values": result, "row maxima": per_row, "row sums": per_row}
        return tuple(dense(name, (self.splits, *s.memory_shape), F32) for name, s in parts.items())

    def row_offset(self, source: OperandSource, head: Sequence[Index], row: Index) -> Index:
        """Return where a row starts in the query, the mask or the result."""
        return source.walk.at(self._place(head, row))

    def partial_offsets(
        self, head: Sequence[Index], row: Index, split: Index
    ) -> tuple[Index, Index]:
        """Return where a row's O starts in its tensor, and where its m and l lie in theirs."""
        result, place = self.problem.result, self._place(head, row)
        per_row = replace(result, shape=(*result.shape[:-1], 1))
        wide, narrow = (
            Strided(0, s.strides).at(place) + split * s.elements for s in (result, per_row)
        )
        return wide, narrow

    def query_of(self, row: Index) -> Index:
        """Return a row's position among its head's queries."""
        return row % self.problem.sizes["q"]

    def _place(self, head: Sequence[Index], row: Index) -> list[Index]:
        own = head[-1] * self.problem.group + row // self.problem.sizes["q"]
        return [*head[:-1], own, self.query_of(row)]


def normalizer(total: Term, safe: bool) -> Term:
    """Return 1 / l. With `safe` it is 0 for a row whose keys are all hidden."""
    return where(total.eq(0), 0, 1 / total) if safe else 1 / total


def softmax_base(most: Term) -> Term:
    """Return what to subtract from scores whose maximum is `most`, such that -inf gives no NaN."""
    return where(most.eq(-math.inf), 0, most)


class DecodeAttention(AttentionInPlace[T]):
    """The base of each backend's generator, which supplies the loops of the first launch."""

    reductions: ClassVar[type[ReductionGenerator[Any]]]

    @abstractmethod
    def keys_in_a_split(self, problem: AttentionProblem) -> int:
        """Return how many keys a workgroup takes."""

    @abstractmethod
    def loops(self, work: Decoding) -> Loops:
        """Return the body, whose buffers are the operands and then `work.written`."""

    def serves(self, problem: Any) -> bool:
        is_known = super().serves(problem) and self.serves_any_size(problem)
        return is_known and problem.sizes["q"] <= _MOST_QUERIES and not problem.dropout

    def serves_any_size(self, problem: AttentionProblem) -> bool:
        return is_static(problem.sizes["q"], problem.group)

    def lower(
        self, library: KernelLibrary, given: Any, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        problem, sources = Sourced.of(given)
        work = Decoding(problem, sources, self.keys_in_a_split(problem))
        described = problem.describe(
            "attention_decode", (*problem.operands, *work.written), "dv", len(work.written)
        )
        bound = *(each.whole for each in sources[:-1]), *work.written
        kernel = Launch(work, replace(described, operands=bound), self.loops(work))
        written = library.launch(kernel, operands)
        if work.splits == 1:
            return written
        combined = self.reductions(self.target, self.options)
        (result,) = combined.lower(library, _combination(work), None, written)
        return [reshaped(result, problem.result)]


def _combination(work: Decoding) -> Reduction:
    values, most, total = (operand(n, F32) for n in range(3))
    weight = (most - softmax_base(most.apply("max"))).apply("rough_exp")
    scale = normalizer((weight * total).apply("sum"), work.problem.safe)
    result, shape = work.problem.result, work.written[0].shape
    term = ((weight * values).apply("sum") * scale).to(result.dtype)
    spans, combined = (work.splits, *[1] * len(result.shape)), (1, *result.memory_shape)
    results = (dense("result", combined, result.dtype),)
    return Reduction("attention_combine", shape, spans, work.written, results, (term,))
