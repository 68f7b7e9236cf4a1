"""The view of a convolution as an implicit GEMM, and the sizes that follow from a schedule.

One operand is the windowed tensor, which is gathered as it is loaded (im2col). Its rows are the
output positions and K is the filter window; for a weight gradient the two change places. The
columns are the nest's channel axis "k", which is not the GEMM's K. The rows and the columns are the
GEMM's two *sides*, and each operand belongs to one of them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from stridewise.core.dtypes import DType
from stridewise.core.sizes import typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.kernels.gemm.addressing import VECTOR, phase_count, vector_width
from stridewise.passes.kernels.gemm.nest import Nest, Tensor, tap_axis
from stridewise.passes.targets.gpu.matrix_units import UNITS, Cooperative, MatrixUnit
from stridewise.passes.targets.gpu.schedule import GemmSchedule

ROWS, COLUMNS, K = "rows", "columns", "K"
SIDES = (ROWS, COLUMNS)

# Padding spreads the lines of a tile over the banks. This much keeps them aligned.
_LINE_PADDING_BYTES = 16


@dataclass(frozen=True)
class SharedTile:
    """The layout of one K step of an operand in shared memory."""

    pitches: dict[str, int]
    elements: int
    dtype: DType


@dataclass(frozen=True, eq=False)
class Gemm:
    """The plan of a portable implicit GEMM: a nest, and the sizes that a schedule gives it."""

    nest: Nest
    schedule: GemmSchedule
    # The elements in the widest access that the target has.
    widest: int

    @cached_property
    def axes(self) -> dict[str, list[str]]:
        """The axes that each GEMM dimension flattens, in the order that keeps loads contiguous."""
        nest = self.nest
        positions = [axis for axis in nest.plain.memory_order if axis not in ("g", "k")]
        window = [axis for axis in nest.filter.memory_order if axis not in ("g", "k")]
        if nest.windowed.innermost == "c":
            window = [*map(tap_axis, nest.phases), "c"]
        rows, reduced = (window, positions) if nest.computes_filter else (positions, window)
        return {ROWS: rows, COLUMNS: ["k"], K: reduced}

    @property
    def block(self) -> dict[str, int]:
        """The size of a workgroup's block along the rows, the columns and K."""
        return dict(zip((*SIDES, K), (*self.schedule.block, self.schedule.depth)))

    @property
    def tile(self) -> dict[str, int]:
        """The rows and columns that one thread computes, or with MMAs one subgroup."""
        return dict(zip(SIDES, self.schedule.tile))

    @property
    def unit(self) -> MatrixUnit | None:
        """The MMA instruction, or None if the kernel uses scalar FMAs."""
        return UNITS[self.schedule.unit] if self.schedule.unit else None

    @property
    def threads(self) -> int:
        """The number of threads in a workgroup."""
        tiles = math.prod(self.schedule.block) // math.prod(self.schedule.tile)
        return tiles * (self.unit.lanes if self.unit else 1)

    def size(self, dimension: str) -> int:
        """Return the whole problem's extent along one GEMM dimension."""
        return math.prod(self.nest.extents[axis] for axis in self.axes[dimension])

    @cached_property
    def grid(self) -> dict[str, int]:
        """The number of workgroups along each axis of the launch, the last axis fastest.

        Workgroups that share rows of the windowed tensor run together, and so find them in L2.
        """
        return {
            "split": self.schedule.splits,
            "g": self.nest.extents["g"],
            ROWS: ceil_div(self.size(ROWS), self.block[ROWS]),
            "phase": phase_count(self.nest),
            COLUMNS: ceil_div(self.size(COLUMNS), self.block[COLUMNS]),
        }

    def dimensions(self, tensor: Tensor) -> list[str]:
        """Return a tensor's two GEMM dimensions. Neighbouring threads go along the second."""
        absent = {self.nest.windowed: COLUMNS, self.nest.result: K}.get(tensor, ROWS)

        def smallest_stride(dimension: str) -> float:
            axes = (tensor.axes.get(axis) for axis in self.axes[dimension])
            return min((typical(at.stride) for at in axes if at and at.size != 1), default=math.inf)

        return sorted((d for d in self.axes if d != absent), key=smallest_stride, reverse=True)

    def width(self, tensor: Tensor) -> int:
        """Return how many of a tensor's elements one access to global memory takes."""
        fast = self.dimensions(tensor)[1]
        if tensor is not self.nest.result:
            most = min(self.widest, self.block[fast])
        else:
            most = self.unit.run if self.unit else min(VECTOR, self.tile[fast])
        return vector_width(self.nest, tensor, self.axes[fast], most)

    @cached_property
    def shared_tiles(self) -> dict[str, SharedTile]:
        """The layout of each side's tile in shared memory.

        With FMAs a thread reads runs of rows or columns, so those are contiguous, and widened.
        MMAs take either order, so the tensor's own is kept.
        """
        tiles = {}
        for side, tensor in zip(SIDES, self.nest.operands):
            slow, fast = self.dimensions(tensor) if self.unit else (K, side)
            dtype = self.nest.dtypes[tensor.kind] if self.unit else self.nest.dtype.accumulator
            line = self.block[fast] + _LINE_PADDING_BYTES // dtype.itemsize
            tiles[side] = SharedTile({slow: line, fast: 1}, line * self.block[slow], dtype)
        return tiles

    @property
    def staged_accumulators(self) -> int:
        """The accumulators that pass through shared memory at once, out of cooperative matrices."""
        if not isinstance(self.unit, Cooperative):
            return 0
        return self.threads // self.unit.lanes * math.prod(self.unit.sides)

    @property
    def shared_bytes(self) -> int:
        """The shared memory of a workgroup: two stages of each tile, and staged accumulators."""
        stage = sum(tile.dtype.nbytes(tile.elements) for tile in self.shared_tiles.values())
        return 2 * stage + 4 * self.staged_accumulators


def gemm_for(nest: Nest, target: GpuTarget, schedule: GemmSchedule) -> Gemm:
    """Return the plan for a schedule, with the widest accesses that the target allows."""
    # SPIR-V's vectors end at four elements; the others' at 16 bytes.
    wide = schedule.unit and target.backend in ("cuda", "rocm")
    return Gemm(nest, schedule, 2 * VECTOR if wide else VECTOR)
