"""Max and average pooling and max pooling's gradient, as stencils that need no padded copy."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import F32
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.kernels.gemm.problem import Window
from stridewise.passes.kernels.stencil import Element, Launcher, Sliding, StencilOp, StencilProblem
from stridewise.passes.kernels.verifying import expect

# Windows are unrolled, so their size is limited.
MOST_TAPS = 256
# The radix of `_place`. It exceeds any position along a window's axis, or in the stride after it.
_PLACES = 2048

# "mean" divides by the whole window, and "mean_inside" by its part that is not padding.
PoolKind = Literal["max", "max_backward", "mean", "mean_inside"]


@dataclass(frozen=True)
class PoolProblem(StencilProblem):
    """A pooling of an image, with one window for each spatial axis.

    For "max_backward", a second operand holds the gradient of the pooled result. That kind takes
    two launches: one finds each window's argmax, and the other gathers the gradients.
    """

    kind: PoolKind
    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    windows: tuple[Window, ...]

    def lower(self, launch: Launcher, operands: Sequence[ir.Value]) -> ir.Value:
        features = self.operands[-1] if self.kind == "max_backward" else self.result
        flops = features.elements * math.prod(window.taps for window in self.windows)
        stride = self.windows[-1].stride

        def step(name: str, *specs: TensorSpec) -> Dispatch:
            return Dispatch.over(f"pool_{name}", "compute", specs, flops=flops)

        if self.kind != "max_backward":
            formula = Sliding(partial(_largest if self.kind == "max" else _mean, self), stride)
            return launch(step(self.kind, *self.operands, self.result), formula, operands)
        image, gradient = self.operands
        places = replace(gradient, name="places", dtype=F32)
        argmax = Sliding(partial(_place_of_largest, self), stride)
        found = launch(step("argmax", image, places), argmax, operands[:1])
        gather = step("max_dx", places, gradient, self.result)
        return launch(gather, partial(_gradient, self), [found, operands[1]])


@dataclass(frozen=True, kw_only=True)
class PoolOp(StencilOp):
    """Pooling in the IR. `padding` is the leading one, and the shapes imply the trailing one."""

    name = "stridewise.pool"

    kind: PoolKind
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]

    def problem(self) -> PoolProblem:
        backward = self.kind == "max_backward"
        *operands, result = self.specs("image", *["gradient"] * backward, "result")
        sizes = (operands[0].shape[2:], self.size, (operands[1] if backward else result).shape[2:])
        windows = tuple(map(Window, *sizes, self.stride, self.dilation, self.padding))
        return PoolProblem(self.kind, tuple(operands), result, windows)

    def verify(self) -> None:
        super().verify()
        expect(self.kind in get_args(PoolKind), f"its kind must be one of {get_args(PoolKind)}")
        expect(len(self.problem().windows) == len(self.shape) - 2, "each axis needs a window")
        lowest = min(*self.size, *self.stride, *self.dilation)
        expect(lowest > 0, "a size, a stride or a dilation is below 1")


def _window(problem: PoolProblem, at: Element) -> Iterator[tuple[Index, Value, Condition]]:
    """Yield each tap's `_place`, its value and whether it is in bounds, in torch's scan order."""
    windows = problem.windows
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        reaches = [tap * window.dilation for tap, window in zip(taps, windows)]
        spatial = [w.position(p, tap) for p, w, tap in zip(at.position[2:], windows, taps)]
        yield _place(reaches), *at.read(0, spatial)


def _place(reaches: Sequence[Index]) -> Index:
    """Encode a position within a window as one number, small enough to be exact as a float."""
    return sum(reach * _PLACES**axis for axis, reach in enumerate(reaches))


def _largest(problem: PoolProblem, at: Element) -> Value:
    best = lowest = at.constant(-math.inf)
    for _, value, exists in _window(problem, at):
        value = at.b.select(exists, value, lowest)
        best = at.b.select(at.b.overtakes(value, best), value, best)
    return best


def _mean(problem: PoolProblem, at: Element) -> Value:
    b, zero, one = at.b, at.constant(0), at.constant(1)
    total = count = zero
    for _, value, exists in _window(problem, at):
        total = b.add(total, b.select(exists, value, zero))
        count = b.add(count, b.select(problem.kind == "mean" or exists, one, zero))
    return b.div(total, count)


def _place_of_largest(problem: PoolProblem, at: Element) -> Value:
    """Emit the `_place` of the window's maximum. Of equal maxima the first wins, as in torch."""
    b, best, place = at.b, at.constant(-math.inf), at.constant(-1)
    for number, value, exists in _window(problem, at):
        assert isinstance(number, int)
        wins = b.any(b.overtakes(value, best), b.below(place, at.constant(0)))
        best = b.select(exists, b.select(wins, value, best), best)
        place = b.select(exists, b.select(wins, at.constant(number), place), place)
    return place


def _gradient(problem: PoolProblem, at: Element) -> Value:
    """Emit the sum of the gradients of the windows whose maximum is this element."""
    b, windows, zero = at.b, problem.windows, at.constant(0)
    total = zero
    covering = (range((w.taps - 1) * w.dilation // w.stride + 1) for w in windows)
    for steps in itertools.product(*covering):
        axes = [(x + w.pad, w.stride, back) for x, w, back in zip(at.position[2:], windows, steps)]
        features = [x // stride - back for x, stride, back in axes]
        mine = b.to_float(_place([x % stride + back * stride for x, stride, back in axes]))
        (place, exists), (gradient, _) = at.read(0, features), at.read(1, features)
        chosen = b.select(b.equal(place, b.broadcast(mine, at.lanes)), gradient, zero)
        total = b.add(total, b.select(exists, chosen, zero))
    return total
