"""A half-precision convolution as structured ops, which IREE's pipelines put on the matrix units.

Padding, the contraction and the epilogue make one launch. The axes are named as in `Nest`, and
x<axis> is the windowed tensor's own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from stridewise.passes.artifact import Dispatch
from stridewise.passes.backends.gpu.products import PortableProducts
from stridewise.passes.backends.rocm import structured
from stridewise.passes.backends.rocm.structured import Named
from stridewise.passes.ir.builder import Builder, Value
from stridewise.passes.ir.index import Index, ceil_div
from stridewise.passes.ir.launch import Loops, Structured, tensor_type
from stridewise.passes.ops.products.epilogue import apply_epilogue
from stridewise.passes.ops.products.nest import tap_axis
from stridewise.passes.ops.products.problem import ConvProblem, Problem, Window
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.sizes import as_typical

_MATRIX_SIDE = 16


@dataclass(frozen=True)
class DelegatedSchedule:
    """Structured ops that IREE's own pipelines put on the matrix units."""

    splits: int = 1

    def __str__(self) -> str:
        return f"delegated splits({self.splits})"


class DelegatedProducts(PortableProducts):
    schedule_types = (DelegatedSchedule, *PortableProducts.schedule_types)

    def serves(self, problem: Any) -> bool:
        typed = isinstance(problem, ConvProblem) and problem.dtype in self.target.matrix_types
        return typed and can_delegate(problem)

    def default(self, problem: Any) -> DelegatedSchedule:
        return DelegatedSchedule(_batch_splits(problem, self.target.processors))

    def generalized(self, problem: Problem, schedule: Any) -> Any:
        """IREE's pipelines take only fixed sizes."""
        if isinstance(schedule, DelegatedSchedule):
            schedule = super().default(as_typical(problem))
        return super().generalized(problem, schedule)

    def neighbours(self, problem: Problem, schedule: Any) -> Sequence[Any]:
        return (
            () if isinstance(schedule, DelegatedSchedule) else super().neighbours(problem, schedule)
        )

    def body(self, problem: Any, schedule: Any, dispatch: Dispatch) -> Loops | Structured:
        if isinstance(schedule, DelegatedSchedule):
            return Structured(partial(_emit, _Conv(problem, schedule.splits)))
        return super().body(problem, schedule, dispatch)


def can_delegate(problem: ConvProblem) -> bool:
    """IREE's im2col goes wrong in other layouts, and it cannot store the phases of a stride."""
    tensors = (problem.image, problem.filter, problem.features, *problem.extras)
    channels_last = all(
        spec.permutation.same_layout(Permutation.channels_last(len(spec.shape)), spec.shape)
        for spec in tensors
    )
    phased = problem.computes == "image" and any(window.stride > 1 for window in problem.windows)
    conv = _Conv(problem, splits=1)
    # Axes that shrink to one position confuse its search for the convolution's dimensions.
    sliding = all(
        w.features > 1 or (w.image, w.taps, w.pad) == (1, 1, 0) for w in conv.windows.values()
    )
    touching = all(0 <= w.pad <= (w.taps - 1) * w.dilation for w in problem.windows)
    positions = problem.batch * math.prod(window.features for window in conv.windows.values())
    roomy = min(problem.image_channels, problem.feature_channels, positions) >= _MATRIX_SIDE
    return channels_last and not phased and sliding and touching and roomy and problem.groups == 1


def _batch_splits(problem: ConvProblem, processors: int) -> int:
    """The largest divisor of the batch that does not overfill the card with 64x64 blocks."""
    if problem.computes != "filter":
        return 1
    blocks = ceil_div(problem.filter.elements, 64 * 64)
    positions = problem.batch * math.prod(window.features for window in problem.windows)
    wanted = min(4 * processors // blocks, positions // 256, problem.batch)
    return max((n for n in range(1, wanted + 1) if problem.batch % n == 0), default=1)


@dataclass(frozen=True, eq=False)
class _Conv:
    """An input gradient is seen as a forward convolution of the features with a flipped filter."""

    problem: ConvProblem
    splits: int

    @property
    def backward(self) -> bool:
        return self.problem.computes == "image"

    @cached_property
    def windows(self) -> dict[str, Window]:
        windows = self.problem.windows
        if self.backward:
            windows = tuple(
                replace(
                    w, image=w.features, features=w.image, pad=(w.taps - 1) * w.dilation - w.pad
                )
                for w in windows
            )
        return dict(zip("dhw"[-len(windows) :], windows))

    @cached_property
    def sizes(self) -> dict[str, int]:
        problem = self.problem
        sizes = {"split": self.splits, "n": problem.batch // self.splits}
        sizes |= zip(
            "kc" if self.backward else "ck", (problem.image_channels, problem.feature_channels)
        )
        for axis, window in self.windows.items():
            sizes |= {axis: window.features, tap_axis(axis): window.taps, f"x{axis}": window.image}
        return sizes

    def axes(self, *names: str) -> dict[str, int]:
        """IREE's pipelines do better without axes of size 1."""
        padded = [f"x{axis}" for axis, window in self.windows.items() if window.features > 1]
        return {axis: self.sizes[axis] for axis in names if self.sizes[axis] > 1 or axis in padded}

    @property
    def plain_axes(self) -> dict[str, int]:
        return self.axes("split", "n", *self.windows, "k")

    def axes_of(self, extra: TensorSpec) -> dict[str, int]:
        sizes = dict(zip(("n", "k", *self.windows), extra.shape))
        return {axis: size for axis, size in self.plain_axes.items() if sizes[axis] > 1}

    @property
    def filter_axes(self) -> dict[str, int]:
        outer, inner = "ck" if self.backward else "kc"
        return self.axes(outer, *map(tap_axis, self.windows), inner)


def _emit(conv: _Conv, bindings: Sequence[ir.Value]) -> None:
    """`bindings` has the windowed operand, the other, the epilogue's tensors and the result."""
    b, problem = Builder(), conv.problem
    half = _element_type(problem.result)
    taps = map(tap_axis, conv.windows)
    if problem.computes == "filter":
        other = structured.load(bindings[1], conv.plain_axes, half)
        axes, summed = conv.axes("split") | conv.filter_axes, conv.axes("n", *conv.windows)
    else:
        other = _load_filter(b, conv, bindings[1], half)
        axes, summed = conv.plain_axes, conv.axes(*taps, "c")

    def widened(x: Value) -> Value:
        return x if x.type == b.f32 else Value(arith.extf(b.f32, x))

    def multiply_add(x: Value, y: Value, total: Value) -> Value:
        return b.add(total, b.mul(widened(x), widened(y)))

    def finish(total: Value, *extras: Value) -> ir.Value:
        return arith.truncf(half, apply_epilogue(b, problem.epilogue, total, map(widened, extras)))

    windows = {f"x{a}": {a: w.stride, tap_axis(a): w.dilation} for a, w in conv.windows.items()}
    operands = [_load_windowed(conv, bindings[0], half), other]
    sums = structured.generic(
        b, operands, structured.zeros(b, axes), multiply_add, [*summed], windows
    )
    if conv.splits == 1:
        extras = [
            structured.load(binding, conv.axes_of(spec), _element_type(spec))
            for binding, spec in zip(bindings[2:], problem.extras)
        ]
        sums = structured.generic(b, [sums, *extras], structured.empty(axes, half), finish)
    structured.store(sums.value, bindings[-1])


def _element_type(spec: TensorSpec) -> ir.Type:
    return tensor_type(spec).element_type


def _load_windowed(conv: _Conv, binding: ir.Value, half: ir.Type) -> Named:
    read, sides = {}, {}
    for axis, w in conv.windows.items():
        read[f"x{axis}"] = min(w.reach, w.image)
        sides[f"x{axis}"] = w.pad, max(w.reach - w.image, 0)
    axes = conv.axes("split", "n", *read, "c")
    return structured.pad(structured.load(binding, axes, half, read), sides)


def _load_filter(b: Builder, conv: _Conv, binding: ir.Value, half: ir.Type) -> Named:
    stored = structured.load(binding, conv.filter_axes, half)
    if not conv.backward or len(stored.sizes) == 2:
        return stored

    def flipped(_: Value) -> ir.Value:
        position: list[Index] = []
        for loop, (axis, size) in enumerate(stored.sizes.items()):
            index = b.from_index(linalg.IndexOp(loop).result, size)
            position.append(index if axis in ("c", "k") else size - 1 - index)
        return tensor.extract(stored.value, list(map(b.value, position)))

    return structured.generic(b, [], structured.empty(stored.sizes, half), flipped)
