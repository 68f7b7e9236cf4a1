"""Attention in one launch, with no matrix of scores in memory.

Vectors run along the queries, so a softmax needs nothing across lanes. The keys pass by in chunks,
and what has been summed is rescaled whenever a chunk raises a query's highest score.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from iree.compiler import ir

from stridewise.core.dtypes import F32
from stridewise.core.sizes import is_static, typical
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import MANY_CORES, CpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, ceil_div, round_up, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ir.terms import operand
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.maps.problem import Map, Strided
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.copying import copy, fill_zeros, holds_only, is_finite
from stridewise.passes.targets.cpu.microkernel import TileVector, accumulate, tile_points
from stridewise.passes.targets.cpu.view import Epilogue, Panels, View

# With heads of 64, a chunk's keys or values and its scores fit L1, and a block's queries L2.
_KEYS_IN_A_CHUNK, _MOST_QUERIES_IN_A_BLOCK = 72, 192
_ENOUGH_QUERIES, _VECTORS = 96, 2
# The two last axes of each operand: queries, keys, the depth that scores sum over, and values.
_AXES = {"query": "qd", "key": "dk", "value": "kv", "mask": "qk", "result": "qv"}


class _Source(NamedTuple):
    """The tensor that holds an operand, and the walk along that operand's logical axes."""

    whole: TensorSpec
    walk: Strided

    @classmethod
    def of(cls, spec: TensorSpec) -> "_Source":
        return cls(spec, Strided(0, spec.strides).within(spec.shape))


class _Sourced(NamedTuple):
    problem: AttentionProblem
    sources: tuple[_Source, ...]

    @classmethod
    def of(cls, given: "AttentionProblem | _Sourced") -> "_Sourced":
        if isinstance(given, _Sourced):
            return given
        return cls(given, tuple(map(_Source.of, (*given.operands, given.result))))


class CpuAttention(Generator[Any, CpuTarget]):
    family = AttentionProblem

    def reading_through(self, given: Any, position: int, copy: Map) -> _Sourced | None:
        """As when one product gives the queries, the keys and the values."""
        problem, sources = _Sourced.of(given)
        spec = problem.operands[position]
        walk = copy.walks[0].reshaped(copy.shape, spec.memory_shape)
        if not walk or 1 not in (steps := spec.permutation.inverse()(walk.strides))[-2:]:
            return None
        source = _Source(replace(copy.operands[0], name=spec.name), Strided(walk.offset, steps))
        return _Sourced(problem, (*sources[:position], source, *sources[position + 1 :]))

    def lower(
        self,
        library: KernelLibrary,
        given: AttentionProblem | _Sourced,
        _: None,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        problem, sources = sourced = _Sourced.of(given)
        target, queries, heads = self.target, problem.sizes["q"], math.prod(problem.batch)
        usual = typical(queries) if is_static(queries) else max(typical(queries), _KEYS_IN_A_CHUNK)
        # Each block copies the keys and values, which a few queries do not make up for.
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


def _emit(b: CpuBuilder, *buffers: Buffer, sourced: _Sourced, block: int, rows: int) -> None:
    problem, sources = sourced
    sizes = problem.sizes
    grid = (*problem.batch, ceil_div(sizes["q"], block))
    *head, back = unflatten(b.workgroup, grid)
    # Under a causal mask the last blocks take longest, so they start first.
    first, shared = (grid[-1] - 1 - back) * block, [*head[:-1], head[-1] // problem.group]
    query, key, value, *masks, result = (
        _view_of(source, buffer, shared if source.whole.name in ("key", "value") else head).at(
            {"q": first}
        )
        for source, buffer in zip(sources, buffers)
    )
    work = _QueryBlock(b, problem, block, rows, queries := b.min(block, sizes["q"] - first))
    work.begin(query)
    seen = b.min(sizes["k"], first + queries) if problem.causal else sizes["k"]
    for start, count in b.pieces(seen, _KEYS_IN_A_CHUNK):
        views = (view.at({"k": start}) for view in (key, value, *masks))
        work.take_chunk(count, first - start, *views)
    work.end(result)


def _view_of(source: _Source, buffer: Buffer, head: Sequence[Index]) -> View:
    strides = dict(zip(_AXES[source.whole.name], source.walk.strides[-2:]))
    return View(buffer, source.walk.at(head), strides)


class _QueryBlock:
    """The first `queries` of a block of one head's, in a thread's scratch."""

    def __init__(
        self, b: CpuBuilder, problem: AttentionProblem, block: int, rows: int, queries: Index
    ) -> None:
        self._b, self._problem, self._rows, self._queries = b, problem, rows, queries
        self._width = _VECTORS * b.lanes
        self._sizes = problem.sizes | {"q": block}
        self._query, self._sums = self._by_tile("d"), self._by_tile("v")
        self._key, self._value = (self._by_key(axis, self._sizes[axis]) for axis in "dv")
        self._scores = self._by_key("q", self._width)
        self._highest, self._total = (View(b.scratch(block), 0, {"q": 1}, True) for _ in range(2))

    def _by_tile(self, axis: str) -> View:
        """What one tile of queries needs lies together."""
        buffer = self._b.scratch(self._sizes[axis] * self._sizes["q"])
        panels = Panels("q", self._width, self._sizes[axis] * self._width)
        return View(buffer, 0, {axis: self._width, "q": 1}, padded=True, panels=panels)

    def _by_key(self, axis: str, size: int) -> View:
        buffer = self._b.scratch(_KEYS_IN_A_CHUNK * size + self._b.lanes)
        return View(buffer, 0, {"k": size, axis: 1}, padded=True)

    def _products(
        self, factors: Sequence[View], along: str, rows: Index, axis: str, steps: Index
    ) -> dict[TileVector, Value]:
        """A register tile of `rows` by one tile of queries, summed over `axis`."""
        assert isinstance(rows, int)
        points = tile_points({along: rows, "q": self._width}, "q", self._b.lanes)
        return accumulate(
            self._b,
            factors,
            points,
            "q",
            {axis: steps},
            {axis: math.gcd(steps, 4) if isinstance(steps, int) else 1},
        )

    def _load(self, view: View) -> Value:
        return view.load(self._b, "q", self._b.lanes)

    def _store(self, value: Value, view: View) -> None:
        view.store(self._b, value, "q", self._b.lanes)

    def begin(self, query: View) -> None:
        b, sizes = self._b, self._sizes
        # Lanes past the last query are computed too, and leftovers there could be denormal.
        for view, axis in (self._query, "d"), (self._sums, "v"):
            fill_zeros(b, View(view.buffer, 0, {"all": 1}), {"all": sizes[axis] * sizes["q"]})
        for q in b.loop(0, sizes["q"], step=b.lanes):
            self._store(b.constant(-math.inf, b.lanes), self._highest.at({"q": q}))
            self._store(b.constant(0, b.lanes), self._total.at({"q": q}))
        copy(b, query, self._query, {"q": self._queries, "d": sizes["d"]})
        everything = View(self._query.buffer, 0, {"all": 1}), {"all": sizes["d"] * sizes["q"]}
        self._finite_queries = len(self._problem.operands) == 3 or is_finite(b, *everything)

    def take_chunk(
        self, keys: Index, lead: Index, key: View, value: View, mask: View | None = None
    ) -> None:
        """`lead` is how far the block's first query is ahead of the chunk's first key."""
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
                    self._hide_later(seen, lead + first)
                kept = {q: self._weigh(seen, first, q) for q in range(0, self._width, b.lanes)}
                self._add_values(seen, first, kept)

    def _hide_later(self, keys: Index, lead: Index) -> None:
        b = self._b
        for k in b.loop(b.clamp(lead + 1, 0, keys), keys):
            for q in range(0, self._width, b.lanes):
                score = self._load(scores := self._scores.at({"k": k, "q": q}))
                earlier = b.mask(b.clamp(k - lead - q, 0, b.lanes), b.lanes)
                self._store(b.select(earlier, b.like(score, -math.inf), score), scores)

    def _score(self, keys: Index, first: Index) -> None:
        b, depth = self._b, self._sizes["d"]
        # Where their number is not known, a few are scored that nothing reads.
        rounded = (
            keys if isinstance(keys, int) else (keys + self._rows - 1) // self._rows * self._rows
        )
        for k, count in b.pieces(rounded, self._rows):
            factors = self._key.at({"k": k}), self._query.at({"q": first})
            for point, product in self._products(factors, "k", count, "d", depth).items():
                score = b.mul(product, b.like(product, self._problem.scale))
                self._store(score, self._scores.at({"k": k}).at(point.position))

    def _weigh(self, keys: Index, first: Index, q: int) -> Value:
        """Turns a vector's scores into weights. Returns the factor for what was summed before."""
        b, scores = self._b, self._scores.at({"q": q})
        highest, total = (view.at({"q": first + q}) for view in (self._highest, self._total))
        before = self._load(highest)
        found = {"highest": before}
        for k in b.loop(keys, carried=found):
            score = self._load(scores.at({"k": k}))
            found["highest"] = b.select(b.below(found["highest"], score), score, found["highest"])
        self._store(found["highest"], highest)
        unseen = b.equal(found["highest"], b.like(before, -math.inf))
        base = b.select(unseen, b.like(before, 0), found["highest"])
        weights = {"sum": b.like(before, 0)}
        for k in b.loop(keys, carried=weights):
            weight = b.exp(b.sub(self._load(scores.at({"k": k})), base))
            self._store(weight, scores.at({"k": k}))
            weights["sum"] = b.add(weights["sum"], weight)
        kept = b.exp(b.sub(before, base))
        self._store(b.fma(self._load(total), kept, weights["sum"]), total)
        return kept

    def _add_values(self, keys: Index, first: Index, kept: dict[int, Value]) -> None:
        b = self._b
        for v, count in b.pieces(self._sizes["v"], self._rows):
            factors = self._value.at({"v": v}), self._scores
            for point, product in self._products(factors, "v", count, "k", keys).items():
                sums = self._sums.at({"v": v, "q": first}).at(point.position)
                self._store(b.fma(self._load(sums), kept[point.position["q"]], product), sums)

    def end(self, result: View) -> None:
        b = self._b
        for q in b.loop(0, self._sizes["q"], step=b.lanes):
            total = self._load(self._total.at({"q": q}))
            zero, one = b.like(total, 0), b.like(total, 1)
            share = b.select(self._problem.safe and b.equal(total, zero), zero, b.div(one, total))
            for v in b.loop(self._sizes["v"]):
                sums = self._sums.at({"q": q, "v": v})
                self._store(b.mul(self._load(sums), share), sums)
        copy(b, self._sums, result, {"q": self._queries, "v": self._sizes["v"]})
