"""Scatters on a GPU, in a deterministic order and with no atomics."""

from collections.abc import Sequence

from iree.compiler import ir

from stridewise.core.artifact import Guard
from stridewise.core.sizes import typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, ceil_div, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Loops
from stridewise.passes.kernels.scatter import MOST_TURNS, Scatter, ScatterGenerator
from stridewise.passes.targets.gpu.builder import GpuBuilder, thread_for_each

# The threads that keep one multiprocessor busy.
_BUSY_THREADS = 512


class GpuScatters(ScatterGenerator[GpuTarget]):
    """Generates scatters in which each element of the result belongs to one thread.

    A thread owns one column of the rows in one residue class. It goes through the updates in order,
    and skips those for other rows.
    """

    def lower(
        self, library: KernelLibrary, problem: Scatter, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        if self.target.backend == "vulkan":
            most = (2 * MOST_TURNS - 1) * problem.launches
            guard = Guard(most - problem.grid[1], f"a scatter takes at most {most:,} updates")
            library.require(guard)
        return super().lower(library, problem, None, operands)

    def loops(self, problem: Scatter) -> Loops:
        width, columns = problem.width, problem.owners * problem.width
        classes = min(
            ceil_div(_BUSY_THREADS * self.target.processors, typical(columns)),
            ceil_div(typical(problem.grid[1]), 16),
        )

        def emit(b: GpuBuilder, thread: Index, rows: Buffer, updates: Buffer, base: Buffer) -> None:
            own, owner, column = unflatten(thread, (classes, problem.owners, width))
            for number, row in problem.turns(b, owner, rows):
                with b.when(b.within(row % classes - own, 1)):
                    problem.put(b, updates, number * width + column, base, row * width + column)

        specs = problem.base, problem.updates
        return thread_for_each(self.target, classes * columns, specs, (), emit)
