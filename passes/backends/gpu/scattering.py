"""Scatters on a GPU. A thread owns a column of some rows, and passes over the others' updates."""

from stridewise.passes.backends.gpu.builder import GpuBuilder, gpu_loops
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ops.scattering import Scatter, ScatterGenerator
from stridewise.passes.targets import GpuTarget

_THREADS = 128


class GpuScatters(ScatterGenerator[GpuTarget]):
    def loops(self, problem: Scatter) -> Loops:
        width, columns = problem.width, problem.owners * problem.width
        classes = min(
            ceil_div(4 * _THREADS * self.target.processors, columns), ceil_div(problem.grid[1], 16)
        )

        def emit(b: GpuBuilder, rows: Buffer, updates: Buffer, base: Buffer) -> None:
            with b.when(b.less(thread := b.workgroup * _THREADS + b.thread, classes * columns)):
                own, owner, column = unflatten(thread, (classes, problem.owners, width))
                for number, row in problem.turns(b, owner, rows):
                    with b.when(b.within(row % classes - own, 1)):
                        problem.put(b, updates, number * width + column, base, row * width + column)

        largest = max(problem.base.elements, problem.updates.elements)
        return gpu_loops(
            self.target, ceil_div(classes * columns, _THREADS), _THREADS, largest, emit
        )
