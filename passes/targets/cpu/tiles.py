"""Enumerates the register tiles that fit a target, and estimates their cycles with data in L1."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.kernels.gemm.nest import Nest, Tensor, tap_axis
from stridewise.passes.targets.cpu.memo import remembered
from stridewise.passes.targets.cpu.rates import Rates, rates_of

# What recent x86 and Arm cores have in common, per cycle.
_FMAS, _INSTRUCTIONS = 2, 4
_FMA_LATENCY = 4
_MOST_UNROLLED_FMAS = 200
_LINE_FLOATS = 16


@dataclass(frozen=True, eq=False)
class RegisterTiling:
    """A microkernel's shape: its lane axis, its tile of accumulators and its unroll factors."""

    nest: Nest
    target: CpuTarget
    lane: str
    tile: Mapping[str, int]
    unroll: Mapping[str, int]

    def vectors(self, sizes: Mapping[str, int]) -> int:
        """Return how many vectors cover `sizes` elements."""
        lane, lanes = self.lane, self.target.lanes
        return math.prod(ceil_div(n, lanes) if axis == lane else n for axis, n in sizes.items())

    @cached_property
    def _rates(self) -> Rates:
        return rates_of(self.target)

    @cached_property
    def accumulators(self) -> int:
        """The number of vector registers that the tile accumulates in."""
        return self.vectors(self.tile)

    @remembered
    def loads(self, operand: Tensor) -> int:
        """Return how many distinct vectors of `operand` one unrolled iteration reads."""
        return self._loads(operand, self.tile)

    def _loads(self, operand: Tensor, tile: Mapping[str, int]) -> int:
        sizes = {**tile, **self.unroll}
        counts = {a: n for a, n in sizes.items() if a in operand.axes}
        if self.nest.winograd and operand.kind != "filter":
            counts["u"] = sizes.get("u", 1)
        if operand.kind == "windowed":
            for axis, phases in self.nest.phases.items():
                taps, positions = sizes.get(tap_axis(axis), 1), sizes.get(axis, 1)
                step, spacing = operand.axes[axis].step, phases[0].spacing
                if axis == self.lane:
                    counts[tap_axis(axis)] = taps
                elif taps > 1:
                    span = (positions - 1) * step + (taps - 1) * spacing
                    counts[axis] = min(positions * taps, span // math.gcd(step, spacing) + 1)
        return self.vectors(counts)

    @cached_property
    def steps_at_once(self) -> int:
        """The number of reduction steps in one unrolled iteration."""
        return math.prod(self.unroll.values())

    def fits(self) -> bool:
        """Return whether the tile fits the registers, and its unrolled body is short enough."""
        held = min(map(self.loads, self.nest.operands))
        is_fused = self.target.has_fma if self.nest.dtype.is_float else self.target.has_vnni
        spare = 1 if is_fused and self._lane_step == 1 else 2
        if self.target.has_sdot and self.nest.members == 4:
            signs = {self.nest.dtypes[tensor.kind] for tensor in self.nest.operands}
            if len(signs) == 2 and not self.target.has_usdot:
                # Each signed vector comes with a correction, which takes a constant to compute.
                held, spare = 2 * held, 3
            elif self._lane_step == 1:
                spare = 1
        small = self.accumulators * self.steps_at_once <= _MOST_UNROLLED_FMAS
        return small and self.accumulators + held + spare <= self.target.registers

    @cached_property
    def _lane_step(self) -> int:
        access = self.nest.windowed.axes.get(self.lane)
        return access.step if access else 1

    @remembered
    def _step(self, sizes: tuple[int, ...]) -> tuple[float, int]:
        """Return the cycles of one reduction step on a tile of `sizes`, and its accumulators."""
        tile, steps = dict(zip(self.tile, sizes)), self.steps_at_once
        accumulators = self.vectors(tile)
        windowed, other = (self._loads(operand, tile) for operand in self.nest.operands)
        fmas, loads = accumulators * steps, float(windowed + other)
        if self._lane_step > 1:
            gathered = self._lane_step > 2
            loads += windowed * (2 * self.target.lanes if gathered else 2.5)
        elif self.lane in self.nest.phases:
            # Shifted windows straddle cache lines.
            loads += windowed * self.target.lanes / 16
        limits = (fmas / _FMAS, loads * self._rates.load, (fmas + loads) / _INSTRUCTIONS)
        # No limit is reached while another is close.
        cycles = sum(limit**8 for limit in (*limits, _FMA_LATENCY * steps)) ** (1 / 8)
        return cycles / steps, accumulators

    @cached_property
    def least_cycles(self) -> float:
        """The cycles if every tile were whole and free to start: a quick stand-in for `cycles`."""
        outputs, reduction = loop_extents(self.nest)
        cycles, accumulators = self._step(tuple(self.tile.values()))
        each = cycles * math.prod(reduction.values()) / accumulators + self._store_cycles
        return each * self.vectors(outputs) * self._awkwardness

    def cycles(self, block: Mapping[str, int]) -> float:
        """Return the whole problem's cycles on one core. `block` has a size for each cut axis."""
        nest = self.nest
        outputs, reduction = map(dict, loop_extents(nest))
        if nest.winograd:
            side = reduction if nest.computes_filter else outputs
            side["u"], block = _tiles_per_block(nest, block)
        steps, visits = 1.0, 1
        for axis, extent in reduction.items():
            steps *= extent
            visits *= ceil_div(extent, block.get(axis, extent) or 1)
        if not nest.computes_filter:
            visits *= math.prod(len(p) for a, p in nest.phases.items() if a not in nest.transformed)
        rows = self._inner_loops(reduction, block, steps)
        repeats = math.prod(n for axis, n in outputs.items() if axis not in self.tile)
        pieces = [_pieces(outputs[a], block.get(a, outputs[a]), n) for a, n in self.tile.items()]
        total = 0.0
        for piece in itertools.product(*pieces):
            cycles, accumulators = self._step(tuple(size for size, _ in piece))
            per_visit = self._rates.tile + self._store_cycles * accumulators
            each = cycles * steps + rows + visits * per_visit
            total += each * math.prod(count for _, count in piece)
        return total * repeats * self._awkwardness

    @cached_property
    def _store_cycles(self) -> float:
        """The cycles to store one accumulator, which goes lane by lane along a strided axis.

        That decides the lane axis where K is short. Elsewhere it would only distort the blocks, so
        it is not charged.
        """
        scattered = self.nest.result.axes[self.lane].step > 1 and self.nest.extents["c"] == 1
        return self._rates.sum * (self.target.lanes if scattered else 1)

    @cached_property
    def _awkwardness(self) -> float:
        """A penalty factor for tiles that take partial cache lines, or lines that lie far apart."""
        width, nest = self.tile[self.lane], self.nest
        splits_lines = self.target.lanes < width < nest.extents[self.lane] and width % _LINE_FLOATS
        *far, _ = (axis for axis in nest.plain.memory_order if axis in ("n", *nest.phases))
        reaches_far = self.lane not in nest.phases and any(axis in self.tile for axis in far)
        line = _LINE_FLOATS * 4 // nest.itemsize(nest.result)
        half_lines = self.lane in "ck" and width < line <= nest.extents[self.lane]
        wastes_lines = half_lines and not nest.winograd
        return 1 + 0.04 * bool(splits_lines) + 0.03 * reaches_far + 0.08 * wastes_lines

    def _inner_loops(
        self, reduction: Mapping[str, int], block: Mapping[str, int], steps: float
    ) -> float:
        """Return the cycles lost to restarting the innermost loop."""
        trips = [min(n, block.get(a, n)) // self.unroll.get(a, 1) for a, n in reduction.items()]
        innermost = next((n for n in reversed(trips) if n > 1), 1)
        return 2.5 * steps / self.steps_at_once / innermost


@lru_cache(maxsize=16)
def loop_extents(nest: Nest) -> tuple[Mapping[str, int], Mapping[str, int]]:
    """Return the extents of the result's loops and of the reduction's, with all phases' taps."""
    extents = nest.extents
    plain = [axis for axis in nest.phases if axis not in nest.transformed]
    window = {tap_axis(a): sum(phase.taps for phase in nest.phases[a]) for a in plain}
    window["c"] = extents["c"]
    positions = {axis: extents[axis] for axis in ("n", *plain)}
    outputs = {"g": extents["g"], "k": extents["k"]}
    if nest.winograd:
        outputs["t"] = nest.points
        del positions["n"]
        positions["u"] = _tiles_per_block(nest, {})[0]
    return (outputs | window, positions) if nest.computes_filter else (outputs | positions, window)


def _tiles_per_block(nest: Nest, block: Mapping[str, int]) -> tuple[int, dict[str, int]]:
    """Return the total number of Winograd tiles, and `block` with its own number as u."""
    total = each = 1
    for axis in ("n", *nest.transformed):
        extent = nest.extents[axis]
        size = block.get(axis, extent)
        # Only the outermost axis of a block stops at the tensor's edge.
        total *= extent if each == 1 else ceil_div(extent, size) * size
        each *= size
    interleaved = math.prod(nest.phases[axis][0].spacing for axis in nest.transformed)
    return total * interleaved, {**block, "u": each * interleaved}


def _pieces(extent: int, block: int, tile: int) -> list[tuple[int, int]]:
    """Return each size of tile along an axis, and how many tiles have it."""
    counts: dict[int, int] = {}
    for length, blocks in (block, extent // block), (extent % block, 1):
        for size, count in (tile, length // tile), (length % tile, 1):
            if size and count and blocks:
                counts[size] = counts.get(size, 0) + count * blocks
    return list(counts.items())


def lane_axes(nest: Nest) -> list[str]:
    """Return the result's axes that vectors can run along."""
    axes = ["k", "c"] if nest.computes_filter else ["k"]
    if not nest.winograd:
        spatial = [axis for axis in nest.windowed.memory_order if axis in nest.phases]
        axes += ["g"] if nest.computes_filter else ["g", spatial[-1]]
    elif nest.extents["c"] > 1:
        axes += ["g"]
    return [axis for axis in axes if nest.extents[axis] > 1] or ["k"]


def tilings(nest: Nest, target: CpuTarget, lane: str) -> Iterator[RegisterTiling]:
    """Yield tilings along the lanes and up to two other axes, except those that waste registers."""
    outputs, _ = loop_extents(nest)
    most = target.registers - 2
    others = [axis for axis, n in outputs.items() if axis not in (lane, "g", "t") and n > 1]
    widths = range(1, min(ceil_div(outputs[lane], target.lanes), target.registers // 5) + 1)
    for axes in itertools.combinations(others, min(2, len(others))):
        possible = widths[-1] * math.prod(min(outputs[axis], most) for axis in axes)
        for width in widths:
            room = most // width
            for sizes in itertools.product(*(_sizes(outputs[axis], room) for axis in axes)):
                if min(possible, most) // 3 <= width * math.prod(sizes) <= most:
                    tile = {lane: width * target.lanes}
                    tile |= {axis: n for axis, n in zip(axes, sizes) if n > 1}
                    for unroll in _unrolls(nest, tile):
                        if (tiling := RegisterTiling(nest, target, lane, tile, unroll)).fits():
                            yield tiling


def widest_tiling(nest: Nest, target: CpuTarget, lane: str) -> RegisterTiling:
    """Return a tiling along the lanes alone. It shares few loads, but reads memory in order."""
    vectors = ceil_div(nest.extents[lane], target.lanes)
    width = _sizes(vectors, target.registers - 4)[-1]
    return RegisterTiling(nest, target, lane, {lane: width * target.lanes}, {})


def _sizes(extent: int, most: int) -> list[int]:
    """Return the sizes up to `most` that cut `extent` into nearly equal tiles."""
    return sorted({ceil_div(extent, ceil_div(extent, n)) for n in range(1, most + 1)})


def _unrolls(nest: Nest, tile: Mapping[str, int]) -> list[dict[str, int]]:
    """Return the unroll factors worth trying for `tile`.

    Unrolling pays where a position and a tap of one axis meet, and so share loads.
    """
    options: list[dict[str, int]] = [{}]
    for axis, phases in nest.phases.items():
        taps = max(phase.taps for phase in phases)
        if axis in nest.transformed or taps <= 1:
            continue
        if not nest.computes_filter and (axis in tile or nest.extents["c"] == 1):
            options += [option | {tap_axis(axis): taps} for option in options]
        elif tap_axis(axis) in tile and axis == list(nest.phases)[-1]:
            options += [{axis: n} for n in (2, 3, 4, 7) if nest.extents[axis] % n == 0]
    return options
