"""Attention and its gradients on matrix units, with no scores in memory.

A workgroup owns some positions of one side, and those of the other pass by in tiles. The gradients
take two launches, one that owns queries and one that owns keys, so nothing is atomic.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from iree.compiler.dialects import arith

from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, unflatten
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.targets.gpu.attention_warps import BLOCK, VECTOR, Rows, SharedRows, Warp

# A lane's values by the numbers of their own position and their other one, among those it holds.
Grid = dict[Any, Value]


@dataclass(frozen=True)
class Tiles:
    warps: int
    # The blocks of own positions that a subgroup takes, and the other positions in a step.
    bands: int
    tile: int

    @property
    def rows(self) -> int:
        return self.warps * self.bands * BLOCK


def in_rows(spec: TensorSpec) -> tuple[tuple[int, ...], list[int]]:
    """Its shape and strides with the positions before the depth. A broadcast has no stride."""
    shape, strides = list(spec.shape), [s * (n != 1) for s, n in zip(spec.strides, spec.shape)]
    if spec.name.startswith("key"):
        shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
    return tuple(shape), strides


def is_vector(spec: TensorSpec, width: int = VECTOR) -> bool:
    shape, (*outer, inner) = in_rows(spec)
    return inner == 1 and not any(n % width for n in (shape[-1], *outer))


class AttentionKernel:
    """`tensors` has each spec and its buffer, by name."""

    def __init__(
        self,
        warp: Warp,
        problem: AttentionProblem,
        tiles: Tiles,
        tensors: Mapping[str, tuple[TensorSpec, Buffer]],
        owns_keys: bool,
    ) -> None:
        self.w, self.b, self.problem, self.tiles = warp, warp.b, problem, tiles
        self._tensors, self._owns_keys = tensors, owns_keys
        *self._head, number = unflatten(self.b.workgroup, grid_of(problem, tiles, owns_keys))
        if problem.causal and not owns_keys:
            # The longest start first.
            number = grid_of(problem, tiles, owns_keys)[-1] - 1 - number
        self._top, self._band = number * tiles.rows, warp.number * tiles.bands * BLOCK
        corners = range(0, tiles.bands * BLOCK, BLOCK)
        self._own = [self._top + self._band + corner + at for corner in corners for at in warp.own]

    def forward(self) -> None:
        query, key, value = self._owned("query"), *map(self._passing, ("key", "value"))
        sums = self._zeros("value") | self._no_statistics()
        for first, row in self._sweep(sums, key=key, value=value):
            weights, decays = self._weigh(self._scores(query, key, row, first), sums)
            for point in [point for point in sums if point[0] == "value"]:
                sums[point] = self.b.mul(sums[point], decays[point[1]])
            self._accumulate(sums, "value", weights, value, row)
        self._write("result", sums, "value", self._inverse_totals(sums))

    def query_gradient(self) -> None:
        """It first finds each query's peak and total, which the keys' launch then reads."""
        b, (query, gradient) = self.b, map(self._owned, ("query", "gradient"))
        key, value, found = *map(self._passing, ("key", "value")), self._no_statistics()
        for first, row in self._sweep(found, key=key):
            self._weigh(self._scores(query, key, row, first), found)
        peaks = [self._finite(found["peak", i]) for i in range(len(self._own))]
        inverses, kept = self._inverse_totals(found), self._rows("statistics")
        for at, pair in zip(self._own, zip(peaks, inverses)):
            with b.when(b.all(b.less(at, kept.count), b.less(self.w.other[0], 1))):
                for number, each in enumerate(pair):
                    b.store(each, kept.buffer, kept.at(at, number))
        shifts, sums = [self._read("shift", at, 0) for at in self._own], self._zeros("key")
        for first, row in self._sweep(sums, key=key, value=value):
            scores, pulls = self._scores(query, key, row, first), self._times(gradient, value, row)
            _, slopes = self._slopes(scores, pulls, lambda i, _: (peaks[i], inverses[i], shifts[i]))
            self._accumulate(sums, "key", slopes, key, row)
        self._write("query gradient", sums, "key", [b.constant(self.problem.scale)] * len(peaks))

    def key_gradients(self) -> None:
        b, (key, value) = self.b, map(self._owned, ("key", "value"))
        query, gradient = map(self._passing, ("query", "gradient"))
        sums, (*outer, shared) = self._zeros("query") | self._zeros("gradient"), self._head
        for member in b.loop(0, self.problem.group, sums):
            self._head = [*outer, shared * self.problem.group + member]
            for first, row in self._sweep(sums, query=query, gradient=gradient):
                scores, pulls = (
                    self._scores(key, query, row, first),
                    self._times(value, gradient, row),
                )
                places = ("statistics", 0), ("statistics", 1), ("shift", 0)
                known = [
                    [self._read(name, at, n) for name, n in places] for at in self._others(first)
                ]
                weights, slopes = self._slopes(scores, pulls, lambda _, j, known=known: known[j])
                self._accumulate(sums, "gradient", weights, gradient, row)
                self._accumulate(sums, "query", slopes, query, row)
        self._head = [*outer, shared * self.problem.group]
        for name, summed, factor in ("key", "query", self.problem.scale), ("value", "gradient", 1):
            self._write(f"{name} gradient", sums, summed, [b.constant(factor)] * len(self._own))

    # Memory

    def _rows(self, name: str, head: Sequence[Index] | None = None) -> Rows:
        (spec, buffer), (*outer, last) = self._tensors[name], head or self._head
        (*_, count, depth), (*strides, row, column) = in_rows(spec)
        shared = name.startswith(("key", "value"))
        position = (*outer, last // self.problem.group if shared else last)
        start = sum(at * stride for at, stride in zip(position, strides))
        return Rows(buffer, start, (row, column), count, depth, is_vector(spec))

    def _owned(self, name: str) -> SharedRows:
        *outer, last = self._head
        source = self._rows(name, [*outer, last * (self.problem.group if self._owns_keys else 1)])
        panel = self.w.panel(self.tiles.rows, source.depth)
        self.w.fill(panel, 0, self.tiles.rows, source, self._top)
        return panel

    def _passing(self, name: str) -> SharedRows:
        return self.w.panel(self.w.slots * self.tiles.tile, self._rows(name).depth)

    def _sweep(self, carried: Grid, **panels: SharedRows) -> Iterator[tuple[Index, Index]]:
        """Each tile's first position, and its row in the panels. Hidden tiles are skipped."""
        b, w, tile, sizes = self.b, self.w, self.tiles.tile, self.problem.sizes
        first: Index = 0
        beyond: Index = ceil_div(sizes["q" if self._owns_keys else "k"], tile)
        if self.problem.causal and self._owns_keys:
            first = self._top // tile
        elif self.problem.causal:
            beyond = b.min(beyond, (self._top + self.tiles.rows + tile - 1) // tile)

        def fill(number: Index) -> None:
            for name, panel in panels.items():
                w.fill(panel, number % w.slots * tile, tile, self._rows(name), number * tile)

        if w.slots > 1:
            fill(first)
        for number in b.loop(first, beyond, carried):
            if w.slots == 1:
                b.barrier()
                fill(number)
            w.arrive()
            if w.slots > 1 and (more := b.less(number + 1, beyond)) is not False:
                with b.when(more):
                    fill(number + 1)
            yield number * tile, number % w.slots * tile
        w.arrive()

    def _read(self, name: str, position: Index, depth: Index) -> Value:
        """Beyond the tensor it gives some other element."""
        b, rows = self.b, self._rows(name)
        return Value(
            b.load(
                rows.buffer, rows.at(b.min(position, rows.count - 1), b.min(depth, rows.depth - 1))
            )
        )

    def _write(self, name: str, sums: Grid, summed: str, factors: Sequence[Value]) -> None:
        b, rows = self.b, self._rows(name)
        columns, width = self._others(0, rows.depth), rows.buffer.width
        for (i, at), j in itertools.product(enumerate(self._own), range(0, len(columns), width)):
            with b.when(b.all(b.less(at, rows.count), b.less(columns[j], rows.depth))):
                values = [b.mul(sums[summed, i, j + lane], factors[i]) for lane in range(width)]
                b.write(values, rows.buffer, rows.at(at, columns[j]))

    # Products

    def _others(self, first: Index, count: int | None = None) -> list[Index]:
        corners = range(0, count or self.tiles.tile, BLOCK)
        return [first + corner + at for corner in corners for at in self.w.other]

    def _zeros(self, name: str) -> Grid:
        counts = len(self._own), len(self._others(0, self._rows(name).depth))
        return dict.fromkeys(itertools.product([name], *map(range, counts)), self.b.constant(0))

    def _block(self, band: int, number: int) -> list[tuple[int, ...]]:
        counts = zip((band, number), map(len, (self.w.own, self.w.other)))
        return list(itertools.product(*(range(at * n, (at + 1) * n) for at, n in counts)))

    def _times(self, own: SharedRows, other: SharedRows, row: Index) -> Grid:
        """Summed over the depth."""
        w, bands, sums = self.w, range(self.tiles.bands), Grid()
        for depth in range(0, own.pitch - VECTOR, BLOCK):
            firsts = [w.operand(own, self._band + band * BLOCK, depth, "own") for band in bands]
            for number in range(self.tiles.tile // BLOCK):
                second = w.operand(other, row + number * BLOCK, depth, "other")
                for band, first in enumerate(firsts):
                    points = self._block(band, number)
                    so_far = [sums.get(point, self.b.constant(0)) for point in points]
                    sums.update(zip(points, w.multiply(first, second, so_far)))
        return sums

    def _accumulate(
        self, sums: Grid, name: str, weights: Grid, panel: SharedRows, row: Index
    ) -> None:
        """Summed over the tile's positions."""
        w, bands = self.w, range(self.tiles.bands)
        for number in range(self.tiles.tile // BLOCK):
            firsts = [w.as_operand([weights[p] for p in self._block(n, number)]) for n in bands]
            for part, depth in enumerate(range(0, panel.pitch - VECTOR, BLOCK)):
                second = w.operand(panel, row + number * BLOCK, depth, "across")
                for band, first in enumerate(firsts):
                    points = [(name, *point) for point in self._block(band, part)]
                    sums.update(zip(points, w.multiply(first, second, [sums[p] for p in points])))

    # Softmax

    def _scores(self, own: SharedRows, other: SharedRows, row: Index, first: Index) -> Grid:
        b, problem, others = self.b, self.problem, self._others(first)
        order, scores = -1 if self._owns_keys else 1, self._times(own, other, row)
        for i, j in scores:
            scores[i, j] = b.mul(scores[i, j], b.constant(problem.scale))
            if "mask" in self._tensors:
                mask = self._read("mask", *(self._own[i], others[j])[::order])
                scores[i, j] = b.add(scores[i, j], mask)
        count, last = problem.sizes["q" if self._owns_keys else "k"], first + self.tiles.tile - 1
        ends = (first, self._top + self.tiles.rows - 1) if self._owns_keys else (self._top, last)
        at_an_edge: Condition = b.any(b.less(count - 1, last), problem.causal and b.less(*ends))
        if at_an_edge is not False:
            with b.when(at_an_edge, scores):
                for i, j in scores:
                    query, key = (self._own[i], others[j])[::order]
                    seen = b.all(
                        b.less(others[j], count), not problem.causal or b.less(key, query + 1)
                    )
                    scores[i, j] = b.select(seen, scores[i, j], b.constant(-math.inf))
        return scores

    def _no_statistics(self) -> Grid:
        starts = {"peak": self.b.constant(-math.inf), "total": self.b.constant(0)}
        return {(name, i): start for name, start in starts.items() for i in range(len(self._own))}

    def _finite(self, peak: Value) -> Value:
        b = self.b
        return Value(b.select(b.equal(peak, b.constant(-math.inf)), b.constant(0), peak))

    def _across_lanes(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for apart in self.w.partners:
            value = combine(value, self.w.exchange(value, apart))
        return value

    def _weigh(self, scores: Grid, found: Grid) -> tuple[Grid, list[Value]]:
        """The weights under the peaks so far, and by how much each row's earlier ones shrink."""
        b, weights, decays = self.b, Grid(), []
        for i in range(len(self._own)):
            row = {point: score for point, score in scores.items() if point[0] == i}
            peak = self._across_lanes(reduce(_larger, row.values(), found["peak", i]), _larger)
            base = self._finite(peak)
            decays.append(self.w.exp(b.sub(found["peak", i], base)))
            weights |= {point: self.w.exp(b.sub(score, base)) for point, score in row.items()}
            total = reduce(b.add, map(weights.__getitem__, row))
            found["peak", i], found["total", i] = peak, b.fma(found["total", i], decays[i], total)
        return weights, decays

    def _inverse_totals(self, found: Grid) -> list[Value]:
        b, zero = self.b, self.b.constant(0)
        totals = (self._across_lanes(found["total", i], b.add) for i in range(len(self._own)))
        return [
            b.select(self.problem.safe and b.equal(total, zero), zero, b.div(b.constant(1), total))
            for total in totals
        ]

    def _slopes(self, scores: Grid, pulls: Grid, known: Callable[..., Any]) -> tuple[Grid, Grid]:
        """Weights and scores' gradients. `known` gives a query's peak, 1 / total and shift."""
        b, weights, slopes = self.b, Grid(), Grid()
        for point, score in scores.items():
            peak, inverse, shift = known(*point)
            weights[point] = b.mul(self.w.exp(b.sub(score, peak)), inverse)
            slopes[point] = b.mul(weights[point], b.sub(pulls[point], shift))
        return weights, slopes


def grid_of(problem: AttentionProblem, tiles: Tiles, owns_keys: bool) -> tuple[int, ...]:
    *outer, heads = problem.batch
    if owns_keys:
        return *outer, heads // problem.group, ceil_div(problem.sizes["k"], tiles.rows)
    return *outer, heads, ceil_div(problem.sizes["q"], tiles.rows)


def _larger(a: Value, b: Value) -> Value:
    """A NaN is passed over here, and reaches the result through its weight."""
    return Value(arith.maxnumf(a, b))
