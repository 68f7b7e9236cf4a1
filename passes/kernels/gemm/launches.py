"""Describes the launches of a convolution, alike for every target."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from stridewise.core.artifact import Dispatch, Options
from stridewise.core.dtypes import F32
from stridewise.core.sizes import symbols_in, with_sizes
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import TF32, Target
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import Launch, Loops, flat_spec
from stridewise.passes.kernels.gemm.least_work import least_bytes, least_flops
from stridewise.passes.kernels.gemm.problem import ConvProblem, GemmProblem

T = TypeVar("T")


class Splitting(Protocol):
    @property
    def splits(self) -> int: ...


def in_nest_order(problem: GemmProblem, operands: Sequence[T]) -> list[T]:
    """A nest takes its windowed operand first, and for an input gradient that is the features."""
    first, second, *extras = operands
    backward = isinstance(problem, ConvProblem) and problem.computes == "image"
    return [second, first, *extras] if backward else list(operands)


def conv_dispatch(
    problem: GemmProblem, schedule: Splitting, operands: Sequence[TensorSpec]
) -> Dispatch:
    written = partial_sums(problem, schedule.splits) if schedule.splits != 1 else problem.result
    fixed = not symbols_in(problem)
    winograd, paired = (getattr(schedule, name, 0) for name in ("winograd", "paired"))
    return Dispatch(
        problem.label,
        "compute",
        schedule=str(with_sizes(schedule)),
        flops=problem.flops,
        bytes=sum(spec.nbytes for spec in (*problem.operands, problem.result)),
        operands=(*operands, written),
        # A roof counts the instructions of f32, and one of those multiplies a pair.
        least_flops=least_flops(problem, winograd) // (1 + paired) if fixed else None,
        least_bytes=least_bytes(problem) if fixed else None,
    )


def partial_sums(problem: GemmProblem, splits: int) -> TensorSpec:
    return flat_spec("partial sums", splits * problem.result.elements, problem.accumulator)


def sum_of_splits(problem: GemmProblem, splits: int, body: Loops) -> Launch:
    operands = (partial_sums(problem, splits), problem.result)
    return Launch(operands, Dispatch.over("sum_splits", "compute", operands), body)


def add_splits(
    b: Builder,
    problem: GemmProblem,
    splits: int,
    parts: Buffer,
    at: Index,
    lanes: int = 1,
    count: Index = 1,
) -> Value:
    sums = {0: b.constant(0, lanes)}
    with b.carrying(0, splits, sums) as split:
        part = b.load(parts, split * problem.result.elements + at, lanes, count)
        sums[0] = b.add(sums[0], part)
    return sums[0]


def allows_tf32(problem: GemmProblem, target: Target, options: Options) -> bool:
    asked = options.tf32_convs if isinstance(problem, ConvProblem) else options.tf32_matmuls
    is_f32 = all(spec.dtype == F32 for spec in problem.operands[:2])
    return asked and is_f32 and TF32 in target.matrix_types
