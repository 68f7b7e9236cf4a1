"""The warp-level operations of attention: copies to shared memory, and 16x16 MMAs from there.

A block's rows are the warp's *own* positions, and its columns are *other* positions, as
`attention_kernels` defines them. A lane holds the accumulators of each of its rows with each of its
columns. That is also how an MMA takes its A operand, so P and dS go from one matmul into the next
without passing through shared memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stridewise.core.dtypes import DType
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, round_up
from stridewise.passes.targets.gpu.builder import GpuBuilder
from stridewise.passes.targets.gpu.matrix_units import MatrixUnit

# The side of an MMA block, and the elements in one vector load.
BLOCK, VECTOR = 16, 8


@dataclass(frozen=True)
class Rows:
    """One head of a tensor in global memory, as `count` rows of `head_dim` elements."""

    buffer: Buffer
    start: Index
    strides: tuple[int, int]
    count: int
    head_dim: int
    # Whether its rows can be read in aligned vectors.
    vectors: bool

    def at(self, position: Index, column: Index) -> Index:
        """Return the offset of an element in the buffer."""
        return self.start + position * self.strides[0] + column * self.strides[1]


@dataclass(frozen=True)
class SharedRows:
    """A row-major tile in shared memory, which holds zeros beyond the tensor's edges."""

    memory: Any
    pitch: int


def pitch_for(head_dim: int) -> int:
    """Return the elements from one row of a shared-memory tile to the next.

    It is one vector more than whole blocks, so that neighbouring rows lie in different banks.
    """
    return round_up(head_dim, BLOCK) + VECTOR


class Warp(ABC):
    """The instructions and the register layout with which one warp (subgroup) runs attention."""

    builder: ClassVar[type[GpuBuilder]] = GpuBuilder
    # The stages of a streamed tile. With two, one is filled while the other is multiplied.
    stages: ClassVar[int] = 1
    # The rows, and the columns, of a block at which this lane holds accumulators.
    own: Sequence[Index]
    other: Sequence[Index]
    # The XOR masks of the shuffles that reach the other lanes with the same rows.
    partners: Sequence[int]

    def __init__(self, b: Any, unit: MatrixUnit, dtype: DType, threads: int) -> None:
        self.b, self.unit, self.dtype, self.threads = b, unit, dtype, threads
        self.number, self.lane = b.thread // unit.lanes, b.thread % unit.lanes

    @abstractmethod
    def allocate(self, rows: int, head_dim: int) -> SharedRows:
        """Allocate a tile in shared memory."""

    @abstractmethod
    def put(self, tile: SharedRows, to: Index, source: Rows, at: Index, valid: Condition) -> None:
        """Copy one element or one vector from `at` to `to`, or write zeros if not `valid`."""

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
    def as_operand(self, acc: list[Value]) -> list[Value]:
        """Convert a block of f32 accumulators into the A operand of another MMA."""

    def exchange(self, value: Value, apart: int) -> Value:
        """Return `value` from the lane whose number is this lane's XOR `apart`."""
        return self.unit.exchange(self.b, value, apart)

    def exp(self, value: Value) -> Value:
        """Emit e to the power of `value`."""
        return Value(self.b.exp(value))

    def await_tiles(self) -> None:
        """Wait until every thread's copies to shared memory have arrived."""
        self.b.barrier()

    def fill(self, tile: SharedRows, top: Index, rows: int, source: Rows, first: Index) -> None:
        """Copy `rows` rows of `source`, from row `first` on, into `tile` from row `top` on.

        All threads of the workgroup share the work.
        """
        b, width = self.b, VECTOR if source.vectors else 1
        across = (tile.pitch - VECTOR) // width
        turns = ceil_div(rows * across, self.threads)
        unrolled: Iterator[Index] = iter(range(turns)) if source.vectors else b.loop(turns)
        for turn in unrolled:
            number = b.thread + turn * self.threads
            row, column = number // across, number % across * width
            if source.strides[0] < source.strides[1] and not source.vectors:
                row, column = number % rows, number // rows
            valid = b.all(b.less(first + row, source.count), b.less(column, source.head_dim))
            with b.when(b.less(number, rows * across)):
                to = (top + row) * tile.pitch + column
                self.put(tile, to, source, source.at(first + row, column), valid)


class PortableWarp(Warp):
    """A warp for MMAs in which each lane holds part of one column of the accumulators, as AMD's.

    The operands change places, so that the instruction's column is a row of the block.
    """

    def __init__(self, b: GpuBuilder, unit: MatrixUnit, dtype: DType, threads: int) -> None:
        super().__init__(b, unit, dtype, threads)
        self.other, self.own = (unit.held(side, self.lane) for side in (0, 1))
        self.partners = range(BLOCK, unit.lanes // 2 + 1, BLOCK)

    def allocate(self, rows: int, head_dim: int) -> SharedRows:
        pitch = pitch_for(head_dim)
        return SharedRows(self.b.shared(rows * pitch, self.dtype), pitch)

    def put(self, tile: SharedRows, to: Index, source: Rows, at: Index, valid: Condition) -> None:
        for lane, raw in enumerate(self.b.read_stored(source.buffer, at, valid)):
            self.b.write_stored(raw, tile.memory, to + lane)

    def operand(self, tile: SharedRows, row: Index, column: int, role: str) -> list[Value]:
        places = self.unit.operand(role == "own", self.lane)
        pairs = (place[::-1] if role == "across" else place for place in places)
        offsets = ((row + down) * tile.pitch + column + on for down, on in pairs)
        return [self.b.read_stored(tile.memory, at)[0] for at in offsets]

    def multiply(self, own: list[Value], other: list[Value], acc: list[Value]) -> list[Value]:
        return self.unit.multiply(self.b, other, own, acc)

    def as_operand(self, acc: list[Value]) -> list[Value]:
        b = self.b
        if len(self.unit.operand(1, self.lane)) > len(acc):
            # Each half of the subgroup has every other K index, and both must pass them all.
            pairs = [(mine, self.exchange(mine, BLOCK)) for mine in acc]
            lower = b.less(self.lane, BLOCK)
            acc = [b.select(lower, *order) for pair in pairs for order in (pair, pair[::-1])]
        return [b.narrow(value, self.dtype) for value in acc]
