"""Nearest and bilinear resizing of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import Value
from stridewise.passes.kernels.index import Index
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary
from stridewise.passes.kernels.pointwise import Element, pointwise
from stridewise.passes.signatures.spec import TensorSpec


class Sampling(NamedTuple):
    """Along one axis, result `i` lies at (start + i * step) / unit in the image, or else at 0."""

    start: int
    step: int
    unit: int


@dataclass(frozen=True)
class ResizeProblem:
    image: TensorSpec
    result: TensorSpec
    linear: bool
    samplings: tuple[Sampling, ...]


def lower_resize(
    library: KernelLibrary, problem: ResizeProblem, operands: Sequence[Value]
) -> Value:
    specs = problem.image, problem.result
    dispatch = Dispatch(
        "resize_linear" if problem.linear else "resize_nearest",
        "compute" if problem.linear else "copy",
        flops=9 * problem.result.elements * problem.linear,
        bytes=sum(spec.nbytes for spec in specs),
        operands=specs,
    )
    body = pointwise(library.target, specs, partial(_sample, problem, []))
    return library.launch(KernelDefinition(problem, dispatch, body), operands)


def _sample(problem: ResizeProblem, chosen: Sequence[Index], at: Element) -> Value:
    """`chosen` has the image's coordinates along the first axes. Reads stop at its edge."""
    b, axis = at.b, len(chosen)
    if axis == len(problem.samplings):
        return at.read(0, chosen)[0]
    start, step, unit = problem.samplings[axis]
    place = b.max(start + at.position[2 + axis] * step, 0)
    near = _sample(problem, [*chosen, place // unit], at)
    if not problem.linear:
        return near
    far = _sample(problem, [*chosen, place // unit + 1], at)
    share = b.mul(b.to_float(place % unit), b.constant(1 / unit))
    rest = b.sub(b.constant(1), share)
    return b.fma(far, b.broadcast(share, at.lanes), b.mul(near, b.broadcast(rest, at.lanes)))
