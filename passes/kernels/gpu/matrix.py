"""A half-precision convolution as structured ops, which IREE puts on the matrix units.

Padding, the contraction and the epilogue make one launch, on each tensor in its own memory order.
The axes are named as in `Nest`, and p<axis> is the phase of a strided input gradient.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from stridewise.passes.kernels.builder import Builder, Value
from stridewise.passes.kernels.epilogue import apply_epilogue
from stridewise.passes.kernels.gpu import structured
from stridewise.passes.kernels.gpu.structured import Named
from stridewise.passes.kernels.index import Index, ceil_div
from stridewise.passes.kernels.nest import tap_axis
from stridewise.passes.kernels.problem import ConvProblem, Window
from stridewise.passes.signatures.spec import TensorSpec


@dataclass(frozen=True)
class _Slide:
    """Position `j` and tap `i` read the windowed tensor at `j * step + i * spacing + low`."""

    positions: int
    taps: int
    step: int
    spacing: int
    low: int

    @classmethod
    def forward(cls, window: Window) -> _Slide:
        return cls(window.features, window.taps, window.stride, window.dilation, -window.pad)

    @classmethod
    def backward(cls, window: Window) -> _Slide:
        """All phases share one window, when positions are counted from the padding's start."""
        stride, reach = window.stride, (window.taps - 1) * window.dilation
        positions = ceil_div(window.image + window.pad % stride, stride)
        spacing = window.dilation // stride if window.dilation % stride == 0 else 1
        behind = reach // stride
        return cls(positions, behind // spacing + 1, 1, spacing, window.pad // stride - behind)

    @property
    def reads(self) -> range:
        last = (self.positions - 1) * self.step + (self.taps - 1) * self.spacing
        return range(self.low, self.low + last + 1)


@dataclass(frozen=True, eq=False)
class MatrixConv:
    """A weight gradient is split along the batch, which `splits` must divide."""

    problem: ConvProblem
    splits: int

    @property
    def backward(self) -> bool:
        return self.problem.computes == "image"

    @cached_property
    def windows(self) -> dict[str, Window]:
        return dict(zip("dhw"[-len(self.problem.windows) :], self.problem.windows))

    @cached_property
    def slides(self) -> dict[str, _Slide]:
        slide = _Slide.backward if self.backward else _Slide.forward
        return {axis: slide(window) for axis, window in self.windows.items()}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Every loop, and x<axis> for the windowed tensor's own axes."""
        problem = self.problem
        channels = (problem.image_channels, problem.feature_channels)
        sizes = {"split": self.splits, "n": problem.batch // self.splits, "g": problem.groups}
        sizes |= zip("kc" if self.backward else "ck", channels)
        for axis, window in self.windows.items():
            sizes[axis], sizes[tap_axis(axis)] = self.slides[axis].positions, self.slides[axis].taps
            sizes[f"x{axis}"] = window.features if self.backward else window.image
            sizes[f"p{axis}"] = window.stride if self.backward else 1
        return sizes

    def axes(self, spec: TensorSpec, logical: Sequence[Sequence[str]]) -> dict[str, int]:
        """The named axes in memory order. IREE's pipelines do better without those of size 1."""
        named = (axis for position in spec.order for axis in logical[position])
        padded = [f"x{axis}" for axis, slide in self.slides.items() if len(slide.reads) > 1]
        return {axis: self.sizes[axis] for axis in named if self.sizes[axis] > 1 or axis in padded}

    def plain_axes(self, spec: TensorSpec) -> dict[str, int]:
        if len(spec.shape) == 1:
            return self.axes(spec, [("g", "k")])
        return self.axes(spec, [("split", "n"), ("g", "k"), *((a, f"p{a}") for a in self.windows)])

    @property
    def windowed_axes(self) -> dict[str, int]:
        spec = self.problem.features if self.backward else self.problem.image
        return self.axes(spec, [("split", "n"), ("g", "c"), *([f"x{a}"] for a in self.windows)])

    @property
    def filter_axes(self) -> dict[str, int]:
        channels = [("g", "c"), ("k",)] if self.backward else [("g", "k"), ("c",)]
        taps = ((f"p{axis}", tap_axis(axis)) for axis in self.windows)
        return self.axes(self.problem.filter, [*channels, *taps])

    @property
    def crops(self) -> dict[str, range]:
        """The part of each axis that is the result, where whole strides make it longer."""
        kept = {
            a: range(w.pad % w.stride, w.pad % w.stride + w.image) for a, w in self.windows.items()
        }
        computed = {axis: self.sizes[axis] * self.sizes[f"p{axis}"] for axis in kept}
        return {a: part for a, part in kept.items() if self.backward and len(part) < computed[a]}

    def is_expressible(self) -> bool:
        """Every window must touch the tensor, and a crop cannot come before the epilogue's loads."""
        touching = all(
            slide.reads.start < self.sizes[f"x{axis}"] and slide.reads.stop > 0
            for axis, slide in self.slides.items()
        )
        return touching and not (self.crops and any(len(e.shape) > 1 for e in self.problem.extras))


def emit_matrix_conv(conv: MatrixConv, bindings: Sequence[Value]) -> None:
    """`bindings` has the windowed operand, the other, the epilogue's tensors and the result."""
    b, problem = Builder(), conv.problem
    half = ir.Type.parse({"float16": "f16", "bfloat16": "bf16"}[problem.dtype])
    windowed = _load_windowed(conv, bindings[0], half)
    if problem.computes == "filter":
        other = structured.load(bindings[1], conv.plain_axes(problem.features), half, {})
        axes = ({"split": conv.splits} if conv.splits > 1 else {}) | conv.filter_axes
    else:
        axes = conv.plain_axes(problem.result)
        if conv.backward:
            other = _gather_phases(b, conv, bindings[1], half)
        else:
            other = structured.load(bindings[1], conv.filter_axes, half, {})

    def multiply_add(x: Value, y: Value, total: Value) -> Value:
        return b.add(total, b.mul(arith.extf(b.f32, x), arith.extf(b.f32, y)))

    windows = {f"x{a}": {a: s.step, tap_axis(a): s.spacing} for a, s in conv.slides.items()}
    summed = [axis for axis in other.sizes if axis not in axes]
    if "c" in summed and next(reversed(windowed.sizes)) == "c":
        summed.sort(key=lambda axis: axis == "c")
    sums = structured.zeros(b, axes)
    sums = structured.generic(b, [windowed, other], sums, multiply_add, summed, windows)

    def finish(total: Value, *extras: Value) -> Value:
        widened = (arith.extf(b.f32, extra) for extra in extras)
        return arith.truncf(half, apply_epilogue(b, problem.epilogue, total, widened))

    if conv.splits == 1:
        pairs = zip(bindings[2:], problem.extras)
        extras = [
            structured.load(binding, conv.plain_axes(spec), half, {}) for binding, spec in pairs
        ]
        sums = structured.generic(b, [sums, *extras], structured.empty(axes, half), finish)
    phases = {f"p{axis}": axis for axis in conv.windows}
    structured.store(structured.merge_and_crop(sums, phases, conv.crops), bindings[-1])


def _load_windowed(conv: MatrixConv, binding: Value, half: ir.Type) -> Named:
    part, sides = {}, {}
    for axis, slide in conv.slides.items():
        size, reads = conv.sizes[f"x{axis}"], slide.reads
        part[f"x{axis}"] = range(max(reads.start, 0), min(reads.stop, size))
        sides[f"x{axis}"] = (max(-reads.start, 0), max(reads.stop - size, 0))
    return structured.pad(structured.load(binding, conv.windowed_axes, half, part), sides)


def _gather_phases(b: Builder, conv: MatrixConv, binding: Value, half: ir.Type) -> Named:
    """The filter by phase and tap of the shared window, with zeros where a phase has no tap."""
    spec, axes = conv.problem.filter, conv.filter_axes
    flat = structured.load(binding, {"element": spec.elements}, half, {})

    def element(_: Value) -> Value:
        at: Mapping[str, Index] = dict.fromkeys(conv.sizes, 0) | {
            axis: b.from_index(linalg.index(loop), size)
            for loop, (axis, size) in enumerate(axes.items())
        }
        outer, inner, *tap_strides = spec.strides
        offset = (at["g"] * conv.sizes["c"] + at["c"]) * outer + at["k"] * inner
        exists = []
        for (axis, window), stride in zip(conv.windows.items(), tap_strides):
            slide = conv.slides[axis]
            behind = (slide.taps - 1 - at[tap_axis(axis)]) * slide.spacing
            reach = at[f"p{axis}"] + behind * window.stride
            tap = reach // window.dilation
            exists += [b.less(reach % window.dilation, 1), b.less(tap, window.taps)]
            offset += b.min(tap, window.taps - 1) * stride
        value = tensor.extract(flat.value, [b.value(offset)])
        return b.select(b.all(*exists), value, arith.constant(half, 0.0))

    return structured.generic(b, [], structured.empty(axes, half), element)


def matrix_splits(problem: ConvProblem, processors: int) -> int:
    """The largest divisor of the batch that does not overfill the card with 64x64 blocks."""
    if problem.computes != "filter":
        return 1
    blocks = ceil_div(problem.filter.elements, 64 * 64)
    positions = problem.batch * math.prod(window.features for window in problem.windows)
    wanted = min(4 * processors // blocks, positions // 256, problem.batch)
    return max((n for n in range(1, wanted + 1) if problem.batch % n == 0), default=1)
