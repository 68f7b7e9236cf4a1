"""A convolution as an implicit GEMM, tiled through workgroup memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, delinearize
from stridewise.passes.kernels.gemm.addressing import Phases, Position, addressing, loop_extents
from stridewise.passes.targets.gpu.builder import GpuBuilder
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, DEPTH, ROWS, SIDES, Gemm
from stridewise.passes.targets.gpu.gemm_tiles import Sums, Tile, tile_of
from stridewise.passes.targets.gpu.output import Output, select_phase


def emit_gemm(b: GpuBuilder, gemm: Gemm, operands: Sequence[Buffer], output: Output) -> None:
    """While one half of each panel is multiplied, the next step's data is on its way."""
    schedule, place, tile = gemm.schedule, delinearize(b.workgroup, gemm.grid), tile_of(b, gemm)
    memory = {side: b.shared(2 * gemm.panels[side].elements, gemm.panel_dtype) for side in SIDES}
    for phases in select_phase(b, gemm.nest, place["phase"]):
        block = _Block(b, gemm, tile, phases, place, memory, operands)
        steps = ceil_div(ceil_div(block.size(DEPTH), schedule.depth), schedule.splits)
        sums = tile.zeros()
        if steps:
            block.share(block.fetch(place["split"] * steps), half=0)
            b.barrier()
            for step in b.loop(steps - 1, carried=sums):
                following = block.fetch(place["split"] * steps + step + 1)
                block.multiply(sums, half=step % 2)
                block.share(following, half=(step + 1) % 2)
                b.barrier()
            block.multiply(sums, half=(steps - 1) % 2)
        block.store(tile.finished(sums), output)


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
    tile: Tile
    phases: Phases
    place: Position
    memory: dict[str, Buffer]
    operands: Sequence[Buffer]

    def extents(self, dimension: str) -> dict[str, int]:
        extents = loop_extents(self.gemm.nest, self.phases)
        return {axis: extents[axis] for axis in self.gemm.axes[dimension]}

    def size(self, dimension: str) -> int:
        return math.prod(self.extents(dimension).values())

    def locate(self, indices: Position) -> tuple[Position, Condition]:
        position = {"g": self.place["g"]}
        for dimension, index in indices.items():
            position |= delinearize(index, self.extents(dimension))
        return position, self.b.all(*(self.b.less(i, self.size(d)) for d, i in indices.items()))

    def fetch(self, step: Index) -> list[_Fetched]:
        b, gemm, fetched = self.b, self.gemm, []
        for side, tensor, buffer in zip(SIDES, gemm.nest.operands, self.operands):
            where = addressing(gemm.nest, tensor, self.phases)
            slow, fast = gemm.dimensions(tensor)
            accesses = {slow: gemm.block[slow], fast: gemm.block[fast] // buffer.width}
            pitches = gemm.panels[side].pitches
            corner = {side: self.place[side] * gemm.block[side], DEPTH: step * gemm.block[DEPTH]}
            total = math.prod(accesses.values())
            for first in range(0, total, gemm.threads):
                local = delinearize(b.thread + first, accesses)
                local[fast] *= buffer.width
                in_panel = b.less(b.thread + first, total)
                position, inside = self.locate({d: corner[d] + local[d] for d in local})
                valid = b.all(in_panel, inside, where.exists(b, position))
                start = sum(local[d] * pitches[d] for d in local)
                offsets = [start + lane * pitches[fast] for lane in range(buffer.width)]
                read = b.read_stored if gemm.unit else b.read
                values = read(buffer, where.offset.at(position), valid)
                fetched.append(_Fetched(side, offsets, values, in_panel))
        return fetched

    def share(self, fetched: Sequence[_Fetched], half: Index) -> None:
        for piece in fetched:
            start = half * self.gemm.panels[piece.side].elements
            with self.b.when(piece.in_panel):
                for offset, value in zip(piece.offsets, piece.values):
                    self.b.write_stored(value, self.memory[piece.side], start + offset)

    def multiply(self, sums: Sums, half: Index) -> None:
        def locate(side: str, position: Index, depth: Index) -> tuple[Buffer, Index]:
            panel = self.gemm.panels[side]
            offset = position * panel.pitches[side] + depth * panel.pitches[DEPTH]
            return self.memory[side], half * panel.elements + offset

        self.tile.multiply(locate, sums)

    def store(self, sums: Sums, output: Output) -> None:
        gemm, held, width = self.gemm, self.tile.held, output.buffer.width
        slow, fast = gemm.dimensions(gemm.nest.result)
        for outer, first in itertools.product(
            range(len(held[slow])), range(0, len(held[fast]), width)
        ):
            run, inside = [], []
            for inner in range(first, first + width):
                point = {slow: outer, fast: inner}
                indices = {d: self.place[d] * gemm.block[d] + held[d][point[d]] for d in point}
                position, exists = self.locate(indices)
                run.append((position, sums[point[ROWS], point[COLUMNS]]))
                inside.append(exists)
            output.store(self.b, self.phases, self.place["split"], run, inside[0])
