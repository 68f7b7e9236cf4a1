"""Reduces a block's rows by column while it is stored, as `kernels/column_sums.py` describes.

A thread stores the same columns of several rows, and keeps their sums in registers. The threads
that share those columns then join their sums through shared memory, in a fixed order.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from stridewise.core.dtypes import F32
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div
from stridewise.passes.ir.terms import Term, maximum, operand, walk
from stridewise.passes.kernels.column_sums import ColumnSums
from stridewise.passes.kernels.gemm.addressing import Position
from stridewise.passes.kernels.gemm.problem import ConvProblem, GemmProblem
from stridewise.passes.kernels.reduction.problem import M2
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.cuda.tiling import TILE_ALIGNMENT, Tiling
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS

# A thread holds a count, and these for each summed term and column. The last two are for an M2.
_COUNT, _HELD = ("count", None, 0), ("sum", "pivot", "squares")
_WORD = 4


def with_extras(sums: ColumnSums) -> GemmProblem:
    """Return the GEMM with the tensors that only its sums read as further extras."""
    gemm: GemmProblem = sums.problem
    result, more = gemm.result, list[TensorSpec]()
    for number, spec in enumerate(sums.added, len(gemm.extras)):
        rows = (size if spec.shape[0] != 1 else 1 for size in result.memory_shape[:-1])
        shape = result.permutation.inverse()((*rows, spec.shape[1]))
        more.append(replace(result, name=f"extra{number}", shape=shape, dtype=spec.dtype))
    if isinstance(gemm, ConvProblem):
        return replace(gemm, extras=(*gemm.extras, *more))
    return replace(gemm, operands=(*gemm.operands, *more))


def row_blocks(tiling: Tiling) -> int | None:
    """Return how many blocks share a column, or None if this tiling cannot sum its columns."""
    gemm, width = tiling.gemm, tiling.gemm.result_width
    if gemm.result_order != (ROWS, COLUMNS) or tiling.grid["g"] * tiling.grid["split"] != 1:
        return None
    keeps_columns = tiling.threads % ceil_div(_length(tiling), width) == 0
    is_plain = gemm.nest.dtype.is_float and not gemm.sides[COLUMNS].has_gaps
    return tiling.grid[ROWS] * tiling.grid["phase"] if keeps_columns and is_plain else None


def shared_bytes(tiling: Tiling, terms: Sequence[Term]) -> int:
    """Return the shared memory of a workgroup that also joins its threads' sums for these terms."""
    held = 1 + sum({"sum": 1, M2: 2}.get(term.op, 0) for term in terms) if terms else 0
    needed = held * tiling.threads * tiling.gemm.result_width * _WORD
    return max(tiling.shared_bytes, tiling.staging_offset + needed + TILE_ALIGNMENT)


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
        for name in _HELD[1:]:
            keys += [(name, each, lane) for each in self._centred for lane in self._lanes]
        self.carried = dict.fromkeys([_COUNT, *keys], b.constant(0))

    def take(
        self, valid: Condition, stored: Sequence[Value], extras: Sequence[Sequence[Value]]
    ) -> None:
        """Add one store's elements: the stored values, and those of each extra.

        Where an M2 is wanted, the thread sums distances from its first value, so that a large mean
        costs no digits.
        """
        b, held, operands = self._b, self.carried, {0: stored} | dict(enumerate(extras, 3))
        read = [term for term in walk(self._elements) if term.op == "operand"]
        with b.when(valid, held):
            is_first = b.equal(held[_COUNT], b.constant(0))
            held[_COUNT] = b.add(held[_COUNT], b.constant(1))
            for lane in self._lanes:
                values = b.evaluate(self._elements, {t: operands[t.number][lane] for t in read})
                for element, value in zip(self._elements, values):
                    total, pivot, squares = ((k, element, lane) for k in _HELD)
                    if element in self._centred:
                        held[pivot] = b.select(is_first, value, held[pivot])
                        value = b.sub(value, held[pivot])
                        held[squares] = b.fma(value, value, held[squares])
                    held[total] = b.add(held[total], value)

    def write(self, memory: Index, place: Position) -> None:
        """Join the threads' sums in shared memory from `memory` on, and store the block's."""
        b, tiling, width = self._b, self._tiling, len(self._lanes)
        pitch = ceil_div(_length(tiling), width) * width
        names = dict.fromkeys(key[:2] for key in self.carried)
        starts = {name: memory + n * tiling.threads * width * _WORD for n, name in enumerate(names)}
        b.barrier()
        for name, start in starts.items():
            values = [self.carried[*name, lane * (name != _COUNT[:2])] for lane in self._lanes]
            for first in range(0, width, 4):
                b.store_shared(
                    start + (b.thread * width + first) * _WORD, values[first : first + 4]
                )
        b.barrier()
        columns, sharers = tiling.gemm.sides[COLUMNS].size, range(tiling.threads * width // pitch)
        block = place[ROWS] * tiling.grid["phase"] + place["phase"]
        places = itertools.count()
        parts = {name: [operand(next(places), F32) for _ in sharers] for name in names}
        joined = [_joined(term, parts) for term in self._buffers]
        for own in b.loop(b.thread, _length(tiling), step=tiling.threads):
            known = {
                part: b.load_shared(start + (n * pitch + own) * _WORD, 1, b.f32)[0]
                for name, start in starts.items()
                for n, part in enumerate(parts[name])
            }
            column = place[COLUMNS] * tiling.block[COLUMNS] + own
            with b.when(b.less(column, columns)):
                for value, buffer in zip(b.evaluate(joined, known), self._buffers.values()):
                    b.store(value, buffer, block * columns + column)


def _joined(term: Term, parts: Mapping[Any, Sequence[Term]]) -> Term:
    """Return a term's value over a block, from what each of the threads holds."""
    add: Callable[[Iterable[Term]], Term] = partial(reduce, operator.add)
    counts = parts[_COUNT[:2]]
    if term.op == "count":
        return add(counts)
    sums, pivots, squares = (parts.get((name, term.args[0]), ()) for name in _HELD)
    if not pivots:
        return add(sums)
    # All threads' sums move to one pivot, which is near the block's mean.
    inverse = 1 / maximum(whole := add(counts), 1)
    centre = add(n * pivot for n, pivot in zip(counts, pivots)) * inverse
    shifts = [pivot - centre for pivot in pivots]
    total = add(own + n * by for own, n, by in zip(sums, counts, shifts))
    if term.op != M2:
        return total + whole * centre
    moved = (q + by * (2 * own + n * by) for q, own, n, by in zip(squares, sums, counts, shifts))
    return maximum(add(moved) - total * total * inverse, 0)
