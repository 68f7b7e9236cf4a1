"""A convolution as loops over named axes.

n is the batch and g the group. c is the channel that the windowed tensor has, and k the other.
Each spatial axis has a position (d, h, w) and a tap (td, th, tw). An input gradient is described
as a forward convolution for each phase, so there are two nests only: one computes the plain
tensor, and one the filter.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from stridewise.core.dtypes import DType
from stridewise.core.sizes import at_most, is_static, typical, with_sizes
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.kernels.gemm.polyphase import Polyphase, polyphases_of
from stridewise.passes.kernels.gemm.problem import (
    ROLES,
    ConvProblem,
    GemmProblem,
    MatmulProblem,
    Phase,
    Window,
    phases_of,
)

# Taps and stride, in the order in which Winograd's algorithm takes the axes of a mixed filter.
_WINOGRAD_WINDOWS = ((3, 1), (5, 1), (7, 1), (4, 1), *((taps, 2) for taps in range(3, 9)))
# The longest transforms on one axis, and on two, whose rounding errors multiply.
_MOST_POINTS = (8, 6)


def listed(sizes: Mapping[str, int]) -> str:
    """Sizes by axis, for people."""
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "1"


def tap_axis(axis: str) -> str:
    return f"t{axis}"


@dataclass(frozen=True)
class Access:
    """Loop position `j` touches a tensor's axis from `j * step + low` to `j * step + high`."""

    size: int
    stride: int
    step: int = 1
    low: int = 0
    high: int = 0

    def span(self, positions: int) -> int:
        return (positions - 1) * self.step + self.high - self.low + 1

    def stays_inside(self, positions: int) -> bool:
        return self.low >= 0 and at_most(self.low + self.span(positions), self.size)


@dataclass(frozen=True)
class Pairing:
    """The halves of a pair lie `apart`, along `axis`."""

    axis: str
    apart: int
    # Unless every pair is whole, the first that has its second half, and the one beyond the last.
    seconds: tuple[int, int] | None = None

    @property
    def is_word(self) -> bool:
        """Then strides count pairs."""
        return self.apart == 1 and not self.seconds


@dataclass(frozen=True, eq=False)
class Tensor:
    """`kind` is "windowed" (read through the taps), "filter" or "plain"."""

    kind: str
    axes: Mapping[str, Access]
    # If its elements are pairs.
    pairing: Pairing | None = None

    @cached_property
    def memory_order(self) -> list[str]:
        return sorted(
            self.axes,
            key=lambda axis: (self.axes[axis].size != 1, -typical(self.axes[axis].stride)),
        )

    @property
    def innermost(self) -> str:
        return self.memory_order[-1]

    @cached_property
    def size(self) -> int:
        return math.prod(access.size for access in self.axes.values())

    @cached_property
    def elements(self) -> int:
        """From the first that is touched to the last."""
        return 1 + sum((access.size - 1) * access.stride for access in self.axes.values())

    @cached_property
    def strides(self) -> dict[str, int]:
        return {axis: access.stride for axis, access in self.axes.items()}

    def in_pairs(self, axis: str, positions: int) -> Tensor:
        """Each element holds what two neighbouring loop positions along `axis` read."""
        at = self.axes[axis]
        if replace(at, stride=0) != Access(positions, 0):
            pairing = Pairing(axis, at.step * at.stride, (-at.step, at.size - at.step))
            return Tensor(self.kind, {**self.axes, axis: replace(at, step=2 * at.step)}, pairing)
        pairing = Pairing(axis, at.stride, (0, positions // 2) if positions % 2 else None)
        axes = {**self.axes, axis: Access(ceil_div(positions, 2), 2 * at.stride)}
        if pairing.is_word:
            axes = {a: replace(each, stride=each.stride // 2) for a, each in axes.items()}
        return Tensor(self.kind, axes, pairing)


@dataclass(frozen=True, eq=False)
class Nest:
    extents: Mapping[str, int]
    phases: Mapping[str, list[Phase]]
    windowed: Tensor
    filter: Tensor
    plain: Tensor
    computes_filter: bool
    # Strides of the epilogue's tensors, along the result's axes.
    extras: tuple[Mapping[str, int], ...]
    # The type in which it multiplies, and that of each tensor, by its kind.
    dtype: DType
    dtypes: Mapping[str, DType]
    # Winograd's output tile, and the spatial axes whose positions then count tiles.
    winograd: int = 0
    transformed: Mapping[str, Sequence[Polyphase]] = field(default_factory=dict)

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.windowed, self.plain if self.computes_filter else self.filter

    @property
    def result(self) -> Tensor:
        return self.filter if self.computes_filter else self.plain

    @cached_property
    def points(self) -> int:
        """The size of a tile in Winograd's form."""
        return math.prod(map(self.points_along, self.transformed))

    def points_along(self, axis: str) -> int:
        return sum(strand.points(self.winograd) for strand in self.transformed[axis])

    @cached_property
    def blocked_axes(self) -> list[str]:
        """Taps are never split between blocks."""
        return ["n", "g", "k", "c", *self.phases]

    @cached_property
    def causal_axes(self) -> list[str]:
        """Along these no result may feel a later value, not even in its rounding.

        A lone axis of taps with no padding counts, since its caller may have padded one side.
        """
        tapped = [axis for axis in self.phases if self.extents[tap_axis(axis)] > 1]
        found = []
        for axis in () if self.computes_filter else tapped:
            reads, forward = self.windowed.axes[axis], self.phases[axis][0].tap_step > 0
            reads, extent, size = with_sizes(
                (reads, self.extents[axis], self.plain.axes[axis].size)
            )
            lone, keeps_size = len(tapped) == 1, size <= reads.size
            unpadded = forward and lone and reads.stays_inside(extent)
            if unpadded or (reads.high <= 0 and (forward or lone or keeps_size)):
                found.append(axis)
        return found

    @cached_property
    def winograd_axes(self) -> dict[str, list[Polyphase]]:
        """The last two spatial axes at most, where they suit Winograd; or none."""
        found = {axis: strands for axis in self.phases if (strands := self._strands(axis))}
        for window in _WINOGRAD_WINDOWS:
            if fitting := [
                a for a in found if (self.extents[tap_axis(a)], len(found[a])) == window
            ]:
                axes = fitting[-2 if _longest(found[fitting[0]]) < _MOST_POINTS[1] else -1 :]
                dense = all(len(self.phases[a]) == 1 for a in self.phases if a not in axes)
                return {axis: found[axis] for axis in axes if dense}
        return {}

    def _strands(self, axis: str) -> list[Polyphase]:
        reads, writes = self.windowed.axes[axis], self.plain.axes[axis]
        # A lone strided axis is causal if no result reads past its own stride.
        lone = sum(self.extents[tap_axis(each)] > 1 for each in self.phases) == 1
        by_frames = lone and reads.high < reads.step and not self.computes_filter
        if axis in self.causal_axes or by_frames:
            return []
        return polyphases_of(self.phases[axis], reads.step, writes.step)

    @property
    def winograd_taps(self) -> int:
        """Those of the longest strand."""
        return max(map(_longest, (self.transformed or self.winograd_axes).values()), default=1)

    @property
    def winograd_tiles(self) -> list[int]:
        """The sizes of output tile that it may have."""
        if not self.winograd_axes:
            return []
        return sorted(
            {2, min(4, _MOST_POINTS[len(self.winograd_axes) - 1] - self.winograd_taps + 1)}
        )

    @property
    def paired(self) -> bool:
        return self.windowed.pairing is not None

    def itemsize(self, tensor: Tensor) -> int:
        return self.dtypes[tensor.kind].itemsize * (2 if tensor.pairing else 1)

    @cached_property
    def pair_axis(self) -> str | None:
        """One that is summed over, and best one along which both operands have whole pairs."""
        ragged = []
        for axis in (*reversed([*self.phases]), "n") if self.computes_filter else "c":
            extent, reads = self.extents[axis], self.windowed.axes[axis]
            if not is_static(extent, reads.size) or extent == 1:
                continue
            pointwise, even = replace(reads, stride=0) == Access(extent, 0), extent % 2 == 0
            if pointwise and even:
                return axis
            # At an odd end a window would reach values that belong to no product.
            ragged += [axis] * (pointwise or (even and reads.size >= reads.step))
        return next(iter(ragged), None)

    def with_pairs(self, paired: bool = True) -> Nest:
        """The operands' elements are two neighbours along `pair_axis`, in one word."""
        if not (paired and (axis := self.pair_axis)):
            return self
        extent = self.extents[axis]
        changed = {tensor.kind: tensor.in_pairs(axis, extent) for tensor in self.operands}
        return replace(self, extents={**self.extents, axis: ceil_div(extent, 2)}, **changed)  # type: ignore[arg-type]

    def with_winograd(self, outputs: int) -> Nest:
        """A dilated axis holds `spacing` interleaved tiles at each position."""
        if not outputs:
            return self
        extents, windowed, plain = (
            dict(self.extents),
            dict(self.windowed.axes),
            dict(self.plain.axes),
        )
        for axis in self.winograd_axes:
            tile = outputs * self.phases[axis][0].spacing
            extents[axis] = ceil_div(extents[axis], tile)
            for axes in windowed, plain:
                at = axes[axis]
                axes[axis] = replace(at, step=tile * at.step, high=at.high + (tile - 1) * at.step)
        return replace(
            self,
            extents=extents,
            windowed=Tensor("windowed", windowed),
            plain=Tensor("plain", plain),
            winograd=outputs,
            transformed=self.winograd_axes,
        )


def _longest(strands: Sequence[Polyphase]) -> int:
    return max(strand.taps for strand in strands)


def nest_of(problem: GemmProblem) -> Nest:
    return _conv_nest(problem) if isinstance(problem, ConvProblem) else _matmul_nest(problem)


def _broadcast_strides(spec: TensorSpec) -> list[int]:
    return [stride if size != 1 else 0 for size, stride in zip(spec.shape, spec.strides)]


def _matmul_nest(problem: MatmulProblem) -> Nest:
    """A pointwise convolution along the rows, with a group for each matrix of a batch."""
    first, second = problem.operands[:2]
    groups, rows, depth = (1, *first.shape)[-3:]
    extents = {"n": 1, "g": groups, "w": rows, "c": depth, "k": second.shape[-1], "tw": 1}

    def strides(steps: Sequence[int], axes: str, unit: str = "n") -> dict[str, int]:
        return {unit: 0} | dict(zip(f"g{axes}", (0, *steps)[-3:]))

    def tensor(kind: str, steps: Mapping[str, int]) -> Tensor:
        return Tensor(kind, {axis: Access(extents[axis], step) for axis, step in steps.items()})

    return Nest(
        extents,
        {"w": [Phase(0, 1, 0, 1, 0, 1)]},
        tensor("windowed", strides(first.strides, "wc")),
        tensor("filter", strides(second.strides, "ck", unit="tw")),
        tensor("plain", strides(problem.result.strides, "wk")),
        False,
        tuple(strides(_broadcast_strides(extra), "wk") for extra in problem.extras),
        problem.dtype,
        {"windowed": first.dtype, "filter": second.dtype, "plain": problem.result.dtype},
    )


def _conv_nest(problem: ConvProblem) -> Nest:
    backward = problem.computes == "image"
    image_channel, feature_channel = ("k", "c") if backward else ("c", "k")
    extents = {
        "n": problem.batch,
        "g": problem.groups,
        image_channel: problem.image_channels,
        feature_channel: problem.feature_channels,
    }
    windows = dict(zip("dhw"[-len(problem.windows) :], problem.windows))

    def strides(steps: Sequence[int], channel: str) -> dict[str, int]:
        batch, step, *spatial = steps
        return {
            "n": batch,
            "g": step * extents[channel],
            channel: step,
            **dict(zip(windows, spatial)),
        }

    image, features = (
        strides(problem.image.strides, image_channel),
        strides(problem.features.strides, feature_channel),
    )
    # A weight gradient's only extra is its own sum so far.
    along_plain = () if problem.computes == "filter" else problem.extras
    extras = tuple(strides(_broadcast_strides(spec), "k") for spec in along_plain)
    outer, inner, *taps = problem.filter.strides
    filter = {
        "g": Access(problem.groups, outer * problem.feature_channels),
        feature_channel: Access(problem.feature_channels, outer),
        image_channel: Access(problem.image_channels, inner),
    }
    tap_strides = dict(zip(windows, taps))
    _merge_pointwise_axes(windows, extents, [image, features, *extras])

    windowed_strides, plain_strides = (features, image) if backward else (image, features)
    windowed = {axis: Access(extents[axis], windowed_strides[axis]) for axis in "ngc"}
    plain = {axis: Access(extents[axis], plain_strides[axis]) for axis in "ngk"}
    phases = {}
    for axis, window in windows.items():
        describe = _backward_axis if backward else _forward_axis
        extents[axis], phases[axis], windowed[axis], plain[axis] = describe(
            window, windowed_strides[axis], plain_strides[axis]
        )
        extents[tap_axis(axis)] = window.taps
        filter[tap_axis(axis)] = Access(window.taps, tap_strides[axis])
    kinds = ("plain", "filter", "windowed")[:: 1 if backward else -1]
    return Nest(
        extents,
        phases,
        Tensor("windowed", windowed),
        Tensor("filter", filter),
        Tensor("plain", plain),
        problem.computes == "filter",
        extras or (Tensor("filter", filter).strides,) * len(problem.extras),
        problem.dtype,
        {kind: problem.tensor(role).dtype for kind, role in zip(kinds, ROLES)},
    )


_Axis = tuple[int, list[Phase], Access, Access]


def _forward_axis(window: Window, image_stride: int, features_stride: int) -> _Axis:
    phase = Phase(0, window.taps, 0, 1, -window.pad, window.dilation)
    high = window.position(0, window.taps - 1)
    image = Access(window.image, image_stride, window.stride, -window.pad, high)
    if window.taps == 1 and not window.pad and image_stride != 1:
        # Leave out the rows that the stride never reads, so that staging does not copy them.
        image = Access(ceil_div(window.image, window.stride), image_stride * window.stride)
    return window.features, [phase], image, Access(window.features, features_stride)


def _backward_axis(window: Window, features_stride: int, image_stride: int) -> _Axis:
    phases = phases_of(window)
    reached = [p.feature + i * p.spacing for p in phases for i in range(p.taps)] or [0]
    features = Access(window.features, features_stride, 1, min(reached), max(reached))
    image = Access(window.image, image_stride, window.stride, 0, len(phases) - 1)
    return ceil_div(window.image, window.stride), phases, features, image


def _merge_pointwise_axes(
    windows: dict[str, Window], extents: dict[str, int], tensors: list[dict[str, int]]
) -> None:
    """Axes with no window, and the batch, become one long axis where memory allows: a GEMM."""

    def pointwise(size: int) -> Window:
        return Window(size, 1, size, 1, 1, 0)

    for axis, window in list(windows.items()):
        if len(windows) > 1 and replace(window, stride=1, dilation=1) == pointwise(1):
            del windows[axis]
    flat = [a for a, w in windows.items() if replace(w, dilation=1) == pointwise(w.image)]
    if not flat:
        return
    *others, inner = sorted(flat, key=lambda axis: -typical(tensors[0][axis]))
    for outer in [*reversed(others), "n"]:
        size = windows[inner].image
        if size == 1:
            for strides in tensors:
                strides[inner] = strides[outer]
        if all(strides[outer] == strides[inner] * size for strides in tensors):
            if outer == "n":
                windows[inner], extents["n"] = pointwise(size * extents["n"]), 1
            else:
                windows[inner] = pointwise(size * windows.pop(outer).image)
