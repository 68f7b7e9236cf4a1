"""The ROCm backend."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from stridewise.core import artifact
from stridewise.passes.ir.executables import Export
from stridewise.passes.targets.base import Code, without_debug_lines
from stridewise.passes.targets.gpu.attention import GpuAttention
from stridewise.passes.targets.gpu.backend import MATRIX_FLAGS, GpuBackend
from stridewise.passes.targets.rocm.targets import rocm_target

_MATRIX_INSTRUCTION = re.compile(r"^\s*v_(mfma|wmma)", re.MULTILINE)
_REGISTER_BYTES = 4


class RocmBackend(GpuBackend):
    """Compiles for AMD GPUs, to run under IREE's HIP driver."""

    name, spelling = "rocm", "rocm:<gfx>"
    most_bindings = 16
    generators: ClassVar = [*GpuBackend.generators, GpuAttention]
    resolve = staticmethod(rocm_target)

    def flags(self) -> list[str]:
        own = ["--iree-hal-target-device=hip", f"--iree-rocm-target={self.target.arch}"]
        return [*super().flags(), *own, *MATRIX_FLAGS]

    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        return dict(kernel for path in dumps.glob("*.rocmasm") for kernel in _kernels(path))


def _kernels(path: Path) -> Iterator[tuple[str, Code]]:
    """Yield the symbol, the assembly and the resource use of each kernel in an assembly file."""
    text, _, metadata = path.read_text().partition("amdhsa.kernels:")
    for record in re.split(r"(?m)^  - ", metadata)[1:]:
        fields = dict(re.findall(r"(?m)^(?:    )?\.(\w+): +'?([^'\n]+)", record))
        if "name" not in fields:
            continue
        body = re.search(rf'(?ms)^("?{re.escape(fields["name"])}"?:.*?)^\.Lfunc_end', text)
        resources = {
            artifact.REGISTERS: int(fields["vgpr_count"]),
            # Scalar registers spill into vector ones, not into memory.
            artifact.SPILL_BYTES: _REGISTER_BYTES * int(fields["vgpr_spill_count"]),
            artifact.SHARED_MEMORY_BYTES: int(fields["group_segment_fixed_size"]),
            artifact.WORKGROUP_SIZE: int(fields["max_flat_workgroup_size"]),
        }
        if body:
            resources[artifact.MATRIX_INSTRUCTIONS] = len(_MATRIX_INSTRUCTION.findall(body[1]))
        assembly = without_debug_lines(body[1]) if body else None
        yield artifact.plain_symbol(fields["name"]), Code(assembly, resources)
