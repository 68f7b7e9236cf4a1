"""A convolution as an implicit GEMM, tiled through workgroup memory.

One operand is the windowed tensor, gathered as it is loaded. Its rows are output positions and its
depth is the window; for a weight gradient the two change places.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from stridewise.passes.kernels.builder import Buffer, Value
from stridewise.passes.kernels.gpu.addressing import (
    VECTOR,
    Output,
    Phases,
    Position,
    addressing,
    loop_extents,
    phase_count,
    select_phase,
    spread,
    vector_width,
)
from stridewise.passes.kernels.gpu.builder import GpuBuilder
from stridewise.passes.kernels.gpu.schedule import GemmSchedule
from stridewise.passes.kernels.index import Condition, Index, ceil_div
from stridewise.passes.kernels.nest import Nest, Tensor, tap_axis

_ROWS, _COLUMNS, _DEPTH = "rows", "columns", "depth"


@dataclass(frozen=True, eq=False)
class Gemm:
    nest: Nest
    schedule: GemmSchedule

    @cached_property
    def axes(self) -> dict[str, list[str]]:
        """The axes that each dimension flattens, in the order that keeps loads contiguous."""
        nest = self.nest
        positions = [axis for axis in nest.plain.memory_order if axis not in ("g", "k")]
        window = [axis for axis in nest.filter.memory_order if axis not in ("g", "k")]
        if nest.windowed.innermost == "c":
            window = [*map(tap_axis, nest.phases), "c"]
        rows, depth = (window, positions) if nest.computes_filter else (positions, window)
        return {_ROWS: rows, _COLUMNS: ["k"], _DEPTH: depth}

    @property
    def block(self) -> dict[str, int]:
        schedule = self.schedule
        return {_ROWS: schedule.rows, _COLUMNS: schedule.columns, _DEPTH: schedule.depth}

    def size(self, dimension: str) -> int:
        return math.prod(self.nest.extents[axis] for axis in self.axes[dimension])

    @cached_property
    def grid(self) -> dict[str, int]:
        """Workgroups that share rows of the windowed tensor run together, and meet in L2."""
        return {
            "split": self.schedule.splits,
            "g": self.nest.extents["g"],
            _ROWS: ceil_div(self.size(_ROWS), self.schedule.rows),
            "phase": phase_count(self.nest),
            _COLUMNS: ceil_div(self.size(_COLUMNS), self.schedule.columns),
        }

    def dimensions(self, tensor: Tensor) -> list[str]:
        """The tensor's two dimensions. Neighbouring threads go along the second."""
        absent = {self.nest.windowed: _COLUMNS, self.nest.result: _DEPTH}.get(tensor, _ROWS)

        def smallest_stride(dimension: str) -> float:
            axes = (tensor.axes.get(axis) for axis in self.axes[dimension])
            return min((at.stride for at in axes if at and at.size > 1), default=math.inf)

        return sorted((d for d in self.axes if d != absent), key=smallest_stride, reverse=True)

    def width(self, tensor: Tensor) -> int:
        fast = self.dimensions(tensor)[1]
        held = self.schedule.thread_rows if fast == _ROWS else self.schedule.thread_columns
        if self.block[fast] % VECTOR or (tensor is self.nest.result and held % VECTOR):
            return 1
        return vector_width(self.nest, tensor, self.axes[fast])

    @property
    def shared_bytes(self) -> int:
        return sum(8 * _panel_elements(self, side) for side in (_ROWS, _COLUMNS))


def _row_pitch(gemm: Gemm, side: str) -> int:
    # The padding spreads a transposing store over the banks, and keeps rows aligned.
    return gemm.block[side] + VECTOR


def _panel_elements(gemm: Gemm, side: str) -> int:
    return gemm.schedule.depth * _row_pitch(gemm, side)


def emit_gemm(b: GpuBuilder, gemm: Gemm, operands: Sequence[Buffer], output: Output) -> None:
    """While one half of each panel is multiplied, the next step's data is on its way."""
    nest, schedule = gemm.nest, gemm.schedule
    panels = {side: b.shared(2 * _panel_elements(gemm, side)) for side in (_ROWS, _COLUMNS)}
    place = spread(b.workgroup, gemm.grid)
    for phases in select_phase(b, nest, place["phase"]):
        block = _Block(b, gemm, phases, place, panels, operands)
        steps = ceil_div(ceil_div(block.size(_DEPTH), schedule.depth), schedule.splits)
        points = itertools.product(range(schedule.thread_rows), range(schedule.thread_columns))
        sums = {point: b.constant(0) for point in points}
        if steps:
            block.share(block.fetch(place["split"] * steps), half=0)
            b.barrier()
            for step in b.loop(steps - 1, carried=sums):
                following = block.fetch(place["split"] * steps + step + 1)
                block.multiply(sums, half=step % 2)
                block.share(following, half=(step + 1) % 2)
                b.barrier()
            block.multiply(sums, half=(steps - 1) % 2)
        block.store(sums, output)


@dataclass(frozen=True)
class _Fetched:
    """One thread's piece of a panel, between global and workgroup memory."""

    side: str
    offsets: Sequence[Index]
    values: Sequence[Value]
    in_panel: Condition


@dataclass(frozen=True)
class _Block:
    """One workgroup's part of the GEMM, as one of its threads sees it."""

    b: GpuBuilder
    gemm: Gemm
    phases: Phases
    place: Position
    panels: dict[str, Buffer]
    operands: Sequence[Buffer]

    def extents(self, dimension: str) -> dict[str, int]:
        extents = loop_extents(self.gemm.nest, self.phases)
        return {axis: extents[axis] for axis in self.gemm.axes[dimension]}

    def size(self, dimension: str) -> int:
        return math.prod(self.extents(dimension).values())

    def locate(self, indices: Position) -> tuple[Position, Condition]:
        position = {"g": self.place["g"]}
        for dimension, index in indices.items():
            position |= spread(index, self.extents(dimension))
        return position, self.b.all(*(self.b.less(i, self.size(d)) for d, i in indices.items()))

    def fetch(self, step: Index) -> list[_Fetched]:
        b, gemm, fetched = self.b, self.gemm, []
        for side, tensor, buffer in zip(self.panels, gemm.nest.operands, self.operands):
            where = addressing(gemm.nest, tensor, self.phases)
            slow, fast = gemm.dimensions(tensor)
            accesses = {slow: gemm.block[slow], fast: gemm.block[fast] // buffer.width}
            pitches = {side: 1, _DEPTH: _row_pitch(gemm, side)}
            corner = {side: self.place[side] * gemm.block[side], _DEPTH: step * gemm.block[_DEPTH]}
            total = math.prod(accesses.values())
            for first in range(0, total, gemm.schedule.threads):
                local = spread(b.thread + first, accesses)
                local[fast] *= buffer.width
                in_panel = b.less(b.thread + first, total)
                position, inside = self.locate({d: corner[d] + local[d] for d in local})
                valid = b.all(in_panel, inside, where.exists(b, position))
                start = sum(local[d] * pitches[d] for d in local)
                offsets = [start + lane * pitches[fast] for lane in range(buffer.width)]
                values = b.read(buffer, where.offset.at(position), valid)
                fetched.append(_Fetched(side, offsets, values, in_panel))
        return fetched

    def share(self, fetched: Sequence[_Fetched], half: Index) -> None:
        for piece in fetched:
            start = half * _panel_elements(self.gemm, piece.side)
            with self.b.when(piece.in_panel):
                for offset, value in zip(piece.offsets, piece.values):
                    self.b.store(value, self.panels[piece.side], start + offset)

    def held(self) -> dict[str, list[Index]]:
        """This thread's rows and columns: in runs of a vector, so that no banks conflict."""
        gemm, schedule = self.gemm, self.gemm.schedule
        sizes = {_ROWS: schedule.thread_rows, _COLUMNS: schedule.thread_columns}
        threads = {d: gemm.block[d] // sizes[d] for d in gemm.dimensions(gemm.nest.result)}
        held = {}
        for side, at in spread(self.b.thread, threads).items():
            run = min(sizes[side], VECTOR)
            held[side] = [
                (at + i // run * threads[side]) * run + i % run for i in range(sizes[side])
            ]
        return held

    def multiply(self, sums: dict[tuple[int, int], Value], half: Index) -> None:
        b, gemm, held = self.b, self.gemm, self.held()

        def line(side: str, depth: int) -> list[Value]:
            start = half * _panel_elements(gemm, side) + depth * _row_pitch(gemm, side)
            return [b.load(self.panels[side], start + index) for index in held[side]]

        for depth in range(gemm.schedule.depth):
            rows, columns = line(_ROWS, depth), line(_COLUMNS, depth)
            for row, column in sums:
                sums[row, column] = b.fma(rows[row], columns[column], sums[row, column])

    def store(self, sums: dict[tuple[int, int], Value], output: Output) -> None:
        gemm, held, width = self.gemm, self.held(), output.buffer.width
        slow, fast = gemm.dimensions(gemm.nest.result)
        for outer, first in itertools.product(
            range(len(held[slow])), range(0, len(held[fast]), width)
        ):
            run, inside = [], []
            for inner in range(first, first + width):
                point = {slow: outer, fast: inner}
                indices = {d: self.place[d] * gemm.block[d] + held[d][point[d]] for d in point}
                position, exists = self.locate(indices)
                run.append((position, sums[point[_ROWS], point[_COLUMNS]]))
                inside.append(exists)
            output.store(self.b, self.phases, self.place["split"], run, inside[0])
