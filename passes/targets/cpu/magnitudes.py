"""Finds the results that Winograd's algorithm has rounded worse than their own windows allow.

A tile's rounding error follows its largest input, and reaches all of its results. So staging keeps
each pixel's magnitude: its largest absolute value over the channels. A result whose window's
magnitude is under 1 / `MOST_RATIO` of its tile's becomes a NaN, which `redoing.py` recomputes, or a
zero, if its window holds only zeros.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index, bounds
from stridewise.passes.kernels.gemm.addressing import coordinates_of
from stridewise.passes.kernels.gemm.nest import Tensor, tap_axis
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.copying import fill_zeros
from stridewise.passes.targets.cpu.plan import Plan
from stridewise.passes.targets.cpu.view import View
from stridewise.passes.targets.cpu.winograd import by_tile, tile_extents

# A tile's error is about 5e-7 of its largest input, so a result's stays near 2e-5 of its window's.
MOST_RATIO = 32
_KINDS = ("windowed", "plain", "filter")
_LONGEST_UNROLLED_ROW = 4


def magnitudes_beside(plan: Plan, tensor: Tensor, transformed: View) -> View:
    """Return a view of the magnitudes of a block in Winograd's form.

    They lie right after the block, so that they are packed and reused with it.
    """
    start = transformed.offset + plan.layout(tensor).elements
    return plan.pixel_layout(tensor).view(transformed.buffer, start)


def measure(
    b: CpuBuilder, plan: Plan, tensor: Tensor, staged: View, spans: Mapping[str, Index], to: View
) -> None:
    """Store to `to` the largest absolute value of each pixel of `staged`, over its channels."""
    channel = "c" if tensor.kind == "windowed" else "k"
    for at in _each_pixel(b, plan, tensor, spans):
        pixel, most = staged.at(at), {0: b.constant(0, b.lanes)}
        for start, count in _vectors(b, plan, channel, spans[channel], most):
            value = b.abs(b.load(pixel.buffer, pixel.at({channel: start}).offset, b.lanes))
            if count != b.lanes:
                value = b.select(b.mask(count, b.lanes), value, b.like(value, 0))
            most[0] = b.larger(most[0], value)
        _store(b, to.at(at), most[0] if plan.lane == "g" else b.largest_lane(most[0]))


def _vectors(
    b: CpuBuilder, plan: Plan, channel: str, length: Index, carried: dict[int, Value]
) -> Iterator[tuple[Index, Index]]:
    step = 1 if plan.lane == "g" else b.lanes
    whole, rest = length // step, length % step
    is_short = isinstance(whole, int) and whole <= _LONGEST_UNROLLED_ROW
    for piece in range(bounds(whole)[1]) if is_short else b.loop(0, whole, carried):
        yield piece * step, b.lanes
    if plan.size(channel) % step or plan.nest.extents[channel] % step:
        with b.when(b.less(0, rest), carried):
            yield whole * step, rest


class Bounds:
    """The largest magnitudes in the window and in the tile of each pixel of a result block.

    A weight gradient's pixels are its taps, and its magnitudes are those of products x * dy.
    """

    def __init__(self, b: CpuBuilder, plan: Plan) -> None:
        self._b, self._plan, nest = b, plan, plan.nest
        # A magnitude is a scalar, unless the groups run along the lanes.
        self._lanes = b.lanes if plan.lane == "g" else 1
        self._layout, inputs = plan.pixel_layout(nest.result), plan.pixel_layout(nest.windowed)
        size = self._layout.elements
        scratch = b.scratch(2 * size + inputs.elements)
        self._window, self._tile = (self._layout.view(scratch, at) for at in (0, size))
        self._so_far, self._so_far_size = inputs.view(scratch, 2 * size), inputs.elements

    def take(
        self,
        operands: Sequence[View],
        extents: Mapping[str, Index],
        continues: Condition,
        finishes: Condition,
    ) -> None:
        """Take in one chunk of the reduction, given its operands in Winograd's form."""
        b, plan, nest = self._b, self._plan, self._plan.nest
        windowed = magnitudes_beside(plan, nest.windowed, operands[0])
        if nest.computes_filter:
            with b.when(b.negated(continues)):
                fill_zeros(b, _flat(self._window), {"all": 2 * self._layout.elements})
            self._of_products(windowed, magnitudes_beside(plan, nest.plain, operands[1]), extents)
            return
        if plan.chunks != 1:
            for piece in b.loop(self._so_far_size // b.lanes):
                at = piece * b.lanes
                new = b.load(windowed.buffer, windowed.offset + at, b.lanes)
                old = b.load(self._so_far.buffer, self._so_far.offset + at, b.lanes)
                larger = b.select(continues, b.larger(new, old), new)
                b.store(larger, self._so_far.buffer, self._so_far.offset + at)
            windowed = self._so_far
        with b.when(finishes):
            self._of_windows(windowed, extents)

    def _of_windows(self, windowed: View, extents: Mapping[str, Index]) -> None:
        b, nest = self._b, self._plan.nest
        windowed = self._by_loop_axes(windowed, nest.windowed)
        window, tile = (self._by_loop_axes(v, nest.plain) for v in (self._window, self._tile))
        *_, outer, inner = {0: [0]}, *map(_by_output, self._products(windowed, window, window))
        rows, columns = (sorted({x for xs in own.values() for x in xs}) for own in (outer, inner))
        for at in _with_groups(b, self._plan, self._positions(extents), extents["g"]):
            most = {row + column: b.constant(0, self._lanes) for row in rows for column in columns}
            with b.reduce(self._other_taps(), most) as taps:
                corner = windowed.at({**at, **taps})
                for offset in most:
                    found = self._load(corner.shifted(offset))
                    most[offset] = b.larger(most[offset], found) if self._other_taps() else found
            # Along one axis and then the other, since neighbouring windows share their rows.
            lines = {
                (row, out): self._largest(most[row + x] for x in xs)
                for row in rows
                for out, xs in inner.items()
            }
            windows = {
                above + out: self._largest(lines[row, out] for row in own)
                for above, own in outer.items()
                for out in inner
            }
            whole = self._largest(windows.values())
            for offset, value in windows.items():
                _store(b, window.at(at).shifted(offset), value)
                _store(b, tile.at(at).shifted(offset), whole)

    def _of_products(self, windowed: View, plain: View, extents: Mapping[str, Index]) -> None:
        b, nest = self._b, self._plan.nest
        views = self._by_loop_axes(windowed, nest.windowed), self._by_loop_axes(plain, nest.plain)
        axes = self._products(*views, self._window)
        products = [tuple(map(sum, zip(*each))) for each in itertools.product(*axes)]
        taps = sorted({tap for _, _, tap in products})
        for where in _with_groups(b, self._plan, self._other_taps(), extents["g"]):
            window, tile = self._window.at(where), self._tile.at(where)
            most = {tap: self._load(window.shifted(tap)) for tap in taps}
            whole = max(taps) + 1
            most[whole] = self._load(tile.shifted(taps[0]))
            with b.reduce(self._positions(extents), most) as at:
                xs, ys = (
                    {o: self._load(view.at({**where, **at}).shifted(o)) for o in sorted(set(own))}
                    for view, own in zip(views, zip(*products))
                )
                for x, y, tap in products:
                    most[tap] = b.larger(most[tap], b.mul(xs[x], ys[y]))
                of_tile = b.mul(self._largest(xs.values()), self._largest(ys.values()))
                most[whole] = b.larger(most[whole], of_tile)
            for tap in taps:
                _store(b, window.shifted(tap), most[tap])
                _store(b, tile.shifted(tap), most[whole])

    def mark(self, staged: View, extents: Mapping[str, Index]) -> None:
        """Set each poorly rounded result to NaN, or to zero if its window holds only zeros.

        A result that is not finite stays so.
        """
        b, plan, result = self._b, self._plan, self._plan.nest.result
        lane = str(plan.vector_axis(result))
        channels = {axis: extents[axis] for axis in "ck" if axis in extents and axis != lane}
        channels |= {} if lane == "g" else {lane: (extents[lane] + b.lanes - 1) // b.lanes}
        for at in _each_pixel(b, plan, result, extents):
            window, tile = self._load(self._window.at(at)), self._load(self._tile.at(at))
            is_poor = b.below(window, b.mul(tile, b.like(tile, 1 / MOST_RATIO)))
            with b.when(b.any_lane(is_poor)):
                zero, one, nan = (b.like(window, n) for n in (0, 1, math.nan))
                factor = b.select(is_poor, b.select(b.equal(window, zero), zero, nan), one)
                factor = factor if lane == "g" else b.broadcast(factor, b.lanes)
                for each in b.loops(channels):
                    channel = {a: n * b.lanes if a == lane else n for a, n in each.items()}
                    place = staged.at(at).at(channel)
                    value = b.load(place.buffer, place.offset, b.lanes)
                    _store(b, place, b.fma(value, factor, b.like(value, 0)))

    def _by_loop_axes(self, view: View, tensor: Tensor) -> View:
        """Return `view` with strides from tile to tile, and tap to tap on untransformed axes."""
        nest, view = self._plan.nest, by_tile(self._plan, tensor, view)
        others = {axis: own[0] for axis, own in nest.phases.items() if axis not in nest.transformed}
        strides, offset = dict(view.strides), view.offset
        for axis, where in coordinates_of(tensor, others).items():
            offset += (where.constant - tensor.axes[axis].low) * view.stride(axis)
            strides |= {loop: n * view.stride(axis) for loop, n in where.scales.items()}
        return View(view.buffer, offset, strides, padded=True)

    def _products(self, *views: View) -> list[list[tuple[int, int, int]]]:
        """List, for each transformed axis, the three offsets of every multiplication in a tile.

        `views` has one view for each of the `_KINDS` of tensor, and the offsets are into those.
        """
        nest, found = self._plan.nest, []
        for axis, components in nest.transformed.items():
            steps = views[0].stride(f"q{axis}"), views[1].stride(f"q{axis}")
            tap_step, own = views[2].stride(tap_axis(axis)), []
            for component in components:
                xs, ys, taps = (component.elements(kind, nest.winograd) for kind in _KINDS)
                own += [
                    (xs[out + n] * steps[0], y * steps[1], tap * tap_step)
                    for out, y in enumerate(ys)
                    for n, tap in enumerate(taps)
                ]
            found.append(own)
        return found

    def _positions(self, extents: Mapping[str, Index]) -> dict[str, Index]:
        nest = self._plan.nest
        others = {axis: extents[axis] for axis in nest.phases if axis not in nest.transformed}
        return others | tile_extents(self._plan, extents)

    def _other_taps(self) -> dict[str, Index]:
        nest = self._plan.nest
        others = (axis for axis in nest.phases if axis not in nest.transformed)
        return {tap_axis(a): n for a in others if (n := nest.phases[a][0].taps) != 1}

    def _load(self, view: View) -> Value:
        return self._b.load(view.buffer, view.offset, self._lanes)

    def _largest(self, values: Iterable[Value]) -> Value:
        return functools.reduce(self._b.larger, values)


def _by_output(products: Sequence[tuple[int, int, int]]) -> dict[int, list[int]]:
    return {out: [x for x, y, _ in products if y == out] for _, out, _ in products}


def _each_pixel(
    b: CpuBuilder, plan: Plan, tensor: Tensor, extents: Mapping[str, Index]
) -> Iterator[dict[str, Index]]:
    loops = {axis: extents[axis] for axis in plan.pixel_layout(tensor).sizes if axis != "g"}
    return _with_groups(b, plan, loops, extents["g"])


def _with_groups(
    b: CpuBuilder, plan: Plan, loops: Mapping[str, Index], groups: Index
) -> Iterator[dict[str, Index]]:
    """Yield the positions of `loops` in each group, since groups share no magnitudes.

    Where groups run along the lanes, a magnitude is a vector, and each step takes that many.
    """
    step = b.lanes if plan.lane == "g" else 1
    for at in b.loops({"g": (groups + step - 1) // step, **loops}):
        yield {**at, "g": at["g"] * step}


def _flat(view: View) -> View:
    return View(view.buffer, view.offset, {"all": 1}, padded=True)


def _store(b: CpuBuilder, view: View, value: Value) -> None:
    b.store(value, view.buffer, view.offset)
