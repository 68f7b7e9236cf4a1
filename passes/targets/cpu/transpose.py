"""Transposes on the CPU, in tiles that stay in L1."""

import math

from stridewise.core.sizes import smallest
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import share_of
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels.transpose import Transpose, TransposeGenerator
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.copying import copy
from stridewise.passes.targets.cpu.view import View

_SIDE = 64


class CpuTransposes(TransposeGenerator[CpuTarget]):
    """Generates CPU kernels that copy a tensor to another memory order."""

    def loops(self, problem: Transpose) -> Loops:
        tiles, (rows, columns) = math.prod(problem.tiles(_SIDE)), problem.sides
        workgroups, pitches = smallest(tiles, self.target.most_workgroups), problem.pitches

        def emit(b: CpuBuilder, source: Buffer, result: Buffer) -> None:
            for number in b.loop(*share_of(b.workgroup, workgroups, tiles)):
                row, column, read, written = problem.tile(number, _SIDE)
                copy(
                    b,
                    View(source, read, {"row": pitches[0], "column": 1}),
                    View(result, written, {"row": 1, "column": pitches[1]}),
                    {"row": b.min(_SIDE, rows - row), "column": b.min(_SIDE, columns - column)},
                )

        return cpu_loops(self.target, workgroups, emit)
