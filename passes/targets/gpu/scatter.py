"""Scatters on a GPU. A thread owns a column of some rows, and passes over the others' updates."""

from collections.abc import Sequence

from iree.compiler import ir

from stridewise.core.artifact import Guard
from stridewise.core.sizes import typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Loops
from stridewise.passes.kernels.scatter import MOST_TURNS, Scatter, ScatterGenerator
from stridewise.passes.targets.gpu.builder import GpuBuilder, gpu_loops, most_elements

_THREADS = 128


class GpuScatters(ScatterGenerator[GpuTarget]):
    def lower(
        self, library: KernelLibrary, problem: Scatter, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        if self.target.backend == "vulkan":
            most = (2 * MOST_TURNS - 1) * problem.launches
            library.require(
                Guard(most - problem.grid[1], f"a scatter takes at most {most:,} updates")
            )
        return super().lower(library, problem, None, operands)

    def loops(self, problem: Scatter) -> Loops:
        width, columns = problem.width, problem.owners * problem.width
        classes = min(
            ceil_div(4 * _THREADS * self.target.processors, typical(columns)),
            ceil_div(typical(problem.grid[1]), 16),
        )

        def emit(b: GpuBuilder, rows: Buffer, updates: Buffer, base: Buffer) -> None:
            with b.when(b.less(thread := b.workgroup * _THREADS + b.thread, classes * columns)):
                own, owner, column = unflatten(thread, (classes, problem.owners, width))
                for number, row in problem.turns(b, owner, rows):
                    with b.when(b.within(row % classes - own, 1)):
                        problem.put(b, updates, number * width + column, base, row * width + column)

        largest = most_elements((problem.base, problem.updates))
        return gpu_loops(
            self.target, ceil_div(classes * columns, _THREADS), _THREADS, largest, emit
        )
