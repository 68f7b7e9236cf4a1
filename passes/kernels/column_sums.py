"""Lets a kernel that writes blocks of rows also reduce each block by column.

That is the first stage of a reduction in chunks: a batch norm's statistics or the sums of its
gradient in a GEMM's epilogue, or a layer norm's weight gradient beside its input gradient. It saves
reading the rows again, and nothing is atomic.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.ir.terms import Term


@dataclass(frozen=True)
class ColumnSums:
    """A problem, and the sums, M2s and counts to take over each block of its result's rows.

    In `terms`, operand 0 is its first result as it is stored. Then come the problem's operands, and
    then the tensors in `added`, each a (rows, columns) matrix that may be broadcast along either.
    """

    problem: Any
    added: tuple[TensorSpec, ...] = ()
    terms: tuple[Term, ...] = ()


class SumsColumns(ABC):
    """A generator whose kernels can take column sums."""

    @abstractmethod
    def row_blocks(self, sums: ColumnSums, schedule: Any, columns: int) -> int | None:
        """Return the number of partial results for each column, or None if it cannot take this."""

    @abstractmethod
    def lower_with_sums(
        self, library: KernelLibrary, sums: ColumnSums, schedule: Any, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Emit the problem, and return its results, then each term as (blocks, columns)."""
