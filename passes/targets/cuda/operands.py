"""Decides how each GEMM operand is read in chunks of 16 bytes.

An operand is read in place if it is contiguous along its side or along K. Otherwise a launch of its
own packs it first.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stridewise.passes.kernels.gemm.addressing import Addressing, Phases, addressing, vector_width
from stridewise.passes.kernels.gemm.nest import Access, Nest, Tensor, tap_axis
from stridewise.passes.targets.cuda.dimension import Dimension
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS, SIDES, K

CHUNK_BYTES = 16


@dataclass(frozen=True)
class Packing:
    """The layout of a packed operand, and where its elements come from.

    It is a `stack` of runs, each padded with zeros to whole chunks.
    """

    stack: Dimension
    run: Dimension
    source: Addressing
    source_elements: int

    @property
    def elements(self) -> int:
        """The size of the packed tensor, including its padding."""
        return self.stack.size * self.run.padded_run


@dataclass(frozen=True, eq=False)
class Operand:
    """One operand as the GEMM reads it. `tensor` is contiguous `along` its side or K."""

    along: str
    tensor: Tensor
    packing: Packing | None = None
    # A spatial axis that is packed with its padding, so that a window's taps along it are one run.
    sliding: str | None = None

    @property
    def transposed(self) -> bool:
        """Whether it is contiguous along its side (MN-major) rather than along K (K-major)."""
        return self.along != K

    def addressing(self, nest: Nest, phases: Phases) -> Addressing:
        """Return the offsets and the bounds checks of its elements in one phase."""
        return addressing(nest, self.tensor, {a: p for a, p in phases.items() if a != self.sliding})


def axes_of(nest: Nest) -> dict[str, list[str]]:
    """Return the axes of the nest that the rows, the columns and K each flatten."""
    positions, window = ["n", *nest.phases], [*map(tap_axis, nest.phases), "c"]
    rows, reduced = (window, positions) if nest.computes_filter else (positions, window)
    return {ROWS: rows, COLUMNS: ["k"], K: reduced}


def arrange_operands(
    nest: Nest, rounds_columns: bool
) -> tuple[Nest, dict[str, Operand], dict[str, tuple[str, ...]]]:
    """Return the nest with any channels that packing adds, the operands, and their runs.

    `rounds_columns` is for wgmma on TF32, which takes its second operand only K-major, and would
    truncate it. Packing puts it in that order, and rounds it.
    """
    axes, chunk = axes_of(nest), CHUNK_BYTES // nest.dtype.itemsize
    windows = ROWS if nest.computes_filter else K
    # Tensor cores take bytes only K-major.
    transposes = nest.dtype.itemsize > 1

    def in_place(tensor: Tensor, side: str) -> str | None:
        ways = (K, side) if transposes else (K,)
        widths = {along: vector_width(nest, tensor, axes[along], chunk) for along in ways}
        return next((along for along, width in widths.items() if width == chunk), None)

    found, sliding = {ROWS: in_place(nest.windowed, ROWS)}, None
    if not found[ROWS] and (channels := _sliding_channels(nest, chunk)):
        nest = replace(nest, extents={**nest.extents, "c": channels})
        sliding = list(nest.phases)[-1]
    found[COLUMNS] = None if rounds_columns else in_place(nest.operands[1], COLUMNS)
    along_k = not (nest.computes_filter or nest.filter.innermost == "k")
    along_k |= rounds_columns or not transposes
    packed_along = {ROWS: windows, COLUMNS: K if along_k else COLUMNS}
    run_in = {**axes, windows: [tap_axis(sliding), "c"] if sliding else ["c"]}
    runs = {along: tuple(run_in[along]) for side, along in packed_along.items() if not found[side]}
    operands = {}
    for side, tensor in zip(SIDES, nest.operands):
        along = found[side] or packed_along[side]
        run = Dimension({}, {axis: nest.extents[axis] for axis in runs.get(along, ())}, chunk)
        # It cannot stay in place if the other operand's runs leave gaps in their dimension.
        if found[side] and (along not in runs or run.size % chunk == 0):
            operands[side] = Operand(along, tensor)
        elif sliding and side == ROWS:
            operands[side] = _sliding(nest, along, run, sliding)
        else:
            packing = _packing(nest, tensor, run, {})
            operands[side] = Operand(along, _packed(tensor, packing, _dense(run.run)), packing)
    return nest, operands, runs


def _sliding_channels(nest: Nest, chunk: int) -> int | None:
    """Return the padded channel count for a sliding operand, or None if it cannot slide.

    Under a stride, fewer than a chunk of channels may be enough to start each window on a chunk.
    """
    axis, (phase, *_) = list(nest.phases.items())[-1]
    if phase.taps <= 1 or phase.spacing != 1:
        return None
    multiple = chunk // math.gcd(chunk, nest.windowed.axes[axis].step)
    counts = range(multiple, chunk, multiple)
    # Planes are packed a pixel at a time, and a pixel has to fill a word or a vector.
    whole = [n for n in counts if nest.windowed.innermost == "c" or chunk % n == 0]
    return next((n for n in whole if n >= nest.extents["c"]), None)


def _sliding(nest: Nest, along: str, window: Dimension, axis: str) -> Operand:
    """Return the windowed operand with each line of the padded image packed as one run."""
    (phase,), tap, channels = nest.phases[axis], tap_axis(axis), nest.extents["c"]
    step, positions = nest.windowed.axes[axis].step, nest.extents[axis]
    line = replace(window, run={tap: (positions - 1) * step + phase.taps, "c": channels})
    packing = _packing(nest, nest.windowed, line, {axis: phase})
    inner = {axis: Access(positions, step * channels), **_dense(window.run)}
    return Operand(along, _packed(nest.windowed, packing, inner), packing, axis)


def _packing(nest: Nest, tensor: Tensor, run: Dimension, followed: Phases) -> Packing:
    """Return the packing of `tensor` into runs. Windows are resolved only along `followed`."""
    order = ("g", "n", "k", *nest.phases, *map(tap_axis, nest.phases), "c")
    outer = [axis for axis in order if axis in tensor.axes and axis not in (*run.run, *followed)]
    where = addressing(nest, tensor, followed)
    guards = [(guard, size) for guard, size in where.guards if set(guard.scales) & set(run.run)]
    stack = Dimension({axis: tensor.axes[axis].size for axis in outer})
    return Packing(stack, run, Addressing(where.offset, guards), tensor.elements)


def _dense(extents: Mapping[str, int], stride: int = 1) -> dict[str, Access]:
    """Return row-major accesses for `extents`, the innermost with `stride`."""
    axes = {}
    for axis, extent in reversed(list(extents.items())):
        axes[axis], stride = Access(extent, stride), stride * extent
    return axes


def _packed(source: Tensor, packing: Packing, inner: Mapping[str, Access]) -> Tensor:
    """Return the tensor that a packing writes, with `inner` as the axes within a run."""
    outer = _dense(packing.stack.outer, packing.run.padded_run)
    axes = {axis: replace(source.axes[axis], stride=at.stride) for axis, at in outer.items()}
    return Tensor(source.kind, {**axes, **inner})
