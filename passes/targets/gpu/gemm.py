"""The portable implicit GEMM kernel, which double-buffers its operands in shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, delinearize
from stridewise.passes.kernels.gemm.addressing import Phases, Position, addressing, loop_extents
from stridewise.passes.targets.gpu.builder import GpuBuilder
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS, SIDES, Gemm, K
from stridewise.passes.targets.gpu.gemm_tiles import Accumulators, Tile, tile_of
from stridewise.passes.targets.gpu.output import Output, select_phase


def emit_gemm(b: GpuBuilder, gemm: Gemm, operands: Sequence[Buffer], output: Output) -> None:
    """Emit the GEMM. The next K step's loads are in flight while this step is multiplied."""
    schedule, place, tile = gemm.schedule, delinearize(b.workgroup, gemm.grid), tile_of(b, gemm)
    memory = {s: b.shared(2 * each.elements, each.dtype) for s, each in gemm.shared_tiles.items()}
    for phases in select_phase(b, gemm.nest, place["phase"]):
        block = _Block(b, gemm, tile, phases, place, memory, operands)
        steps = ceil_div(ceil_div(block.size(K), schedule.depth), schedule.splits)
        acc = tile.zeros()
        if steps:
            block.store_shared(block.fetch(place["split"] * steps), stage=0)
            b.barrier()
            for step in b.loop(steps - 1, carried=acc):
                following = block.fetch(place["split"] * steps + step + 1)
                block.multiply(acc, stage=step % 2)
                block.store_shared(following, stage=(step + 1) % 2)
                b.barrier()
            block.multiply(acc, stage=(steps - 1) % 2)
        block.store(tile.finished(acc), output)


@dataclass(frozen=True)
class _Fetched:
    """One thread's piece of a tile, in registers on its way from global to shared memory."""

    side: str
    offsets: Sequence[Index]
    values: Sequence[Value]
    in_tile: Condition


@dataclass(frozen=True)
class _Block:
    """One workgroup's block of the GEMM, as one of its threads sees it."""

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
        """Map GEMM indices to a position along the nest's axes, and say if they are in range."""
        position = {"g": self.place["g"]}
        for dimension, index in indices.items():
            position |= delinearize(index, self.extents(dimension))
        return position, self.b.all(*(self.b.less(i, self.size(d)) for d, i in indices.items()))

    def fetch(self, step: Index) -> list[_Fetched]:
        """Load this thread's pieces of both operands for one K step, with zeros for padding."""
        b, gemm, fetched = self.b, self.gemm, []
        for side, tensor, buffer in zip(SIDES, gemm.nest.operands, self.operands):
            where = addressing(gemm.nest, tensor, self.phases)
            slow, fast = gemm.dimensions(tensor)
            accesses = {slow: gemm.block[slow], fast: gemm.block[fast] // buffer.width}
            pitches = gemm.shared_tiles[side].pitches
            corner = {side: self.place[side] * gemm.block[side], K: step * gemm.block[K]}
            total = math.prod(accesses.values())
            for first in range(0, total, gemm.threads):
                local = delinearize(b.thread + first, accesses)
                local[fast] *= buffer.width
                in_tile = b.less(b.thread + first, total)
                position, inside = self.locate({d: corner[d] + local[d] for d in local})
                valid = b.all(in_tile, inside, where.exists(b, position))
                start = sum(local[d] * pitches[d] for d in local)
                offsets = [start + lane * pitches[fast] for lane in range(buffer.width)]
                read = b.read_stored if gemm.unit else b.read_factors
                values = read(buffer, where.offset.at(position), valid)
                fetched.append(_Fetched(side, offsets, values, in_tile))
        return fetched

    def store_shared(self, fetched: Sequence[_Fetched], stage: Index) -> None:
        """Write fetched pieces into one of the two stages in shared memory."""
        for piece in fetched:
            start = stage * self.gemm.shared_tiles[piece.side].elements
            with self.b.when(piece.in_tile):
                for offset, value in zip(piece.offsets, piece.values):
                    self.b.write_stored(value, self.memory[piece.side], start + offset)

    def multiply(self, acc: Accumulators, stage: Index) -> None:
        """Multiply the tiles of one stage into the accumulators."""

        def locate(side: str, position: Index, k: Index) -> tuple[Buffer, Index]:
            layout = self.gemm.shared_tiles[side]
            offset = position * layout.pitches[side] + k * layout.pitches[K]
            return self.memory[side], stage * layout.elements + offset

        self.tile.multiply(locate, acc)

    def store(self, acc: Accumulators, output: Output) -> None:
        """Store the accumulators through the epilogue, a vector at a time."""
        gemm, held, width = self.gemm, self.tile.held, output.buffer.width
        slow, fast = gemm.dimensions(gemm.nest.result)
        firsts = range(0, len(held[fast]), width)
        for outer, first in itertools.product(range(len(held[slow])), firsts):
            run, inside = [], []
            for inner in range(first, first + width):
                point = {slow: outer, fast: inner}
                indices = {d: self.place[d] * gemm.block[d] + held[d][point[d]] for d in point}
                position, exists = self.locate(indices)
                run.append((position, acc[point[ROWS], point[COLUMNS]]))
                inside.append(exists)
            output.store(self.b, self.phases, self.place["split"], run, inside[0])
