"""GEMV: a matmul of so few rows that its time is that of reading the second operand once.

A GEMM kernel would reorder that operand first, and then fill its tiles with rows that do not exist.
A GEMV kernel reads it where it lies, in either order. Decoding spends most of its time here.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import KERNEL_FLOATS
from stridewise.core.sizes import as_typical, is_static
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.kernels.gemm.nest import Nest, nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem, MatmulProblem
from stridewise.passes.kernels.generator import Generator

# Below this many weights, a launch costs more than reading them.
_FEWEST_WEIGHTS = 2**12


@dataclass(frozen=True)
class GemvSchedule:
    """The choice of the GEMV kernel, with the number of parts into which it splits K."""

    splits: int = 1

    def __str__(self) -> str:
        return "gemv" + f" splits({self.splits})" * (self.splits > 1)


def runs_along_k(nest: Nest) -> bool:
    """Return whether the weights are contiguous along the reduced axis, as `nn.Linear`'s are."""
    return nest.filter.innermost == "c"


class PrefersGemv(Generator[Any, Any]):
    """A mixin that gives a GEMM generator the GEMV kernel, as its default where that applies."""

    @abstractmethod
    def most_rows(self, problem: MatmulProblem) -> int:
        """Return up to how many rows the GEMV kernel is the faster one."""

    @abstractmethod
    def lower_gemv(
        self,
        library: KernelLibrary,
        problem: MatmulProblem,
        splits: int,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        """Emit the launches of a problem for which `is_gemv` holds."""

    def gemv_splits(self, problem: Any) -> int:
        """Return into how many parts to split K."""
        return 1

    def is_gemv(self, problem: GemmProblem) -> bool:
        """Return whether the GEMV kernel takes this problem."""
        if not isinstance(problem, MatmulProblem) or problem.dtype not in KERNEL_FLOATS:
            return False
        nest = nest_of(problem)
        rows, k, columns = (nest.extents[axis] for axis in "wck")
        if not is_static(rows, k, columns) or rows > self.most_rows(problem):
            return False
        is_contiguous = nest.windowed.innermost == "c" and nest.filter.innermost in ("c", "k")
        return is_contiguous and k * columns >= _FEWEST_WEIGHTS

    def default(self, problem: GemmProblem) -> Any:
        is_gemv = self.is_gemv(problem)
        return GemvSchedule(self.gemv_splits(problem)) if is_gemv else super().default(problem)

    def generalized(self, problem: GemmProblem, schedule: Any) -> Any:
        if not isinstance(schedule, GemvSchedule):
            return super().generalized(problem, schedule)
        if self.is_gemv(problem):
            return GemvSchedule(self.gemv_splits(problem))
        return super().generalized(problem, super().default(as_typical(problem)))

    def starts(self, problem: GemmProblem) -> list[Any]:
        return [
            *([self.default(problem)] if self.is_gemv(problem) else []),
            *super().starts(problem),
        ]

    def neighbours(self, problem: GemmProblem, schedule: Any) -> list[Any]:
        return (
            [] if isinstance(schedule, GemvSchedule) else [*super().neighbours(problem, schedule)]
        )

    def writing_into(self, problem: GemmProblem, copy: Any) -> Any:
        return None if self.is_gemv(problem) else super().writing_into(problem, copy)

    def lower(
        self, library: KernelLibrary, problem: Any, schedule: Any, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        if not isinstance(schedule, GemvSchedule):
            return [*super().lower(library, problem, schedule, operands)]  # type: ignore[safe-super]
        return self.lower_gemv(library, problem, schedule.splits, operands)
