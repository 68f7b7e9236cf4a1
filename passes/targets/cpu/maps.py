"""Map kernels on the CPU. Vectors run along the last axis, and long rows are split into pieces."""

import math

from stridewise.core.sizes import at_most, ends, largest, smallest
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, share_of, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels.maps.group import MapGroup
from stridewise.passes.kernels.maps.kernel import MapGenerator, emit_run
from stridewise.passes.kernels.maps.problem import Map, work_in
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops

_PIECE = 2048
# Elements that are worth another thread, if each takes no more steps than this.
_LEAST_FOR_A_WORKGROUP, _LIGHT_WORK = 16384, 8


class CpuMaps(MapGenerator[CpuTarget]):
    """Generates CPU kernels for maps: fused elementwise ops, view ops and gathers."""

    def loops(self, group: MapGroup) -> Loops:
        workgroups = largest(*(self._workgroups(each.problem) for each in group.maps))

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            for run in group.runs:
                *outer, length = run[0].problem.shape
                lanes = min(b.lanes, 1 << (ends(length)[1] - 1).bit_length())
                counts = (*outer, 1 if at_most(length, _PIECE) else ceil_div(length, _PIECE))
                for number in b.loop(*share_of(b.workgroup, workgroups, math.prod(counts))):
                    *row, piece = unflatten(number, counts)
                    first = piece * _PIECE
                    for start, count in b.pieces(b.min(_PIECE, length - first), lanes):
                        emit_run(b, run, buffers, (*row, first + start), lanes, count)

        return cpu_loops(self.target, workgroups, emit)

    def _workgroups(self, problem: Map) -> int:
        work = len(work_in(problem.term))
        worthwhile = _LEAST_FOR_A_WORKGROUP // min(1 + work // _LIGHT_WORK, 4)
        return smallest(ceil_div(math.prod(problem.shape), worthwhile), self.target.most_workgroups)
