"""Winograd's transforms: their matrices, and the code that applies them to a block.

F(m, r) computes m outputs of an r-tap filter g from an input tile d, in m + r - 1 multiplications:

    y = A^T [(G g) * (B^T d)]

Here * is elementwise, so over the channels each of the m + r - 1 points is a GEMM. B^T transforms
the "windowed" tensor, G the "filter" and A the "plain" one. The result comes back through the
transpose of its own transform, whichever tensor it is, so a weight gradient is G^T [(A dy) * (B^T
d)]. On two axes, the transforms are applied along each in turn.

For integers, F(2, 3) is exact once G is doubled: it then only adds, within 16 bits.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from stridewise.core.sizes import is_static
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index
from stridewise.passes.kernels.gemm.nest import Nest, Tensor, tap_axis
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.plan import Plan
from stridewise.passes.targets.cpu.view import View

Matrix = Sequence[Sequence[Fraction]]
# An offset for each axis.
Place = tuple[int, ...]

# The interpolation points besides 0 and infinity, by the size of the transform. Points close to 1
# keep rounding errors smaller than the textbook's 1 and 2 do, at no cost with FMAs.
_POINTS = {
    3: "1",
    4: "1 -1",
    5: "1 -1 1/2",
    6: "5/8 -5/8 3/2 -3/2",
    7: "5/8 -5/8 3/2 -3/2 1",
    8: "1/2 -1/2 1 -1 2 -2",
}


@functools.cache
def transform_matrix(kind: str, outputs: int, taps: int) -> Matrix:
    """Return B^T, G or A of F(outputs, taps) by Toom-Cook, with a row for each point."""
    width = taps if kind == "filter" else outputs
    if taps == 1:
        return [[Fraction(n == row % width) for n in range(width)] for row in range(outputs)]
    points = [Fraction(0), *map(Fraction, _POINTS[outputs + taps - 1].split())]
    if kind == "windowed":
        rows = [[*_polynomial([p for p in points if p != point]), Fraction(0)] for point in points]
        return [*rows, _polynomial(points)]
    rows = []
    for point in points:
        scale = 1 if kind == "plain" else math.prod(point - p for p in points if p != point)
        rows.append([point**power / scale for power in range(width)])
    return [*rows, [Fraction(power == width - 1) for power in range(width)]]


def _polynomial(roots: Sequence[Fraction]) -> list[Fraction]:
    """Return the coefficients of the monic polynomial with `roots`, from the constant term up."""
    terms = [Fraction(1)]
    for root in roots:
        padded = [Fraction(0), *terms, Fraction(0)]
        terms = [low - root * high for low, high in itertools.pairwise(padded)]
    return terms


def transform(
    b: CpuBuilder,
    plan: Plan,
    tensor: Tensor,
    staged: View,
    transformed: View,
    extents: Mapping[str, Index],
    inverse: bool = False,
) -> None:
    """Emit the transform from `staged` to `transformed`, or back if `inverse`.

    `extents` bounds the channels and the tiles.
    """
    lane, staged = str(plan.vector_axis(tensor)), by_tile(plan, tensor, staged)
    pieces = list(itertools.product(*_pieces(plan.nest, tensor, staged, transformed, inverse)))
    own = b if plan.nest.dtype.is_float else _Integers(b, len(plan.nest.transformed))
    for at in _each_tile(b, plan, tensor, extents):
        source, target = (transformed, staged) if inverse else (staged, transformed)
        source, target, totals = source.at(at), target.at(at), dict[Place, Value]()
        # Polyphase components that share elements of the tensor add up in the inverse transform.
        written = (itertools.product(*(piece.writes for piece in each)) for each in pieces)
        awaited = Counter(itertools.chain.from_iterable(written))

        def load(place: Place, source: View = source) -> Value:
            value = source.shifted(sum(place)).load(b, lane, b.lanes)
            return own.opened(value) if isinstance(own, _Integers) else value

        for each in pieces:
            for place, value in _apply_on_each_axis(own, each, load):
                totals[place] = own.add(totals[place], value) if place in totals else value
                awaited[place] -= 1
                if not awaited[place]:
                    total = totals[place]
                    total = own.closed(total) if isinstance(own, _Integers) else total
                    target.shifted(sum(place)).store(b, total, lane, b.lanes)


class _Integers:
    """A transform's arithmetic on integers: on each 16-bit member of a pair, or on i32 sums."""

    def __init__(self, b: CpuBuilder, axes: int) -> None:
        self._b, self._axes = b, axes

    def opened(self, value: Value) -> Value:
        if value.element != self._b.f32:
            return value
        members = ir.VectorType.get([2 * value.lanes], ir.IntegerType.get_signless(16))
        return Value(vector.bitcast(members, value))

    def closed(self, value: Value) -> Value:
        """Return members as pairs again, or sums without the doublings of G."""
        if value.lanes == self._b.lanes:
            return Value(arith.shrsi(value, self.like(value, self._axes)))
        return Value(vector.bitcast(ir.VectorType.get([self._b.lanes], self._b.f32), value))

    def like(self, value: Value, number: float) -> Value:
        assert number % 1 == 0
        return self._b.splat(value.type, int(number))

    def add(self, a: Value, b: Value) -> Value:
        return Value(arith.addi(a, b))

    def sub(self, a: Value, b: Value) -> Value:
        return Value(arith.subi(a, b))

    def mul(self, a: Value, b: Value) -> Value:
        return Value(arith.muli(a, b))

    def fma(self, a: Value, b: Value, addend: Value) -> Value:
        return self.add(self.mul(a, b), addend)


_Arithmetic = CpuBuilder | _Integers


def is_exact_in_integers(nest: Nest) -> bool:
    """Return whether a nest of bytes can take tiles of 2, with no sum that leaves int32."""
    if not nest.winograd_axes or nest.winograd_taps > 3 or not nest.pair_axis:
        return False
    terms = math.prod(nest.extents[axis] for axis in ("c", *map(tap_axis, nest.phases)))
    largest = math.prod(max(map(abs, nest.dtypes[each.kind].limits)) for each in nest.operands)
    return bool(terms * largest << len(nest.winograd_axes) < 2**31)


class _Piece(NamedTuple):
    """One polyphase component's transform on one axis, with its columns' and its rows' offsets."""

    matrix: Matrix
    reads: Sequence[int]
    writes: Sequence[int]


def _pieces(
    nest: Nest, tensor: Tensor, staged: View, transformed: View, inverse: bool
) -> Iterator[list[_Piece]]:
    """Yield, for each transformed axis, a piece for each of its polyphase components."""
    t_step = transformed.stride("t") * nest.points
    for axis, components in nest.transformed.items():
        t_step //= nest.points_along(axis)
        step = staged.stride(tap_axis(axis) if tensor.kind == "filter" else f"q{axis}")
        offsets, pieces = itertools.count(0, t_step), []
        for component in components:
            matrix = transform_matrix(tensor.kind, nest.winograd, component.taps)
            if tensor.kind == "filter" and not nest.dtype.is_float:
                matrix = [[2 * entry for entry in row] for row in matrix]
            own = [step * at for at in component.elements(tensor.kind, nest.winograd)]
            points = [next(offsets) for _ in matrix]
            back = _Piece(list(zip(*matrix)), points, own)
            pieces.append(back if inverse else _Piece(matrix, own, points))
        yield pieces


def by_tile(plan: Plan, tensor: Tensor, staged: View) -> View:
    """Return `staged` with strides from tile to tile, and element to element along `q<axis>`."""
    strides = dict(staged.strides)
    for axis in plan.nest.transformed if tensor.kind != "filter" else ():
        strides[f"q{axis}"] = strides[axis]
        strides[axis] *= tensor.axes[axis].step
    return View(staged.buffer, staged.offset, strides, padded=True)


def _each_tile(
    b: CpuBuilder, plan: Plan, tensor: Tensor, extents: Mapping[str, Index]
) -> Iterator[dict[str, Index]]:
    sizes = plan.transformed_layout(tensor).sizes
    *outer, lane = (axis for axis in sizes if axis not in ("t", "u"))
    loops = {axis: extents[axis] if axis in ("g", "c", "k") else sizes[axis] for axis in outer}
    tiles = tile_extents(plan, extents) if "u" in sizes else {}
    vectors = extents[lane] + (b.lanes - 1)
    for at in b.loops({**loops, **tiles, lane: vectors // b.lanes}):
        tile: Index = 0
        for axis in tiles:
            tile = tile * tiles[axis] + at[axis]
        yield {**at, "u": tile, lane: at[lane] * b.lanes}


def tile_extents(plan: Plan, extents: Mapping[str, Index]) -> dict[str, Index]:
    """Return the extents of the loops over a block's Winograd tiles, which u numbers with no gaps.

    Of the static axes, only the outermost stops at the tensor's edge, so that the tails are known.
    """
    counts: dict[str, Index] = dict(plan.tile_counts)
    outermost = next((axis for axis, count in counts.items() if count != 1), "n")
    cut = [a for a in counts if a == outermost or not is_static(plan.nest.extents.get(a))]
    return counts | {axis: extents.get(axis, counts[axis]) for axis in cut}


def _apply_on_each_axis(
    b: _Arithmetic, pieces: Sequence[_Piece], load: Callable[[Place], Value]
) -> Iterator[tuple[Place, Value]]:
    """Transform one tile along its one or two axes, and yield each result with its place.

    Loads come as late and results as early as they can, to spare registers.
    """
    first, last = pieces[0], pieces[-1]
    lines: dict[Place, Sequence[Value]]
    if len(pieces) == 1:
        lines = {(): [load((column,)) for column in last.reads]}
    else:
        halfway = [_apply(b, first.matrix, [load((i, j)) for i in first.reads]) for j in last.reads]
        lines = {(row,): line for row, line in zip(first.writes, zip(*halfway))}
    for outer, line in lines.items():
        for inner, value in zip(last.writes, _apply(b, last.matrix, line)):
            yield (*outer, inner), value


def _apply(b: _Arithmetic, matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Emit `matrix @ values`. The rows or columns of a point and its negative share their work."""
    rows, values = [list(row) for row in matrix], list(values)
    for left in _mirrored(list(zip(*rows))):
        plus, minus = values[left : left + 2]
        values[left : left + 2] = b.add(plus, minus), b.sub(plus, minus)
        for row in rows:
            row[left : left + 2] = (row[left] + row[left + 1]) / 2, (row[left] - row[left + 1]) / 2
    results = {}
    for upper in _mirrored(rows):
        even = _combine(b, [(x + y) / 2 for x, y in zip(*rows[upper : upper + 2])], values)
        weights = [(x - y) / 2 for x, y in zip(*rows[upper : upper + 2])]
        scale = next(weight for weight in reversed(weights) if weight)
        odd = _combine(b, [weight / scale for weight in weights], values)
        for number, sign in ((upper, 1), (upper + 1, -1)):
            results[number] = _combine(b, [Fraction(1), sign * scale], [even, odd])
    return [results[i] if i in results else _combine(b, row, values) for i, row in enumerate(rows)]


def _mirrored(lines: Sequence[Sequence[Fraction]]) -> list[int]:
    """Return the first index of each pair of neighbouring lines that differ only in signs."""
    return [
        first
        for first in range(1, len(lines) - 1, 2)
        if all(abs(x) == abs(y) for x, y in zip(lines[first], lines[first + 1]))
        and lines[first] != lines[first + 1]
    ]


def _combine(b: _Arithmetic, weights: Sequence[Fraction], values: Sequence[Value]) -> Value:
    """Emit the weighted sum of `values`, with no multiplication for weights of 0 and 1."""
    terms = sorted((t for t in zip(weights, values) if t[0]), key=lambda term: term[0] != 1)
    weight, total = terms[0]
    if weight != 1:
        total = b.mul(total, b.like(total, float(weight)))
    for weight, value in terms[1:]:
        if abs(weight) == 1:
            total = (b.add if weight > 0 else b.sub)(total, value)
        else:
            total = b.fma(value, b.like(value, float(weight)), total)
    return total
