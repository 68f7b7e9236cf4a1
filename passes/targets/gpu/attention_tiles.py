"""How one workgroup of attention moves through its tensors: its tiles, its main loop and its mask.

A workgroup keeps one tile of a sequence in shared memory, its *own* positions, while tiles of the
*other* sequence stream past. The forward and dQ kernels own queries, and the dK/dV kernel owns
keys. Own positions are always the rows of the accumulators.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.core.sizes import common_factor
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, bounds, ceil_div, unflatten
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.kernels.maps.problem import Strided
from stridewise.passes.kernels.randomness import emit_kept
from stridewise.passes.targets.gpu.attention_masks import RANGES
from stridewise.passes.targets.gpu.attention_softmax import FACTOR, apply_factor, in_units
from stridewise.passes.targets.gpu.attention_warps import (
    BLOCK,
    Rows,
    SharedRows,
    Tiles,
    Values,
    Warp,
)


class TileStep(NamedTuple):
    """One tile of other positions."""

    first: Index
    # The stage of shared memory that holds it.
    stage: Index
    # Whether the mask has to be added to it.
    is_masked: Condition


def in_rows(spec: TensorSpec) -> tuple[tuple[int, ...], list[int]]:
    """Return a tensor's shape and strides, ending in (position, head dimension).

    The keys and their gradient are logically transposed, which this undoes. A broadcast axis gets a
    stride of 0.
    """
    shape, strides = list(spec.shape), [s * (n != 1) for s, n in zip(spec.strides, spec.shape)]
    if spec.name.startswith("key"):
        shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
    return tuple(shape), strides


def width_of(spec: TensorSpec, wanted: int) -> int:
    """Return `wanted` if a tensor's rows can be accessed in such aligned vectors, and else 1."""
    shape, (*outer, inner) = in_rows(spec)
    return wanted if inner == 1 and common_factor(wanted, shape[-1], *outer) == wanted else 1


def stages_mask(warp: type[Warp], problem: AttentionProblem) -> bool:
    """Return whether the mask comes through shared memory, in wide loads."""
    return warp.reads_tiles and any(spec.dtype == problem.result.dtype for spec in problem.masks)


def grid_of(problem: AttentionProblem, tiles: Tiles, owns_keys: bool) -> tuple[int, ...]:
    """Return the number of workgroups along the batch axes, the heads and the own positions."""
    *outer, heads = problem.batch
    if owns_keys:
        return *outer, heads // problem.group, ceil_div(problem.sizes["k"], tiles.rows)
    return *outer, heads, ceil_div(problem.sizes["q"], tiles.rows)


class Tiled:
    """One workgroup's view of the tensors, which are given by name with their buffers."""

    def __init__(
        self,
        warp: Warp,
        problem: AttentionProblem,
        tensors: Mapping[str, tuple[TensorSpec, Buffer]],
        owns_keys: bool,
    ) -> None:
        self.w, self.b, self.problem, self.tiles = warp, warp.b, problem, warp.tiles
        self._tensors, self._owns_keys, tiles = tensors, owns_keys, warp.tiles
        grid = grid_of(problem, tiles, owns_keys)
        # `head` is always a head of the queries.
        *self.head, self._number = unflatten(self.b.workgroup, grid)
        if owns_keys:
            self.head[-1] *= problem.group
        elif problem.causal or problem.masks:
            # The last queries tend to see the most keys, so their workgroups start first.
            self._number = grid[-1] - 1 - self._number
        self._top = self._number * tiles.rows
        corners = range(0, tiles.bands * BLOCK, BLOCK)
        # The own positions at which this lane holds accumulators.
        self.own = [self._top + warp.band + corner + at for corner in corners for at in warp.own]
        self._seed = [self.b.load(tensors["seed"][1], at) for at in range(2 * ("seed" in tensors))]
        self._count = problem.sizes["q" if owns_keys else "k"]
        # The rows and the columns of one stage of the mask, which are queries and keys.
        self._mask_shape = (tiles.rows, tiles.tile)[:: -1 if owns_keys else 1]
        self._mask = None
        if stages_mask(type(warp), problem):
            self._mask = warp.allocate_plain(warp.stages * self._mask_shape[0], self._mask_shape[1])

    def rows(self, name: str) -> Rows:
        """Return the part of a tensor that the current head uses."""
        (spec, buffer), (*outer, last) = self._tensors[name], self.head
        (*_, count, length), (*strides, row, column) = in_rows(spec)
        position = (
            *outer,
            last // self.problem.group if name.startswith(("key", "value")) else last,
        )
        start = sum(at * stride for at, stride in zip(position, strides))
        width = width_of(spec, self.w.widths(self.w.target, self.w.dtype)[0])
        return Rows(buffer, start, (row, column), count, length, width)

    def read(self, name: str, position: Index, column: Index) -> Value:
        """Load one element from global memory. Indices past the tensor's edges are clamped."""
        b, rows = self.b, self.rows(name)
        at = rows.at(b.min(position, rows.count - 1), b.min(column, rows.length - 1))
        return Value(b.load(rows.buffer, at))

    def load_own(self, name: str) -> SharedRows:
        """Copy a tensor's rows at the own positions to shared memory, where they stay."""
        tile = self.w.allocate(self.tiles.rows, in_rows(self._tensors[name][0])[0][-1])
        self.w.fill(tile, 0, self.tiles.rows, self.rows(name), self._top)
        return tile

    def allocate_stages(self, name: str) -> SharedRows:
        """Allocate the shared memory through which `steps` streams a tensor."""
        length = in_rows(self._tensors[name][0])[0][-1]
        return self.w.allocate(self.w.stages * self.tiles.tile, length)

    def others(self, first: Index, count: int | None = None) -> list[Index]:
        """Return this lane's columns among the `count` from `first` on, by default one tile."""
        corners = range(0, count or self.tiles.tile, BLOCK)
        return [first + corner + at for corner in corners for at in self.w.other]

    def write(self, name: str, acc: Values, factors: Sequence[Value]) -> None:
        """Store accumulators to the tensor `name`, each row times its factor."""
        b, rows = self.b, self.rows(name)
        for i, at in enumerate(self.own):
            for number in range(len(acc) // len(self.own) // len(self.w.other)):
                points = (j for row, j in self.w.block(0, number) if row == 0)
                values = [b.mul(acc[i, j], factors[i]) for j in points]
                for column, run in self.w.runs(values, rows.buffer.width):
                    column += number * BLOCK
                    with b.when(b.all(b.less(at, rows.count), b.less(column, rows.length))):
                        b.write(run, rows.buffer, rows.at(at, column))

    def steps(
        self, carried: Values, streamed: Mapping[str, SharedRows], late: str | None = None
    ) -> Iterator[TileStep]:
        """Emit the loop over the tiles of other positions that are not hidden, and yield each.

        The tensor `late` arrives one step after the others. The first step is then emitted apart,
        ahead of the loop, and the last tile's stage is left in `last_stage`.
        """
        b, w, tile = self.b, self.w, self.tiles.tile
        first, beyond, clear = self._reach()
        if late:
            first = b.min(first, ceil_div(self._count, tile) - 1)
            beyond = b.max(beyond, first + 1)
            self.last_stage = (beyond - 1) % w.stages

        def step_of(number: Index) -> TileStep:
            end = b.min((number + 1) * tile, self._count)
            is_masked = bool(self.problem.masks) and (
                not clear or b.any(b.less(number * tile, clear[0]), b.less(clear[1], end))
            )
            return TileStep(number * tile, number % w.stages, is_masked)

        def fill(step: TileStep, is_late: bool = False) -> None:
            for name, memory in streamed.items():
                if (name == late) == is_late:
                    w.fill(memory, step.stage * tile, tile, self.rows(name), step.first)
            if self._mask and not is_late:
                self._fill_mask(self._mask, step)

        def begin(number: Index) -> TileStep:
            if w.stages == 1:
                b.barrier()
                fill(step_of(number))
            w.await_tiles()
            if w.stages > 1 and (more := b.less(number + 1, beyond)) is not False:
                with b.when(more):
                    fill(step_of(number + 1))
            fill(step := step_of(number), is_late=True)
            return step

        if w.stages > 1:
            fill(step_of(first))
        if late:
            yield begin(first)
        for number in b.loop(first + bool(late), beyond, carried):
            yield begin(number)
        w.await_tiles()

    def _reach(self) -> tuple[Index, Index, Sequence[Index]]:
        """Return the first tile to visit and the end of them, and any clear range of positions."""
        b, tile, clear = self.b, self.tiles.tile, list[Index]()
        first: Index = 0
        beyond: Index = self._count
        if RANGES[0] in self._tensors:
            place = (0, self._number) if self._owns_keys else (self._number, 0)
            words = (self.read(name, *place) for name in RANGES)
            first, beyond, *clear = (b.from_integer(each, self._count + 1) for each in words)
        if self.problem.causal and self._owns_keys:
            first = b.max(first, self._top)
        elif self.problem.causal:
            beyond = b.min(beyond, self._top + self.tiles.rows)
        return first // tile, (beyond + tile - 1) // tile, clear

    def _fill_mask(self, tile: SharedRows, step: TileStep) -> None:
        mask, sizes, height = self.rows("mask"), self.problem.sizes, self._mask_shape[0]
        query, key = (step.first, self._top) if self._owns_keys else (self._top, step.first)
        part = replace(mask, start=mask.at(0, key), count=sizes["q"], length=sizes["k"] - key)
        with self.b.when(step.is_masked):
            self.w.fill(tile, step.stage * height, height, part, query)

    def _place(self, i: int, column: Index) -> tuple[Index, Index]:
        """Return the query and the key of this lane's row `i` at another position."""
        return (column, self.own[i]) if self._owns_keys else (self.own[i], column)

    def scores(self, products: Values, step: TileStep) -> Values:
        """Return a tile of S = scale * Q K^T + mask with its factor, or of S^T if rows are keys."""
        b, w, others = self.b, self.w, self.others(step.first)
        s = products | {FACTOR: b.constant(self.problem.scale * w.unit)}
        if self.problem.scale <= 0:
            apply_factor(w, s)
        if step.is_masked is not False:
            with b.when(step.is_masked, s):
                if self._mask:
                    mask = w.read_tile(
                        self._mask, step.stage * self._mask_shape[0], self._owns_keys
                    )
                else:
                    mask = {
                        at: self.read("mask", *self._place(at[0], others[at[1]])) for at in products
                    }
                s |= {at: b.fma(s[at], s[FACTOR], in_units(w, mask[at])) for at in products}
                s[FACTOR] = b.constant(1)
        self._hide_edges(s, step.first)
        return s

    def _hide_edges(self, s: Values, first: Index) -> None:
        """Make the scores -inf past the last key, and wherever a causal mask hides the key."""
        b, is_causal, last = self.b, self.problem.causal, first + self.tiles.tile - 1
        # The diagonal is where a tile's first query comes before its last key.
        ends = (first, self._top + self.tiles.rows - 1) if self._owns_keys else (self._top, last)
        is_cut = not self._owns_keys and b.less(self._count - 1, last)
        if (at_an_edge := b.any(is_cut, is_causal and b.less(*ends))) is False:
            return
        start, *_ = others = self.others(first)
        with b.when(at_an_edge, s):
            for i, own in enumerate(self.own):
                edge = (
                    own
                    if self._owns_keys
                    else b.min(self._count, own + 1)
                    if is_causal
                    else self._count
                )
                # One subtraction for the row leaves only comparisons with constants.
                edge = b.variable(b.value(edge - start), *bounds(edge - start))
                for j, other in enumerate(others):
                    pair = s[i, j], b.constant(-math.inf)
                    is_before = b.less(other - start, edge)
                    s[i, j] = b.select(is_before, *pair[:: -1 if self._owns_keys else 1])

    def dropped(self, tile: Values, first: Index) -> Values:
        """Return a tile with zeros where dropout drops an element. The others are not scaled."""
        if not (chance := self.problem.dropout):
            return tile
        b, others, dropped = self.b, self.others(first), Values()
        head = Strided.dense(self.problem.batch).at(self.head)
        for (i, j), value in tile.items():
            query, key = self._place(i, others[j])
            place = head * self.problem.sizes["q"] + query, key
            row, column = (b.to_integer(each, self._seed[0].type) for each in place)
            dropped[i, j] = b.select(
                emit_kept(b, self._seed, row, column, chance), value, b.constant(0)
            )
        return dropped
