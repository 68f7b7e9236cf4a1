"""The unstaged kernel, for depthwise and other convolutions with few channels.

Each thread accumulates a small tile of the result straight from global memory, with no operands in
shared memory. In a weight gradient several threads, the *sharers*, take turns through one tile's
reduction and add their results at the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from stridewise.core.sizes import ends
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, delinearize
from stridewise.passes.kernels.gemm.addressing import (
    VECTOR,
    Phases,
    Position,
    addressing,
    loop_extents,
    phase_count,
    vector_width,
)
from stridewise.passes.kernels.gemm.nest import Nest, Tensor, tap_axis
from stridewise.passes.targets.gpu.builder import GpuBuilder
from stridewise.passes.targets.gpu.output import Output, select_phase
from stridewise.passes.targets.gpu.schedule import DirectSchedule

Offsets = tuple[tuple[str, int], ...]


@dataclass(frozen=True, eq=False)
class Unstaged:
    """The plan of an unstaged kernel: a nest, and the sizes that a schedule gives it."""

    nest: Nest
    schedule: DirectSchedule

    @cached_property
    def tiles(self) -> dict[str, int]:
        """The number of tiles along each result axis. Neighbouring threads go along the last."""
        nest = self.nest
        order = nest.result.memory_order
        if nest.computes_filter:
            # Loads far outnumber stores, so the operands decide.
            order = [*map(tap_axis, nest.phases), "g", "k", "c"]
        return {
            axis: ceil_div(nest.extents[axis], self.schedule.tile.get(axis, 1)) for axis in order
        }

    @cached_property
    def reduction(self) -> list[str]:
        """The axes that are reduced over, outermost first."""
        nest = self.nest
        if nest.computes_filter:
            return [axis for axis in nest.plain.memory_order if axis not in ("g", "k")]
        taps = [*map(tap_axis, nest.phases)]
        return [*taps, "c"] if nest.windowed.innermost == "c" else ["c", *taps]

    @property
    def threads(self) -> int:
        """The number of threads in a workgroup."""
        return self.schedule.threads

    @property
    def seats(self) -> dict[str, int]:
        """A workgroup's shape, as sharers and tiles. Neighbouring threads go along the last."""
        schedule = self.schedule
        seats = {"sharer": schedule.sharers, "tile": schedule.threads // schedule.sharers}
        along_reduction = self.nest.windowed.innermost in self.reduction
        return dict(reversed(seats.items())) if along_reduction else seats

    @cached_property
    def grid(self) -> dict[str, int]:
        """The number of workgroups along each axis of the launch, the last axis fastest."""
        return {
            "split": self.schedule.splits,
            "tiles": ceil_div(math.prod(self.tiles.values()), self.seats["tile"]),
            "phase": phase_count(self.nest),
        }

    def width(self, tensor: Tensor) -> int:
        """Return how many of a tensor's elements one access to global memory takes."""
        axis, schedule = tensor.innermost, self.schedule
        together = schedule.tile.get(axis, 1) * schedule.unroll.get(axis, 1)
        return vector_width(self.nest, tensor, [axis], math.gcd(together, VECTOR))

    @property
    def shared_bytes(self) -> int:
        """The shared memory in which the sharers add their accumulators."""
        schedule = self.schedule
        return 4 * schedule.threads * math.prod(schedule.tile.values()) * (schedule.sharers > 1)


def emit_unstaged(
    b: GpuBuilder, unstaged: Unstaged, operands: Sequence[Buffer], output: Output
) -> None:
    """Emit the kernel: accumulate each thread's tile, add across its sharers, and store it."""
    nest, schedule = unstaged.nest, unstaged.schedule
    place, seat = delinearize(b.workgroup, unstaged.grid), delinearize(b.thread, unstaged.seats)
    number = place["tiles"] * unstaged.seats["tile"] + seat["tile"]
    tiles = math.prod(unstaged.tiles.values())
    # Spare threads repeat the last tile, since all must reach the barriers.
    corner = _scaled(delinearize(b.min(number, tiles - 1), unstaged.tiles), schedule.tile)
    for phases in select_phase(b, nest, place["phase"]):
        extents = loop_extents(nest, phases)
        unroll = {axis: min(n, ends(extents[axis])[1]) for axis, n in schedule.unroll.items()}
        acc = dict.fromkeys(_offsets(schedule.tile), b.zero(nest.dtype.accumulator))
        if all(extents.values()):
            counts = {a: ceil_div(extents[a], unroll.get(a, 1)) for a in unstaged.reduction}
            loop = _reducing(b, schedule, counts, place["split"], seat["sharer"], acc)
            with loop as (at, valid):
                start = {**corner, **_scaled(at, unroll)}
                first, second = (
                    _Loader(b, nest, tensor, buffer, phases, start, valid)
                    for tensor, buffer in zip(nest.operands, operands)
                )
                for step, point in itertools.product(_offsets(unroll), acc):
                    offsets = dict((*step, *point))
                    acc[point] = b.fma(first.at(offsets), second.at(offsets), acc[point])
        if schedule.sharers > 1:
            _add_across_sharers(b, unstaged, seat, acc)
        owner = b.all(b.less(number, tiles), b.less(seat["sharer"], 1))
        for run in _runs(acc, nest.result.innermost, output.buffer.width):
            placed = [(_moved(corner, dict(point)), acc[point]) for point in run]
            inside = (b.less(at, extents[axis]) for axis, at in placed[0][0].items())
            output.store(b, phases, place["split"], placed, b.all(owner, *inside))


@contextmanager
def _reducing(
    b: GpuBuilder,
    schedule: DirectSchedule,
    counts: Mapping[str, int],
    split: Index,
    sharer: Index,
    acc: dict[Offsets, Value],
) -> Iterator[tuple[Position, Condition]]:
    """Emit the loop over this thread's reduction steps. Yield the step, and whether it exists."""
    if schedule.sharers == schedule.splits == 1:
        with b.reduce(counts, acc) as at:
            yield at, True
        return
    total = math.prod(counts.values())
    turns = ceil_div(total, schedule.sharers * schedule.splits)
    with b.carrying(0, turns, acc) as turn:
        step = (split * turns + turn) * schedule.sharers + sharer
        yield delinearize(b.min(step, total - 1), counts), b.less(step, total)


class _Loader:
    """Loads one operand's elements for an unrolled step, each of them only once."""

    def __init__(
        self,
        b: GpuBuilder,
        nest: Nest,
        tensor: Tensor,
        buffer: Buffer,
        phases: Phases,
        start: Position,
        valid: Condition,
    ) -> None:
        self._b, self._buffer, self._start, self._valid = b, buffer, start, valid
        self._where, self._lane = addressing(nest, tensor, phases), tensor.innermost
        self._extents = loop_extents(nest, phases)
        self._reduced = [axis for axis in self._extents if axis not in nest.result.axes]
        self._elements = tensor.elements
        self._loaded: dict[Hashable, list[Value]] = {}

    def at(self, offsets: Mapping[str, int]) -> Value:
        """Return the element at `offsets` from the step's start, or zero where there is none."""
        b, where, width = self._b, self._where, self._buffer.width
        lane = offsets.get(self._lane, 0) % width
        offsets = {**offsets, self._lane: offsets.get(self._lane, 0) - lane}
        position = _moved(self._start, offsets)
        # Steps past the end of the reduction must add nothing, even beside an infinity.
        in_range = [b.less(position[axis], self._extents[axis]) for axis in self._reduced]
        linears = (where.offset, *(guard for guard, _ in where.guards))
        shifts = (sum(offsets.get(a, 0) * n for a, n in each.scales.items()) for each in linears)
        key = (*shifts, *in_range)
        if key not in self._loaded:
            offset = where.offset.at(position)
            # A tile may hang over the result's edge, and so its loads over the tensor's.
            overhangs = any(b.less(position[a], self._extents[a]) is not True for a in position)
            in_memory = b.within(offset, self._elements) if overhangs else True
            valid = b.all(self._valid, where.exists(b, position), in_memory, *in_range)
            self._loaded[key] = b.read_factors(self._buffer, offset, valid)
        return self._loaded[key][lane]


def _add_across_sharers(
    b: GpuBuilder, unstaged: Unstaged, seat: Position, acc: dict[Offsets, Value]
) -> None:
    """Add the sharers' accumulators as a tree, which leaves the totals with the first sharer.

    The number of sharers is a power of two.
    """
    threads, remaining = unstaged.schedule.threads, unstaged.schedule.sharers
    apart = unstaged.seats["tile"] if next(iter(unstaged.seats)) == "sharer" else 1
    memory = b.shared(threads * len(acc))
    places = {point: b.thread + row * threads for row, point in enumerate(acc)}
    while remaining := remaining // 2:
        with b.when(b.within(seat["sharer"] - remaining, remaining)):
            for point, place in places.items():
                b.store(acc[point], memory, place)
        b.barrier()
        with b.when(b.less(seat["sharer"], remaining), acc):
            for point, place in places.items():
                acc[point] = b.add(acc[point], b.load(memory, place + remaining * apart))


def _offsets(sizes: Mapping[str, int]) -> list[Offsets]:
    return [tuple(zip(sizes, at)) for at in itertools.product(*map(range, sizes.values()))]


def _scaled(position: Position, sizes: Mapping[str, int]) -> dict[str, Index]:
    return {axis: index * sizes.get(axis, 1) for axis, index in position.items()}


def _moved(position: Position, offsets: Mapping[str, int]) -> dict[str, Index]:
    return {axis: index + offsets.get(axis, 0) for axis, index in position.items()}


def _runs(points: Mapping[Offsets, Value], lane: str, width: int) -> list[list[Offsets]]:
    """Group a tile's points into the runs of neighbours that one store writes."""
    runs: dict[Offsets, list[Offsets]] = {}
    for point in points:
        key = tuple((axis, at // width if axis == lane else at) for axis, at in point)
        runs.setdefault(key, []).append(point)
    return list(runs.values())
