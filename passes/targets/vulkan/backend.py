"""The Vulkan backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from iree.compiler import ir

from stridewise.core.artifact import plain_symbol
from stridewise.core.targets import cooperative_feature
from stridewise.passes.ir.executables import Export, exports_of
from stridewise.passes.ir.modules import children
from stridewise.passes.targets.base import Code
from stridewise.passes.targets.gpu.attention import GpuAttention
from stridewise.passes.targets.gpu.backend import GpuBackend, SpirvBackend
from stridewise.passes.targets.gpu.spirv import read_spirv
from stridewise.passes.targets.vulkan.cooperative import complete_cooperative_matrices
from stridewise.passes.targets.vulkan.float_controls import (
    forbid_reassociation,
    hide_zeros,
    preserve_special_values,
)
from stridewise.passes.targets.vulkan.radv import FAMILIES, compile_with_radv, radv_identity
from stridewise.passes.targets.vulkan.targets import vulkan_target


class VulkanBackend(SpirvBackend):
    """Compiles to SPIR-V for Vulkan, using only the optional features that the target lists."""

    name, spelling = "vulkan", "vulkan[:arch]"
    generators: ClassVar = [*GpuBackend.generators, GpuAttention]
    # This is the most that any device may require, so that a binary runs on them all.
    alignment = 256
    resolve = staticmethod(vulkan_target)

    def flags(self) -> list[str]:
        has = set(self.target.features)
        optional = (kind for kind in ("fp64", "fp16", "int64", "int16", "int8") if kind in has)
        compute = "|".join(["fp32", "int32", *optional])
        storage = ["b32", *(f"b{bits}" for bits in (16, 8) if f"storage{bits}" in has)]
        storage += ["b64"] if has & {"fp64", "int64"} else []
        subgroup = "shuffle|arithmetic" if "subgroups" in has else "none"
        abilities = f"compute = {compute}, storage = {'|'.join(storage)}, subgroup = {subgroup}"
        if cooperative_feature(self.target) and not self.options.stock:
            abilities += ", mma = [<NV_WMMA_F32_16x16x16_F16>]"
        # A vendor's name would turn on heuristics that assume that vendor's subgroup size.
        device = '"vulkan-spirv", "vulkan-spirv-fb"', "generic", "spirv:v1.6,cap:Shader", abilities
        aligned = f"--iree-stream-resource-min-offset-alignment={self.alignment}"
        return [*super().flags(), self.spelled_out(*device), aligned]

    def finish(self, module: ir.Module) -> tuple[tuple[str, ...], int]:
        for code in () if self.options.stock else {each.code for each in exports_of(module)}:
            for spirv in children(code, "spirv.module"):
                preserve_special_values(spirv)
                complete_cooperative_matrices(spirv)
                if self.target.arch.startswith("llvmpipe"):
                    hide_zeros(spirv)
                forbid_reassociation(spirv)
        return super().finish(module)

    def absent_types(self) -> set[str]:
        needs, has = {"float64": "fp64", "int64": "int64"}, self.target.features
        return super().absent_types() | {dtype for dtype in needs if needs[dtype] not in has}

    def tools(self) -> object:
        return radv_identity(self.target)

    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        code = super().read_code(dumps, exports)
        for path in dumps.glob("*.spv") if self.target.arch in FAMILIES else ():
            entry, _ = read_spirv(path.read_bytes())
            if native := compile_with_radv(path, entry, self.target):
                spirv = code[name := plain_symbol(entry)]
                listing = "\n// RADV compiles this to:\n".join(
                    filter(None, (spirv.assembly, native.assembly))
                )
                code[name] = Code(listing or None, spirv.resources | native.resources)
        return code
