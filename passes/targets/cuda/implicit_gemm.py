"""A convolution or a matmul as an implicit GEMM whose operands are read 16 bytes at a time.

The rows belong to the windowed operand and the columns are the channel axis "k", as in
`gpu.gemm_plan`. A *chunk* is the 16 bytes of one cp.async. A *line* is the 128 bytes of one row of
a shared-memory tile, and one K step is one line long.

With a *halo*, the windowed operand's tile also holds the pixels that its taps reach beyond the
block. Each tap then reads the same tile at another row offset, so a pixel is loaded once for all of
its taps.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from stridewise.core.sizes import common_factor
from stridewise.passes.kernels.gemm.addressing import Phases, loop_extents, vector_width
from stridewise.passes.kernels.gemm.nest import Nest, tap_axis
from stridewise.passes.targets.cuda.dimension import Dimension
from stridewise.passes.targets.cuda.operands import CHUNK_BYTES, Operand, arrange_operands, axes_of
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS, SIDES, K

LINE_BYTES = 128
# A thread applies the epilogue to at most this many results for one store.
_MOST_STORED = 8


@dataclass(frozen=True, eq=False)
class ImplicitGemm:
    """The GEMM view of a nest: its dimensions, how its operands are read, and any halo."""

    # With a halo, its extents include the positions that lie between two lines of the image.
    nest: Nest
    operands: Mapping[str, Operand]
    # For each dimension, the axes that packed operands hold as one padded run.
    runs: Mapping[str, tuple[str, ...]]
    # The spatial axes that have a halo.
    halo: tuple[str, ...] = ()

    @property
    def element_bytes(self) -> int:
        """The size of an operand's element."""
        return self.nest.dtype.itemsize

    @property
    def chunk(self) -> int:
        """The number of elements in one 16-byte copy."""
        return CHUNK_BYTES // self.element_bytes

    @property
    def line(self) -> int:
        """The number of elements in a line of a shared-memory tile, and so in one K step."""
        return LINE_BYTES // self.element_bytes

    def dimensions(self, phases: Phases) -> dict[str, Dimension]:
        """Return the rows, the columns and K of one phase."""
        extents, dimensions = loop_extents(self.nest, phases), {}
        for name, axes in axes_of(self.nest).items():
            run = self.runs.get(name, ())
            outer = {axis: extents[axis] for axis in axes if axis not in run}
            multiple = self.chunk if run else 1
            dimensions[name] = Dimension(outer, {axis: extents[axis] for axis in run}, multiple)
        return dimensions

    @cached_property
    def every_phase(self) -> list[Phases]:
        """All combinations of one phase for each spatial axis."""
        choices = itertools.product(*self.nest.phases.values())
        return [dict(zip(self.nest.phases, chosen)) for chosen in choices]

    @cached_property
    def sides(self) -> dict[str, Dimension]:
        """The dimensions of the rows and the columns, which are the same in every phase."""
        dimensions = self.dimensions(self.every_phase[0])
        return {side: dimensions[side] for side in SIDES}

    @cached_property
    def k_sizes(self) -> list[int]:
        """The size of K in each phase."""
        return [self.dimensions(phases)[K].size for phases in self.every_phase]

    @cached_property
    def memory_bytes(self) -> int:
        """The bytes of the result and of both operands, after any packing."""
        read = (o.packing.elements if o.packing else o.tensor.size for o in self.operands.values())
        return self.element_bytes * (sum(read) + self.nest.result.size)

    @cached_property
    def packed_bytes(self) -> int:
        """The bytes that the packing launches read and write."""
        packings = (operand.packing for operand in self.operands.values() if operand.packing)
        return self.element_bytes * sum(each.source_elements + each.elements for each in packings)

    @cached_property
    def is_gathered(self) -> bool:
        """Whether the windowed operand needs im2col addressing, unlike a plain matrix."""
        nest = self.nest
        return any(
            nest.extents[tap_axis(axis)] > 1
            or len(nest.phases) > 1
            or phases[0].feature
            or nest.extents["n"] != 1
            for axis, phases in nest.phases.items()
        )

    @cached_property
    def result_order(self) -> tuple[str, str]:
        """The two sides, ending with the one along which the result is contiguous."""
        order = [axis for axis in self.nest.result.memory_order if axis != "g"]
        return (ROWS, COLUMNS) if order[-1] == "k" else (COLUMNS, ROWS)

    @cached_property
    def result_width(self) -> int:
        """The number of elements in one store to the result."""
        fast = self.sides[self.result_order[1]]
        most = min(self.chunk, _MOST_STORED, CHUNK_BYTES // self.nest.itemsize(self.nest.result))
        width = vector_width(self.nest, self.nest.result, fast.axes, most)
        return common_factor(width, fast.run_length) if fast.has_gaps else width

    def halo_steps(self, phases: Phases) -> dict[str, int]:
        """Return for each tap axis of the halo how many rows further on its next tap reads."""
        steps, pitch = {}, 1
        for axis in reversed(self.halo):
            steps[tap_axis(axis)] = phases[axis].spacing * pitch
            pitch *= self.nest.extents[axis]
        return dict(reversed(steps.items()))

    def halo_taps(self, phases: Phases) -> Dimension:
        """Return the taps that share one tile of the image, as a dimension."""
        return Dimension({tap_axis(axis): phases[axis].taps for axis in self.halo})

    @cached_property
    def halo_tap_counts(self) -> list[int]:
        """The number of taps that share one tile of the image, in each phase."""
        return [self.halo_taps(phases).size for phases in self.every_phase]

    @cached_property
    def mean_halo_taps(self) -> float:
        """The number of taps that share one tile, averaged over the phases. It is at least 1."""
        return max(statistics.fmean(self.halo_tap_counts), 1)

    @cached_property
    def halo_rows(self) -> int:
        """The number of rows that the taps reach past a block's last row."""
        return max(
            sum(
                max(taps - 1, 0) * self.halo_steps(phases)[axis]
                for axis, taps in self.halo_taps(phases).outer.items()
            )
            for phases in self.every_phase
        )

    @cached_property
    def most_halo(self) -> int:
        """The number of innermost spatial axes that can have a halo."""
        nest, image = self.nest, self.operands[ROWS]
        if nest.computes_filter or image.transposed or nest.extents["c"] % self.line:
            return 0
        inner_first = list(nest.phases)[::-1]
        dense = itertools.takewhile(lambda axis: nest.windowed.axes[axis].step == 1, inner_first)
        taps = [nest.extents[tap_axis(axis)] for axis in dense]
        return max((number for number, n in enumerate(taps, 1) if n > 1), default=0)

    def with_halo(self, count: int) -> ImplicitGemm:
        """Return this GEMM with a halo on its `count` innermost spatial axes.

        The rows are renumbered so that each tap is the same distance away for every pixel.
        """
        if not count:
            return self
        axes = tuple(self.nest.phases)[-count:]
        extents = {**self.nest.extents, **{axis: _span(self.nest, axis) for axis in axes}}
        return replace(self, nest=replace(self.nest, extents=extents), halo=axes)


def _span(nest: Nest, axis: str) -> int:
    """Return the positions from one line of the image to the next, under a halo.

    Neighbouring lines share their padding where both would read zeros.
    """
    extent, size, spans = nest.extents[axis], nest.windowed.axes[axis].size, []
    for phase in nest.phases[axis]:
        apart = extent + max(phase.taps - 1, 0) * phase.spacing
        spans.append(min(apart, max(extent, size - phase.feature, apart + phase.feature)))
    return max(spans)


def implicit_gemm(nest: Nest, rounds_columns: bool = False) -> ImplicitGemm:
    """Return the GEMM view of a nest, with no halo. `arrange_operands` explains the flag."""
    return ImplicitGemm(*arrange_operands(nest, rounds_columns))
