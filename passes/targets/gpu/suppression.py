"""Non-maximum suppression on a GPU."""

from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.launch import KernelLibrary, Loops
from stridewise.passes.kernels.suppression import Suppression, SuppressionGenerator
from stridewise.passes.targets.gpu.builder import require_short_loops, thread_for_each


class GpuSuppressions(SuppressionGenerator[GpuTarget]):
    """Gives each row a thread."""

    def loops(self, library: KernelLibrary, problem: Suppression) -> Loops:
        boxes = problem.boxes
        require_short_loops(library, boxes * (boxes + 7) // 2, "the list of boxes to suppress")
        return thread_for_each(self.target, problem.rows, problem.specs, (), problem.emit_row)
