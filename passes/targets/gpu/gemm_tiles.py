"""The register tiles of the portable GEMM, which divide a workgroup's block among its threads."""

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
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS, SIDES, Gemm, K

# A thread's accumulators, keyed by the numbers of their row and column in `Tile.held`.
Accumulators = dict[Any, Value]
# Maps a side, a position along it and a K index to that element of the current stage.
Locator = Callable[[str, Index, Index], tuple[Buffer, Index]]


class Tile(ABC):
    """One thread's part of the block: which accumulators it holds, and how it updates them."""

    # This thread's rows and columns of the block.
    held: dict[str, list[Index]]

    def __init__(self, b: GpuBuilder, gemm: Gemm) -> None:
        self._b, self._block_k, self._dtype = b, gemm.block[K], gemm.nest.dtype.accumulator

    def zeros(self) -> Accumulators:
        """Return the accumulators before the first K step."""
        points = itertools.product(*(range(len(self.held[side])) for side in SIDES))
        return dict.fromkeys(points, self._b.zero(self._dtype))

    @abstractmethod
    def multiply(self, locate: Locator, acc: Accumulators) -> None:
        """Multiply one stage's shared-memory tiles into `acc`, in place."""

    def finished(self, acc: Accumulators) -> Accumulators:
        """Return the accumulators after the last K step, as scalars keyed by row and column."""
        return acc

    def _read(self, place: tuple[Buffer, Index]) -> Value:
        return self._b.read_stored(*place)[0]


def tile_of(b: GpuBuilder, gemm: Gemm) -> Tile:
    """Return the kind of register tile that the GEMM's schedule calls for."""
    if isinstance(gemm.unit, matrix_units.Cooperative):
        return _CooperativeTile(b, gemm, gemm.unit)
    return _MatrixTile(b, gemm, gemm.unit) if gemm.unit else _ThreadTile(b, gemm)


def _tile_counts(gemm: Gemm) -> dict[str, int]:
    """Return how many tiles a block has along each side, in the result's memory order."""
    return {side: gemm.block[side] // gemm.tile[side] for side in gemm.dimensions(gemm.nest.result)}


class _ThreadTile(Tile):
    """A thread's tile, computed with FMAs.

    Neighbouring threads take neighbouring vectors of the block, which avoids bank conflicts.
    """

    def __init__(self, b: GpuBuilder, gemm: Gemm) -> None:
        super().__init__(b, gemm)
        self.held = {}
        counts = _tile_counts(gemm)
        for side, at in delinearize(b.thread, counts).items():
            run = min(gemm.tile[side], VECTOR)
            numbers = range(gemm.tile[side])
            self.held[side] = [(at + i // run * counts[side]) * run + i % run for i in numbers]

    def multiply(self, locate: Locator, acc: Accumulators) -> None:
        for k in range(self._block_k):
            rows, columns = (
                [self._read(locate(side, at, k)) for at in self.held[side]] for side in SIDES
            )
            for row, column in acc:
                acc[row, column] = self._b.fma(rows[row], columns[column], acc[row, column])


class _MatrixTile(Tile):
    """A subgroup's tile, computed as a grid of MMA blocks."""

    def __init__(self, b: GpuBuilder, gemm: Gemm, unit: matrix_units.MatrixUnit) -> None:
        super().__init__(b, gemm)
        self._unit, self._lane = unit, b.thread % unit.lanes
        # The MMA's sides are interchangeable. Put adjacent accumulators along the result's memory.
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

    def multiply(self, locate: Locator, acc: Accumulators) -> None:
        unit = self._unit

        def fragment(number: int, corner: Index, k: int) -> list[Value]:
            side, places = self._sides[number], unit.operand(number, self._lane)
            return [self._read(locate(side, corner + at, k + on)) for at, on in places]

        for k in range(0, self._block_k, unit.depth):
            firsts, seconds = ([fragment(n, at, k) for at in self._corners[n]] for n in (0, 1))
            for (i, first), (j, second) in itertools.product(enumerate(firsts), enumerate(seconds)):
                points = self._points(i, j)
                totals = unit.multiply(self._b, first, second, [acc[point] for point in points])
                acc.update(zip(points, totals))

    def _points(self, *blocks: int) -> list[tuple[int, int]]:
        """Return the keys of this lane's accumulators in one MMA block, in register order."""
        counts = (len(self._unit.held(side, 0)) for side in (0, 1))
        numbers = (range(block * n, (block + 1) * n) for block, n in zip(blocks, counts))
        named = (dict(zip(self._sides, point)) for point in itertools.product(*numbers))
        return [(point[ROWS], point[COLUMNS]) for point in named]


class _CooperativeTile(_MatrixTile):
    """A subgroup's tile, computed with Vulkan's cooperative matrices.

    Until `finished`, its accumulators are keyed by their block and their place in that block.
    """

    _unit: matrix_units.Cooperative

    def __init__(self, b: GpuBuilder, gemm: Gemm, unit: matrix_units.Cooperative) -> None:
        super().__init__(b, gemm, unit)
        pitches = {side: gemm.shared_tiles[side].pitches for side in self._sides}
        self._pitches = [(each[side], each[K]) for side, each in pitches.items()]
        self._blocks = list(itertools.product(*(range(len(own)) for own in self._corners)))
        self._memory = b.shared(gemm.staged_accumulators, self._dtype)

    def zeros(self) -> Accumulators:
        start = list(enumerate(self._unit.filled(self._b)))
        return {(block, n): value for block in self._blocks for n, value in start}

    def multiply(self, locate: Locator, acc: Accumulators) -> None:
        b, unit = self._b, self._unit

        def fragment(number: int, corner: Index, k: Index) -> list[Value]:
            place = locate(self._sides[number], corner, k)
            return unit.load(b, number, *place, self._pitches[number])

        # This is left for the driver to unroll: Mesa's software driver is slow over each MMA.
        for step in b.loop(self._block_k // unit.depth, carried=acc):
            k = step * unit.depth
            firsts, seconds = ([fragment(n, at, k) for at in self._corners[n]] for n in (0, 1))
            for i, j in self._blocks:
                keys = [key for key in acc if key[0] == (i, j)]
                totals = unit.multiply(b, firsts[i], seconds[j], [acc[key] for key in keys])
                acc.update(zip(keys, totals))

    def finished(self, acc: Accumulators) -> Accumulators:
        b, unit, found = self._b, self._unit, Accumulators()
        start = b.thread // unit.lanes * math.prod(unit.sides)
        places = list(itertools.product(*(unit.held(side, self._lane) for side in (0, 1))))
        for block in self._blocks:
            sums = [value for key, value in acc.items() if key[0] == block]
            unit.store(b, sums, self._memory, start, unit.sides[1])
            b.barrier()
            values = (b.load(self._memory, start + row * unit.sides[1] + at) for row, at in places)
            found.update(zip(self._points(*block), values))
            b.barrier()
        return found
