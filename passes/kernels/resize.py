"""Nearest-neighbour and bilinear resizing of images, as a stencil."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index
from stridewise.passes.kernels.stencil import Element, Launcher, StencilOp, StencilProblem
from stridewise.passes.kernels.verifying import expect


class Sampling(NamedTuple):
    """Where the result samples the image along one axis: at max((start + i * step) / unit, 0)."""

    start: int
    step: int
    unit: int


@dataclass(frozen=True)
class ResizeProblem(StencilProblem):
    """A resize of an image, with one `Sampling` for each spatial axis."""

    image: TensorSpec
    result: TensorSpec
    linear: bool
    samplings: tuple[Sampling, ...]

    def lower(self, launch: Launcher, operands: Sequence[ir.Value]) -> ir.Value:
        dispatch = Dispatch.over(
            "resize_linear" if self.linear else "resize_nearest",
            "compute" if self.linear else "copy",
            (self.image, self.result),
            flops=9 * self.result.elements * self.linear,
        )
        return launch(dispatch, partial(_sample, self, []), operands)


@dataclass(frozen=True, kw_only=True)
class ResizeOp(StencilOp):
    """A resize in the IR. It interpolates if `linear` is set, and else takes the nearest pixel."""

    name = "stridewise.resize"

    linear: int
    samplings: tuple[tuple[int, ...], ...]

    def problem(self) -> ResizeProblem:
        image, result = self.specs("image", "result")
        samplings = tuple(Sampling(*each) for each in self.samplings)
        return ResizeProblem(image, result, bool(self.linear), samplings)

    def verify(self) -> None:
        super().verify()
        expect(len(self.problem().samplings) == len(self.shape) - 2, "each axis needs a sampling")


def _sample(problem: ResizeProblem, chosen: Sequence[Index], at: Element) -> Value:
    """Emit the sample for one result element, interpolating along one axis in each recursion.

    `chosen` has the image's coordinates along the axes so far. Reads are clamped to its edge.
    """
    b, axis = at.b, len(chosen)
    if axis == len(problem.samplings):
        return at.read(0, chosen)[0]
    start, step, unit = problem.samplings[axis]
    place = b.max(start + at.position[2 + axis] * step, 0)
    near = _sample(problem, [*chosen, place // unit], at)
    if not problem.linear:
        return near
    far = _sample(problem, [*chosen, place // unit + 1], at)
    share = b.mul(b.to_float(place % unit), b.div(b.constant(1), b.to_float(unit)))
    rest = b.sub(b.constant(1), share)
    return b.fma(far, b.broadcast(share, at.lanes), b.mul(near, b.broadcast(rest, at.lanes)))
