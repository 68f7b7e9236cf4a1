"""Attention on NVIDIA's tensor cores: by wgmma on sm_90, and else by ldmatrix and mma.sync."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.core.dtypes import HALF_TYPES, DType
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, round_up
from stridewise.passes.targets.cuda.dimension import divide
from stridewise.passes.targets.cuda.implicit_gemm import LINE_BYTES
from stridewise.passes.targets.cuda.mma import WARPGROUP_ROWS, WARPGROUP_WARPS
from stridewise.passes.targets.cuda.ptx import PtxBuilder, SharedMatrix
from stridewise.passes.targets.cuda.shared_tiles import swizzled
from stridewise.passes.targets.cuda.targets import HOPPER_PTX
from stridewise.passes.targets.cuda.tiling import TILE_ALIGNMENT
from stridewise.passes.targets.gpu.attention import GpuAttention
from stridewise.passes.targets.gpu.attention_warps import (
    BLOCK,
    MmaWarp,
    Rows,
    SharedRows,
    Tiles,
    Values,
    Warp,
)

# The elements in one cp.async, and in one line of a swizzled tile.
_ELEMENT_BYTES, _CHUNK, _LINE = 2, 8, 64
# A 16x16 block is two pieces of 16x8. These are a lane's accumulators, in the instructions' order.
_IN_PIECES = (0, 1, 4, 5, 2, 3, 6, 7)


class _PtxWarp(MmaWarp):
    """A warp that double-buffers with cp.async. A tile's `memory` is its shared-memory address."""

    b: PtxBuilder
    builder, stages, partners, reads_tiles = PtxBuilder, 2, (1, 2), True
    most_values, unit = 160, 1 / math.log(2)

    def __init__(self, b: Any, target: GpuTarget, dtype: DType, tiles: Tiles) -> None:
        super().__init__(b, target, dtype, tiles)
        self.own = [self.lane // 4, self.lane // 4 + 8]
        self.other = [half + self.lane % 4 * 2 + n for half in (0, 8) for n in (0, 1)]

    @classmethod
    def widths(cls, target: GpuTarget, dtype: DType) -> tuple[int, int, int]:
        # Copies take raw addresses.
        return _CHUNK, 1, 4

    def allocate(self, rows: int, length: int) -> SharedRows:
        return self.allocate_plain(rows, length)

    def allocate_plain(self, rows: int, length: int) -> SharedRows:
        nbytes, columns = _PtxWarp.tile_bytes(rows, length, self.dtype), round_up(length, BLOCK)
        start = self.b.shared_bytes(nbytes, _CHUNK * _ELEMENT_BYTES)
        return SharedRows(start, rows, columns, columns + self.padding)

    def address(self, tile: SharedRows, row: Index, column: Index) -> Index:
        """Return where an element of a tile lies in shared memory."""
        start: Index = tile.memory
        return start + (row * tile.pitch + column) * _ELEMENT_BYTES

    def put(
        self, tile: SharedRows, to: tuple[Index, Index], source: Rows, at: Index, valid: Condition
    ) -> None:
        b, place = self.b, self.address(tile, *to)
        if source.width > 1:
            b.copy_async(place, b.locate(source.buffer, at), valid, True)
        else:
            (raw,) = b.read_stored(source.buffer, at, valid)
            b.store_shared(place, [Value(arith.bitcast(ir.IntegerType.get_signless(16), raw))])

    def await_tiles(self) -> None:
        self.b.commit_copies()
        self.b.await_copies(0)
        if self.is_async:
            self.b.fence_async_proxy()
        super().await_tiles()

    def operand(self, tile: SharedRows, row: Index, column: Index, role: str) -> list[Value]:
        """Load a block. The further role "turned" gives its transpose as an A operand."""
        down, on = self.lane % 16, self.lane // 16 * 8
        if role in ("other", "turned"):
            down, on = self.lane // 16 * 8 + self.lane % 8, self.lane // 8 % 2 * 8
        at = self.address(tile, row + down, column + on)
        return self.b.load_matrices(at, 4, role in ("across", "turned"))

    def read_tile(self, tile: SharedRows, row: Index, transposed: bool) -> Values:
        found = Values()
        for band in range(self.tiles.bands):
            for number in range(self.tiles.tile // BLOCK):
                own, other = self.band + band * BLOCK, number * BLOCK
                place = (row + other, own, "turned") if transposed else (row + own, other, "own")
                values = self.b.widened(self.operand(tile, *place), self.dtype)
                found.update(zip(self._in_pieces(band, number), values))
        return found

    def _in_pieces(self, band: int, number: int) -> list[tuple[int, ...]]:
        points = self.block(band, number)
        return [points[at] for at in _IN_PIECES]

    def multiply(self, own: list[Value], other: list[Value], acc: list[Value]) -> list[Value]:
        totals: dict[int, Value] = {}
        for places, second in (_IN_PIECES[:4], other[:2]), (_IN_PIECES[4:], other[2:]):
            sums = self.b.mma([acc[at] for at in places], [self.dtype] * 2, own, second)
            totals |= zip(places, sums)
        return [totals[at] for at in range(len(acc))]

    def narrowed(self, acc: list[Value]) -> list[Value]:
        return self.b.narrowed([acc[at] for at in _IN_PIECES], self.dtype)

    def exchange(self, value: Value, apart: int) -> Value:
        return self.b.exchange(value, apart)

    def exp(self, value: Value) -> Value:
        return self.b.asm("ex2.approx.ftz.f32 $0, $1;", [value], [self.b.f32], pure=True)[0]

    def runs(self, values: Sequence[Value], width: int) -> Iterator[tuple[Index, Sequence[Value]]]:
        """Yield runs of four if asked, which neighbours trade for, so that stores fill sectors."""
        if width != len(values):
            yield from super().runs(values, width)
            return
        b, is_even = self.b, self.b.less(self.lane % 2, 1)
        low, high = values[:2], values[2:]
        got = [self.exchange(b.select(is_even, *pair), 1) for pair in zip(high, low)]
        run = [b.select(is_even, *pair) for pair in zip([*low, *got], [*got, *high])]
        yield self.lane % 2 * 8 + self.lane % 4 // 2 * 4, run


class _Warpgroup(_PtxWarp):
    """A warp of the four that share a wgmma. Its operands' tiles are swizzled, as a GEMM's are.

    Such a tile is a row of *panels*, each one line wide.
    """

    is_async, fewest_warps, most_values = True, WARPGROUP_WARPS, 176
    choices = tuple(Tiles(warps, 1, tile) for tile in (128, 64, 32) for warps in (8, 4))

    def __init__(self, b: Any, target: GpuTarget, dtype: DType, tiles: Tiles) -> None:
        super().__init__(b, target, dtype, tiles)
        self._corner = b.warp() // WARPGROUP_WARPS * WARPGROUP_ROWS

    @classmethod
    def tile_bytes(cls, rows: int, length: int, dtype: DType) -> int:
        return ceil_div(length, _LINE) * rows * LINE_BYTES + TILE_ALIGNMENT

    def allocate(self, rows: int, length: int) -> SharedRows:
        start = self.b.shared_bytes(self.tile_bytes(rows, length, self.dtype), TILE_ALIGNMENT)
        return SharedRows(start, rows, round_up(length, BLOCK), 0)

    def address(self, tile: SharedRows, row: Index, column: Index) -> Index:
        if tile.pitch:
            return super().address(tile, row, column)
        (panel, inside), start = divide(column, _LINE), tile.memory
        chunk, element = divide(inside, _CHUNK)
        within = swizzled(self.b, row, chunk) + element * _ELEMENT_BYTES
        return start + panel * tile.rows * LINE_BYTES + within  # type: ignore[no-any-return]

    def _matrix(self, tile: SharedRows, row: Index, column: int = 0) -> SharedMatrix:
        line = column // _LINE * tile.rows + row
        start = tile.memory + line * LINE_BYTES + column % _LINE * _ELEMENT_BYTES
        return SharedMatrix(start, False, tile.rows * LINE_BYTES)

    def _keys(self, columns: int) -> list[tuple[int, ...]]:
        return [at for number in range(columns // BLOCK) for at in self._in_pieces(0, number)]

    def product(self, own: SharedRows, other: SharedRows, row: Index) -> Values:
        b, keys = self.b, self._keys(self.tiles.tile)
        acc = b.begin_wgmma(b.undefined(len(keys)))
        for column in range(0, own.columns, BLOCK):
            matrices = self._matrix(own, self._corner, column), self._matrix(other, row, column)
            acc = b.wgmma(acc, [self.dtype] * 2, *matrices, adds=column > 0)
        b.commit_wgmma()
        return dict(zip(keys, acc))

    def accumulate(self, acc: Values, lhs: Values, rhs: SharedRows, row: Index) -> Values:
        b, keys = self.b, self._keys(rhs.columns)
        fenced = b.begin_wgmma([*map(acc.__getitem__, keys), *lhs.values()])
        sums, words = fenced[: len(keys)], fenced[len(keys) :]
        for number in range(self.tiles.tile // BLOCK):
            second = replace(self._matrix(rhs, row + number * BLOCK), transposed=True)
            sums = b.wgmma(sums, [self.dtype] * 2, words[4 * number : 4 * number + 4], second)
        b.commit_wgmma()
        return dict(zip(keys, sums))

    def wait(self, matrix: Values, pending: int = 0) -> Values:
        return dict(zip(matrix, self.b.await_wgmma(pending, list(matrix.values()))))


class TensorCoreAttention(GpuAttention):
    """Generates the attention kernels, in f16 and bf16 with inline PTX."""

    def warp_for(self, dtype: DType) -> type[Warp]:
        if dtype not in HALF_TYPES or dtype not in self.target.matrix_types:
            return super().warp_for(dtype)
        return _Warpgroup if self.target.ptx == HOPPER_PTX else _PtxWarp
