"""The CPU backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from iree.compiler import ir

from stridewise.core.artifact import plain_symbol
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.executables import Export
from stridewise.passes.ir.launch import Launch
from stridewise.passes.targets.base import Backend, Code
from stridewise.passes.targets.cpu.attention import CpuAttention
from stridewise.passes.targets.cpu.decode_attention import CpuDecodeAttention
from stridewise.passes.targets.cpu.gemv import CpuProducts
from stridewise.passes.targets.cpu.maps import CpuMaps
from stridewise.passes.targets.cpu.probes import cpu_probes
from stridewise.passes.targets.cpu.ragged import CpuRagged
from stridewise.passes.targets.cpu.recurrence import CpuRecurrences
from stridewise.passes.targets.cpu.reduction import CpuReductions
from stridewise.passes.targets.cpu.scatter import CpuScatters
from stridewise.passes.targets.cpu.stencil import CpuStencils
from stridewise.passes.targets.cpu.suppression import CpuSuppressions
from stridewise.passes.targets.cpu.targets import cpu_flags, cpu_target
from stridewise.passes.targets.cpu.thread_pool import use_thread_pool
from stridewise.passes.targets.cpu.topk import CpuTopK
from stridewise.passes.targets.cpu.transpose import CpuTransposes
from stridewise.passes.targets.cpu.unpacking import CpuUnpacking


class CpuBackend(Backend[CpuTarget]):
    """The backend for x86-64 and AArch64 processors, through IREE's llvm-cpu target."""

    name, spelling = "cpu", "cpu, cpu:<llvm cpu name>"
    generators: ClassVar = [
        CpuProducts,
        CpuUnpacking,
        CpuStencils,
        CpuDecodeAttention,
        CpuAttention,
        CpuReductions,
        CpuMaps,
        CpuScatters,
        CpuTopK,
        CpuTransposes,
        CpuRecurrences,
        CpuSuppressions,
        CpuRagged,
    ]
    dumped = ("binaries",)
    # A safetensors file may put a weight at any byte.
    argument_alignment = 1
    resolve = staticmethod(cpu_target)

    def flags(self) -> list[str]:
        return [*super().flags(), *cpu_flags(self.target)]

    def finish(self, module: ir.Module) -> tuple[tuple[str, ...], int]:
        if self.options.stock:
            return super().finish(module)
        return use_thread_pool(module, self.target.most_workgroups * self.options.plain)

    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        from stridewise.passes.targets.cpu.disassembly import disassembled

        code: dict[str, Code] = {}
        for path in dumps.glob("*.so"):
            found = disassembled(path.read_bytes(), self.target.architecture)
            code |= {plain_symbol(name): Code(text, {}) for name, text in found.items()}
            path.with_suffix(".s").write_text("".join(found.values()))
        return code

    def probes(self) -> list[Launch]:
        return cpu_probes(self.target)
