"""The CUDA backend."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from iree.compiler import ir

from stridewise.core.artifact import (
    MATRIX_INSTRUCTIONS,
    SHARED_MEMORY_BYTES,
    WORKGROUP_SIZE,
    plain_symbol,
)
from stridewise.core.dtypes import BF16, F16
from stridewise.passes.ir.executables import Export, exports_of
from stridewise.passes.targets.base import Code, without_debug_lines
from stridewise.passes.targets.cuda.approximations import CudaMaps
from stridewise.passes.targets.cuda.attention import TensorCoreAttention
from stridewise.passes.targets.cuda.gemm_launches import TensorCoreProducts
from stridewise.passes.targets.cuda.ptx import RESIDENT_WORKGROUPS
from stridewise.passes.targets.cuda.ptxas import assemble, ptxas_path
from stridewise.passes.targets.cuda.targets import (
    MOST_BINDINGS,
    cuda_target,
    ptx_architecture,
    ptx_version,
)
from stridewise.passes.targets.gpu.backend import MATRIX_FLAGS, GpuBackend

_MMA_SYNC = {F16: "<NV_MMA_SYNC_F32_16x8x16_F16>", BF16: "<NV_MMA_SYNC_F32_16x8x16_BF16>"}
# IREE stores each module as a string that ends with a zero.
_PTX_MODULE, _ENTRY = re.compile(rb"\.version \d[^\0]+"), re.compile(rb"\.entry (\w+)\(")
_KERNEL = re.compile(r"(?ms)^(\.visible \.entry (\w+)\(.*?^})")
_MATRIX_INSTRUCTION = re.compile(r"^\s*(w?mma\.(mma\.)?sync|wgmma\.mma)", re.MULTILINE)


class CudaBackend(GpuBackend):
    """Compiles to PTX for NVIDIA GPUs, and prefers the tensor-core generators."""

    name, spelling = "cuda", "cuda[:sm_NN]"
    most_bindings = MOST_BINDINGS
    generators: ClassVar = [
        TensorCoreProducts,
        CudaMaps,
        *GpuBackend.generators,
        TensorCoreAttention,
    ]
    resolve, tools = staticmethod(cuda_target), staticmethod(ptxas_path)

    def flags(self) -> list[str]:
        abilities = (
            "compute = fp32|int32|fp64|fp16|int64|int16|int8, storage = b64|b32|b16|b8, "
            "subgroup = shuffle|arithmetic, dot = dp4xi8toi32"
        )
        if units := [name for half, name in _MMA_SYNC.items() if half in self.target.matrix_types]:
            abilities += f", mma = [{', '.join(units)}]"
        ptx = ptx_architecture(self.target), f"+ptx{ptx_version(self.target)}"
        device = self.spelled_out('"cuda", "cuda-nvptx-fb"', *ptx, abilities)
        return [*super().flags(), device, *MATRIX_FLAGS]

    @property
    def argument_alignment(self) -> int:
        """The bytes in the widest access, which Blackwell doubles."""
        return 32 if len(re.sub(r"\D", "", self.target.arch)) > 2 else 16

    def finish(self, module: ir.Module) -> tuple[tuple[str, ...], int]:
        """Ask for one resident workgroup in each kernel that does not state its own number.

        Given only a workgroup's size, ptxas spills a few values to fit one more workgroup.
        """
        for export in () if self.options.stock else exports_of(module):
            attributes = ir.SymbolTable(export.code)[export.name].attributes
            if RESIDENT_WORKGROUPS not in attributes:
                attributes[RESIDENT_WORKGROUPS] = ir.Attribute.parse("1 : i32", module.context)
        return super().finish(module)

    def code_in(self, binary: bytes) -> dict[str, slice]:
        return {
            name.decode(): slice(*module.span())
            for module in _PTX_MODULE.finditer(binary)
            for name in _ENTRY.findall(module[0])
        }

    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        # ptxas does not see dynamic shared memory.
        dynamic, code = {plain_symbol(each.name): each.local_memory_bytes for each in exports}, {}
        for path in sorted(dumps.glob("*.ptx")):
            assembled = assemble(path, ptx_architecture(self.target))
            for body, name in _KERNEL.findall(path.read_text()):
                found = {MATRIX_INSTRUCTIONS: len(_MATRIX_INSTRUCTION.findall(body))}
                if threads := re.search(r"\.(?:max|req)ntid ([\d, ]+)", body):
                    found[WORKGROUP_SIZE] = math.prod(map(int, threads[1].split(",")))
                found |= assembled.get(name, {})
                found[SHARED_MEMORY_BYTES] = found.get(SHARED_MEMORY_BYTES, 0) + dynamic[name]
                code[name] = Code(without_debug_lines(body), found)
        return code
