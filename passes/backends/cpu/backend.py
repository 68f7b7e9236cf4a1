"""The CPU backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from iree.compiler import ir

from stridewise.passes.artifact import plain_symbol
from stridewise.passes.backends.base import Backend, Code
from stridewise.passes.backends.cpu.attention import CpuAttention
from stridewise.passes.backends.cpu.folds import CpuFolds
from stridewise.passes.backends.cpu.maps import CpuMaps
from stridewise.passes.backends.cpu.pointwise import CpuPointwise
from stridewise.passes.backends.cpu.probes import cpu_probes
from stridewise.passes.backends.cpu.products import CpuProducts
from stridewise.passes.backends.cpu.ragged import CpuRagged
from stridewise.passes.backends.cpu.scattering import CpuScatters
from stridewise.passes.backends.cpu.selecting import CpuSelections
from stridewise.passes.backends.cpu.targets import cpu_flags, cpu_target
from stridewise.passes.backends.cpu.team import join_team
from stridewise.passes.backends.cpu.transposing import CpuTransposes
from stridewise.passes.ir.executables import Export
from stridewise.passes.ir.launch import Launch
from stridewise.passes.targets import CpuTarget


class CpuBackend(Backend[CpuTarget]):
    name, spelling = "cpu", "cpu, cpu:<llvm cpu name>"
    generators: ClassVar = [
        CpuProducts,
        CpuPointwise,
        CpuAttention,
        CpuFolds,
        CpuMaps,
        CpuScatters,
        CpuSelections,
        CpuTransposes,
        CpuRagged,
    ]
    dumped = ("binaries",)
    resolve = staticmethod(cpu_target)

    def flags(self) -> list[str]:
        return [*super().flags(), *cpu_flags(self.target)]

    def finish(self, module: ir.Module) -> tuple[tuple[str, ...], int]:
        if self.options.stock:
            return super().finish(module)
        return join_team(module, self.target.most_workgroups * self.options.plain)

    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        from stridewise.passes.backends.cpu.disassembly import disassembled

        code: dict[str, Code] = {}
        for path in dumps.glob("*.so"):
            found = disassembled(path.read_bytes(), self.target.architecture)
            code |= {plain_symbol(name): Code(text, {}) for name, text in found.items()}
            path.with_suffix(".s").write_text("".join(found.values()))
        return code

    def probes(self) -> list[Launch]:
        return cpu_probes(self.target)
