"""A convolution or a matrix product as a GEMM whose operands are read 16 bytes at a time.

The rows belong to the windowed operand and the columns are k, as in `gemm_plan`. An operand is read
in place if it is contiguous along its side or along the depth. Otherwise it is packed first.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from stridewise.passes.kernels.cuda.dimension import Dimension
from stridewise.passes.kernels.gpu.addressing import (
    Addressing,
    Phases,
    addressing,
    loop_extents,
    vector_width,
)
from stridewise.passes.kernels.gpu.gemm_plan import COLUMNS, DEPTH, ROWS, SIDES
from stridewise.passes.kernels.index import round_up
from stridewise.passes.kernels.nest import Access, Nest, Tensor, tap_axis
from stridewise.passes.signatures.spec import ELEMENT_BYTES

CHUNK_BYTES, LINE_BYTES = 16, 128


@dataclass(frozen=True, eq=False)
class Operand:
    """`along` is the dimension in which `tensor` is contiguous: `side`, or the depth."""

    side: str
    along: str
    tensor: Tensor
    # What `tensor` is packed from, if it is.
    source: Tensor | None = None
    # Spatial axes whose taps the packing has already followed.
    unfolded: tuple[str, ...] = ()

    @property
    def transposed(self) -> bool:
        return self.along != DEPTH

    def addressing(self, nest: Nest, phases: Phases) -> Addressing:
        remaining = {axis: phase for axis, phase in phases.items() if axis not in self.unfolded}
        return addressing(nest, self.tensor, remaining)


@dataclass(frozen=True, eq=False)
class Product:
    # With a halo, its extents include the positions that lie between two lines of the image.
    nest: Nest
    operands: Mapping[str, Operand]
    # For each dimension, the axes that packed operands hold as one padded run.
    runs: Mapping[str, tuple[str, ...]]
    halo: tuple[str, ...] = ()

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.nest.dtype]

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
        for name, axes in _axes(self.nest).items():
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
        tensors = (*(operand.tensor for operand in self.operands.values()), self.nest.result)
        return self.element_bytes * sum(tensor.size for tensor in tensors)

    @cached_property
    def packed_bytes(self) -> int:
        """That packing reads and writes."""
        moved = (o.source.size + o.tensor.elements for o in self.operands.values() if o.source)
        return self.element_bytes * sum(moved)

    @cached_property
    def is_gathered(self) -> bool:
        """Whether the windowed operand is anything but a plain matrix."""
        nest = self.nest
        return any(
            nest.extents[tap_axis(axis)] > 1
            or len(nest.phases) > 1
            or phases[0].feature
            or nest.extents["n"] > 1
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
        width = vector_width(self.nest, self.nest.result, fast.axes, self.chunk)
        return math.gcd(width, fast.run_length) if fast.has_gaps else width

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
            lambda a: nest.windowed.axes[a].step == 1, reversed(nest.phases)
        )
        taps = [nest.extents[tap_axis(axis)] for axis in dense]
        return max((number for number, n in enumerate(taps, 1) if n > 1), default=0)

    def with_halo(self, count: int) -> Product:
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


def _axes(nest: Nest) -> dict[str, list[str]]:
    positions, window = ["n", *nest.phases], [*map(tap_axis, nest.phases), "c"]
    rows, depth = (window, positions) if nest.computes_filter else (positions, window)
    return {ROWS: rows, COLUMNS: ["k"], DEPTH: depth}


def product_of(nest: Nest, rounds_columns: bool = False) -> Product:
    """`rounds_columns` is for wgmma on TF32, which takes its second operand only along the depth,
    and truncates it. Packing puts it in that order, and rounds it instead.
    """
    axes, chunk = _axes(nest), CHUNK_BYTES // ELEMENT_BYTES[nest.dtype]
    tensors = dict(zip(SIDES, nest.operands))
    windows = ROWS if nest.computes_filter else DEPTH

    def in_place(side: str) -> str | None:
        contiguous = (
            d for d in (DEPTH, side) if vector_width(nest, tensors[side], axes[d], chunk) == chunk
        )
        return None if rounds_columns and side == COLUMNS else next(contiguous, None)

    found = {side: in_place(side) for side in SIDES}
    packed_along = {ROWS: windows, COLUMNS: DEPTH if rounds_columns else COLUMNS}
    if not nest.computes_filter and (nest.filter.innermost != "k" or found[ROWS] is None):
        packed_along[COLUMNS] = DEPTH
    unfolded = _worth_unfolding(nest, chunk) if found[ROWS] is None else ()
    run_in = {**axes, windows: [*map(tap_axis, unfolded), "c"]}
    runs = {packed_along[s]: tuple(run_in[packed_along[s]]) for s in SIDES if found[s] is None}
    operands = {}
    for side, tensor in tensors.items():
        along = found[side] or packed_along[side]
        run = {axis: nest.extents[axis] for axis in runs.get(along, ())}
        if found[side] and (not run or math.prod(run.values()) % chunk == 0):
            operands[side] = Operand(side, along, tensor)
        else:
            own = unfolded if along == windows else ()
            operands[side] = Operand(
                side, along, _packed(nest, tensor, run, own, chunk), tensor, own
            )
    return Product(nest, operands, runs)


def _worth_unfolding(nest: Nest, chunk: int) -> tuple[str, ...]:
    """With very few channels, a run takes in the last axis's taps rather than mostly zeros."""
    axis, (phase, *others) = list(nest.phases.items())[-1]
    channels, taps = nest.extents["c"], nest.extents[tap_axis(axis)]
    dense = not others and phase.taps == taps
    shorter = 2 * round_up(taps * channels, chunk) <= 1.5 * taps * round_up(channels, chunk)
    return (axis,) if dense and channels < chunk and shorter else ()


def _packed(
    nest: Nest, tensor: Tensor, run: Mapping[str, int], unfolded: tuple[str, ...], chunk: int
) -> Tensor:
    """Dense, with `run` innermost and padded with zeros to whole chunks."""
    axes, stride = {}, 1
    for axis, extent in reversed(list(run.items())):
        axes[axis], stride = Access(extent, stride), stride * extent
    stride = round_up(stride, chunk)
    natural = ("g", "n", "k", *nest.phases, *map(tap_axis, nest.phases), "c")
    for axis in reversed([a for a in natural if a in tensor.axes and a not in run]):
        access = Access(nest.extents[axis], 0) if axis in unfolded else tensor.axes[axis]
        axes[axis], stride = replace(access, stride=stride), stride * access.size
    return Tensor(tensor.kind, dict(reversed(axes.items())))
