"""A convolution seen as a GEMM, and the sizes that follow from a schedule.

One operand is the windowed tensor, gathered as it is loaded. Its rows are output positions and its
depth is the window; for a weight gradient the two change places. The columns are k.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from stridewise.core.dtypes import F32, DType
from stridewise.core.sizes import typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.kernels.gemm.addressing import VECTOR, phase_count, vector_width
from stridewise.passes.kernels.gemm.nest import Nest, Tensor, tap_axis
from stridewise.passes.targets.gpu.matrix_units import UNITS, Cooperative, MatrixUnit
from stridewise.passes.targets.gpu.schedule import GemmSchedule

ROWS, COLUMNS, DEPTH = "rows", "columns", "depth"
SIDES = (ROWS, COLUMNS)

# Padding spreads the lines of a panel over the banks. This much keeps them aligned.
_LINE_PADDING_BYTES = 16


@dataclass(frozen=True)
class SharedTile:
    """One step of an operand in workgroup memory."""

    pitches: dict[str, int]
    elements: int


@dataclass(frozen=True, eq=False)
class Gemm:
    nest: Nest
    schedule: GemmSchedule
    # Elements in the widest access that the target has.
    widest: int

    @cached_property
    def axes(self) -> dict[str, list[str]]:
        """The axes that each dimension flattens, in the order that keeps loads contiguous."""
        nest = self.nest
        positions = [axis for axis in nest.plain.memory_order if axis not in ("g", "k")]
        window = [axis for axis in nest.filter.memory_order if axis not in ("g", "k")]
        if nest.windowed.innermost == "c":
            window = [*map(tap_axis, nest.phases), "c"]
        rows, depth = (window, positions) if nest.computes_filter else (positions, window)
        return {ROWS: rows, COLUMNS: ["k"], DEPTH: depth}

    @property
    def block(self) -> dict[str, int]:
        return dict(zip((*SIDES, DEPTH), (*self.schedule.block, self.schedule.depth)))

    @property
    def tile(self) -> dict[str, int]:
        return dict(zip(SIDES, self.schedule.tile))

    @property
    def unit(self) -> MatrixUnit | None:
        return UNITS[self.schedule.unit] if self.schedule.unit else None

    @property
    def threads(self) -> int:
        tiles = math.prod(self.schedule.block) // math.prod(self.schedule.tile)
        return tiles * (self.unit.lanes if self.unit else 1)

    def size(self, dimension: str) -> int:
        return math.prod(self.nest.extents[axis] for axis in self.axes[dimension])

    @cached_property
    def grid(self) -> dict[str, int]:
        """Workgroups that share rows of the windowed tensor run together, and meet in L2."""
        return {
            "split": self.schedule.splits,
            "g": self.nest.extents["g"],
            ROWS: ceil_div(self.size(ROWS), self.block[ROWS]),
            "phase": phase_count(self.nest),
            COLUMNS: ceil_div(self.size(COLUMNS), self.block[COLUMNS]),
        }

    def dimensions(self, tensor: Tensor) -> list[str]:
        """The tensor's two dimensions. Neighbouring threads go along the second."""
        absent = {self.nest.windowed: COLUMNS, self.nest.result: DEPTH}.get(tensor, ROWS)

        def smallest_stride(dimension: str) -> float:
            axes = (tensor.axes.get(axis) for axis in self.axes[dimension])
            return min((typical(at.stride) for at in axes if at and at.size != 1), default=math.inf)

        return sorted((d for d in self.axes if d != absent), key=smallest_stride, reverse=True)

    def width(self, tensor: Tensor) -> int:
        """The elements in one access to global memory."""
        fast = self.dimensions(tensor)[1]
        if tensor is not self.nest.result:
            most = min(self.widest, self.block[fast])
        else:
            most = self.unit.run if self.unit else min(VECTOR, self.tile[fast])
        return vector_width(self.nest, tensor, self.axes[fast], most)

    @property
    def panel_dtype(self) -> DType:
        return self.nest.dtype if self.unit else F32

    @cached_property
    def panels(self) -> dict[str, SharedTile]:
        """Threads read runs of rows or columns. Matrix units take either order, so it is kept."""
        padding, panels = _LINE_PADDING_BYTES // (2 if self.unit else 4), {}
        for side, tensor in zip(SIDES, self.nest.operands):
            slow, fast = self.dimensions(tensor) if self.unit else (DEPTH, side)
            line = self.block[fast] + padding
            panels[side] = SharedTile({slow: line, fast: 1}, line * self.block[slow])
        return panels

    @property
    def staged_sums(self) -> int:
        """Those that pass through workgroup memory together, on their way out."""
        if not isinstance(self.unit, Cooperative):
            return 0
        return self.threads // self.unit.lanes * math.prod(self.unit.sides)

    @property
    def shared_bytes(self) -> int:
        elements = sum(panel.elements for panel in self.panels.values())
        return 2 * (2 if self.unit else 4) * elements + 4 * self.staged_sums


def gemm_for(nest: Nest, target: GpuTarget, schedule: GemmSchedule) -> Gemm:
    # SPIR-V's vectors end at four elements; the others' at 16 bytes.
    wide = schedule.unit and target.backend in ("cuda", "rocm")
    return Gemm(nest, schedule, 2 * VECTOR if wide else VECTOR)
