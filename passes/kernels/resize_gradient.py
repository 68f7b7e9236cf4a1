"""The gradient of a resize, as a stencil: each pixel gathers from the results that sampled it.

Which pixels a result sampled is computed again as torch computes it, in f32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import F32, I32
from stridewise.core.sizes import is_static
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.terms import Term, constant, maximum, minimum, operand, where
from stridewise.passes.ir.torch_ir import element_type
from stridewise.passes.kernels.elementwise.functions import floor
from stridewise.passes.kernels.stencil import Element, Launcher, StencilOp, StencilProblem
from stridewise.passes.kernels.verifying import expect

# For each mode, the least and the most that a result's sampling point lies beyond a pixel it reads.
_REACH = {"nearest": (0, 1), "nearest-exact": (0, 1), "linear": (-1, 1), "cubic": (-2, 2)}
_CUBIC = -0.75
_PIXEL, _RESULT = operand(0, I32), operand(1, I32)


@dataclass(frozen=True)
class _ResizedAxis:
    mode: str
    size: int
    resized: int
    corners: bool
    # The scale factor that the resize was given, or 0.
    factor: float

    @property
    def step(self) -> Any:
        """The pixels from one result to the next: a float, or with dynamic sizes a term."""
        if self.factor and not self.corners:
            return 1 / self.factor
        sizes = self.size - self.corners, self.resized - self.corners
        if is_static(*sizes):
            return sizes[0] / sizes[1] if sizes[1] else 0.0
        return constant(sizes[0], F32) / maximum(constant(sizes[1], F32), 1)

    @property
    def shifts(self) -> tuple[float, float]:
        """A result samples the point (result + first) * step - second."""
        if self.corners or self.mode == "nearest":
            return 0, 0
        return 0.5, 0.5 * (self.mode != "nearest-exact")

    def candidates(self) -> tuple[Term, Term]:
        """Return the first result that may have read a pixel, and the end of them."""
        step = maximum(constant(self.step, F32), 1e-9)
        points = (_PIXEL.to(F32) + (reach + self.shifts[1]) for reach in _REACH[self.mode])
        low, high = (minimum(floor(point / step - self.shifts[0]), 2.0**30) for point in points)
        last = _PIXEL.eq(constant(self.size - 1, I32))
        # The results beyond an edge have read the pixel at that edge.
        first, end = maximum(low, 0).to(I32), where(last, self.resized, high.to(I32) + 2)
        return where(_PIXEL.eq(0), 0, first), minimum(end, self.resized)

    def weight(self) -> tuple[Term, Term]:
        """Return whether a result has read a pixel, and with what weight."""
        point = (_RESULT.to(F32) + self.shifts[0]) * constant(self.step, F32) - self.shifts[1]
        point = point if self.mode == "cubic" else maximum(point, 0)
        whole = floor(point)
        share, weights = point - whole, {0: constant(1, F32)}
        if self.mode == "linear":
            weights = {0: 1 - share, 1: share}
        elif self.mode == "cubic":
            weights = {
                -1: _far(share + 1),
                0: _near(share),
                1: _near(1 - share),
                2: _far(2 - share),
            }
        reads, total = _PIXEL < 0, constant(0, F32)
        for tap, weight in weights.items():
            hits = minimum(maximum(whole.to(I32) + tap, 0), self.size - 1).eq(_PIXEL)
            reads, total = reads | hits, total + where(hits, weight, 0)
        return reads, total


def _near(x: Term) -> Term:
    return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1


def _far(x: Term) -> Term:
    return ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC


@dataclass(frozen=True)
class ResizeGradient(StencilProblem):
    """The gradient of an image from that of its resized form."""

    gradient: TensorSpec
    result: TensorSpec
    axes: tuple[_ResizedAxis, ...]

    def lower(self, launch: Launcher, operands: Sequence[ir.Value]) -> ir.Value:
        specs = self.gradient, self.result
        dispatch = Dispatch.over("resize_dx", "compute", specs, flops=2 * self.gradient.elements)
        return launch(dispatch, partial(_gather, self.axes), operands)


@dataclass(frozen=True, kw_only=True)
class ResizeGradientOp(StencilOp):
    """The gradient of a resize in the IR. A factor of 0 means that the sizes gave the scale."""

    name = "stridewise.resize_gradient"

    mode: str
    corners: int
    factors: tuple[float, ...]

    def problem(self) -> ResizeGradient:
        gradient, result = self.specs("gradient", "result")
        sizes = zip(result.shape[2:], gradient.shape[2:], self.factors, strict=True)
        axes = (_ResizedAxis(self.mode, old, new, bool(self.corners), by) for old, new, by in sizes)
        return ResizeGradient(gradient, result, tuple(axes))

    def verify(self) -> None:
        super().verify()
        expect(self.mode in _REACH, f"its mode must be one of {', '.join(_REACH)}")


def _gather(axes: Sequence[_ResizedAxis], at: Element) -> Value:
    """Emit one pixel's gradient, by a loop along each axis over the results that may concern it."""
    b, word = at.b, element_type(I32)
    pixels = [b.to_integer(each, word) for each in at.position[2:]]
    found = (b.evaluate(axis.candidates(), {_PIXEL: pixel}) for axis, pixel in zip(axes, pixels))
    ranges = [[b.from_integer(end, a.resized + 1) for end in own] for a, own in zip(axes, found)]

    def along(number: int, chosen: Sequence[Index]) -> Value:
        if number == len(axes):
            return at.read(0, chosen)[0]
        total = {0: at.constant(0)}
        for result in b.loop(ranges[number][0], ranges[number][1], total):
            known = {_PIXEL: pixels[number], _RESULT: b.to_integer(result, word)}
            reads, weight = b.evaluate(axes[number].weight(), known)
            with b.when(reads, total):
                value = along(number + 1, [*chosen, result])
                total[0] = b.fma(value, b.broadcast(weight, at.lanes), total[0])
        return total[0]

    return along(0, [])
