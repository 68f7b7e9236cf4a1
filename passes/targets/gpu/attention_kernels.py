"""FlashAttention-2 kernels, forward and backward, which never write the scores to memory.

The forward pass computes the following, where `*` is elementwise:

    S = scale * Q K^T + mask
    P = exp(S - m) / l    with the row maximum m = rowmax(S) and the row sum l = rowsum(exp(S - m))
    O = P V

It takes the keys a tile at a time, with an online softmax: whenever m grows, l and the accumulators
of O are rescaled by exp(m_old - m). O is divided by l once, at the end.

The backward pass is given dO, the tensor named "gradient", and delta = rowsum(dO * O), which the
papers call D. It recomputes S and P tile by tile:

    dP = dO V^T
    dS = P * (dP - delta)
    dQ = scale * dS K
    dK = scale * dS^T Q
    dV = P^T dO

Unlike FlashAttention-2, the forward pass does not save the logsumexp L = m + log(l). dQ is linear
in P, so its kernel runs the same online softmax, at no further GEMM. It passes m and 1 / l to the
dK/dV kernel in the tensor "statistics". That pair stays exact under a mask of -3e38, where L would
lose log(l). Since dQ has a kernel of its own, nothing is atomic.

Dropout zeroes elements of P, after they have been added to l, and the same elements of dP.

In every kernel a workgroup keeps one tile of a sequence in shared memory, its *own* positions,
while tiles of the *other* sequence stream past. The forward and dQ kernels own queries, and the
dK/dV kernel owns keys. Own positions are always the rows of the accumulators.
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
from stridewise.passes.kernels.maps.problem import Strided
from stridewise.passes.kernels.randomness import emit_kept
from stridewise.passes.targets.gpu.attention_warps import BLOCK, VECTOR, Rows, SharedRows, Warp

# One lane's part of a matrix. The key (i, j) counts the rows and the columns that the lane holds.
# What a loop carries has a name in front: ("O", i, j), ("row_max", i), and so on.
Values = dict[Any, Value]
# What the backward pass needs to know of one query: the row maximum m, 1 / l, and delta.
_PerQuery = tuple[Value, Value, Value]


@dataclass(frozen=True)
class Tiles:
    """The tile sizes of one kernel. Where it owns queries, `rows` is B_r and `tile` is B_c."""

    warps: int
    # The blocks of 16 own positions that each warp takes.
    bands: int
    # The other positions in one step of the main loop.
    tile: int

    @property
    def rows(self) -> int:
        """The number of own positions of one workgroup."""
        return self.warps * self.bands * BLOCK


def in_rows(spec: TensorSpec) -> tuple[tuple[int, ...], list[int]]:
    """Return a tensor's shape and strides, ending in (position, head dimension).

    The keys and their gradient are logically transposed, which this undoes. A broadcast axis gets a
    stride of 0.
    """
    shape, strides = list(spec.shape), [s * (n != 1) for s, n in zip(spec.strides, spec.shape)]
    if spec.name.startswith("key"):
        shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
    return tuple(shape), strides


def is_vector(spec: TensorSpec, width: int = VECTOR) -> bool:
    """Return whether a tensor's rows can be accessed in aligned vectors of `width` elements."""
    shape, (*outer, inner) = in_rows(spec)
    return inner == 1 and not any(n % width for n in (shape[-1], *outer))


class AttentionKernel:
    """Emits one of the three kernels: `forward`, `backward_dq` or `backward_dk_dv`.

    `tensors` maps the name of each operand and result to its spec and its buffer.
    """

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
        grid = grid_of(problem, tiles, owns_keys)
        *self._head, number = unflatten(self.b.workgroup, grid)
        if problem.causal and not owns_keys:
            # The last queries see the most keys, so their workgroups start first.
            number = grid[-1] - 1 - number
        # The workgroup's first own position, and this warp's first row in the workgroup's tile.
        self._top, self._band = number * tiles.rows, warp.number * tiles.bands * BLOCK
        corners = range(0, tiles.bands * BLOCK, BLOCK)
        # The own positions at which this lane holds accumulators.
        self._own = [self._top + self._band + corner + at for corner in corners for at in warp.own]
        self._gain = 1 / (1 - problem.dropout)
        self._seed = [self.b.load(tensors["seed"][1], at) for at in range(2 * ("seed" in tensors))]

    def forward(self) -> None:
        """Emit O = softmax(S) V for one tile of queries, with an online softmax over the keys."""
        q = self._load_own("query")
        k, v = map(self._allocate_stages, ("key", "value"))
        acc = self._zeros("O", v) | self._initial_statistics()
        for first, row in self._main_loop(acc, key=k, value=v):
            p, rescales = self._online_softmax(self._scores(q, k, row, first), acc)
            self._rescale(acc, "O", rescales)
            self._accumulate(acc, "O", self._dropped(p, first), v, row)
        self._write("result", acc, "O", self._inverse_row_sums(acc, self._gain))

    def backward_dq(self) -> None:
        """Emit dQ = scale * dS K for one tile of queries, and store their softmax statistics."""
        b = self.b
        q, do = map(self._load_own, ("query", "gradient"))
        k, v = map(self._allocate_stages, ("key", "value"))
        delta = [self._read("delta", at, 0) for at in self._own]
        acc = self._zeros("dQ", k) | self._initial_statistics()
        for first, row in self._main_loop(acc, key=k, value=v):
            p, rescales = self._online_softmax(self._scores(q, k, row, first), acc)
            dp = self._dropped(self._matmul_transposed(do, v, row), first)
            ds = {(i, j): self._d_score(p[i, j], dp[i, j], delta[i]) for i, j in p}
            self._rescale(acc, "dQ", rescales)
            self._accumulate(acc, "dQ", ds, k, row)
        row_max = [self._finite(acc["row_max", i]) for i in range(len(self._own))]
        inverse_sum, saved = self._inverse_row_sums(acc), self._rows("statistics")
        for at, pair in zip(self._own, zip(row_max, inverse_sum)):
            # Of the lanes that share a row, the one that holds column 0 stores it.
            with b.when(b.all(b.less(at, saved.count), b.less(self.w.other[0], 1))):
                for column, each in enumerate(pair):
                    b.store(each, saved.buffer, saved.at(at, column))
        factors = [b.mul(each, b.constant(self.problem.scale)) for each in inverse_sum]
        self._write("query gradient", acc, "dQ", factors)

    def backward_dk_dv(self) -> None:
        """Emit dV = P^T dO and dK = scale * dS^T Q for one tile of keys.

        The rows are keys here, so `s`, `p`, `dp` and `ds` hold the transposes. Under grouped-query
        attention it accumulates over all the query heads that share this head of keys and values.
        """
        b, group = self.b, self.problem.group
        k, v = map(self._load_own, ("key", "value"))
        q, do = map(self._allocate_stages, ("query", "gradient"))
        acc = self._zeros("dK", q) | self._zeros("dV", do)
        *batch, kv_head = self._head
        for member in b.loop(0, group, acc):
            self._head = [*batch, kv_head * group + member]
            for first, row in self._main_loop(acc, query=q, gradient=do):
                s, dp = self._scores(k, q, row, first), self._matmul_transposed(v, do, row)
                per_query = list(map(self._read_per_query, self._others(first)))
                p, ds = self._softmax_backward(s, self._dropped(dp, first), per_query)
                self._accumulate(acc, "dV", self._dropped(p, first), do, row)
                self._accumulate(acc, "dK", ds, q, row)
        self._head = [*batch, kv_head * group]
        self._write("key gradient", acc, "dK", [b.constant(self.problem.scale)] * len(self._own))
        self._write("value gradient", acc, "dV", [b.constant(self._gain)] * len(self._own))

    # Memory

    def _rows(self, name: str, head: Sequence[Index] | None = None) -> Rows:
        """Return the part of a tensor that a query head uses, by default the current head."""
        (spec, buffer), (*outer, last) = self._tensors[name], head or self._head
        (*_, count, head_dim), (*strides, row, column) = in_rows(spec)
        shared = name.startswith(("key", "value"))
        position = (*outer, last // self.problem.group if shared else last)
        start = sum(at * stride for at, stride in zip(position, strides))
        return Rows(buffer, start, (row, column), count, head_dim, is_vector(spec))

    def _load_own(self, name: str) -> SharedRows:
        """Copy a tensor's rows at the own positions to shared memory, where they stay."""
        *outer, last = self._head
        source = self._rows(name, [*outer, last * (self.problem.group if self._owns_keys else 1)])
        tile = self.w.allocate(self.tiles.rows, source.head_dim)
        self.w.fill(tile, 0, self.tiles.rows, source, self._top)
        return tile

    def _allocate_stages(self, name: str) -> SharedRows:
        """Allocate the shared memory through which `_main_loop` streams a tensor."""
        return self.w.allocate(self.w.stages * self.tiles.tile, self._rows(name).head_dim)

    def _main_loop(self, carried: Values, **streamed: SharedRows) -> Iterator[tuple[Index, Index]]:
        """Emit the loop over tiles of other positions, which it copies into `streamed`.

        Yield each tile's first position, and the row of shared memory at which its stage starts.
        Tiles that a causal mask hides entirely are skipped.
        """
        b, w, tile, sizes = self.b, self.w, self.tiles.tile, self.problem.sizes
        first: Index = 0
        beyond: Index = ceil_div(sizes["q" if self._owns_keys else "k"], tile)
        if self.problem.causal and self._owns_keys:
            first = self._top // tile
        elif self.problem.causal:
            beyond = b.min(beyond, (self._top + self.tiles.rows + tile - 1) // tile)

        def fill(number: Index) -> None:
            for name, memory in streamed.items():
                w.fill(memory, number % w.stages * tile, tile, self._rows(name), number * tile)

        if w.stages > 1:
            fill(first)
        for number in b.loop(first, beyond, carried):
            if w.stages == 1:
                b.barrier()
                fill(number)
            w.await_tiles()
            if w.stages > 1 and (more := b.less(number + 1, beyond)) is not False:
                with b.when(more):
                    fill(number + 1)
            yield number * tile, number % w.stages * tile
        w.await_tiles()

    def _read(self, name: str, position: Index, column: Index) -> Value:
        """Load one element from global memory. Indices past the tensor's edges are clamped."""
        b, rows = self.b, self._rows(name)
        at = rows.at(b.min(position, rows.count - 1), b.min(column, rows.head_dim - 1))
        return Value(b.load(rows.buffer, at))

    def _read_per_query(self, query: Index) -> _PerQuery:
        """Load the statistics that `backward_dq` stored for a query, and its delta."""
        row_max, inverse_sum = (self._read("statistics", query, column) for column in (0, 1))
        return row_max, inverse_sum, self._read("delta", query, 0)

    def _write(self, name: str, acc: Values, matrix: str, factors: Sequence[Value]) -> None:
        """Store the accumulators of `matrix` to the tensor `name`, each row times its factor."""
        b, rows = self.b, self._rows(name)
        columns, width = self._others(0, rows.head_dim), rows.buffer.width
        for (i, at), j in itertools.product(enumerate(self._own), range(0, len(columns), width)):
            with b.when(b.all(b.less(at, rows.count), b.less(columns[j], rows.head_dim))):
                values = [b.mul(acc[matrix, i, j + lane], factors[i]) for lane in range(width)]
                b.write(values, rows.buffer, rows.at(at, columns[j]))

    # Matmuls

    def _others(self, first: Index, count: int | None = None) -> list[Index]:
        """Return this lane's columns among the `count` from `first` on, by default one tile."""
        corners = range(0, count or self.tiles.tile, BLOCK)
        return [first + corner + at for corner in corners for at in self.w.other]

    def _zeros(self, matrix: str, like: SharedRows) -> Values:
        """Return zeroed accumulators for `matrix`, which has the head dimension of `like`."""
        counts = len(self._own), len(self._others(0, like.pitch - VECTOR))
        return dict.fromkeys(itertools.product([matrix], *map(range, counts)), self.b.constant(0))

    def _block(self, band: int, number: int) -> list[tuple[int, ...]]:
        """Return the keys (i, j) of this lane's part of the block at (`band`, `number`)."""
        counts = zip((band, number), map(len, (self.w.own, self.w.other)))
        return list(itertools.product(*(range(at * n, (at + 1) * n) for at, n in counts)))

    def _matmul_transposed(self, own: SharedRows, other: SharedRows, row: Index) -> Values:
        """Return own @ other^T, which reduces over the head dimension: Q K^T or dO V^T."""
        w, bands, acc = self.w, range(self.tiles.bands), Values()
        for column in range(0, own.pitch - VECTOR, BLOCK):
            firsts = [w.operand(own, self._band + band * BLOCK, column, "own") for band in bands]
            for number in range(self.tiles.tile // BLOCK):
                second = w.operand(other, row + number * BLOCK, column, "other")
                for band, first in enumerate(firsts):
                    points = self._block(band, number)
                    so_far = [acc.get(point, self.b.constant(0)) for point in points]
                    acc.update(zip(points, w.multiply(first, second, so_far)))
        return acc

    def _accumulate(
        self, acc: Values, matrix: str, lhs: Values, rhs: SharedRows, row: Index
    ) -> None:
        """Add lhs @ rhs to `matrix`, reducing over the other positions: O += P V, and the like."""
        w, bands = self.w, range(self.tiles.bands)
        for number in range(self.tiles.tile // BLOCK):
            firsts = [w.as_operand([lhs[at] for at in self._block(n, number)]) for n in bands]
            for part, column in enumerate(range(0, rhs.pitch - VECTOR, BLOCK)):
                second = w.operand(rhs, row + number * BLOCK, column, "across")
                for band, first in enumerate(firsts):
                    points = [(matrix, *point) for point in self._block(band, part)]
                    acc.update(zip(points, w.multiply(first, second, [acc[at] for at in points])))

    # Softmax

    def _scores(self, own: SharedRows, other: SharedRows, row: Index, first: Index) -> Values:
        """Return one tile of S = scale * Q K^T + mask, or of S^T where the rows are keys.

        S is -inf past the last other position, and wherever a causal mask hides the key.
        """
        b, problem, others = self.b, self.problem, self._others(first)
        # As the step of a slice, this turns (own, other) into (query, key).
        order = -1 if self._owns_keys else 1
        s = self._matmul_transposed(own, other, row)
        for i, j in s:
            s[i, j] = b.mul(s[i, j], b.constant(problem.scale))
            if "mask" in self._tensors:
                s[i, j] = b.add(s[i, j], self._read("mask", *(self._own[i], others[j])[::order]))
        count, last = problem.sizes["q" if self._owns_keys else "k"], first + self.tiles.tile - 1
        # A tile needs masking only at the end of the sequence or on the diagonal, which is where
        # its first query comes before its last key.
        ends = (first, self._top + self.tiles.rows - 1) if self._owns_keys else (self._top, last)
        at_an_edge: Condition = b.any(b.less(count - 1, last), problem.causal and b.less(*ends))
        if at_an_edge is not False:
            with b.when(at_an_edge, s):
                for i, j in s:
                    query, key = (self._own[i], others[j])[::order]
                    exists = b.less(others[j], count)
                    seen = b.all(exists, not problem.causal or b.less(key, query + 1))
                    s[i, j] = b.select(seen, s[i, j], b.constant(-math.inf))
        return s

    def _initial_statistics(self) -> Values:
        """Return each row's maximum and sum before the first tile: m = -inf and l = 0."""
        starts = {"row_max": self.b.constant(-math.inf), "row_sum": self.b.constant(0)}
        return {(name, i): start for name, start in starts.items() for i in range(len(self._own))}

    def _finite(self, row_max: Value) -> Value:
        """Replace a row maximum of -inf by 0, so that a fully masked row gives P = 0, not NaN."""
        b = self.b
        return Value(b.select(b.equal(row_max, b.constant(-math.inf)), b.constant(0), row_max))

    def _reduce_row(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine `value` across the lanes that share a row, by butterfly shuffles."""
        for apart in self.w.partners:
            value = combine(value, self.w.exchange(value, apart))
        return value

    def _online_softmax(self, s: Values, statistics: Values) -> tuple[Values, list[Value]]:
        """Update the row maxima and row sums in `statistics` with one tile of S.

        Return the unnormalized P = exp(S - m), and for each row the factor exp(m_old - m) that
        rescales what was accumulated before. A lane's row sum covers only its own columns, until
        `_inverse_row_sums` adds up the lanes.
        """
        b, p, rescales = self.b, Values(), []
        for i in range(len(self._own)):
            row = {point: score for point, score in s.items() if point[0] == i}
            old_max, old_sum = statistics["row_max", i], statistics["row_sum", i]
            row_max = self._reduce_row(reduce(_maximum, row.values(), old_max), _maximum)
            finite_max = self._finite(row_max)
            rescales.append(self.w.exp(b.sub(old_max, finite_max)))
            p |= {point: self.w.exp(b.sub(score, finite_max)) for point, score in row.items()}
            row_sum = b.fma(old_sum, rescales[i], reduce(b.add, (p[point] for point in row)))
            statistics["row_max", i], statistics["row_sum", i] = row_max, row_sum
        return p, rescales

    def _inverse_row_sums(self, statistics: Values, gain: float = 1) -> list[Value]:
        """Return `gain` / l for each row. In a `safe` problem it is 0 for a fully masked row."""
        b, zero = self.b, self.b.constant(0)
        totals = (self._reduce_row(statistics["row_sum", i], b.add) for i in range(len(self._own)))
        return [
            b.select(
                self.problem.safe and b.equal(total, zero), zero, b.div(b.constant(gain), total)
            )
            for total in totals
        ]

    def _softmax_backward(
        self, s: Values, dp: Values, per_query: list[_PerQuery]
    ) -> tuple[Values, Values]:
        """Return P = exp(S - m) / l and dS = P * (dP - delta) for one tile."""
        b, p, ds = self.b, Values(), Values()
        for i, j in s:
            row_max, inverse_sum, delta = per_query[j]
            p[i, j] = b.mul(self.w.exp(b.sub(s[i, j], row_max)), inverse_sum)
            ds[i, j] = self._d_score(p[i, j], dp[i, j], delta)
        return p, ds

    def _d_score(self, p: Value, dp: Value, delta: Value) -> Value:
        """Return one element of dS, from one of dP that dropout has not yet scaled."""
        b = self.b
        return Value(b.mul(p, b.sub(b.mul(dp, b.constant(self._gain)), delta)))

    def _rescale(self, acc: Values, matrix: str, rescales: Sequence[Value]) -> None:
        acc |= {at: self.b.mul(v, rescales[at[1]]) for at, v in acc.items() if at[0] == matrix}

    def _dropped(self, tile: Values, first: Index) -> Values:
        """Return a tile with zeros where dropout drops an element. The others are not scaled."""
        if not (chance := self.problem.dropout):
            return tile
        b, others, dropped = self.b, self._others(first), Values()
        head = Strided.dense(self.problem.batch).at(self._head)
        for (i, j), value in tile.items():
            query, key = (self._own[i], others[j])[:: -1 if self._owns_keys else 1]
            place = head * self.problem.sizes["q"] + query, key
            row, column = (b.to_integer(each, self._seed[0].type) for each in place)
            kept = emit_kept(b, self._seed, row, column, chance)
            dropped[i, j] = b.select(kept, value, b.constant(0))
        return dropped


def grid_of(problem: AttentionProblem, tiles: Tiles, owns_keys: bool) -> tuple[int, ...]:
    """Return the number of workgroups along the batch axes, the heads and the own positions."""
    *outer, heads = problem.batch
    if owns_keys:
        return *outer, heads // problem.group, ceil_div(problem.sizes["k"], tiles.rows)
    return *outer, heads, ceil_div(problem.sizes["q"], tiles.rows)


def _maximum(a: Value, b: Value) -> Value:
    """Emit a maximum that ignores NaN. A NaN score still reaches the result, through P."""
    return Value(arith.maxnumf(a, b))
