"""Attention for few queries on the CPU. Vectors run along the head dimension, and then the keys."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from stridewise.core.dtypes import F32
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, round_up, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ir.terms import operand
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.kernels.decode_attention import (
    DecodeAttention,
    Decoding,
    normalizer,
    softmax_base,
)
from stridewise.passes.targets.cpu.attention import view_of
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.copying import fill_zeros
from stridewise.passes.targets.cpu.dots import add_scaled_rows, dot_products
from stridewise.passes.targets.cpu.prefetching import LINE_BYTES
from stridewise.passes.targets.cpu.reduction import CpuReductions
from stridewise.passes.targets.cpu.view import View

# A split's values are read in blocks that stay in L1 while each row takes its turn.
_KEYS_IN_A_SPLIT, _ROWS_TOGETHER, _VALUES_TOGETHER = 256, 4, 4


class CpuDecodeAttention(DecodeAttention[CpuTarget]):
    """Generates attention for few queries, which reads the keys and values where they lie."""

    reductions = CpuReductions

    def keys_in_a_split(self, problem: AttentionProblem) -> int:
        return _KEYS_IN_A_SPLIT

    def loops(self, work: Decoding) -> Loops:
        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            *head, split = unflatten(b.workgroup, work.grid)
            _Split(b, work, buffers, head, split).emit()

        return cpu_loops(self.target, math.prod(work.grid), emit)


class _Split:
    """One workgroup's work. Its `k` counts from the split's first key."""

    def __init__(
        self,
        b: CpuBuilder,
        work: Decoding,
        buffers: Sequence[Buffer],
        head: Sequence[Index],
        split: Index,
    ) -> None:
        self._b, self._work, self._buffers, self._head, self._split = b, work, buffers, head, split
        self._sizes, self._first = work.problem.sizes, split * work.keys
        self._count = b.min(work.keys, self._sizes["k"] - self._first)
        self._key, self._value = (
            view_of(work.sources[n], buffers[n], head).at({"k": self._first}) for n in (1, 2)
        )
        self._scores, self._sums = (
            View(b.scratch(work.rows * size), 0, {"row": size, axis: 1}, padded=True)
            for axis, size in {"k": work.keys, "v": round_up(self._sizes["v"], b.lanes)}.items()
        )
        # For each vector of keys, this is 1 if any row sees one of them.
        self._seen = b.scratch(work.keys // b.lanes)

    def emit(self) -> None:
        b, rows = self._b, self._work.rows
        for k, count in self._vectors_of_keys():
            self._score(k, count)
        fill_zeros(
            b, View(self._sums.buffer, 0, {"all": 1}), {"all": rows * self._sums.stride("row")}
        )
        statistics = b.scratch(2 * rows)
        for row in b.loop(rows):
            for n, value in enumerate(self._softmax(self._scores.at({"row": row}))):
                b.store(value, statistics, 2 * row + n)
        for k, count in self._vectors_of_keys():
            with b.when(b.below(b.constant(0), b.load(self._seen, k // b.lanes))):
                self._add_values(k, count)
        for row in b.loop(rows):
            self._write(row, *(b.load(statistics, 2 * row + n) for n in (0, 1)))

    def _vectors_of_keys(self) -> Iterator[tuple[Index, Index]]:
        b = self._b
        for number in b.loop((self._count + b.lanes - 1) // b.lanes):
            yield number * b.lanes, b.min(b.lanes, self._count - number * b.lanes)

    def _row(self, number: int, row: Index) -> View:
        """Return a row of the operand with this number."""
        source = self._work.sources[number]
        start = self._work.row_offset(source, self._head, row)
        return View(self._buffers[number], start, source.strides)

    def _row_tiles(self) -> Iterator[list[Index]]:
        for first, count in self._b.pieces(self._work.rows, _ROWS_TOGETHER):
            assert isinstance(count, int)
            yield [first + n for n in range(count)]

    def _score(self, k: Index, count: Index) -> None:
        """Store the scores of one vector of keys, without reading those if no row sees any."""
        b, work, scores = self._b, self._work, self._scores.at({"k": k})
        hidden, found = b.constant(-math.inf, b.lanes), {"seen": b.constant(0)}
        for row in b.loop(work.rows, carried=found):
            added, visible = b.constant(0, b.lanes), count
            if len(work.problem.operands) > 3:
                added = self._row(3, row).at({"k": self._first + k}).load(b, "k", count)
            if work.problem.causal:
                visible = b.clamp(work.query_of(row) + 1 - self._first - k, 0, count)
            added = b.select(b.mask(visible, b.lanes), added, hidden)
            scores.at({"row": row}).store(b, added, "k", b.lanes)
            (shows,) = b.evaluate([(x := operand(0, F32)).ne(-math.inf)], {x: added})
            found["seen"] = b.select(b.any_lane(shows), b.constant(1), found["seen"])
        b.store(found["seen"], self._seen, k // b.lanes)
        with b.when(b.below(b.constant(0), found["seen"])):
            keys = [self._key.at({"k": k + b.min(n, count - 1)}) for n in range(b.lanes)]
            self._fetch_ahead(k)
            for rows in self._row_tiles():
                queries = list(map(partial(self._row, 0), rows))
                for row, dot in zip(rows, dot_products(b, queries, keys, "d", self._sizes["d"])):
                    own = scores.at({"row": row})
                    added = own.load(b, "k", b.lanes)
                    score = b.fma(dot, b.like(dot, work.problem.scale), added)
                    own.store(b, b.select(b.equal(added, hidden), hidden, score), "k", b.lanes)

    def _fetch_ahead(self, k: Index) -> None:
        """Prefetch the keys two vectors on, and the values of this one."""
        b, line = self._b, LINE_BYTES // self._key.buffer.dtype.itemsize
        for n in b.loop(b.lanes):
            for view, axis, ahead in (self._key, "d", 2 * b.lanes), (self._value, "v", 0):
                for at in range(0, self._sizes[axis], line):
                    b.prefetch(view.buffer, view.at({"k": k + ahead + n, axis: at}).offset)

    def _softmax(self, scores: View) -> tuple[Value, Value]:
        """Turn a row's scores into exp(S - m), and return m and l."""
        b, end = self._b, (self._count + self._b.lanes - 1) // self._b.lanes * self._b.lanes
        found = {"max": b.constant(-math.inf, b.lanes)}
        for k in b.loop(0, end, found, b.lanes):
            found["max"] = b.larger(scores.at({"k": k}).load(b, "k", b.lanes), found["max"])
        most = b.across_lanes(b.larger, found["max"])
        (base,) = b.evaluate([softmax_base(x := operand(0, F32))], {x: most})
        found = {"sum": b.constant(0, b.lanes)}
        for k in b.loop(0, end, found, b.lanes):
            own = scores.at({"k": k})
            weight = b.exp(b.sub(own.load(b, "k", b.lanes), b.broadcast(base, b.lanes)))
            own.store(b, weight, "k", b.lanes)
            found["sum"] = b.add(found["sum"], weight)
        return most, b.across_lanes(b.add, found["sum"])

    def _add_values(self, k: Index, count: Index) -> None:
        b = self._b
        for step in b.loop((count + _VALUES_TOGETHER - 1) // _VALUES_TOGETHER):
            taken = [step * _VALUES_TOGETHER + n for n in range(_VALUES_TOGETHER)]
            # A key past the last has a weight of zero, and takes the last one's value.
            values = [self._value.at({"k": k + b.min(n, count - 1)}) for n in taken]
            for rows in self._row_tiles():
                places = [[self._scores.at({"row": m, "k": k + n}) for n in taken] for m in rows]
                weights = [[b.load(at.buffer, at.offset) for at in own] for own in places]
                sums = [self._sums.at({"row": m}) for m in rows]
                add_scaled_rows(b, weights, values, sums, "v", self._sizes["v"])

    def _write(self, row: Index, most: Value, total: Value) -> None:
        b, work, scale = self._b, self._work, self._b.constant(1)
        to, *statistics = self._buffers[len(work.problem.operands) :]
        wide, narrow = work.partial_offsets(self._head, row, self._split)
        if not statistics:
            (scale,) = b.evaluate([normalizer(x := operand(0, F32), work.problem.safe)], {x: total})
        for value, buffer in zip((most, total), statistics):
            b.store(value, buffer, narrow)
        result = View(to, wide, {"v": work.problem.result.strides[-1]})
        for v, count in b.pieces(self._sizes["v"], b.lanes):
            value = self._sums.at({"row": row, "v": v}).load(b, "v", b.lanes)
            result.at({"v": v}).store(b, b.mul(value, b.broadcast(scale, b.lanes)), "v", count)
