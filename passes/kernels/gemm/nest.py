"""The *nest*: a convolution or matmul described as loops over named axes.

A nest has three tensors. The *windowed* one is read through the filter's taps, the *filter* holds
the weights, and the *plain* one has an element for each loop position. In a forward convolution
they are the input, the weight and the output:

    plain[n, g, k, h] = sum over c, th of
        windowed[n, g, c, h * stride + th * dilation - pad] * filter[g, k, c, th]

n is the batch and g the group. c is the windowed tensor's channel, and k the plain one's. Each
spatial axis has a position (d, h, w) and a tap (td, th, tw). An input gradient is described as a
forward convolution for each `Phase`, so there are only two kinds of nest: one computes the plain
tensor, and one the filter.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from stridewise.core.dtypes import I8, DType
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

# The (taps, stride) that Winograd takes. Where a filter's axes differ, the first listed one wins.
_WINOGRAD_WINDOWS = ((3, 1), (5, 1), (7, 1), (4, 1), *((taps, 2) for taps in range(3, 9)))
# The most points in a transform of one axis, and of two, where the rounding errors multiply.
_MOST_POINTS = (8, 6)


def listed(sizes: Mapping[str, int]) -> str:
    """Format the sizes above 1 for display, as in `k=16,w=4`."""
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "1"


def tap_axis(axis: str) -> str:
    """Return the name of the loop over a spatial axis's filter taps: `th` for `h`."""
    return f"t{axis}"


@dataclass(frozen=True)
class Access:
    """How a loop touches one axis of a tensor, which has this `size` and `stride`.

    Loop position `j` touches the coordinates from `j * step + low` to `j * step + high`.
    """

    size: int
    stride: int
    step: int = 1
    low: int = 0
    high: int = 0

    def span(self, positions: int) -> int:
        """Return the length of the range that so many consecutive loop positions touch."""
        return (positions - 1) * self.step + self.high - self.low + 1

    def stays_inside(self, positions: int) -> bool:
        """Return whether the first `positions` loop positions are sure to touch no padding."""
        return self.low >= 0 and at_most(self.low + self.span(positions), self.size)


@dataclass(frozen=True)
class Pairing:
    """How a tensor's elements pair up along `axis`, for instructions that multiply two at once.

    The elements of a pair lie `apart` elements from each other in memory. A "pair" of bytes may
    also have four `members`, or just one.
    """

    axis: str
    apart: int
    # The half-open range of the pairs whose second element exists, or None if all are whole.
    seconds: tuple[int, int] | None = None
    members: int = 2
    # How many members a pair has that lies beyond `seconds`.
    last: int = 1

    @property
    def is_word(self) -> bool:
        """Whether every pair is whole and contiguous. The tensor's strides then count pairs."""
        return self.members == 1 or (self.apart == 1 and not self.seconds)


@dataclass(frozen=True, eq=False)
class Tensor:
    """One of a nest's tensors, with an `Access` for each of its axes.

    `kind` is "windowed" (read through the taps), "filter" or "plain".
    """

    kind: str
    axes: Mapping[str, Access]
    # This is set if each element is a pair of bf16 values, or of bytes.
    pairing: Pairing | None = None

    @cached_property
    def memory_order(self) -> list[str]:
        """The axes from outermost to innermost, with those of size 1 first."""
        return sorted(
            self.axes,
            key=lambda axis: (self.axes[axis].size != 1, -typical(self.axes[axis].stride)),
        )

    @property
    def innermost(self) -> str:
        """The axis with the smallest stride, among those longer than 1."""
        return self.memory_order[-1]

    @cached_property
    def size(self) -> int:
        """The number of logical elements."""
        return math.prod(access.size for access in self.axes.values())

    @cached_property
    def elements(self) -> int:
        """The length in memory from the first element to the last, including any gaps."""
        return 1 + sum((access.size - 1) * access.stride for access in self.axes.values())

    @cached_property
    def strides(self) -> dict[str, int]:
        """The stride of each axis, in elements."""
        return {axis: access.stride for axis, access in self.axes.items()}

    def in_pairs(self, axis: str, positions: int, members: int) -> Tensor:
        """Return a view whose elements are the pairs that adjacent positions along `axis` read."""
        at = self.axes[axis]
        if members == 1:
            return replace(self, pairing=Pairing(axis, 0, members=1))
        if replace(at, stride=0) != Access(positions, 0):
            pairing = Pairing(axis, at.step * at.stride, (-at.step, at.size - at.step))
            return Tensor(self.kind, {**self.axes, axis: replace(at, step=2 * at.step)}, pairing)
        whole, last = divmod(positions, members)
        pairing = Pairing(axis, at.stride, (0, whole) if last else None, members, last)
        axes = {**self.axes, axis: Access(ceil_div(positions, members), members * at.stride)}
        if pairing.is_word:
            axes = {a: replace(each, stride=each.stride // members) for a, each in axes.items()}
        return Tensor(self.kind, axes, pairing)


@dataclass(frozen=True, eq=False)
class Nest:
    """The loops of a convolution or matmul, and how they access its three tensors.

    `extents` holds each loop's trip count, and `phases` the phases of each spatial axis.
    """

    extents: Mapping[str, int]
    phases: Mapping[str, list[Phase]]
    windowed: Tensor
    filter: Tensor
    plain: Tensor
    computes_filter: bool
    # The strides of the epilogue's tensors, along the result's axes.
    extras: tuple[Mapping[str, int], ...]
    # The dtype in which it multiplies, and that of each tensor, by its kind.
    dtype: DType
    dtypes: Mapping[str, DType]
    # Winograd's output tile size (0 for none), and the spatial axes whose loops then count tiles.
    winograd: int = 0
    transformed: Mapping[str, Sequence[Polyphase]] = field(default_factory=dict)

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        """The two tensors that are multiplied, with the windowed one first."""
        return self.windowed, self.plain if self.computes_filter else self.filter

    @property
    def result(self) -> Tensor:
        """The tensor that is computed: the filter for a weight gradient, else the plain one."""
        return self.filter if self.computes_filter else self.plain

    @cached_property
    def points(self) -> int:
        """The number of elements in a tile after Winograd's transform, or 1 without Winograd."""
        return math.prod(map(self.points_along, self.transformed))

    def points_along(self, axis: str) -> int:
        """Return a transformed tile's size along one axis, over all its polyphase components."""
        return sum(component.points(self.winograd) for component in self.transformed[axis])

    @cached_property
    def blocked_axes(self) -> list[str]:
        """The axes that a schedule may cut into blocks. Taps are never split between blocks."""
        return ["n", "g", "k", "c", *self.phases]

    @cached_property
    def causal_axes(self) -> list[str]:
        """The axes along which a later input must not affect a result, even by its rounding.

        An unpadded axis counts if it alone has several taps, since its caller may have padded one
        side.
        """
        tapped = [axis for axis in self.phases if self.extents[tap_axis(axis)] > 1]
        found = []
        for axis in () if self.computes_filter else tapped:
            reads, forward = self.windowed.axes[axis], self.phases[axis][0].tap_step > 0
            written = self.plain.axes[axis].size
            reads, extent, size = with_sizes((reads, self.extents[axis], written))
            lone, keeps_size = len(tapped) == 1, size <= reads.size
            unpadded = forward and lone and reads.stays_inside(extent)
            if unpadded or (reads.high <= 0 and (forward or lone or keeps_size)):
                found.append(axis)
        return found

    @cached_property
    def winograd_axes(self) -> dict[str, list[Polyphase]]:
        """The spatial axes that Winograd can transform, each with its polyphase components.

        These are the last two suitable axes at most, and may be none.
        """
        found = {axis: parts for axis in self.phases if (parts := self._polyphases(axis))}
        for window in _WINOGRAD_WINDOWS:
            fitting = [a for a in found if (self.extents[tap_axis(a)], len(found[a])) == window]
            if fitting:
                axes = fitting[-2 if _longest(found[fitting[0]]) < _MOST_POINTS[1] else -1 :]
                dense = all(len(self.phases[a]) == 1 for a in self.phases if a not in axes)
                return {axis: found[axis] for axis in axes if dense}
        return {}

    def _polyphases(self, axis: str) -> list[Polyphase]:
        reads, writes = self.windowed.axes[axis], self.plain.axes[axis]
        # A lone strided axis is causal if no result reads past its own stride.
        lone = sum(self.extents[tap_axis(each)] > 1 for each in self.phases) == 1
        by_frames = lone and reads.high < reads.step and not self.computes_filter
        if axis in self.causal_axes or by_frames:
            return []
        return polyphases_of(self.phases[axis], reads.step, writes.step)

    @property
    def winograd_taps(self) -> int:
        """The number of taps in the longest polyphase component."""
        return max(map(_longest, (self.transformed or self.winograd_axes).values()), default=1)

    @property
    def winograd_tiles(self) -> list[int]:
        """The output tile sizes with which Winograd's algorithm may run."""
        if not self.winograd_axes:
            return []
        largest = _MOST_POINTS[len(self.winograd_axes) - 1] - self.winograd_taps + 1
        return sorted({2, min(4, largest)})

    @property
    def paired(self) -> bool:
        """Whether the operands' elements are pairs, as `with_pairs` makes them."""
        return self.windowed.pairing is not None

    @property
    def rounds_tiles(self) -> bool:
        """Whether Winograd's algorithm lets a rounding error spread over a tile."""
        return bool(self.winograd) and self.dtype.is_float

    @property
    def members(self) -> int:
        """The number of products in one step of the reduction."""
        return self.windowed.pairing.members if self.windowed.pairing else 1

    def itemsize(self, tensor: Tensor) -> int:
        """Return the bytes in one of a tensor's elements, which may be a pair."""
        return self.dtypes[tensor.kind].itemsize * (tensor.pairing.members if tensor.pairing else 1)

    @cached_property
    def pair_axis(self) -> str | None:
        """The reduction axis along which to pair elements, or None if none will do.

        One along which both operands have only whole pairs is preferred.
        """
        ragged = []
        for axis in (*reversed([*self.phases]), "n") if self.computes_filter else "c":
            extent, reads = self.extents[axis], self.windowed.axes[axis]
            if not is_static(extent, reads.size) or extent == 1:
                continue
            pointwise, even = replace(reads, stride=0) == Access(extent, 0), extent % 2 == 0
            if pointwise and even:
                return axis
            # With an odd extent, the last pair's window would reach values outside the reduction.
            ragged += [axis] * (pointwise or (even and reads.size >= reads.step))
        return next(iter(ragged), None)

    def with_pairs(self, paired: bool = True, quads: bool = False) -> Nest:
        """Return the nest whose operands hold two neighbours along `pair_axis` in each element.

        Bytes may go in `quads`. Where no axis will do, each is a pair with one member.
        """
        if not (paired and (self.pair_axis or self.dtype == I8)):
            return self
        axis, members = (self.pair_axis, 4 if quads else 2) if self.pair_axis else ("c", 1)
        extent = self.extents[axis]
        changed = {tensor.kind: tensor.in_pairs(axis, extent, members) for tensor in self.operands}
        return replace(self, extents={**self.extents, axis: ceil_div(extent, members)}, **changed)  # type: ignore[arg-type]

    def with_winograd(self, outputs: int) -> Nest:
        """Return the nest whose loops step over Winograd tiles of `outputs`, or itself for 0.

        A dilated axis holds `spacing` interleaved tiles at each position.
        """
        if not outputs:
            return self
        extents = dict(self.extents)
        windowed, plain = dict(self.windowed.axes), dict(self.plain.axes)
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


def _longest(components: Sequence[Polyphase]) -> int:
    return max(component.taps for component in components)


def nest_of(problem: GemmProblem) -> Nest:
    """Return the loop nest of a convolution or matmul."""
    return _conv_nest(problem) if isinstance(problem, ConvProblem) else _matmul_nest(problem)


def _broadcast_strides(spec: TensorSpec) -> list[int]:
    return [stride if size != 1 else 0 for size, stride in zip(spec.shape, spec.strides)]


def _matmul_nest(problem: MatmulProblem) -> Nest:
    """Describe a matmul as a pointwise convolution along its rows, with its batch as groups."""
    first, second = problem.operands[:2]
    groups, rows, channels = (1, *first.shape)[-3:]
    extents = {"n": 1, "g": groups, "w": rows, "c": channels, "k": second.shape[-1], "tw": 1}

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
        leading = {"n": batch, "g": step * extents[channel], channel: step}
        return leading | dict(zip(windows, spatial))

    image = strides(problem.image.strides, image_channel)
    features = strides(problem.features.strides, feature_channel)
    # A weight gradient's only extra is the gradient accumulated so far, laid out as the filter.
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
    """Merge the pointwise axes and the batch into one long axis, where the strides allow.

    That makes a 1x1 convolution a plain GEMM. All three arguments are updated in place.
    """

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
