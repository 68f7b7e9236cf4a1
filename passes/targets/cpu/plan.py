"""The block counts and scratch layouts that follow from a loop nest and its block sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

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
    """Return `ceil_div(extent, size)`, at least 1, as an expression that names each only once."""
    return clamped(clamped(extent - 1, 0) // size + 1, 1)


@dataclass(frozen=True)
class Layout:
    """The layout of a block in scratch memory. `sizes` has the outermost axis first."""

    sizes: Mapping[str, int]
    strides: Mapping[str, int]
    elements: int
    panels: Panels | None

    @classmethod
    @lru_cache(maxsize=4096)
    def of(
        cls, axes: tuple[tuple[str, int], ...], row_multiple: int, panel_width: int | None
    ) -> Layout:
        """Lay out `axes` in order, with the innermost padded to a multiple of `row_multiple`.

        With a `panel_width`, all that one register tile reads of the block is contiguous.
        """
        sizes = dict(axes)
        *outer, inner = sizes
        row = round_up(sizes[inner], row_multiple)
        cut = {inner: min(row, panel_width or row)}
        batch = {axis: sizes[axis] for axis in outer if axis in ("t", "g") and panel_width}
        rest = {axis: sizes[axis] for axis in outer if axis not in batch}
        strides: dict[str, int] = {}
        stride = 1
        nested = batch | {"panel": ceil_div(row, cut[inner])} | rest | cut
        for axis, size in reversed(nested.items()):
            if size > 1 and stride % _ALIASING_STRIDE == 0:
                stride += _CACHE_LINE
            strides[axis] = stride
            stride *= size
        panels = Panels(inner, cut[inner], strides.pop("panel"))
        elements = round_up(stride, _CACHE_LINE)
        return cls(sizes, strides, elements, panels if panels.width < row else None)

    def view(self, buffer: Buffer, start: Index) -> View:
        """Return a view of a block with this layout, at offset `start` in `buffer`."""
        return View(buffer, start, self.strides, padded=True, panels=self.panels)


@dataclass(frozen=True, eq=False)
class Plan:
    """A loop nest cut into cache blocks, with the counts and the layouts that follow.

    Under Winograd a block has two more axes: t, the point of the transform, and u, the tile. u
    counts through the batch and the transformed axes.
    """

    nest: Nest
    lane: str
    lanes: int
    # The register tile's size along the lanes.
    width: int
    block: Mapping[str, int]
    # With dynamic shapes: how much of a block a call uses, and the most Winograd tiles in one.
    steps: Mapping[str, int] = field(default_factory=dict)
    room_for_tiles: int = 0

    def size(self, axis: str) -> int:
        """Return a block's size along `axis`, or the whole extent if that axis is not blocked."""
        return self.block.get(axis) or self.nest.extents[axis]

    @property
    def tiles(self) -> int:
        """The most Winograd tiles that a block holds."""
        return self.room_for_tiles or math.prod(self.tile_counts.values())

    @cached_property
    def counts(self) -> dict[str, int]:
        """The number of blocks along each axis, in the order in which the axes are visited."""
        extents = self.nest.extents
        counts = {axis: ceil_div(extents[axis], size) for axis, size in self.block.items()}
        return counts | {axis: parts_of(extents[axis], step) for axis, step in self.steps.items()}

    @remembered
    def counts_of(self, tensor: Tensor) -> dict[str, int]:
        """Return the number of blocks along each blocked axis of `tensor`."""
        return {axis: count for axis, count in self.counts.items() if axis in tensor.axes}

    @cached_property
    def chunk_counts(self) -> dict[str, int]:
        """The number of blocks along each reduced axis."""
        return {a: count for a, count in self.counts.items() if a not in self.nest.result.axes}

    @cached_property
    def chunks(self) -> int:
        """The number of chunks (blocks along K) that each result block accumulates."""
        return math.prod(self.chunk_counts.values())

    @cached_property
    def result_blocks(self) -> int:
        """The number of blocks in the result."""
        return math.prod(self.counts_of(self.nest.result).values())

    @remembered
    def reuse(self, operand: Tensor) -> int:
        """Return how many result blocks in a row read the same block of `operand`."""
        reuse = 1
        for axis, count in reversed(self.counts_of(self.nest.result).items()):
            if self.chunks != 1 or (count != 1 and axis in operand.axes):
                break
            reuse *= count
        return reuse

    @remembered
    def spans(self, tensor: Tensor) -> dict[str, int]:
        """Return how many elements a block touches on each axis, in the tensor's memory order."""
        return {axis: tensor.axes[axis].span(self.size(axis)) for axis in tensor.memory_order}

    def vector_axis(self, tensor: Tensor) -> str | None:
        """Return the axis that must be innermost in scratch, or None for a broadcast tensor."""
        if self.nest.winograd and tensor.kind != "filter" and self.lane != "g":
            return "c" if tensor.kind == "windowed" else "k"
        return self.lane if self.lane in tensor.axes else None

    @remembered
    def staged_layout(self, tensor: Tensor) -> Layout:
        """Return the layout of a block of `tensor` in scratch, before any Winograd transform."""
        spans, inner = self.spans(tensor), self.vector_axis(tensor)
        order = list(spans)
        if inner and tensor.kind == "filter":
            order = ["g", *map(tap_axis, self.nest.phases), "c", "k"]
        order.sort(key=lambda axis: axis == inner)
        panel_width = None if self.nest.winograd else self._panel_width(tensor)
        axes = tuple((axis, spans[axis]) for axis in order)
        return Layout.of(axes, self.lanes if inner else 1, panel_width)

    def _panel_width(self, tensor: Tensor) -> int | None:
        """Return the width of the panels that an operand is packed in, or None if it has none.

        Windows along the lanes would straddle panels, and groups share no operand.
        """
        access = tensor.axes.get(self.lane)
        plain = access and (access.step, access.low, access.high) == (1, 0, 0)
        fits = plain and self.lane not in self.overhanging(tensor) and self.lane != "g"
        return self.width if fits and tensor is not self.nest.result else None

    @cached_property
    def tile_counts(self) -> dict[str, int]:
        """The extents that u counts through. `q<axis>` picks a dilated axis's interleaved tile."""
        counts = {"n": self.block["n"]}
        for axis in self.nest.transformed:
            counts |= {axis: self.block[axis], f"q{axis}": self.nest.phases[axis][0].spacing}
        return counts

    @remembered
    def transformed_layout(self, tensor: Tensor) -> Layout:
        """Return the layout of a block of `tensor` in Winograd's form."""
        spans, inner = self.spans(tensor), self.vector_axis(tensor)
        gone = ("n", *self.nest.transformed, *map(tap_axis, self.nest.transformed))
        sizes = {"t": self.nest.points} | {axis: n for axis, n in spans.items() if axis not in gone}
        if tensor.kind != "filter":
            sizes["u"] = self.tiles
        order = sorted(sizes, key=lambda axis: (axis == inner, axis in ("u", "c", "k")))
        axes = tuple((axis, sizes[axis]) for axis in order)
        return Layout.of(axes, self.lanes, self._panel_width(tensor))

    def layout(self, tensor: Tensor) -> Layout:
        """Return the layout in which register tiles see a tensor that is not used in place."""
        return self.transformed_layout(tensor) if self.nest.winograd else self.staged_layout(tensor)

    @remembered
    def pixel_layout(self, tensor: Tensor) -> Layout:
        """Return the layout of a staged block without its channel axes."""
        sizes = self.staged_layout(tensor).sizes
        axes = tuple((axis, n) for axis, n in sizes.items() if axis not in ("c", "k"))
        return Layout.of(axes, self.lanes if self.lane == "g" else 1, None)

    def keeps_magnitudes(self, tensor: Tensor) -> bool:
        """Return whether each pixel's magnitude is kept after a block. See `magnitudes.py`."""
        return self.nest.rounds_tiles and tensor in self.nest.operands and tensor.kind != "filter"

    def room_for(self, tensor: Tensor) -> int:
        """Return how many floats a block takes in scratch, or when it is packed."""
        behind = self.pixel_layout(tensor).elements if self.keeps_magnitudes(tensor) else 0
        return self.layout(tensor).elements + behind

    def staging_of(self, tensor: Tensor) -> Hashable:
        """Return a key of all that staging `tensor` depends on, so that layers share the kernel."""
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
        """Return the axes along which the loops go past the tensor's edges."""
        return [a for a, at in tensor.axes.items() if not at.stays_inside(self.nest.extents[a])]

    def allows_in_place(self, tensor: Tensor) -> bool:
        """Return whether the register tiles can use `tensor` in its own memory, with no copy."""
        nest, overhanging = self.nest, self.overhanging(tensor)
        # A window's products with the padding can be skipped, but only a whole vector at a time.
        inside = self.lane not in overhanging if tensor is nest.windowed else not overhanging
        # Partial sums must stay in the accumulators' dtype.
        is_wide = nest.dtypes[tensor.kind] == nest.dtype.accumulator
        rounds = tensor is nest.result and not is_wide and self.chunks != 1
        ragged = tensor.pairing and tensor.pairing.seconds
        return inside and not (rounds or ragged or nest.winograd)
