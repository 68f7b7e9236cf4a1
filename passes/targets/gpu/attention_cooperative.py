"""Attention's matmuls on Vulkan's cooperative matrices.

Which lane holds which of their elements is not known. So each product passes through shared memory
to the lanes, which hold it as they would for plain FMAs.
"""

import itertools

from stridewise.core.dtypes import F32, DType
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.targets.gpu.attention_fma import FmaWarp, element
from stridewise.passes.targets.gpu.attention_warps import (
    BLOCK,
    PortableWarp,
    Rows,
    SharedRows,
    Tiles,
    Values,
)
from stridewise.passes.targets.gpu.builder import GpuBuilder
from stridewise.passes.targets.gpu.matrix_units import Cooperative, matrix_unit


class CooperativeWarp(FmaWarp):
    """A subgroup, whose tiles hold f16. Their rows start on 16 bytes, as the loads require."""

    padding = 8

    def __init__(self, b: GpuBuilder, target: GpuTarget, dtype: DType, tiles: Tiles) -> None:
        super().__init__(b, target, dtype, tiles)
        unit = matrix_unit(target, dtype)
        assert isinstance(unit, Cooperative)
        self._unit, self._weights = unit, self.allocate(tiles.rows, tiles.tile)

    @classmethod
    def lanes(cls, target: GpuTarget, dtype: DType) -> int:
        return target.subgroup_size

    @classmethod
    def tile_bytes(cls, rows: int, length: int, dtype: DType) -> int:
        return PortableWarp.tile_bytes(rows, length, dtype)

    @classmethod
    def scratch_bytes(cls, tiles: Tiles) -> int:
        return cls.tile_bytes(tiles.rows, tiles.tile, F32) * 3 // 2

    def allocate(self, rows: int, length: int) -> SharedRows:
        return self.padded(rows, length, self.dtype)

    def put(
        self, tile: SharedRows, to: tuple[Index, Index], source: Rows, at: Index, valid: Condition
    ) -> None:
        self.b.write_stored(self.b.read_stored(source.buffer, at, valid)[0], *element(tile, *to))

    def product(self, own: SharedRows, other: SharedRows, row: Index) -> Values:
        return self._multiplied(own, other, (row, 0), self.tiles.tile, (other.pitch, 1))

    def as_operand(self, matrix: Values) -> Values:
        b, columns = self.b, self._columns(self.tiles.tile)
        for (i, j), value in matrix.items():
            b.store(value, *element(self._weights, self._rows[i], columns[j]))
        return {}

    def accumulate(self, acc: Values, lhs: Values, rhs: SharedRows, row: Index) -> Values:
        acc, tile = dict(acc), self.tiles.tile
        for first in range(0, rhs.columns, tile):
            count, before = min(tile, rhs.columns - first), len(self._columns(first))
            part = self._multiplied(self._weights, rhs, (row, first), count, (1, rhs.pitch))
            acc |= {
                (i, before + j): self.b.add(acc[i, before + j], x) for (i, j), x in part.items()
            }
        return acc

    def _multiplied(
        self,
        left: SharedRows,
        right: SharedRows,
        corner: tuple[Index, Index],
        count: int,
        pitches: tuple[int, int],
    ) -> Values:
        """Return `count` columns of this warp's rows of `left` times `right`.

        `right` is read from `corner` on, with `pitches` along the result's columns and along K.
        """
        b, unit, (memory, start) = self.b, self._unit, element(right, *corner)
        b.barrier()
        for down in b.loop(BLOCK // unit.sides[0]):
            row = self.band + down * unit.sides[0]
            for on in b.loop(count // unit.sides[1]):
                column, sums = on * unit.sides[1], unit.filled(b)
                for k in range(0, left.columns, unit.depth):
                    first = unit.load(b, 0, *element(left, row, k), (left.pitch, 1))
                    at = start + column * pitches[0] + k * pitches[1]
                    sums = unit.multiply(b, first, unit.load(b, 1, memory, at, pitches), sums)
                unit.store(b, sums, *element(self._scratch, row, column), self._scratch.pitch)
        b.barrier()
        places = itertools.product(enumerate(self._rows), enumerate(self._columns(count)))
        return {
            (i, j): Value(b.load(*element(self._scratch, *at)))
            for (i, j), at in (zip(*p) for p in places)
        }
