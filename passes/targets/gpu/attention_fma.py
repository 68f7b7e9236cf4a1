"""Attention's matmuls by plain FMAs: for f32, and for GPUs without matrix units.

It needs no subgroup operations. What lanes have to share goes through shared memory.
"""

import itertools
from collections.abc import Sequence
from functools import reduce

from stridewise.core.dtypes import F32, DType
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.targets.gpu.attention_warps import (
    BLOCK,
    Combine,
    Rows,
    SharedRows,
    Tiles,
    Values,
    Warp,
)
from stridewise.passes.targets.gpu.builder import GpuBuilder

# The lanes that share a row, and the steps of a reduction in one turn of its loop.
_SHARERS, _UNROLLED = 8, 4


class FmaWarp(Warp):
    """A warp in which eight lanes share a row of a block, two columns each. Tiles hold f32."""

    choices = tuple(Tiles(warps, 1, tile) for warps in (4, 2) for tile in (32, 16))
    most_values, padding = 168, 2

    def __init__(self, b: GpuBuilder, target: GpuTarget, dtype: DType, tiles: Tiles) -> None:
        super().__init__(b, target, dtype, tiles)
        self._sharer, rows_apart = self.lane % _SHARERS, self.lanes(target, dtype) // _SHARERS
        self.own = [self.lane // _SHARERS + row for row in range(0, BLOCK, rows_apart)]
        self.other = [self._sharer * 2, self._sharer * 2 + 1]
        self._rows = [self.band + row for row in self.own]
        self._scratch = self.padded(tiles.rows, tiles.tile, F32)

    @classmethod
    def widths(cls, target: GpuTarget, dtype: DType) -> tuple[int, int, int]:
        return (4, 4, 2) if target.backend in ("cuda", "rocm") else (1, 1, 1)

    @classmethod
    def tile_bytes(cls, rows: int, length: int, dtype: DType) -> int:
        return super().tile_bytes(rows, length, F32)

    @classmethod
    def scratch_bytes(cls, tiles: Tiles) -> int:
        return cls.tile_bytes(tiles.rows, tiles.tile, F32)

    def allocate(self, rows: int, length: int) -> SharedRows:
        return self.padded(rows, length, F32)

    def put(
        self, tile: SharedRows, to: tuple[Index, Index], source: Rows, at: Index, valid: Condition
    ) -> None:
        for lane, value in enumerate(self.b.read(source.buffer, at, valid)):
            self.b.store(value, *element(tile, to[0], to[1] + lane))

    def product(self, own: SharedRows, other: SharedRows, row: Index) -> Values:
        b, columns = self.b, self._columns(self.tiles.tile)
        keys = itertools.product(range(len(self._rows)), range(len(columns)))
        acc = dict.fromkeys(keys, b.constant(0))
        for turn in b.loop(own.columns // _UNROLLED, carried=acc):
            for k in (turn * _UNROLLED + step for step in range(_UNROLLED)):
                left = [b.load(*element(own, at, k)) for at in self._rows]
                self._add(acc, left, [b.load(*element(other, row + at, k)) for at in columns])
        return acc

    def as_operand(self, matrix: Values) -> Values:
        columns = self._columns(self.tiles.tile)
        self._share({(i, columns[j]): value for (i, j), value in matrix.items()})
        return {}

    def accumulate(self, acc: Values, lhs: Values, rhs: SharedRows, row: Index) -> Values:
        b, acc, columns = self.b, dict(acc), self._columns(rhs.columns)
        for turn in b.loop(self.tiles.tile // 2, carried=acc):
            for k in turn * 2, turn * 2 + 1:
                left = [b.load(*element(self._scratch, at, k)) for at in self._rows]
                self._add(acc, left, [b.load(*element(rhs, row + k, at)) for at in columns])
        return acc

    def across_rows(self, values: Sequence[Value], combine: Combine) -> list[Value]:
        self._share({(i, self._sharer): value for i, value in enumerate(values)})
        return [
            reduce(combine, (self.b.load(*element(self._scratch, at, n)) for n in range(_SHARERS)))
            for at in self._rows
        ]

    def _share(self, values: Values) -> None:
        """Put values in the scratch tile, by this lane's row and their column."""
        self.b.barrier()
        for (i, column), value in values.items():
            self.b.store(value, *element(self._scratch, self._rows[i], column))
        self.b.barrier()

    def _columns(self, count: int) -> list[Index]:
        return [corner + at for corner in range(0, count, BLOCK) for at in self.other]

    def _add(self, acc: Values, left: Sequence[Value], right: Sequence[Value]) -> None:
        acc |= {(i, j): self.b.fma(left[i], right[j], value) for (i, j), value in acc.items()}


def element(tile: SharedRows, row: Index, column: Index) -> tuple[Buffer, Index]:
    """Return the buffer and the offset of an element of a tile."""
    return tile.memory, row * tile.pitch + column
