"""What GEMM launches share on every target: their descriptions, and the split-K reduction."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from stridewise.core.artifact import Dispatch, Options
from stridewise.core.dtypes import F32, I8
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
    """A schedule that may use split-K."""

    @property
    def splits(self) -> int:
        """The number of parts into which K is split, or 1 for no split-K."""


def in_nest_order(problem: GemmProblem, operands: Sequence[T]) -> list[T]:
    """Return the operands in the nest's order, with the windowed one first.

    For an input gradient that is the features, so the first two are swapped.
    """
    first, second, *extras = operands
    backward = isinstance(problem, ConvProblem) and problem.computes == "image"
    return [second, first, *extras] if backward else list(operands)


def conv_dispatch(
    problem: GemmProblem, schedule: Splitting, operands: Sequence[TensorSpec]
) -> Dispatch:
    """Describe the main launch of a convolution or matmul, with the counts for its roofline."""
    written = partial_sums(problem, schedule.splits) if schedule.splits != 1 else problem.result
    static = not symbols_in(problem)
    winograd, is_integer = getattr(schedule, "winograd", 0), problem.dtype == I8
    paired = getattr(schedule, "paired", False) and not is_integer
    return Dispatch(
        problem.label,
        "compute",
        schedule=str(with_sizes(schedule)),
        flops=problem.flops,
        bytes=sum(spec.nbytes for spec in (*problem.operands, problem.result)),
        operands=(*operands, written),
        # The roofline counts f32 instructions, and a paired bf16 instruction multiplies twice.
        least_flops=least_flops(problem, winograd) // (1 + paired) if static else None,
        least_bytes=least_bytes(problem) if static else None,
        is_integer=is_integer,
    )


def partial_sums(problem: GemmProblem, splits: int) -> TensorSpec:
    """Describe the split-K workspace, which holds a whole result for each split."""
    return flat_spec("partial sums", splits * problem.result.elements, problem.accumulator)


def split_k_reduction(problem: GemmProblem, splits: int, body: Loops) -> Launch:
    """Return the split-K reduction launch, whose `body` adds the partial sums into the result."""
    operands = (partial_sums(problem, splits), problem.result)
    return Launch(operands, Dispatch.over("sum_splits", "compute", operands), body)


def reduce_splits(
    b: Builder,
    problem: GemmProblem,
    splits: int,
    parts: Buffer,
    at: Index,
    lanes: int = 1,
    count: Index = 1,
) -> Value:
    """Emit a loop that adds up every split's partial sum at offset `at`, and return the total."""
    carried = {0: b.constant(0, lanes)}
    with b.carrying(0, splits, carried) as split:
        part = b.load(parts, split * problem.result.elements + at, lanes, count)
        carried[0] = b.add(carried[0], part)
    return carried[0]


def allows_tf32(problem: GemmProblem, target: Target, options: Options) -> bool:
    """Return whether the options and the target let this GEMM multiply f32 operands in TF32."""
    asked = options.tf32_convs if isinstance(problem, ConvProblem) else options.tf32_matmuls
    is_f32 = all(spec.dtype == F32 for spec in problem.operands[:2])
    return asked and is_f32 and TF32 in target.matrix_types
