"""FlashAttention-style attention in one launch, which never stores the matrix of scores.

A workgroup takes a block of one head's queries, and visits the keys in chunks. It keeps a row
maximum m, a row sum l and an output accumulator O, which the online softmax updates:

    S = scale * Q K^T + mask
    m' = max(m, rowmax(S))
    P = exp(S - m')
    l = exp(m - m') * l + rowsum(P)
    O = exp(m - m') * O + P V

The result is O / l. Vectors run along the queries, so the softmax needs no reduction across lanes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from iree.compiler import ir

from stridewise.core.dtypes import F32
from stridewise.core.sizes import is_static, typical
from stridewise.core.targets import MANY_CORES, CpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, ceil_div, round_up, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ir.terms import operand
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.kernels.attention_sources import AttentionInPlace, OperandSource, Sourced
from stridewise.passes.kernels.randomness import emit_kept
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.copying import copy, fill_zeros, holds_only, is_finite
from stridewise.passes.targets.cpu.microkernel import TileVector, accumulate, tile_points
from stridewise.passes.targets.cpu.view import Epilogue, Panels, View

# With heads of 64, a chunk's keys or values and its scores fit L1, and a block's queries L2.
_KEYS_IN_A_CHUNK, _MOST_QUERIES_IN_A_BLOCK = 72, 192
_ENOUGH_QUERIES, _VECTORS = 96, 2


class CpuAttention(AttentionInPlace[CpuTarget]):
    """Generates fused attention kernels for the CPU. It has no schedule to tune."""

    def lower(
        self,
        library: KernelLibrary,
        given: AttentionProblem | Sourced,
        _: None,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        problem, sources = sourced = Sourced.of(given)
        target, queries, heads = self.target, problem.sizes["q"], math.prod(problem.batch)
        usual = typical(queries) if is_static(queries) else max(typical(queries), _KEYS_IN_A_CHUNK)
        # Each block copies the keys and values, which pays off only with enough queries.
        for_many = min(ceil_div(MANY_CORES, typical(heads)), usual // _ENOUGH_QUERIES)
        blocks = max(
            ceil_div(usual, _MOST_QUERIES_IN_A_BLOCK),
            ceil_div(4 * target.cores, typical(heads)),
            for_many,
        )
        block = round_up(ceil_div(usual, blocks), _VECTORS * target.lanes)
        emit = partial(_emit, sourced=sourced, block=block, rows=target.registers * 3 // 8)
        body = cpu_loops(target, heads * ceil_div(queries, block), emit)
        dispatch = replace(problem.dispatch, operands=tuple(each.whole for each in sources))
        return library.launch(Launch(sourced, dispatch, body), operands)


def _emit(b: CpuBuilder, *buffers: Buffer, sourced: Sourced, block: int, rows: int) -> None:
    problem, sources = sourced
    sizes = problem.sizes
    grid = (*problem.batch, ceil_div(sizes["q"], block))
    *head, back = unflatten(b.workgroup, grid)
    # Under a causal mask the last blocks take longest, so they start first.
    first, shared = (grid[-1] - 1 - back) * block, [*head[:-1], head[-1] // problem.group]
    query, key, value, *masks, result = (
        view_of(source, buffer, shared if source.whole.name in ("key", "value") else head).at(
            {"q": first}
        )
        for source, buffer in zip(sources, buffers)
    )
    work = _QueryBlock(b, problem, block, rows, queries := b.min(block, sizes["q"] - first))
    if problem.dropout:
        number = b.workgroup // grid[-1]
        work.drop_by(masks.pop().buffer, number * sizes["q"] + first)
    work.begin(query)
    seen = b.min(sizes["k"], first + queries) if problem.causal else sizes["k"]
    for start, count in b.pieces(seen, _KEYS_IN_A_CHUNK):
        views = (view.at({"k": start}) for view in (key, value, *masks))
        work.take_chunk(start, count, first - start, *views)
    work.end(result)


def view_of(source: OperandSource, buffer: Buffer, head: Sequence[Index]) -> View:
    """Return one head's matrix of an operand, with the axis names of `AttentionProblem.sizes`."""
    return View(buffer, source.walk.at(head), source.strides)


class _QueryBlock:
    """The scratch state of one block of a head's queries, of which the first `queries` exist."""

    def __init__(
        self, b: CpuBuilder, problem: AttentionProblem, block: int, rows: int, queries: Index
    ) -> None:
        self._b, self._problem, self._rows, self._queries = b, problem, rows, queries
        self._width = _VECTORS * b.lanes
        self._sizes = problem.sizes | {"q": block}
        self._query, self._output = self._by_tile("d"), self._by_tile("v")
        self._key, self._value = (self._by_key(axis, self._sizes[axis]) for axis in "dv")
        self._scores = self._by_key("q", self._width)
        self._row_max, self._row_sum = (View(b.scratch(block), 0, {"q": 1}, True) for _ in range(2))

    def _by_tile(self, axis: str) -> View:
        """Allocate scratch in panels, so that the data of one tile of queries is contiguous."""
        buffer = self._b.scratch(self._sizes[axis] * self._sizes["q"])
        panels = Panels("q", self._width, self._sizes[axis] * self._width)
        return View(buffer, 0, {axis: self._width, "q": 1}, padded=True, panels=panels)

    def _by_key(self, axis: str, size: int) -> View:
        buffer = self._b.scratch(_KEYS_IN_A_CHUNK * size + self._b.lanes)
        return View(buffer, 0, {"k": size, axis: 1}, padded=True)

    def _matmul_tile(
        self, factors: Sequence[View], along: str, rows: Index, axis: str, steps: Index
    ) -> dict[TileVector, Value]:
        """Accumulate a register tile of `rows` by one tile of queries, reducing over `axis`."""
        assert isinstance(rows, int)
        points = tile_points({along: rows, "q": self._width}, "q", self._b.lanes)
        unroll = math.gcd(steps, 4) if isinstance(steps, int) else 1
        return accumulate(self._b, factors, points, "q", {axis: steps}, {axis: unroll})

    def _load(self, view: View) -> Value:
        return view.load(self._b, "q", self._b.lanes)

    def _store(self, value: Value, view: View) -> None:
        view.store(self._b, value, "q", self._b.lanes)

    def begin(self, query: View) -> None:
        """Reset the accumulators and the softmax statistics, and stage the queries."""
        b, sizes = self._b, self._sizes
        # Lanes past the last query are computed too, and leftovers there could be denormal.
        for view, axis in (self._query, "d"), (self._output, "v"):
            fill_zeros(b, View(view.buffer, 0, {"all": 1}), {"all": sizes[axis] * sizes["q"]})
        for q in b.loop(0, sizes["q"], step=b.lanes):
            self._store(b.constant(-math.inf, b.lanes), self._row_max.at({"q": q}))
            self._store(b.constant(0, b.lanes), self._row_sum.at({"q": q}))
        copy(b, query, self._query, {"q": self._queries, "d": sizes["d"]})
        everything = View(self._query.buffer, 0, {"all": 1}), {"all": sizes["d"] * sizes["q"]}
        self._finite_queries = not self._problem.masks or is_finite(b, *everything)

    def take_chunk(
        self,
        start: Index,
        keys: Index,
        lead: Index,
        key: View,
        value: View,
        mask: View | None = None,
    ) -> None:
        """Stage one chunk of keys and values, and accumulate it into each tile of queries.

        `start` is the chunk's first key, and `lead` how far the block's first query is ahead of it.
        """
        b, harmless = self._b, [self._finite_queries]
        for source, staged, axis in (key, self._key, "d"), (value, self._value, "v"):
            copy(b, source, staged, extents := {"k": keys, axis: self._sizes[axis]})
            harmless += [is_finite(b, staged, extents)] if mask else []
        for tile in b.loop((self._queries + self._width - 1) // self._width):
            first, seen = tile * self._width, keys
            if self._problem.causal:
                seen = b.clamp(lead + first + self._width, 0, keys)
            wanted, adds = b.less(0, seen), False
            if mask:
                part = {"k": keys, "q": b.min(self._width, self._queries - first)}
                hidden, clear = holds_only(b, mask.at({"q": first}), part, (-math.inf, 0))
                # Adding a mask does not hide a NaN.
                wanted, adds = b.negated(b.all(hidden, *harmless)), b.negated(clear)
            with b.when(wanted):
                self._score(seen, first)
                if mask:
                    with b.when(adds):
                        addend = Epilogue(operand(0, F32) + operand(1, F32), (self._scores,))
                        copy(b, mask.at({"q": first}), self._scores, part, addend)
                if self._problem.causal:
                    self._apply_causal_mask(seen, lead + first)
                rescale = {
                    q: self._softmax_step(seen, first, q) for q in range(0, self._width, b.lanes)
                }
                if self._problem.dropout:
                    self._drop(start, seen, first)
                self._add_values(seen, first, rescale)

    def drop_by(self, seed: Buffer, row: Index) -> None:
        """Set dropout's seed, and the row of the block's first query among all heads' queries."""
        self._seed, self._row = [self._b.load(seed, at) for at in range(2)], row

    def _drop(self, start: Index, keys: Index, first: Index) -> None:
        b, word = self._b, self._seed[0].type
        lanes = b.pack([b.to_integer(lane, word) for lane in range(b.lanes)])
        # A chunk starts at an even key, and two neighbours share their random words.
        for pair in b.loop((keys + 1) // 2):
            for q, k in itertools.product(range(0, self._width, b.lanes), (2 * pair, 2 * pair + 1)):
                row, column = (b.to_integer(at, word) for at in (self._row + first + q, start + k))
                rows = b.add(b.broadcast(row, b.lanes), lanes)
                kept = emit_kept(b, self._seed, rows, column, self._problem.dropout)
                weight = self._load(scores := self._scores.at({"k": k, "q": q}))
                self._store(b.select(kept, weight, b.like(weight, 0)), scores)

    def _apply_causal_mask(self, keys: Index, lead: Index) -> None:
        b = self._b
        for k in b.loop(b.clamp(lead + 1, 0, keys), keys):
            for q in range(0, self._width, b.lanes):
                score = self._load(scores := self._scores.at({"k": k, "q": q}))
                earlier = b.mask(b.clamp(k - lead - q, 0, b.lanes), b.lanes)
                self._store(b.select(earlier, b.like(score, -math.inf), score), scores)

    def _score(self, keys: Index, first: Index) -> None:
        b, head_dim, rows = self._b, self._sizes["d"], self._rows
        # A count that is known only at run time is rounded up. Nothing reads the extra scores.
        rounded = keys if isinstance(keys, int) else (keys + rows - 1) // rows * rows
        for k, count in b.pieces(rounded, rows):
            factors = self._key.at({"k": k}), self._query.at({"q": first})
            for point, dot in self._matmul_tile(factors, "k", count, "d", head_dim).items():
                score = b.mul(dot, b.like(dot, self._problem.scale))
                self._store(score, self._scores.at({"k": k}).at(point.position))

    def _softmax_step(self, keys: Index, first: Index, q: int) -> Value:
        """Turn one vector of queries' scores into P, and update their row maximum and row sum.

        Returns exp(m - m'), the factor that rescales what was accumulated before.
        """
        b, scores = self._b, self._scores.at({"q": q})
        row_max, row_sum = (view.at({"q": first + q}) for view in (self._row_max, self._row_sum))
        before = self._load(row_max)
        found = {"max": before}
        for k in b.loop(keys, carried=found):
            score = self._load(scores.at({"k": k}))
            found["max"] = b.select(b.below(found["max"], score), score, found["max"])
        self._store(found["max"], row_max)
        unseen = b.equal(found["max"], b.like(before, -math.inf))
        base = b.select(unseen, b.like(before, 0), found["max"])
        weights = {"sum": b.like(before, 0)}
        for k in b.loop(keys, carried=weights):
            weight = b.exp(b.sub(self._load(scores.at({"k": k})), base))
            self._store(weight, scores.at({"k": k}))
            weights["sum"] = b.add(weights["sum"], weight)
        rescale = b.exp(b.sub(before, base))
        self._store(b.fma(self._load(row_sum), rescale, weights["sum"]), row_sum)
        return rescale

    def _add_values(self, keys: Index, first: Index, rescale: dict[int, Value]) -> None:
        b = self._b
        for v, count in b.pieces(self._sizes["v"], self._rows):
            factors = self._value.at({"v": v}), self._scores
            for point, dot in self._matmul_tile(factors, "v", count, "k", keys).items():
                output = self._output.at({"v": v, "q": first}).at(point.position)
                self._store(b.fma(self._load(output), rescale[point.position["q"]], dot), output)

    def end(self, result: View) -> None:
        """Divide the accumulators by the row sums, and copy them to `result`."""
        b = self._b
        for q in b.loop(0, self._sizes["q"], step=b.lanes):
            row_sum = self._load(self._row_sum.at({"q": q}))
            zero, gain = b.like(row_sum, 0), b.like(row_sum, 1 / (1 - self._problem.dropout))
            reciprocal = b.select(
                self._problem.safe and b.equal(row_sum, zero), zero, b.div(gain, row_sum)
            )
            for v in b.loop(self._sizes["v"]):
                output = self._output.at({"q": q, "v": v})
                self._store(b.mul(self._load(output), reciprocal), output)
        copy(b, self._output, result, {"q": self._queries, "v": self._sizes["v"]})
