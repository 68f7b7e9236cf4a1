"""Reduces a block's rows by column while it is stored, as `kernels/gemm/column_sums.py` describes.

A thread stores the same columns of several rows, and keeps their sums in registers. The threads
that share those columns then join their sums through shared memory, in a fixed order.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from stridewise.core.dtypes import F32
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div
from stridewise.passes.ir.terms import Term, maximum, operand, walk
from stridewise.passes.kernels.gemm.addressing import Position
from stridewise.passes.kernels.reduction.problem import M2, count
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.cuda.tiling import TILE_ALIGNMENT, Tiling
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS

_COUNT, _WORD = count(F32), 4


def row_blocks(tiling: Tiling, terms: Sequence[Term]) -> int | None:
    """Return how many blocks share a column, or None if this tiling cannot sum its columns."""
    gemm, width = tiling.gemm, tiling.gemm.result_width
    if gemm.result_order != (ROWS, COLUMNS) or tiling.grid["g"] * tiling.grid["split"] != 1:
        return None
    fits = len(terms) * tiling.threads * width * _WORD <= tiling.shared_bytes - TILE_ALIGNMENT
    keeps_columns = tiling.threads % ceil_div(_length(tiling), width) == 0
    is_plain = gemm.nest.dtype.is_float and not gemm.sides[COLUMNS].has_gaps
    return tiling.grid[ROWS] * tiling.grid["phase"] if fits and keeps_columns and is_plain else None


def _length(tiling: Tiling) -> int:
    return min(tiling.block[COLUMNS], tiling.gemm.sides[COLUMNS].size)


class BlockSums:
    """One thread's sums. `carried` holds them, for the loop over its stores to carry."""

    def __init__(
        self, b: PtxBuilder, tiling: Tiling, terms: Sequence[Term], buffers: Sequence[Buffer]
    ) -> None:
        self._b, self._tiling, self._buffers = b, tiling, dict(zip(terms, buffers))
        self._lanes = range(tiling.gemm.result_width)
        self._centred = [term.args[0] for term in terms if term.op == M2]
        self._elements = [term.args[0] for term in terms if term.op == "sum"]
        keys: list[Any] = [("sum", each, lane) for each in self._elements for lane in self._lanes]
        for name in "pivot", "squares":
            keys += [(name, each, lane) for each in self._centred for lane in self._lanes]
        self.carried = dict.fromkeys([_COUNT, *keys], b.constant(0))

    def take(self, valid: Condition, operands: Sequence[Sequence[Value]]) -> None:
        """Add one store's elements. `operands` has the stored values, and then each extra's.

        Where an M2 is wanted, the thread sums distances from its first value, so that a large mean
        costs no digits.
        """
        b, held = self._b, self.carried
        read = [term for term in walk(self._elements) if term.op == "operand"]
        with b.when(valid, held):
            is_first = b.equal(held[_COUNT], b.constant(0))
            held[_COUNT] = b.add(held[_COUNT], b.constant(1))
            for lane in self._lanes:
                values = b.evaluate(self._elements, {t: operands[t.number][lane] for t in read})
                for element, value in zip(self._elements, values):
                    total, pivot, squares = (
                        (k, element, lane) for k in ("sum", "pivot", "squares")
                    )
                    if element in self._centred:
                        held[pivot] = b.select(is_first, value, held[pivot])
                        value = b.sub(value, held[pivot])
                        held[squares] = b.fma(value, value, held[squares])
                    held[total] = b.add(held[total], value)

    def write(self, memory: Index, place: Position) -> None:
        """Join the threads' sums in shared memory from `memory` on, and store the block's."""
        b, tiling, width = self._b, self._tiling, len(self._lanes)
        pitch = ceil_div(_length(tiling), width) * width
        starts = {
            term: memory + number * tiling.threads * width * _WORD
            for number, term in enumerate(self._buffers)
        }
        b.barrier()
        for term, start in starts.items():
            values = [self._own(term, lane) for lane in self._lanes]
            for first in range(0, width, 4):
                b.store_shared(
                    start + (b.thread * width + first) * _WORD, values[first : first + 4]
                )
        b.barrier()
        columns, sharers = tiling.gemm.sides[COLUMNS].size, tiling.threads * width // pitch
        block = place[ROWS] * tiling.grid["phase"] + place["phase"]
        for own in b.loop(b.thread, _length(tiling), step=tiling.threads):
            parts = {
                term: [
                    b.load_shared(at + (n * pitch + own) * _WORD, 1, b.f32)[0]
                    for n in range(sharers)
                ]
                for term, at in starts.items()
            }
            column = place[COLUMNS] * tiling.block[COLUMNS] + own
            with b.when(b.less(column, columns)):
                for term, buffer in self._buffers.items():
                    b.store(self._joined(term, parts), buffer, block * columns + column)

    def _own(self, term: Term, lane: int) -> Value:
        """Return a term's value over this thread's rows."""
        b, held = self._b, self.carried
        if term == _COUNT:
            return held[_COUNT]
        if (element := term.args[0]) not in self._centred:
            return held["sum", element, lane]
        given = [held[_COUNT], *(held[k, element, lane] for k in ("sum", "pivot", "squares"))]
        n, total, pivot, squares = names = [operand(number, F32) for number in range(4)]
        m2 = maximum(squares - total * total * (1 / maximum(n, 1)), 0)
        return b.evaluate([m2 if term.op == M2 else total + n * pivot], dict(zip(names, given)))[0]

    def _joined(self, term: Term, parts: dict[Term, list[Value]]) -> Value:
        """Return a term's value over the block, by Chan's rule if it is an M2."""
        b = self._b
        total = reduce(b.add, parts[term])
        if term.op != M2:
            return total
        counts, sums = parts[_COUNT], parts[term.args[0].apply("sum")]
        n, own, mean = names = [operand(number, F32) for number in range(3)]
        quotient = own / maximum(n, 1)
        (whole,) = b.evaluate([quotient], {n: reduce(b.add, counts), own: reduce(b.add, sums)})
        for pair in zip(counts, sums):
            apart = n * (quotient - mean) * (quotient - mean)
            total = b.add(total, b.evaluate([apart], dict(zip(names, (*pair, whole))))[0])
        return total
