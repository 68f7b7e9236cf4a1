"""The CPU backend."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from iree.compiler import ir

from stridewise.passes.artifact import plain_symbol
from stridewise.passes.backends.base import Backend, Code, without_debug_lines
from stridewise.passes.backends.cpu.attention import CpuAttention
from stridewise.passes.backends.cpu.folds import CpuFolds
from stridewise.passes.backends.cpu.pointwise import CpuPointwise
from stridewise.passes.backends.cpu.probes import cpu_probes
from stridewise.passes.backends.cpu.products import CpuProducts
from stridewise.passes.backends.cpu.ragged import CpuRagged
from stridewise.passes.backends.cpu.scattering import CpuScatters
from stridewise.passes.backends.cpu.targets import cpu_flags, cpu_target
from stridewise.passes.backends.cpu.team import WORKGROUP_SUFFIX, join_team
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
        CpuScatters,
        CpuTransposes,
        CpuRagged,
    ]
    resolve = staticmethod(cpu_target)

    def flags(self) -> list[str]:
        return [*super().flags(), *cpu_flags(self.target)]

    def finish(self, module: ir.Module) -> tuple[tuple[str, ...], int]:
        return super().finish(module) if self.options.stock else join_team(module)

    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        text, code = "".join(path.read_text() for path in sorted(dumps.glob("*.s"))), {}
        for export in exports:
            label = rf'(?ms)^("?{re.escape(export.name)}(?:{WORKGROUP_SUFFIX})?"?:.*?)^\.Lfunc_end'
            # The kernel is the longer of the two; the other is its launcher.
            if body := max(re.findall(label, text), key=len, default=""):
                code[plain_symbol(export.name)] = Code(without_debug_lines(body), {})
        return code

    def probes(self) -> list[Launch]:
        return cpu_probes(self.target)
