"""Emits the addressing of a ragged batch: where each block lies before and after the reorder."""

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
    """A tensor as a flat buffer of integer words, with `each` words for one of its elements."""

    b: Builder
    memref: ir.Value
    each: int

    @property
    def type(self) -> ir.Type:
        """The MLIR type of one word."""
        return self.memref.type.element_type

    def shaped(self, lanes: int) -> ir.Type:
        """Return the type of a vector of `lanes` words, or that of a scalar for 1."""
        return self.type if lanes == 1 else ir.VectorType.get([lanes], self.type)

    def load(self, at: Index, lanes: int = 1, mask: ir.Value | None = None) -> ir.Value:
        """Load `lanes` words from word `at` on. Lanes that `mask` turns off read as zero."""
        where = (self.memref, [self.b.address(at)])
        if mask is not None:
            kind = self.shaped(lanes)
            return vector.maskedload(kind, *where, mask, self.b.splat(kind, 0))
        return memref.load(*where) if lanes == 1 else vector.load(self.shaped(lanes), *where)

    def store(self, value: ir.Value, at: Index) -> None:
        """Store a word, or a vector of them, at word `at`."""
        store = vector.store if isinstance(value.type, ir.VectorType) else memref.store
        store(value, self.memref, [self.b.address(at)])

    def number(self, at: Index) -> ir.Value:
        """Load element `at` as one word. If it does not fit it reads as -1, an invalid offset."""
        low = self.load(at * self.each)
        if self.each == 1:
            return low
        high, zero = self.load(at * self.each + 1), self.b.splat(self.type, 0)
        fits = arith.cmpi(arith.CmpIPredicate.eq, high, zero)
        return arith.select(fits, low, self.b.splat(self.type, -1))

    def index(self, at: Index) -> Index:
        """Load element `at` as an index, with no assumption about its range."""
        number, b = self.number(at), self.b
        if number.type != b.index_type:
            number = arith.index_cast(b.index_type, number)
        return b.variable(number, -UNBOUNDED, UNBOUNDED)


@dataclass(frozen=True)
class AdBlock:
    """One request's segments for one table.

    `source` and `target` are the numbers of its first segment before and after the reorder.
    """

    ads: Index
    source: Index
    target: Index


@dataclass(frozen=True)
class Move:
    """A copy of `count` words from `source` to `target`, written `repeats` times end to end."""

    source: Index
    target: Index
    count: Index
    repeats: Index


class RaggedBatch:
    """The buffers and sizes of a reorder inside a kernel, and the code that locates its blocks."""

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
        """Emit the lookup of one request's block for one table."""
        b, tables = self.b, self.sizes.tables
        first = self.batch_offsets.index(request)
        ads = self.batch_offsets.index(request + 1) - first
        if broadcast:
            source = b.times(request, tables) + table
        else:
            source = b.times(first, tables) + b.times(table, ads)
        return AdBlock(ads, source, b.times(table, self.row) + first)

    def move(self, request: Index, table: Index, broadcast: bool) -> Move:
        """Emit the lookup of the words that have to be copied for one block."""
        block, each = self.block(request, table, broadcast), self.buffers["values"].each
        segments, repeats = (1, block.ads) if broadcast else (block.ads, 1)
        start = self.position("offsets", block.source)
        count = self.position("offsets", block.source + segments) - start
        target = self.position("reordered_offsets", block.target)
        return Move(start * each, target * each, count * each, repeats)

    def position(self, offsets: str, segment: Index) -> Index:
        """Return the element at which a segment starts, from the buffer named `offsets`.

        A reorder of lengths has no offsets, since each of its segments is one element.
        """
        return self.buffers[offsets].index(segment) if self.kind.offset_bytes else segment

    def either_way(self) -> Iterator[bool]:
        """Yield True and then False, to emit the caller's body with and without broadcast.

        At run time only the version that applies is executed.
        """
        with self.b.when(self.broadcast):
            yield True
        with self.b.when(self.b.less(self.sizes.broadcast, 1)):
            yield False

    def move_by_words(self, move: Move, first: Index = 0, step: Index = 1) -> None:
        """Emit a scalar copy loop, which takes every `step`-th word from `first` on."""
        b, values, results = self.b, self.buffers["values"], self.buffers["results"]
        for repeat in b.loop(move.repeats):
            target = move.target + b.times(repeat, move.count)
            for at in b.loop(first, move.count, step=step):
                results.store(values.load(move.source + at), target + at)

    def pad(self, request: Index, table: Index, first: Index = 0, step: Index = 1) -> None:
        """Emit the code that zeroes the padding after a table's lengths.

        Only the worker with the table's last block runs it.
        """
        b, results = self.b, self.buffers["results"]
        if not self.kind.offset_bytes:
            with b.when(b.less(self.sizes.requests - 2, request)):
                start = b.times(table, self.row) * results.each
                used = self.sizes.ads * results.each
                for at in b.loop(used + first, self.row * results.each, step=step):
                    results.store(b.splat(results.type, 0), start + at)
