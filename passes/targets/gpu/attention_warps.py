"""The warp-level operations of attention: copies to shared memory, and matmuls from there.

A matrix is made of 16x16 blocks. Its rows are the warp's *own* positions, and its columns are
*other* positions, as `attention_kernels` defines them. A lane holds the accumulators of each of its
rows with each of its columns. That is also how an MMA takes its A operand, so P and dS go from one
matmul into the next without passing through shared memory.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stridewise.core.dtypes import DType
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, round_up
from stridewise.passes.targets.gpu.builder import GpuBuilder
from stridewise.passes.targets.gpu.matrix_units import matrix_unit

# The side of a block.
BLOCK = 16

# One lane's part of a matrix. The key (i, j) counts the rows and the columns that the lane holds.
Values = dict[Any, Value]
Combine = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Tiles:
    """The tile sizes of one kernel. Where it owns queries, `rows` is B_r and `tile` is B_c."""

    warps: int
    # The blocks of 16 own positions that each warp takes.
    bands: int
    # The other positions in one step of the main loop.
    tile: int

    @property
    def rows(self) -> int:
        """The number of own positions of one workgroup."""
        return self.warps * self.bands * BLOCK


@dataclass(frozen=True)
class Rows:
    """One head of a tensor in global memory, as `count` rows of `length` elements."""

    buffer: Buffer
    start: Index
    strides: tuple[int, int]
    count: int
    length: Index
    # The elements that one aligned access to a row can take.
    width: int

    def at(self, position: Index, column: Index) -> Index:
        """Return the offset of an element in the buffer."""
        return self.start + position * self.strides[0] + column * self.strides[1]


@dataclass(frozen=True)
class SharedRows:
    """A tile of whole blocks in shared memory, which holds zeros beyond the tensor's edges."""

    memory: Any
    rows: int
    columns: int
    # The elements from one row to the next, or 0 if the tile is swizzled.
    pitch: int


class Warp(ABC):
    """The instructions and the register layout with which one warp (subgroup) runs attention."""

    builder: ClassVar[type[GpuBuilder]] = GpuBuilder
    # The stages of a streamed tile. With two, one is filled while the other is multiplied.
    stages: ClassVar[int] = 1
    # Whether a matmul runs on beside the instructions after it, until `wait`.
    is_async: ClassVar[bool] = False
    # Whether it has `read_tile`, so that a mask can come through shared memory.
    reads_tiles: ClassVar[bool] = False
    # The tiles to try, the best first, and the most accumulators and scores for one lane.
    choices: ClassVar[Sequence[Tiles]] = (Tiles(4, 2, 64), Tiles(4, 1, 64), Tiles(4, 1, 32))
    fewest_warps: ClassVar[int] = 1
    most_values: ClassVar[int] = 80
    # A tile's rows are this many elements longer, so that neighbours lie in different banks.
    padding: ClassVar[int] = 8
    # What 1 is in the units of `exp`: log2(e) if that takes powers of two.
    unit: ClassVar[float] = 1

    # The rows, and the columns, of a block at which this lane holds accumulators.
    own: Sequence[Index]
    other: Sequence[Index]

    def __init__(self, b: Any, target: GpuTarget, dtype: DType, tiles: Tiles) -> None:
        self.b, self.target, self.dtype, self.tiles = b, target, dtype, tiles
        lanes = self.lanes(target, dtype)
        self.threads, self.lane = tiles.warps * lanes, b.thread % lanes
        # This warp's first row among the workgroup's own positions.
        self.band = b.thread // lanes * tiles.bands * BLOCK

    @classmethod
    def lanes(cls, target: GpuTarget, dtype: DType) -> int:
        """Return the number of threads in a warp."""
        return 32

    @classmethod
    def widths(cls, target: GpuTarget, dtype: DType) -> tuple[int, int, int]:
        """Return the most elements in a copy, in an access to its buffer, and in a store."""
        return 8, 8, 1

    @classmethod
    def tile_bytes(cls, rows: int, length: int, dtype: DType) -> int:
        """Return the shared memory that `allocate` takes."""
        return (rows * (round_up(length, BLOCK) + cls.padding) + cls.padding) * dtype.itemsize

    @classmethod
    def scratch_bytes(cls, tiles: Tiles) -> int:
        """Return the shared memory that it needs for itself."""
        return 0

    @abstractmethod
    def allocate(self, rows: int, length: int) -> SharedRows:
        """Allocate a tile in shared memory, for an operand of matmuls."""

    @abstractmethod
    def put(
        self, tile: SharedRows, to: tuple[Index, Index], source: Rows, at: Index, valid: Condition
    ) -> None:
        """Copy `source.width` elements to a row and a column, or write zeros if not `valid`."""

    @abstractmethod
    def product(self, own: SharedRows, other: SharedRows, row: Index) -> Values:
        """Start own @ other^T, which reduces over the head dimension: Q K^T or dO V^T."""

    @abstractmethod
    def as_operand(self, matrix: Values) -> Values:
        """Return P or dS in the form in which `accumulate` takes it."""

    @abstractmethod
    def accumulate(self, acc: Values, lhs: Values, rhs: SharedRows, row: Index) -> Values:
        """Start acc + lhs @ rhs, which reduces over the other positions: O + P V, and the like."""

    @abstractmethod
    def across_rows(self, values: Sequence[Value], combine: Combine) -> list[Value]:
        """Combine a value for each of this lane's rows with those of the lanes that share it."""

    def wait(self, matrix: Values, pending: int = 0) -> Values:
        """Return a matmul's result, once at most `pending` later ones are still under way."""
        return matrix

    def read_tile(self, tile: SharedRows, row: Index, transposed: bool) -> Values:
        """Load a matrix from a tile that `allocate_plain` made, in the accumulators' layout."""
        raise NotImplementedError

    def padded(self, rows: int, length: int, dtype: DType) -> SharedRows:
        """Allocate a row-major tile of whole blocks, with padding after each row."""
        pitch = (columns := round_up(length, BLOCK)) + self.padding
        return SharedRows(self.b.shared(rows * pitch, dtype), rows, columns, pitch)

    def allocate_plain(self, rows: int, length: int) -> SharedRows:
        """Allocate a tile that no matmul reads."""
        return self.allocate(rows, length)

    def exp(self, value: Value) -> Value:
        """Emit the exponential of a value that has been multiplied by `unit`."""
        return Value(self.b.exp(value))

    def await_tiles(self) -> None:
        """Wait until every thread's copies to shared memory have arrived."""
        self.b.barrier()

    def runs(self, values: Sequence[Value], width: int) -> Iterator[tuple[Index, Sequence[Value]]]:
        """Yield this lane's part of a block's row as runs of neighbours, each with its column."""
        for first in range(0, len(values), width):
            yield self.other[first], values[first : first + width]

    def block(self, band: int, number: int) -> list[tuple[int, ...]]:
        """Return the keys (i, j) of this lane's part of the block at (`band`, `number`)."""
        counts = zip((band, number), map(len, (self.own, self.other)))
        return list(itertools.product(*(range(at * n, (at + 1) * n) for at, n in counts)))

    def fill(self, tile: SharedRows, top: Index, rows: int, source: Rows, first: Index) -> None:
        """Copy `rows` rows of `source`, from row `first` on, into `tile` from row `top` on.

        All threads of the workgroup share the work.
        """
        b, across = self.b, tile.columns // source.width
        turns = ceil_div(rows * across, self.threads)
        unrolled: Iterator[Index] = iter(range(turns)) if source.width > 1 else b.loop(turns)
        for turn in unrolled:
            number = b.thread + turn * self.threads
            row, column = number // across, number % across * source.width
            if source.strides[0] == 1 != source.strides[1]:
                row, column = number % rows, number // rows
            elif self.threads % across == 0:
                # Written so, all of a thread's copies share their address arithmetic.
                row = b.thread // across + turn * (self.threads // across)
                column = b.thread % across * source.width
            valid = b.all(b.less(first + row, source.count), b.less(column, source.length))
            with b.when(b.less(number, rows * across)):
                self.put(tile, (top + row, column), source, source.at(first + row, column), valid)


class MmaWarp(Warp):
    """A warp that multiplies one block at a time, with operands that it has loaded to registers."""

    # The XOR masks of the shuffles that reach the other lanes with the same rows.
    partners: Sequence[int]

    @abstractmethod
    def operand(self, tile: SharedRows, row: Index, column: int, role: str) -> list[Value]:
        """Load the block that starts at (`row`, `column`) as an MMA operand.

        `role` is "own" for the A operand. For the B operand it is "other" if the MMA reduces over
        the tile's columns, as in Q K^T, and "across" if over its rows, as in P V.
        """

    @abstractmethod
    def multiply(self, own: list[Value], other: list[Value], acc: list[Value]) -> list[Value]:
        """Emit the MMA of one block, and return `acc` plus the product of the two operands."""

    @abstractmethod
    def narrowed(self, acc: list[Value]) -> list[Value]:
        """Convert a block of f32 accumulators into the A operand of another MMA."""

    @abstractmethod
    def exchange(self, value: Value, apart: int) -> Value:
        """Return `value` from the lane whose number is this lane's XOR `apart`."""

    def product(self, own: SharedRows, other: SharedRows, row: Index) -> Values:
        bands, acc = range(self.tiles.bands), Values()
        for column in range(0, own.columns, BLOCK):
            firsts = [self.operand(own, self.band + n * BLOCK, column, "own") for n in bands]
            for number in range(self.tiles.tile // BLOCK):
                second = self.operand(other, row + number * BLOCK, column, "other")
                for band, first in enumerate(firsts):
                    points = self.block(band, number)
                    so_far = [acc.get(point, self.b.constant(0)) for point in points]
                    acc.update(zip(points, self.multiply(first, second, so_far)))
        return acc

    def as_operand(self, matrix: Values) -> Values:
        blocks = itertools.product(range(self.tiles.bands), range(self.tiles.tile // BLOCK))
        return {
            (block, n): word
            for block in blocks
            for n, word in enumerate(self.narrowed([matrix[at] for at in self.block(*block)]))
        }

    def accumulate(self, acc: Values, lhs: Values, rhs: SharedRows, row: Index) -> Values:
        acc = dict(acc)
        for number in range(self.tiles.tile // BLOCK):
            for part, column in enumerate(range(0, rhs.columns, BLOCK)):
                second = self.operand(rhs, row + number * BLOCK, column, "across")
                for band in range(self.tiles.bands):
                    first = [word for (block, _), word in lhs.items() if block == (band, number)]
                    points = self.block(band, part)
                    acc.update(zip(points, self.multiply(first, second, [acc[p] for p in points])))
        return acc

    def across_rows(self, values: Sequence[Value], combine: Combine) -> list[Value]:
        for apart in self.partners:
            values = [combine(value, self.exchange(value, apart)) for value in values]
        return list(values)


class PortableWarp(MmaWarp):
    """A warp for MMAs in which each lane holds part of one column of the accumulators, as AMD's.

    The operands change places, so that the instruction's column is a row of the block.
    """

    def __init__(self, b: GpuBuilder, target: GpuTarget, dtype: DType, tiles: Tiles) -> None:
        super().__init__(b, target, dtype, tiles)
        unit = matrix_unit(target, dtype)
        assert unit
        self._unit = unit
        self.other, self.own = (self._unit.held(side, self.lane) for side in (0, 1))
        self.partners = range(BLOCK, self._unit.lanes // 2 + 1, BLOCK)

    @classmethod
    def lanes(cls, target: GpuTarget, dtype: DType) -> int:
        unit = matrix_unit(target, dtype)
        assert unit
        return unit.lanes

    @classmethod
    def widths(cls, target: GpuTarget, dtype: DType) -> tuple[int, int, int]:
        unit = matrix_unit(target, dtype)
        assert unit
        return cls.padding, cls.padding, unit.run

    def allocate(self, rows: int, length: int) -> SharedRows:
        return self.padded(rows, length, self.dtype)

    def put(
        self, tile: SharedRows, to: tuple[Index, Index], source: Rows, at: Index, valid: Condition
    ) -> None:
        for lane, raw in enumerate(self.b.read_stored(source.buffer, at, valid)):
            self.b.write_stored(raw, tile.memory, to[0] * tile.pitch + to[1] + lane)

    def operand(self, tile: SharedRows, row: Index, column: int, role: str) -> list[Value]:
        places = self._unit.operand(role == "own", self.lane)
        pairs = (place[::-1] if role == "across" else place for place in places)
        offsets = ((row + down) * tile.pitch + column + on for down, on in pairs)
        return [self.b.read_stored(tile.memory, at)[0] for at in offsets]

    def multiply(self, own: list[Value], other: list[Value], acc: list[Value]) -> list[Value]:
        return list(self._unit.multiply(self.b, other, own, acc))

    def narrowed(self, acc: list[Value]) -> list[Value]:
        b = self.b
        if len(self._unit.operand(1, self.lane)) > len(acc):
            # Each half of the subgroup has every other K index, and both must pass them all.
            pairs = [(mine, self.exchange(mine, BLOCK)) for mine in acc]
            lower = b.less(self.lane, BLOCK)
            acc = [b.select(lower, *order) for pair in pairs for order in (pair, pair[::-1])]
        return [b.narrow(value, self.dtype) for value in acc]

    def exchange(self, value: Value, apart: int) -> Value:
        return Value(self._unit.exchange(self.b, value, apart))
