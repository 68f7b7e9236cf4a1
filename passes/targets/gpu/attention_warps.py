"""What attention asks of a subgroup: blocks of 16 by 16, multiplied from workgroup memory.

A block's rows are the subgroup's *own* positions, and its columns *other* ones. A lane's sums are
those of each of its own with each of its others. As they lie, they are a product's operand.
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

BLOCK, VECTOR = 16, 8


@dataclass(frozen=True)
class Rows:
    """One head of a tensor: `count` positions of `depth` elements each."""

    buffer: Buffer
    start: Index
    strides: tuple[int, int]
    count: int
    depth: int
    # Whether it can be read in aligned vectors along the depth.
    vectors: bool

    def at(self, position: Index, depth: Index) -> Index:
        return self.start + position * self.strides[0] + depth * self.strides[1]


@dataclass(frozen=True)
class SharedRows:
    """Rows in workgroup memory, with zeros beyond the tensor's."""

    memory: Any
    pitch: int


def pitch_for(depth: int) -> int:
    """A vector more than whole blocks, so that neighbouring rows lie in different banks."""
    return round_up(depth, BLOCK) + VECTOR


class Warp(ABC):
    builder: ClassVar[type[GpuBuilder]] = GpuBuilder
    # The tiles that a panel holds. With two, one is filled while the other is multiplied.
    slots: ClassVar[int] = 1
    own: Sequence[Index]
    other: Sequence[Index]
    # How far away the lanes are that have the same own positions.
    partners: Sequence[int]

    def __init__(self, b: Any, unit: MatrixUnit, dtype: DType, threads: int) -> None:
        self.b, self.unit, self.dtype, self.threads = b, unit, dtype, threads
        self.number, self.lane = b.thread // unit.lanes, b.thread % unit.lanes

    @abstractmethod
    def panel(self, rows: int, depth: int) -> SharedRows: ...

    @abstractmethod
    def put(self, panel: SharedRows, to: Index, source: Rows, at: Index, valid: Condition) -> None:
        """One element, or a vector of them."""

    @abstractmethod
    def operand(self, panel: SharedRows, row: Index, column: int, role: str) -> list[Value]:
        """The block there. `role` is "own", "other", or "across" if its rows are summed over."""

    @abstractmethod
    def multiply(self, own: list[Value], other: list[Value], sums: list[Value]) -> list[Value]: ...

    @abstractmethod
    def as_operand(self, sums: list[Value]) -> list[Value]: ...

    def exchange(self, value: Value, apart: int) -> Value:
        return self.unit.exchange(self.b, value, apart)

    def exp(self, value: Value) -> Value:
        return Value(self.b.exp(value))

    def arrive(self) -> None:
        """Waits for every thread's part of the panels."""
        self.b.barrier()

    def fill(self, panel: SharedRows, top: Index, rows: int, source: Rows, first: Index) -> None:
        b, width = self.b, VECTOR if source.vectors else 1
        across = (panel.pitch - VECTOR) // width
        turns = ceil_div(rows * across, self.threads)
        unrolled: Iterator[Index] = iter(range(turns)) if source.vectors else b.loop(turns)
        for turn in unrolled:
            number = b.thread + turn * self.threads
            row, column = number // across, number % across * width
            if source.strides[0] < source.strides[1] and not source.vectors:
                row, column = number % rows, number // rows
            valid = b.all(b.less(first + row, source.count), b.less(column, source.depth))
            with b.when(b.less(number, rows * across)):
                to = (top + row) * panel.pitch + column
                self.put(panel, to, source, source.at(first + row, column), valid)


class PortableWarp(Warp):
    """For units whose lanes each hold a part of one column of the sums."""

    def __init__(self, b: GpuBuilder, unit: MatrixUnit, dtype: DType, threads: int) -> None:
        super().__init__(b, unit, dtype, threads)
        self.other, self.own = (unit.held(side, self.lane) for side in (0, 1))
        self.partners = range(BLOCK, unit.lanes // 2 + 1, BLOCK)

    def panel(self, rows: int, depth: int) -> SharedRows:
        return SharedRows(self.b.shared(rows * pitch_for(depth), self.dtype), pitch_for(depth))

    def put(self, panel: SharedRows, to: Index, source: Rows, at: Index, valid: Condition) -> None:
        for lane, raw in enumerate(self.b.read_stored(source.buffer, at, valid)):
            self.b.write_stored(raw, panel.memory, to + lane)

    def operand(self, panel: SharedRows, row: Index, column: int, role: str) -> list[Value]:
        places = self.unit.operand(role == "own", self.lane)
        pairs = (place[::-1] if role == "across" else place for place in places)
        offsets = ((row + down) * panel.pitch + column + on for down, on in pairs)
        return [self.b.read_stored(panel.memory, at)[0] for at in offsets]

    def multiply(self, own: list[Value], other: list[Value], sums: list[Value]) -> list[Value]:
        return self.unit.multiply(self.b, other, own, sums)

    def as_operand(self, sums: list[Value]) -> list[Value]:
        b = self.b
        if len(self.unit.operand(1, self.lane)) > len(sums):
            # Each half of the subgroup has every other depth, and both must pass them all.
            pairs = [(mine, self.exchange(mine, BLOCK)) for mine in sums]
            lower = b.less(self.lane, BLOCK)
            sums = [b.select(lower, *order) for pair in pairs for order in (pair, pair[::-1])]
        return [b.narrow(value, self.dtype) for value in sums]
