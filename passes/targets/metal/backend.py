"""The Metal backend."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from stridewise.core.dtypes import F64
from stridewise.core.targets import GpuTarget
from stridewise.errors import InvalidValueError
from stridewise.passes.ir.executables import Export
from stridewise.passes.targets.base import Code
from stridewise.passes.targets.gpu.attention import GpuAttention
from stridewise.passes.targets.gpu.backend import GpuBackend, SpirvBackend
from stridewise.passes.targets.metal.safe_math import safe_executables, safe_source
from stridewise.passes.targets.metal.targets import APPLE

_ABILITIES = (
    "compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, "
    "subgroup = shuffle|arithmetic, dot = dp4xi8toi32"
)


class MetalBackend(SpirvBackend):
    """Compiles for Apple GPUs, through SPIR-V to Metal Shading Language source."""

    name = spelling = "metal"
    generators: ClassVar = [*GpuBackend.generators, GpuAttention]

    @staticmethod
    def resolve(architecture: str | None) -> GpuTarget:
        if architecture not in (None, APPLE.arch):
            raise InvalidValueError(f"metal takes no architecture, got {architecture!r}")
        return APPLE

    def flags(self) -> list[str]:
        # IREE's own target is SPIR-V 1.3, in which one condition cannot select between vectors.
        device = '"metal-spirv", "metal-msl-fb"', "apple", "spirv:v1.4,cap:Shader", _ABILITIES
        # Apple's compiler exists only on macOS, so the binary holds source, which a load builds.
        as_source = "--iree-metal-compile-to-metallib=false"
        return [*super().flags(), self.spelled_out(*device), as_source]

    def absent_types(self) -> set[str]:
        return {F64}

    def binary_amendment(self) -> Callable[[str], str]:
        return safe_executables

    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        code = super().read_code(dumps, exports)
        for source in (safe_source(path.read_text()) for path in dumps.glob("*.metal")):
            for entry in code.keys() & re.findall(r"kernel void (\w+)\(", source):
                code[entry] = Code(code[entry].assembly or source, code[entry].resources)
        return code
