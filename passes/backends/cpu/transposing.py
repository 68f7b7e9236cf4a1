"""Transposes, in tiles that stay in L1."""

import math
from typing import Any

from stridewise.passes.backends.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.backends.cpu.copying import copy
from stridewise.passes.backends.cpu.view import View
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ops.transposing import TransposeGenerator, Transposing
from stridewise.passes.targets import CpuTarget

_SIDE = 64


class CpuTransposes(TransposeGenerator[CpuTarget]):
    def serves(self, problem: Any) -> bool:
        """IREE copies whole rows well, and fuses them."""
        return super().serves(problem) and problem.sides[0] > 1

    def loops(self, problem: Transposing) -> Loops:
        tiles, (rows, columns) = math.prod(problem.tiles(_SIDE)), problem.sides
        workgroups, pitches = min(tiles, 8 * self.target.cores), problem.pitches

        def emit(b: CpuBuilder, source: Buffer, result: Buffer) -> None:
            first, beyond = ((b.workgroup + end) * tiles // workgroups for end in (0, 1))
            for number in b.loop(first, beyond):
                row, column, read, written = problem.tile(number, _SIDE)
                copy(
                    b,
                    View(source, read, {"row": pitches[0], "column": 1}),
                    View(result, written, {"row": 1, "column": pitches[1]}),
                    {"row": b.min(_SIDE, rows - row), "column": b.min(_SIDE, columns - column)},
                )

        return cpu_loops(self.target, workgroups, emit)
