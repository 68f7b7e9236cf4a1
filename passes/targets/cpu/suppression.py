"""Non-maximum suppression on the CPU."""

from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.launch import KernelLibrary, Loops
from stridewise.passes.kernels.suppression import Suppression, SuppressionGenerator
from stridewise.passes.targets.cpu.builder import cpu_loops


class CpuSuppressions(SuppressionGenerator[CpuTarget]):
    """Gives each row a workgroup."""

    def loops(self, library: KernelLibrary, problem: Suppression) -> Loops:
        return cpu_loops(
            self.target, problem.rows, lambda b, *all: problem.emit_row(b, b.workgroup, *all)
        )
