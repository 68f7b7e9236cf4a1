"""A convolution or a matrix product as a GEMM whose operands are read 16 bytes at a time.

The rows belong to the windowed operand and the columns are k, as in `gemm_plan`.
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
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, DEPTH, ROWS, SIDES

LINE_BYTES = 128


@dataclass(frozen=True, eq=False)
class ImplicitGemm:
    # With a halo, its extents include the positions that lie between two lines of the image.
    nest: Nest
    operands: Mapping[str, Operand]
    # For each dimension, the axes that packed operands hold as one padded run.
    runs: Mapping[str, tuple[str, ...]]
    halo: tuple[str, ...] = ()

    @property
    def element_bytes(self) -> int:
        return self.nest.dtype.itemsize

    @property
    def chunk(self) -> int:
        """The elements in one copy."""
        return CHUNK_BYTES // self.element_bytes

    @property
    def line(self) -> int:
        """The elements in a line of a panel, which is also the depth of a step."""
        return LINE_BYTES // self.element_bytes

    def dimensions(self, phases: Phases) -> dict[str, Dimension]:
        extents, dimensions = loop_extents(self.nest, phases), {}
        for name, axes in axes_of(self.nest).items():
            run = self.runs.get(name, ())
            outer = {axis: extents[axis] for axis in axes if axis not in run}
            multiple = self.chunk if run else 1
            dimensions[name] = Dimension(outer, {axis: extents[axis] for axis in run}, multiple)
        return dimensions

    @cached_property
    def every_phase(self) -> list[Phases]:
        choices = itertools.product(*self.nest.phases.values())
        return [dict(zip(self.nest.phases, chosen)) for chosen in choices]

    @cached_property
    def sides(self) -> dict[str, Dimension]:
        """They are the same in every phase."""
        dimensions = self.dimensions(self.every_phase[0])
        return {side: dimensions[side] for side in SIDES}

    @cached_property
    def depths(self) -> list[int]:
        return [self.dimensions(phases)[DEPTH].size for phases in self.every_phase]

    @cached_property
    def memory_bytes(self) -> int:
        read = (o.packing.elements if o.packing else o.tensor.size for o in self.operands.values())
        return self.element_bytes * (sum(read) + self.nest.result.size)

    @cached_property
    def packed_bytes(self) -> int:
        """That packing reads and writes."""
        packings = (operand.packing for operand in self.operands.values() if operand.packing)
        return self.element_bytes * sum(each.source_elements + each.elements for each in packings)

    @cached_property
    def is_gathered(self) -> bool:
        """Whether the windowed operand is anything but a plain matrix."""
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
        """The sides, ending with the one that the result's memory runs along."""
        order = [axis for axis in self.nest.result.memory_order if axis != "g"]
        return (ROWS, COLUMNS) if order[-1] == "k" else (COLUMNS, ROWS)

    @cached_property
    def result_width(self) -> int:
        """The elements in one store."""
        fast = self.sides[self.result_order[1]]
        most = min(self.chunk, CHUNK_BYTES // self.nest.itemsize(self.nest.result))
        width = vector_width(self.nest, self.nest.result, fast.axes, most)
        return common_factor(width, fast.run_length) if fast.has_gaps else width

    def halo_steps(self, phases: Phases) -> dict[str, int]:
        """For each tap axis of the halo, how many rows further on its next tap reads."""
        steps, pitch = {}, 1
        for axis in reversed(self.halo):
            steps[tap_axis(axis)] = phases[axis].spacing * pitch
            pitch *= self.nest.extents[axis]
        return dict(reversed(steps.items()))

    def halo_taps(self, phases: Phases) -> Dimension:
        return Dimension({tap_axis(axis): phases[axis].taps for axis in self.halo})

    @cached_property
    def halo_tap_counts(self) -> list[int]:
        return [self.halo_taps(phases).size for phases in self.every_phase]

    @cached_property
    def mean_halo_taps(self) -> float:
        return max(statistics.fmean(self.halo_tap_counts), 1)

    @cached_property
    def halo_rows(self) -> int:
        """How far past a block's last row its taps reach."""
        return max(
            sum(
                max(taps - 1, 0) * self.halo_steps(phases)[axis]
                for axis, taps in self.halo_taps(phases).outer.items()
            )
            for phases in self.every_phase
        )

    @cached_property
    def most_halo(self) -> int:
        """How many of the innermost spatial axes can have one."""
        nest, image = self.nest, self.operands[ROWS]
        if nest.computes_filter or image.transposed or nest.extents["c"] % self.line:
            return 0
        dense = itertools.takewhile(
            lambda a: nest.windowed.axes[a].step == 1, list(nest.phases)[::-1]
        )
        taps = [nest.extents[tap_axis(axis)] for axis in dense]
        return max((number for number, n in enumerate(taps, 1) if n > 1), default=0)

    def with_halo(self, count: int) -> ImplicitGemm:
        """Numbers the rows so that each tap is a fixed distance away, for every pixel."""
        if not count:
            return self
        axes = tuple(self.nest.phases)[-count:]
        extents = {**self.nest.extents, **{axis: _span(self.nest, axis) for axis in axes}}
        return replace(self, nest=replace(self.nest, extents=extents), halo=axes)


def _span(nest: Nest, axis: str) -> int:
    """Positions from one line to the next. Lines share their padding where both would be zero."""
    extent, size, spans = nest.extents[axis], nest.windowed.axes[axis].size, []
    for phase in nest.phases[axis]:
        apart = extent + max(phase.taps - 1, 0) * phase.spacing
        spans.append(min(apart, max(extent, size - phase.feature, apart + phase.feature)))
    return max(spans)


def implicit_gemm(nest: Nest, rounds_columns: bool = False) -> ImplicitGemm:
    return ImplicitGemm(*arrange_operands(nest, rounds_columns))
