"""Scatters on the CPU. Workgroups share out the owners, and the columns of wide rows.

An owner is a sequence of updates that may collide, so one thread applies them in order.
"""

from stridewise.core.sizes import smallest
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, round_up, share_of
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels.scatter import Scatter, ScatterGenerator
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops

_LEAST_FOR_A_WORKGROUP, _LEAST_COLUMNS = 16384, 64


class CpuScatters(ScatterGenerator[CpuTarget]):
    """Generates CPU kernels for scatters, with no atomics."""

    def loops(self, problem: Scatter) -> Loops:
        owners, width = problem.owners, problem.width
        worthwhile = ceil_div(problem.updates.elements, _LEAST_FOR_A_WORKGROUP)
        wanted = smallest(worthwhile, self.target.cores)
        columns = round_up(ceil_div(width, wanted), _LEAST_COLUMNS)
        strips, shares = ceil_div(width, columns), smallest(owners, wanted)

        def emit(b: CpuBuilder, rows: Buffer, updates: Buffer, base: Buffer) -> None:
            share, first = b.workgroup // strips, b.workgroup % strips * columns
            lanes = b.lanes if width != 1 else 1
            for owner in b.loop(*share_of(share, shares, owners)):
                for number, row in problem.turns(b, owner, rows):
                    for start, count in b.pieces(b.min(columns, width - first), lanes):
                        source, at = (each * width + first + start for each in (number, row))
                        problem.put(b, updates, source, base, at, lanes, count)

        return cpu_loops(self.target, shares * strips, emit)
