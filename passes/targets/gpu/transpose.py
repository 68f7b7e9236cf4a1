"""Tiled transposes on a GPU."""

import math

from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels.transpose import Transpose, TransposeGenerator
from stridewise.passes.targets.gpu.builder import GpuBuilder, gpu_loops

_SIDE, _THREADS = 32, 128


class GpuTransposes(TransposeGenerator[GpuTarget]):
    """Generates transposes through shared memory, so that both loads and stores coalesce."""

    def loops(self, problem: Transpose) -> Loops:
        (rows, columns), (row_pitch, column_pitch) = problem.sides, problem.pitches

        def emit(b: GpuBuilder, source: Buffer, result: Buffer) -> None:
            row, column, read, written = problem.tile(b.workgroup, _SIDE)
            # One element of padding in each row spreads a column over all the banks.
            tile, lane = b.shared(_SIDE * (_SIDE + 1)), b.thread % _SIDE
            lines = [first + b.thread // _SIDE for first in range(0, _SIDE, _THREADS // _SIDE)]
            for line in lines:
                at = b.min(line, rows - 1 - row) * row_pitch + b.min(lane, columns - 1 - column)
                b.store(b.load(source, read + at), tile, line * (_SIDE + 1) + lane)
            b.barrier()
            for line in lines:
                with b.when(b.all(b.less(row + lane, rows), b.less(column + line, columns))):
                    value = b.load(tile, lane * (_SIDE + 1) + line)
                    b.store(value, result, written + line * column_pitch + lane)

        tiles = math.prod(problem.tiles(_SIDE))
        return gpu_loops(self.target, tiles, _THREADS, problem.source.elements, emit)
