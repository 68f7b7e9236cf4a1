"""A ragged batch as a kernel sees it: where each block is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, memref, vector

from stridewise.passes.ir.builder import Builder
from stridewise.passes.ir.index import UNBOUNDED, Index
from stridewise.passes.kernels.ragged.problem import Sizes
from stridewise.passes.signatures.reorder import Reordering


@dataclass(frozen=True)
class Words:
    """A flat buffer of integers. Each of the tensor's elements is `each` of them."""

    b: Builder
    memref: ir.Value
    each: int

    @property
    def type(self) -> ir.Type:
        return self.memref.type.element_type

    def shaped(self, lanes: int) -> ir.Type:
        return self.type if lanes == 1 else ir.VectorType.get([lanes], self.type)

    def load(self, at: Index, lanes: int = 1, mask: ir.Value | None = None) -> ir.Value:
        where = (self.memref, [self.b.address(at)])
        if mask is not None:
            kind = self.shaped(lanes)
            return vector.maskedload(kind, *where, mask, self.b.splat(kind, 0))
        return memref.load(*where) if lanes == 1 else vector.load(self.shaped(lanes), *where)

    def store(self, value: ir.Value, at: Index) -> None:
        store = vector.store if isinstance(value.type, ir.VectorType) else memref.store
        store(value, self.memref, [self.b.address(at)])

    def number(self, at: Index) -> ir.Value:
        """An element. One that does not fit in a word reads as -1, which no offset may be."""
        low = self.load(at * self.each)
        if self.each == 1:
            return low
        high, zero = self.load(at * self.each + 1), self.b.splat(self.type, 0)
        fits = arith.cmpi(arith.CmpIPredicate.eq, high, zero)
        return arith.select(fits, low, self.b.splat(self.type, -1))

    def index(self, at: Index) -> Index:
        number, b = self.number(at), self.b
        if number.type != b.index_type:
            number = arith.index_cast(b.index_type, number)
        return b.variable(number, -UNBOUNDED, UNBOUNDED)


@dataclass(frozen=True)
class AdBlock:
    """`source` and `target` number its first segment before and after the move."""

    ads: Index
    source: Index
    target: Index


@dataclass(frozen=True)
class Move:
    """`count` words from `source` go to `target`, and again after that, `repeats` times in all."""

    source: Index
    target: Index
    count: Index
    repeats: Index


class RaggedBatch:
    def __init__(
        self, b: Builder, kind: Reordering, sizes: Sizes[Index], buffers: Mapping[str, Words]
    ) -> None:
        self.b, self.kind, self.sizes = b, kind, sizes
        self.batch_offsets, self.faults = buffers["batch_offsets"], buffers["faults"]
        self.buffers = buffers
        self.broadcast = b.less(0, sizes.broadcast)
        # Lengths may have padding after each table's ads.
        self.row = sizes.ads if kind.offset_bytes else b.quotient(sizes.results, sizes.tables)

    def block(self, request: Index, table: Index, broadcast: bool) -> AdBlock:
        b, tables = self.b, self.sizes.tables
        first = self.batch_offsets.index(request)
        ads = self.batch_offsets.index(request + 1) - first
        if broadcast:
            source = b.times(request, tables) + table
        else:
            source = b.times(first, tables) + b.times(table, ads)
        return AdBlock(ads, source, b.times(table, self.row) + first)

    def move(self, request: Index, table: Index, broadcast: bool) -> Move:
        block, each = self.block(request, table, broadcast), self.buffers["values"].each
        segments, repeats = (1, block.ads) if broadcast else (block.ads, 1)
        start = self.position("offsets", block.source)
        count = self.position("offsets", block.source + segments) - start
        target = self.position("reordered_offsets", block.target)
        return Move(start * each, target * each, count * each, repeats)

    def position(self, offsets: str, segment: Index) -> Index:
        return self.buffers[offsets].index(segment) if self.kind.offset_bytes else segment

    def either_way(self) -> Iterator[bool]:
        """Emits the body once with broadcast and once without, and runs the one that applies."""
        with self.b.when(self.broadcast):
            yield True
        with self.b.when(self.b.less(self.sizes.broadcast, 1)):
            yield False

    def move_by_words(self, move: Move, first: Index = 0, step: Index = 1) -> None:
        b, values, results = self.b, self.buffers["values"], self.buffers["results"]
        for repeat in b.loop(move.repeats):
            target = move.target + b.times(repeat, move.count)
            for at in b.loop(first, move.count, step=step):
                results.store(values.load(move.source + at), target + at)

    def pad(self, request: Index, table: Index, first: Index = 0, step: Index = 1) -> None:
        """Whoever has a table's last block zeroes the rest of its row."""
        b, results = self.b, self.buffers["results"]
        if not self.kind.offset_bytes:
            with b.when(b.less(self.sizes.requests - 2, request)):
                start = b.times(table, self.row) * results.each
                for at in b.loop(
                    self.sizes.ads * results.each + first, self.row * results.each, step=step
                ):
                    results.store(b.splat(results.type, 0), start + at)
