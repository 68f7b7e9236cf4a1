"""How the threads of a workgroup divide its block, and multiply their parts."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, delinearize
from stridewise.passes.kernels.gemm.addressing import VECTOR
from stridewise.passes.targets.gpu import matrix_units
from stridewise.passes.targets.gpu.builder import GpuBuilder
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, DEPTH, ROWS, SIDES, Gemm

# A thread's sums, by the numbers of their row and column in `Tile.held`.
Sums = dict[Any, Value]
# Where the current panel of a side has a position and a depth.
Locator = Callable[[str, Index, Index], tuple[Buffer, Index]]


class Tile(ABC):
    # This thread's rows and columns of the block.
    held: dict[str, list[Index]]

    def __init__(self, b: GpuBuilder, gemm: Gemm) -> None:
        self._b, self._depth = b, gemm.block[DEPTH]

    def zeros(self) -> Sums:
        points = itertools.product(*(range(len(self.held[side])) for side in SIDES))
        return dict.fromkeys(points, self._b.constant(0))

    @abstractmethod
    def multiply(self, locate: Locator, sums: Sums) -> None: ...

    def finished(self, sums: Sums) -> Sums:
        return sums

    def _read(self, place: tuple[Buffer, Index]) -> Value:
        return self._b.read_stored(*place)[0]


def tile_of(b: GpuBuilder, gemm: Gemm) -> Tile:
    if isinstance(gemm.unit, matrix_units.Cooperative):
        return _CooperativeTile(b, gemm, gemm.unit)
    return _MatrixTile(b, gemm, gemm.unit) if gemm.unit else _ThreadTile(b, gemm)


def _tile_counts(gemm: Gemm) -> dict[str, int]:
    return {side: gemm.block[side] // gemm.tile[side] for side in gemm.dimensions(gemm.nest.result)}


class _ThreadTile(Tile):
    """Neighbouring threads take neighbouring vectors of the block, so that no banks conflict."""

    def __init__(self, b: GpuBuilder, gemm: Gemm) -> None:
        super().__init__(b, gemm)
        self.held = {}
        counts = _tile_counts(gemm)
        for side, at in delinearize(b.thread, counts).items():
            run = min(gemm.tile[side], VECTOR)
            numbers = range(gemm.tile[side])
            self.held[side] = [(at + i // run * counts[side]) * run + i % run for i in numbers]

    def multiply(self, locate: Locator, sums: Sums) -> None:
        for depth in range(self._depth):
            rows, columns = (
                [self._read(locate(side, at, depth)) for at in self.held[side]] for side in SIDES
            )
            for row, column in sums:
                sums[row, column] = self._b.fma(rows[row], columns[column], sums[row, column])


class _MatrixTile(Tile):
    """A subgroup's tile is a grid of the unit's blocks."""

    def __init__(self, b: GpuBuilder, gemm: Gemm, unit: matrix_units.MatrixUnit) -> None:
        super().__init__(b, gemm)
        self._unit, self._lane = unit, b.thread % unit.lanes
        # The unit's sides are interchangeable: its neighbouring sums go along the result's memory.
        order = gemm.dimensions(gemm.nest.result)
        self._sides = order if unit.run_side else order[::-1]
        subgroup = delinearize(b.thread // unit.lanes, _tile_counts(gemm))
        self._corners: list[list[Index]] = []
        self.held = {}
        for number, side in enumerate(self._sides):
            starts = range(0, gemm.tile[side], unit.sides[number])
            self._corners.append([subgroup[side] * gemm.tile[side] + start for start in starts])
            own = unit.held(number, self._lane)
            self.held[side] = [corner + at for corner in self._corners[-1] for at in own]

    def multiply(self, locate: Locator, sums: Sums) -> None:
        unit = self._unit
        for depth in range(0, self._depth, matrix_units.DEPTH):
            firsts, seconds = (
                [
                    [
                        self._read(locate(side, corner + at, depth + k))
                        for at, k in unit.operand(n, self._lane)
                    ]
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


class _CooperativeTile(_MatrixTile):
    """Until they are finished, its sums are keyed by their block and their place in that."""

    _unit: matrix_units.Cooperative

    def __init__(self, b: GpuBuilder, gemm: Gemm, unit: matrix_units.Cooperative) -> None:
        super().__init__(b, gemm, unit)
        self._pitches = [
            (gemm.panels[s].pitches[s], gemm.panels[s].pitches[DEPTH]) for s in self._sides
        ]
        self._blocks = list(itertools.product(*(range(len(own)) for own in self._corners)))
        self._memory = b.shared(gemm.staged_sums)

    def zeros(self) -> Sums:
        start = list(enumerate(self._unit.zeros(self._b)))
        return {(block, n): value for block in self._blocks for n, value in start}

    def multiply(self, locate: Locator, sums: Sums) -> None:
        b, unit = self._b, self._unit
        for depth in range(0, self._depth, matrix_units.DEPTH):
            firsts, seconds = (
                [
                    unit.load(b, n, *locate(side, at, depth), self._pitches[n])
                    for at in self._corners[n]
                ]
                for n, side in enumerate(self._sides)
            )
            for i, j in self._blocks:
                keys = [key for key in sums if key[0] == (i, j)]
                sums.update(
                    zip(keys, unit.multiply(b, firsts[i], seconds[j], [sums[k] for k in keys]))
                )

    def finished(self, sums: Sums) -> Sums:
        b, unit, found = self._b, self._unit, Sums()
        start = b.thread // unit.lanes * math.prod(unit.sides)
        places = list(itertools.product(*(unit.held(side, self._lane) for side in (0, 1))))
        for block in self._blocks:
            unit.store(b, [v for key, v in sums.items() if key[0] == block], self._memory, start)
            b.barrier()
            values = (b.load(self._memory, start + row * unit.sides[1] + at) for row, at in places)
            found.update(zip(self._points(*block), values))
            b.barrier()
        return found
