"""The sizes and scratch layouts that follow from a nest and its blocks."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from stridewise.core.dtypes import F32
from stridewise.core.sizes import clamped
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, ceil_div, round_up
from stridewise.passes.kernels.gemm.nest import Nest, Tensor, tap_axis
from stridewise.passes.targets.cpu.memo import remembered
from stridewise.passes.targets.cpu.view import Panels, View

# Rows that lie a multiple of this many floats apart fall into few sets of the L1 cache.
_ALIASING_STRIDE = 128
_CACHE_LINE = 16


def parts_of(extent: int, size: int) -> int:
    """As `ceil_div`, in a form that names each of them once."""
    return clamped(clamped(extent - 1, 0) // size + 1, 1)


@dataclass(frozen=True)
class Layout:
    """A block in scratch memory. `sizes` has the outermost axis first."""

    sizes: Mapping[str, int]
    strides: Mapping[str, int]
    elements: int
    panels: Panels | None

    @classmethod
    @lru_cache(maxsize=4096)
    def of(
        cls, axes: tuple[tuple[str, int], ...], row_multiple: int, panel_width: int | None
    ) -> Layout:
        """With a `panel_width`, all that one register tile reads of the block is contiguous."""
        sizes = dict(axes)
        *outer, inner = sizes
        row = round_up(sizes[inner], row_multiple)
        cut = {inner: min(row, panel_width or row)}
        batch = {axis: sizes[axis] for axis in outer if axis in ("t", "g") and panel_width}
        rest = {axis: sizes[axis] for axis in outer if axis not in batch}
        strides: dict[str, int] = {}
        stride = 1
        for axis, size in reversed(
            (batch | {"panel": ceil_div(row, cut[inner])} | rest | cut).items()
        ):
            if size > 1 and stride % _ALIASING_STRIDE == 0:
                stride += _CACHE_LINE
            strides[axis] = stride
            stride *= size
        panels = Panels(inner, cut[inner], strides.pop("panel"))
        return cls(
            sizes, strides, round_up(stride, _CACHE_LINE), panels if panels.width < row else None
        )

    def view(self, buffer: Buffer, start: Index) -> View:
        return View(buffer, start, self.strides, padded=True, panels=self.panels)


@dataclass(frozen=True, eq=False)
class Plan:
    """Under Winograd a block has two more axes: t, the point of the transform, and u, the tile.

    u counts through the batch and the transformed axes.
    """

    nest: Nest
    lane: str
    lanes: int
    # The register tile's size along the lanes.
    width: int
    block: Mapping[str, int]
    # Where sizes change: how much of a block a call uses, and the most tiles that this comes to.
    steps: Mapping[str, int] = field(default_factory=dict)
    room_for_tiles: int = 0

    def size(self, axis: str) -> int:
        return self.block.get(axis) or self.nest.extents[axis]

    @property
    def tiles(self) -> int:
        return self.room_for_tiles or math.prod(self.tile_counts.values())

    @cached_property
    def counts(self) -> dict[str, int]:
        """Blocks along each axis, in the order in which they are visited."""
        extents = self.nest.extents
        counts = {axis: ceil_div(extents[axis], size) for axis, size in self.block.items()}
        return counts | {axis: parts_of(extents[axis], step) for axis, step in self.steps.items()}

    @remembered
    def counts_of(self, tensor: Tensor) -> dict[str, int]:
        return {axis: count for axis, count in self.counts.items() if axis in tensor.axes}

    @cached_property
    def chunk_counts(self) -> dict[str, int]:
        """Blocks along the axes that are summed over."""
        return {a: count for a, count in self.counts.items() if a not in self.nest.result.axes}

    @cached_property
    def chunks(self) -> int:
        return math.prod(self.chunk_counts.values())

    @cached_property
    def result_blocks(self) -> int:
        return math.prod(self.counts_of(self.nest.result).values())

    @remembered
    def reuse(self, operand: Tensor) -> int:
        """How many result blocks in a row read the same block of `operand`."""
        reuse = 1
        for axis, count in reversed(self.counts_of(self.nest.result).items()):
            if self.chunks != 1 or (count != 1 and axis in operand.axes):
                break
            reuse *= count
        return reuse

    @remembered
    def spans(self, tensor: Tensor) -> dict[str, int]:
        """The elements that a block touches along each axis, in the tensor's memory order."""
        return {axis: tensor.axes[axis].span(self.size(axis)) for axis in tensor.memory_order}

    def vector_axis(self, tensor: Tensor) -> str | None:
        """The axis that must be innermost in scratch; none if the tensor is only broadcast."""
        if self.nest.winograd and tensor.kind != "filter" and self.lane != "g":
            return "c" if tensor.kind == "windowed" else "k"
        return self.lane if self.lane in tensor.axes else None

    @remembered
    def staged_layout(self, tensor: Tensor) -> Layout:
        spans, inner = self.spans(tensor), self.vector_axis(tensor)
        order = list(spans)
        if inner and tensor.kind == "filter":
            order = ["g", *map(tap_axis, self.nest.phases), "c", "k"]
        order.sort(key=lambda axis: axis == inner)
        panel_width = None if self.nest.winograd else self._panel_width(tensor)
        return Layout.of(
            tuple((a, spans[a]) for a in order), self.lanes if inner else 1, panel_width
        )

    def _panel_width(self, tensor: Tensor) -> int | None:
        """Windows along the lanes would straddle panels, and groups share no operand."""
        access = tensor.axes.get(self.lane)
        plain = access and (access.step, access.low, access.high) == (1, 0, 0)
        fits = plain and self.lane not in self.overhanging(tensor) and self.lane != "g"
        return self.width if fits and tensor is not self.nest.result else None

    @cached_property
    def tile_counts(self) -> dict[str, int]:
        """What u counts through. `q<axis>` tells apart the interleaved tiles of a dilated axis."""
        counts = {"n": self.block["n"]}
        for axis in self.nest.transformed:
            counts |= {axis: self.block[axis], f"q{axis}": self.nest.phases[axis][0].spacing}
        return counts

    @remembered
    def transformed_layout(self, tensor: Tensor) -> Layout:
        spans, inner = self.spans(tensor), self.vector_axis(tensor)
        gone = ("n", *self.nest.transformed, *map(tap_axis, self.nest.transformed))
        sizes = {"t": self.nest.points} | {axis: n for axis, n in spans.items() if axis not in gone}
        if tensor.kind != "filter":
            sizes["u"] = self.tiles
        order = sorted(sizes, key=lambda axis: (axis == inner, axis in ("u", "c", "k")))
        return Layout.of(
            tuple((axis, sizes[axis]) for axis in order), self.lanes, self._panel_width(tensor)
        )

    def layout(self, tensor: Tensor) -> Layout:
        """The form in which the register tiles see a tensor that is not used in place."""
        return self.transformed_layout(tensor) if self.nest.winograd else self.staged_layout(tensor)

    @remembered
    def pixel_layout(self, tensor: Tensor) -> Layout:
        """A staged block without its channels."""
        sizes = self.staged_layout(tensor).sizes
        axes = tuple((axis, n) for axis, n in sizes.items() if axis not in ("c", "k"))
        return Layout.of(axes, self.lanes if self.lane == "g" else 1, None)

    def keeps_magnitudes(self, tensor: Tensor) -> bool:
        """Whether the largest of each pixel is kept behind a block of it. See `magnitudes.py`."""
        return bool(self.nest.winograd) and tensor in self.nest.operands and tensor.kind != "filter"

    def room_for(self, tensor: Tensor) -> int:
        """The elements that a block takes in scratch, or when it is packed."""
        behind = self.pixel_layout(tensor).elements if self.keeps_magnitudes(tensor) else 0
        return self.layout(tensor).elements + behind

    def staging_of(self, tensor: Tensor) -> Hashable:
        """All that staging its blocks depends on, so that layers can share the kernel."""
        nest = self.nest
        axes = [
            (a, at, nest.extents[a], self.size(a), self.steps.get(a))
            for a, at in tensor.axes.items()
        ]
        forms = self.staged_layout(tensor), self.layout(tensor), self.vector_axis(tensor)
        tiles = nest.winograd, nest.transformed, nest.phases if nest.winograd else None
        axes += [tensor.pairing] * nest.paired  # type: ignore[list-item]
        return tensor.kind, axes, [*self.counts_of(tensor)], forms, tiles  # type: ignore[return-value]

    @remembered
    def overhanging(self, tensor: Tensor) -> list[str]:
        """The axes along which the loops go past the tensor's edges."""
        return [a for a, at in tensor.axes.items() if not at.stays_inside(self.nest.extents[a])]

    def allows_in_place(self, tensor: Tensor) -> bool:
        nest, overhanging = self.nest, self.overhanging(tensor)
        # A window's products with the padding can be skipped, but only a whole vector at a time.
        inside = self.lane not in overhanging if tensor is nest.windowed else not overhanging
        # Partial sums must stay in f32.
        rounds = tensor is nest.result and nest.dtypes[tensor.kind] != F32 and self.chunks != 1
        ragged = tensor.pairing and tensor.pairing.seconds
        return inside and not (rounds or ragged or nest.winograd)
