"""Attention for few queries on a GPU. It needs no matrix units, so it takes f32 on every target.

A split has a key for each thread. A few neighbouring threads read each key together, and later each
value, so that loads are coalesced. Scores pass between those two arrangements in shared memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.core.dtypes import F32
from stridewise.core.sizes import common_factor
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, ceil_div, round_up, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ir.terms import Term, maximum, operand
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.kernels.attention_sources import OperandSource
from stridewise.passes.kernels.decode_attention import (
    DecodeAttention,
    Decoding,
    normalizer,
    softmax_base,
)
from stridewise.passes.targets.gpu.builder import (
    GpuBuilder,
    gpu_loops,
    most_elements,
    widest_access,
)
from stridewise.passes.targets.gpu.reduction import GpuReductions

_THREADS, _MOST_ROWS, _MOST_READERS = 128, 8, 4
# A row's scores are reduced in this many parts, and every thread then combines those.
_PARTS = 8
_HIDDEN = -math.inf


class GpuDecodeAttention(DecodeAttention[GpuTarget]):
    """Generates attention for few queries, which reads the keys and values where they lie."""

    reductions = GpuReductions

    def keys_in_a_split(self, problem: AttentionProblem) -> int:
        return _THREADS

    def loops(self, work: Decoding) -> Loops:
        specs = *(each.whole for each in work.sources[:-1]), *work.written
        widths = [1] * len(specs)
        for number, axis in (1, "d"), (2, "v"):
            widths[number] = self._width(work.sources[number], axis, work.problem.sizes[axis])
        floats = (_MOST_READERS + 1) * _THREADS + work.problem.sizes["d"] + 2 * _PARTS
        room = self.target.shared_memory_bytes // 4 - (1 + widths[2]) * _THREADS
        tiles = ceil_div(work.rows, min(_MOST_ROWS, room // floats))

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            _Workgroup(b, work, buffers, tiles).emit()

        workgroups = math.prod(work.grid) * tiles
        return gpu_loops(self.target, workgroups, _THREADS, most_elements(specs), emit, widths)

    def _width(self, source: OperandSource, axis: str, size: int) -> int:
        """Return how many elements along `axis` one aligned load can take."""
        if source.strides[axis] != 1:
            return 1
        start, (*outer, _, _) = source.walk
        widest = widest_access(self.target, [source.whole])
        return common_factor(widest, size, start, *outer, source.strides["k"])


class _Workgroup:
    """One workgroup's work: a split of the keys, for one tile of the rows."""

    def __init__(
        self, b: GpuBuilder, work: Decoding, buffers: Sequence[Buffer], tiles: int
    ) -> None:
        *self._head, self._split, tile = unflatten(b.workgroup, (*work.grid, tiles))
        self._b, self._work, self._buffers, self._sizes = b, work, buffers, work.problem.sizes
        self._count, self._first = ceil_div(work.rows, tiles), self._split * _THREADS
        self._top = tile * self._count
        self._scores, self._seen = b.shared(self._count * _THREADS), b.shared(_THREADS)

    def emit(self) -> None:
        b, rows = self._b, range(self._count)
        added = [self._added(m) for m in rows]
        shows = b.any(*(self._shows(each) for each in added))
        b.store(b.select(shows, b.constant(1), b.constant(0)), self._seen, b.thread)
        scale = b.constant(self._work.problem.scale)
        scores = [
            b.select(self._shows(mask), b.fma(dot, scale, mask), mask)
            for dot, mask in zip(self._dots(), added)
        ]
        maxima = self._across_keys(maximum, scores)
        bases = (self._term(softmax_base, most) for most in maxima)
        weights = [b.exp(b.sub(score, base)) for score, base in zip(scores, bases)]
        self._add_values(maxima, self._across_keys(lambda x, y: x + y, weights))

    def _term(self, formula: Callable[..., Term], *values: Value) -> Value:
        known: dict[Term, Any] = {operand(n, F32): value for n, value in enumerate(values)}
        return self._b.evaluate([formula(*known)], known)[0]

    def _shows(self, score: Value) -> Value:
        return self._term(lambda x: x.ne(_HIDDEN), score)

    def _row(self, m: Index) -> Index:
        """Return the tile's row `m`. Past the last row it repeats that one."""
        return self._b.min(self._top + m, self._work.rows - 1)

    def _added(self, m: int) -> Value:
        """Return what the masks add to the score of this thread's key in one row."""
        b, work, key, added = self._b, self._work, self._first + self._b.thread, self._b.constant(0)
        exists = b.less(key, self._sizes["k"])
        if len(work.problem.operands) > 3:
            start = work.row_offset(mask := work.sources[3], self._head, self._row(m))
            (added,) = b.read(self._buffers[3], start + key * mask.strides["k"], exists)
        is_earlier = not work.problem.causal or b.less(key, work.query_of(self._row(m)) + 1)
        return b.select(b.all(exists, is_earlier), added, b.constant(_HIDDEN))

    def _is_seen(self, key: Index) -> Value:
        return self._b.below(self._b.constant(0), self._b.load(self._seen, key))

    def _read(self, number: int, key: Index, axis: str, at: Index, seen: Value) -> list[Value]:
        """Load a vector of a key or a value. One that no row sees gives zeros, and is not read."""
        source = self._work.sources[number]
        within = (self._first + key) * source.strides["k"] + at * source.strides[axis]
        return self._b.read(self._buffers[number], source.walk.at(self._head) + within, seen)

    def _dots(self) -> list[Value]:
        """Return the dot product of this thread's key with each row's query."""
        b, depth, width = self._b, self._sizes["d"], self._buffers[1].width
        # LLVM reads these four at a time, so whole fours are written.
        queries, source = b.shared(room := round_up(self._count * depth, 4)), self._work.sources[0]
        for number in b.loop(b.thread, room, step=_THREADS):
            start = self._work.row_offset(source, self._head, self._row(number // depth))
            b.store(
                b.load(self._buffers[0], start + number % depth * source.strides["d"]),
                queries,
                number,
            )
        b.barrier()
        # Each team of `readers` threads takes as many keys, so that a query's load serves several.
        readers = math.gcd(depth // width, _MOST_READERS)
        team, reader = unflatten(b.thread, (_THREADS // readers, readers))
        keys = [team * readers + n for n in range(readers)]
        seen = list(map(self._is_seen, keys))
        sums = dict.fromkeys(itertools.product(range(self._count), range(readers)), b.constant(0))
        with b.when(b.any(*seen), sums):
            for step in b.loop(depth // width // readers, carried=sums):
                at = (step * readers + reader) * width
                loaded = [self._read(1, key, "d", at, flag) for key, flag in zip(keys, seen)]
                for m, lane in itertools.product(range(self._count), range(width)):
                    query = b.load(queries, m * depth + at + lane)
                    for n, key in enumerate(loaded):
                        sums[m, n] = b.fma(query, key[lane], sums[m, n])
        parts = b.shared(len(sums) * _THREADS)
        for (m, n), value in sums.items():
            b.store(value, parts, (m * readers + reader) * _THREADS + keys[n])
        b.barrier()
        return [
            functools.reduce(
                b.add,
                (b.load(parts, (m * readers + n) * _THREADS + b.thread) for n in range(readers)),
            )
            for m in range(self._count)
        ]

    def _across_keys(self, formula: Callable[..., Term], values: Sequence[Value]) -> list[Value]:
        """Store each row's value for this thread's key, and reduce each row over the split."""
        b, parts = self._b, self._b.shared(self._count * _PARTS)
        combine = functools.partial(self._term, formula)
        for m, value in enumerate(values):
            b.store(value, self._scores, m * _THREADS + b.thread)
        b.barrier()
        with b.when(b.less(b.thread, self._count * _PARTS)):
            first = b.thread // _PARTS * _THREADS + b.thread % _PARTS
            own = (b.load(self._scores, first + n) for n in range(0, _THREADS, _PARTS))
            b.store(functools.reduce(combine, own), parts, b.thread)
        b.barrier()
        return [
            functools.reduce(combine, (b.load(parts, m * _PARTS + n) for n in range(_PARTS)))
            for m in range(self._count)
        ]

    def _add_values(self, maxima: Sequence[Value], totals: Sequence[Value]) -> None:
        """Add up the values under the weights that `_scores` now holds, and write each row."""
        b, work, width = self._b, self._work, self._buffers[2].width
        readers = math.gcd(self._sizes["v"] // width, _THREADS)
        teams, span = _THREADS // readers, readers * width
        team, reader = unflatten(b.thread, (teams, readers))
        shared, (to, *statistics) = (
            b.shared(_THREADS * width),
            self._buffers[len(work.sources) - 1 :],
        )
        offsets = [
            work.partial_offsets(self._head, self._row(m), self._split) for m in range(self._count)
        ]
        exists = [b.less(self._top + m, work.rows) for m in range(self._count)]
        for m, (_, narrow) in enumerate(offsets if statistics else ()):
            with b.when(b.all(exists[m], b.less(b.thread, 1))):
                for value, buffer in zip((maxima[m], totals[m]), statistics):
                    b.store(value, buffer, narrow)
        for first in b.loop(0, self._sizes["v"], step=span):
            sums = dict.fromkeys(itertools.product(range(self._count), range(width)), b.constant(0))
            with b.when(b.any(*map(self._shows, maxima)), sums):
                for turn in b.loop(readers, carried=sums):
                    key = turn * teams + team
                    at = first // span * span + reader * width
                    loaded = self._read(2, key, "v", at, self._is_seen(key))
                    for m in range(self._count):
                        weight = b.load(self._scores, m * _THREADS + key)
                        sums |= {(m, n): b.fma(weight, v, sums[m, n]) for n, v in enumerate(loaded)}
            for m, (wide, _) in enumerate(offsets):
                for n in range(width):
                    b.store(sums[m, n], shared, b.thread * width + n)
                b.barrier()
                for v in b.loop(b.thread, span, step=_THREADS):
                    total = {0: b.constant(0)}
                    for other in b.loop(teams, carried=total):
                        total[0] = b.add(total[0], b.load(shared, other * span + v))
                    if not statistics:
                        safe = functools.partial(normalizer, safe=work.problem.safe)
                        total[0] = b.mul(total[0], self._term(safe, totals[m]))
                    with b.when(exists[m]):
                        b.store(total[0], to, wide + (first + v) * work.problem.result.strides[-1])
                b.barrier()
