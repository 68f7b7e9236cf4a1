"""Winograd's transforms.

With a transform for each of the three tensors, the convolution is an elementwise product. The
result comes back through the transpose of its own transform, whichever tensor it is.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

from stridewise.passes.backends.cpu.builder import CpuBuilder
from stridewise.passes.backends.cpu.plan import Plan
from stridewise.passes.backends.cpu.view import View
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index
from stridewise.passes.ops.products.nest import Tensor, tap_axis
from stridewise.sizes import is_fixed

Matrix = Sequence[Sequence[Fraction]]

# Each is used with both signs, beside 0 and infinity. Points close to 1 keep rounding errors
# smaller than the textbook's 1 and 2 do, at no cost with FMAs.
_POINTS = {
    4: (Fraction(1),),
    6: (Fraction(5, 8), Fraction(3, 2)),
    8: (Fraction(1, 2), Fraction(1), Fraction(2)),
}


@functools.cache
def transform_matrix(kind: str, outputs: int, taps: int) -> Matrix:
    """Toom-Cook: a row for each interpolation point."""
    points = [
        Fraction(0),
        *(sign * point for point in _POINTS[outputs + taps - 1] for sign in (1, -1)),
    ]
    if kind == "windowed":
        rows = [[*_polynomial([p for p in points if p != point]), Fraction(0)] for point in points]
        return [*rows, _polynomial(points)]
    width = outputs if kind == "plain" else taps
    rows = []
    for point in points:
        scale = 1 if kind == "plain" else math.prod(point - p for p in points if p != point)
        rows.append([point**power / scale for power in range(width)])
    return [*rows, [Fraction(power == width - 1) for power in range(width)]]


def _polynomial(roots: Sequence[Fraction]) -> list[Fraction]:
    """Coefficients from the constant term up."""
    terms = [Fraction(1)]
    for root in roots:
        terms = [
            low - root * high for low, high in zip([Fraction(0), *terms], [*terms, Fraction(0)])
        ]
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
    """From a staged block to its transform, or back. `extents` bounds the channels and tiles."""
    matrix = transform_matrix(tensor.kind, plan.nest.winograd, plan.nest.winograd_taps)
    lane, rank = str(plan.vector_axis(tensor)), len(plan.nest.transformed)
    staged, steps = _tile_view(plan, tensor, staged)
    t_steps = [transformed.stride("t") * len(matrix) ** power for power in reversed(range(rank))]
    if inverse:
        matrix = list(zip(*matrix))
    for at in _each_tile(b, plan, tensor, extents):
        sides = [(staged.at(at), steps), (transformed.at(at), t_steps)]
        (source, reads), (target, writes) = reversed(sides) if inverse else sides

        def load(position: Sequence[int], source: View = source, reads: list[int] = reads) -> Value:
            return source.shifted(_dot(position, reads)).load(b, lane, b.lanes)

        for position, value in _apply_on_each_axis(b, matrix, rank, load):
            target.shifted(_dot(position, writes)).store(b, value, lane, b.lanes)


def _dot(position: Sequence[int], steps: Sequence[int]) -> int:
    return sum(index * step for index, step in zip(position, steps))


def _tile_view(plan: Plan, tensor: Tensor, staged: View) -> tuple[View, list[int]]:
    """`staged` with strides from tile to tile, and the steps between a tile's own elements."""
    strides, offset, steps = dict(staged.strides), staged.offset, []
    for axis in plan.nest.transformed:
        phase = plan.nest.phases[axis][0]
        if tensor.kind == "filter":
            offset += phase.tap * strides[tap_axis(axis)]
            steps.append(phase.tap_step * strides[tap_axis(axis)])
        else:
            steps.append(phase.spacing * strides[axis])
            strides[f"q{axis}"] = strides[axis]
            strides[axis] *= tensor.axes[axis].step
    return View(staged.buffer, offset, strides, padded=True), steps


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
    """u has no gaps. Of fixed axes only the outermost stops at the tensor's edge, so that its tails
    are known.
    """
    counts: dict[str, Index] = dict(plan.tile_counts)
    outermost = next((axis for axis, count in counts.items() if count != 1), "n")
    cut = [a for a in counts if a == outermost or not is_fixed(plan.nest.extents.get(a))]
    return counts | {axis: extents.get(axis, counts[axis]) for axis in cut}


def _apply_on_each_axis(
    b: CpuBuilder, matrix: Matrix, rank: int, load: Callable[[Sequence[int]], Value]
) -> Iterator[tuple[tuple[int, ...], Value]]:
    """Loads come as late and results as early as they can, to spare registers."""
    columns = range(len(matrix[0]))
    if rank == 1:
        lines = {(): [load((column,)) for column in columns]}
    else:
        halfway = [_apply(b, matrix, [load((i, j)) for i in columns]) for j in columns]
        lines = {(row,): list(line) for row, line in enumerate(zip(*halfway))}  # type: ignore[misc]
    for outer, line in lines.items():
        for inner, value in enumerate(_apply(b, matrix, line)):
            yield (*outer, inner), value


def _apply(b: CpuBuilder, matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """matrix @ values. The rows or columns of a point and its negative share their work."""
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
    return [
        first
        for first in range(1, len(lines) - 1, 2)
        if all(abs(x) == abs(y) for x, y in zip(lines[first], lines[first + 1]))
    ]


def _combine(b: CpuBuilder, weights: Sequence[Fraction], values: Sequence[Value]) -> Value:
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
