"""Each GPU kernel's assembly and resources, from the files that iree-compile dumps."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stridewise.passes.artifact import (
    MATRIX_INSTRUCTIONS,
    REGISTERS,
    SHARED_MEMORY_BYTES,
    SPILL_BYTES,
    WORKGROUP_SIZE,
    plain_symbol,
)
from stridewise.passes.compiler.executables import Export
from stridewise.passes.compiler.listings import without_debug_lines
from stridewise.passes.compiler.ptxas import assemble
from stridewise.passes.compiler.spirv import read_spirv
from stridewise.passes.targets import GpuTarget

_MATRIX_INSTRUCTION = re.compile(r"^\s*(w?mma\.(mma\.)?sync|wgmma\.mma|v_mfma|v_wmma)", re.M)
_REGISTER_BYTES = 4


@dataclass(frozen=True)
class GpuCode:
    """What `resources` lacks is unknown."""

    assembly: str | None
    resources: dict[str, int]


def read_gpu_code(folder: Path, target: GpuTarget, exports: Sequence[Export]) -> dict[str, GpuCode]:
    if target.backend == "cuda":
        found = _ptx(folder, target.ptx or target.arch)
    else:
        found = _rocm(folder) if target.backend == "rocm" else _spirv(folder)
    by_symbol = {plain_symbol(name): code for name, code in found}
    kernels = {}
    for export in exports:
        if code := by_symbol.get(plain_symbol(export.name)):
            if target.backend == "cuda":
                # Dynamic shared memory, which ptxas does not see.
                static = code.resources.get(SHARED_MEMORY_BYTES, 0)
                code.resources[SHARED_MEMORY_BYTES] = static + export.local_memory_bytes
            kernels[export.name] = code
    return kernels


def _ptx(folder: Path, arch: str) -> Iterator[tuple[str, GpuCode]]:
    for path in sorted(folder.glob("*.ptx")):
        assembled = assemble(path, arch)
        for entry in re.finditer(r"(?ms)^\.visible \.entry (\w+)\(.*?^}", path.read_text()):
            body, name = entry[0], entry[1]
            resources = {MATRIX_INSTRUCTIONS: len(_MATRIX_INSTRUCTION.findall(body))}
            if threads := re.search(r"\.(?:max|req)ntid ([\d, ]+)", body):
                resources[WORKGROUP_SIZE] = math.prod(map(int, threads[1].split(",")))
            yield name, GpuCode(without_debug_lines(body), resources | assembled.get(name, {}))


def _rocm(folder: Path) -> Iterator[tuple[str, GpuCode]]:
    for path in sorted(folder.glob("*.rocmasm")):
        text, _, metadata = path.read_text().partition("amdhsa.kernels:")
        for record in re.split(r"(?m)^  - ", metadata)[1:]:
            fields = dict(re.findall(r"(?m)^(?:    )?\.(\w+): +'?([^'\n]+)", record))
            if "name" not in fields:
                continue
            body = re.search(rf'(?ms)^("?{re.escape(fields["name"])}"?:.*?)^\.Lfunc_end', text)
            resources = {
                REGISTERS: int(fields["vgpr_count"]),
                # Scalar registers spill into vector ones, not into memory.
                SPILL_BYTES: _REGISTER_BYTES * int(fields["vgpr_spill_count"]),
                SHARED_MEMORY_BYTES: int(fields["group_segment_fixed_size"]),
                WORKGROUP_SIZE: int(fields["max_flat_workgroup_size"]),
            }
            if body:
                resources[MATRIX_INSTRUCTIONS] = len(_MATRIX_INSTRUCTION.findall(body[1]))
            assembly = without_debug_lines(body[1]) if body else None
            yield fields["name"], GpuCode(assembly, resources)


def _spirv(folder: Path) -> Iterator[tuple[str, GpuCode]]:
    """Vulkan and Metal. Registers are allocated by the driver, and so are unknown."""
    shaders = {
        entry: source
        for source in map(Path.read_text, sorted(folder.glob("*.metal")))
        for entry in re.findall(r"kernel void (\w+)\(", source)
    }
    for path in sorted(folder.glob("*.spv")):
        name, resources = read_spirv(path.read_bytes())
        listing = path.with_suffix(".spirv.mlir")
        text = listing.read_text() if listing.exists() else shaders.get(plain_symbol(name))
        yield name, GpuCode(text, resources)
