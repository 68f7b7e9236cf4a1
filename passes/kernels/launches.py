"""Describes the launches of a convolution, alike for every target."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.least_work import least_bytes, least_flops
from stridewise.passes.kernels.library import flat_spec
from stridewise.passes.kernels.problem import ConvProblem, Problem
from stridewise.passes.signatures.spec import TensorSpec

T = TypeVar("T")


class Splitting(Protocol):
    @property
    def splits(self) -> int: ...


def in_nest_order(problem: Problem, operands: Sequence[T]) -> list[T]:
    """A nest takes its windowed operand first, and for an input gradient that is the features."""
    first, second, *extras = operands
    backward = isinstance(problem, ConvProblem) and problem.computes == "image"
    return [second, first, *extras] if backward else list(operands)


def conv_dispatch(
    problem: Problem, schedule: Splitting, operands: Sequence[TensorSpec]
) -> Dispatch:
    written = partial_sums(problem, schedule.splits) if schedule.splits > 1 else problem.result
    return Dispatch(
        problem.label,
        "compute",
        schedule=str(schedule),
        flops=problem.flops,
        bytes=sum(spec.nbytes for spec in (*problem.operands, problem.result)),
        operands=(*operands, written),
        least_flops=least_flops(problem, getattr(schedule, "winograd", 0)),
        least_bytes=least_bytes(problem),
    )


def partial_sums(problem: Problem, splits: int) -> TensorSpec:
    return flat_spec("partial sums", splits * problem.result.elements)
