"""Reductions in a GEMM's epilogue: each block reduces its own rows of the result, by column.

That is the first stage of a reduction in chunks, such as a batch norm's statistics, the sums of its
gradient or a bias's gradient. It saves reading the result again, and nothing is atomic.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import F32, KERNEL_FLOATS
from stridewise.core.sizes import symbols_in
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.ir.terms import Term, operand, substituted, walk
from stridewise.passes.kernels.gemm.problem import ConvProblem, GemmProblem
from stridewise.passes.kernels.reduction.generator import partials_of
from stridewise.passes.kernels.reduction.problem import M2, Reduction, levels


@dataclass(frozen=True)
class ColumnSums:
    """A GEMM with further extras, and the sums, M2s and counts to take over each block's rows.

    In `terms`, operand 0 is the result as it is stored, and the others are the GEMM's extras.
    """

    gemm: GemmProblem
    terms: tuple[Term, ...]


class SumsColumns(ABC):
    """A GEMM generator whose epilogue can reduce."""

    @abstractmethod
    def row_blocks(self, sums: ColumnSums, schedule: Any) -> int | None:
        """Return the number of partial results for each column, or None if it cannot take this."""

    @abstractmethod
    def lower_with_sums(
        self, library: KernelLibrary, sums: ColumnSums, schedule: Any, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Emit the GEMM, and return its result, then a (blocks, columns) tensor for each term."""


def with_first_stage(
    sums: ColumnSums, fold: Reduction, known: dict[int, int]
) -> tuple[ColumnSums, list[Term], list[int]] | None:
    """Add the first stage of a merged reduction to a GEMM, or return None if it is no such one.

    `known` gives the epilogue's number for those of the fold's operands that it has already. The
    stage's terms are returned too, and the positions of the operands that become further extras.
    """
    gemm = sums.gemm
    *rows, columns = (result := gemm.result).memory_shape
    if symbols_in((gemm, fold)) or fold.scans or not levels(fold.terms):
        return None
    if fold.shape[1:] != (columns,) or fold.spans != (fold.shape[0], 1):
        return None
    terms = partials_of(fold)[0]
    if any(term.op not in ("sum", M2, "count") or term.dtype != F32 for term in terms):
        return None
    read = [term for term in walk(terms) if term.op in ("operand", "position")]
    if any(t.op == "position" or t.dtype not in KERNEL_FLOATS for t in read):
        return None
    if 0 not in (known.get(term.number) for term in read):
        return None
    added = [term.number for term in read if term.number not in known]
    numbers = known | {at: n for n, at in enumerate(added, len(gemm.extras) + 1)}

    def as_extra(at: int) -> TensorSpec:
        many, width = fold.operands[at].shape
        shape = result.permutation.inverse()((*(n if many != 1 else 1 for n in rows), width))
        return replace(
            result, name=f"extra{numbers[at] - 1}", shape=shape, dtype=fold.operands[at].dtype
        )

    more = tuple(map(as_extra, added))
    if isinstance(gemm, ConvProblem):
        gemm = replace(gemm, extras=gemm.extras + more)
    else:
        gemm = replace(gemm, operands=gemm.operands + more)
    renumbered = {term: operand(numbers[term.number], term.dtype) for term in read}
    own = list(substituted(terms, renumbered))
    return ColumnSums(gemm, tuple(dict.fromkeys((*sums.terms, *own)))), own, added
