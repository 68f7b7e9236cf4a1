"""How the threads of a workgroup divide its block, and multiply their parts."""

import itertools
from collections.abc import Callable
from typing import Protocol

from stridewise.passes.backends.gpu import matrix_units
from stridewise.passes.backends.gpu.builder import GpuBuilder
from stridewise.passes.backends.gpu.gemm_plan import COLUMNS, DEPTH, ROWS, SIDES, Gemm
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index, spread
from stridewise.passes.ops.products.addressing import VECTOR

# A thread's sums, by the numbers of their row and column in `Tile.held`.
Sums = dict[tuple[int, int], Value]
# Reads the current panel of a side, at a position and a depth.
PanelReader = Callable[[str, Index, Index], Value]


class Tile(Protocol):
    # This thread's rows and columns of the block.
    held: dict[str, list[Index]]

    def multiply(self, read: PanelReader, sums: Sums) -> None: ...


def tile_of(b: GpuBuilder, gemm: Gemm) -> Tile:
    return _MatrixTile(b, gemm, gemm.unit) if gemm.unit else _ThreadTile(b, gemm)


def _tile_counts(gemm: Gemm) -> dict[str, int]:
    return {side: gemm.block[side] // gemm.tile[side] for side in gemm.dimensions(gemm.nest.result)}


class _ThreadTile:
    """Neighbouring threads take neighbouring vectors of the block, so that no banks conflict."""

    def __init__(self, b: GpuBuilder, gemm: Gemm) -> None:
        self._b, self._depth = b, gemm.block[DEPTH]
        self.held: dict[str, list[Index]] = {}
        counts = _tile_counts(gemm)
        for side, at in spread(b.thread, counts).items():
            run = min(gemm.tile[side], VECTOR)
            numbers = range(gemm.tile[side])
            self.held[side] = [(at + i // run * counts[side]) * run + i % run for i in numbers]

    def multiply(self, read: PanelReader, sums: Sums) -> None:
        for depth in range(self._depth):
            rows, columns = ([read(side, at, depth) for at in self.held[side]] for side in SIDES)
            for row, column in sums:
                sums[row, column] = self._b.fma(rows[row], columns[column], sums[row, column])


class _MatrixTile:
    """A subgroup's tile is a grid of the unit's blocks."""

    def __init__(self, b: GpuBuilder, gemm: Gemm, unit: matrix_units.MatrixUnit) -> None:
        self._b, self._unit, self._depth = b, unit, gemm.block[DEPTH]
        self._lane = b.thread % unit.lanes
        # The unit's sides are interchangeable: its neighbouring sums go along the result's memory.
        order = gemm.dimensions(gemm.nest.result)
        self._sides = order if unit.run_side else order[::-1]
        subgroup = spread(b.thread // unit.lanes, _tile_counts(gemm))
        self._corners: list[list[Index]] = []
        self.held: dict[str, list[Index]] = {}
        for number, side in enumerate(self._sides):
            starts = range(0, gemm.tile[side], unit.sides[number])
            self._corners.append([subgroup[side] * gemm.tile[side] + start for start in starts])
            own = unit.held(number, self._lane)
            self.held[side] = [corner + at for corner in self._corners[-1] for at in own]

    def multiply(self, read: PanelReader, sums: Sums) -> None:
        unit = self._unit
        for depth in range(0, self._depth, matrix_units.DEPTH):
            firsts, seconds = (
                [
                    [read(side, corner + at, depth + k) for at, k in unit.operand(n, self._lane)]
                    for corner in self._corners[n]
                ]
                for n, side in enumerate(self._sides)
            )
            for (i, first), (j, second) in itertools.product(enumerate(firsts), enumerate(seconds)):
                points = self._points(i, j)
                totals = unit.multiply(self._b, first, second, [sums[point] for point in points])
                sums.update(zip(points, totals))

    def _points(self, *blocks: int) -> list[tuple[int, int]]:
        counts = (len(self._unit.held(side, 0)) for side in (0, 1))
        numbers = (range(block * n, (block + 1) * n) for block, n in zip(blocks, counts))
        named = (dict(zip(self._sides, point)) for point in itertools.product(*numbers))
        return [(point[ROWS], point[COLUMNS]) for point in named]
