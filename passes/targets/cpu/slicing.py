"""Splits a weight gradient into a chain of smaller ones, each adding one slice of the batch."""

from collections.abc import Iterator
from dataclasses import replace

from stridewise.core.dtypes import F32
from stridewise.passes.ir.launch import PART_ALIGNMENT
from stridewise.passes.kernels.gemm.problem import ConvProblem


def can_slice(problem: ConvProblem, slices: int) -> bool:
    """Return whether the batch splits into `slices` equal, contiguous and aligned parts."""
    return problem.batch % slices == 0 and all(
        spec.order[0] == 0 and spec.nbytes // slices % PART_ALIGNMENT == 0
        for spec in problem.operands
    )


def batch_slice(problem: ConvProblem, slices: int) -> ConvProblem:
    """Return the problem for one of `slices` equal parts of the batch."""
    image, features = (
        replace(s, shape=(s.shape[0] // slices, *s.shape[1:])) for s in problem.operands
    )
    return replace(problem, image=image, features=features)


def each_slice(problem: ConvProblem, slices: int) -> Iterator[tuple[ConvProblem, list[int]]]:
    """Yield each slice's problem, and the byte offsets at which it starts in the operands.

    All but the first take the running sum as one more operand. That stays in f32 until the last.
    """
    part, so_far = batch_slice(problem, slices), replace(problem.filter, dtype=F32)
    for number in range(slices):
        step = replace(part, epilogue=("add",), extras=(so_far,)) if number else part
        starts = [number * spec.nbytes for spec in part.operands]
        yield replace(step, filter=so_far) if number < slices - 1 else step, starts
