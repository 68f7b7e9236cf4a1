"""The base classes of the GPU backends."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from stridewise.core.artifact import plain_symbol
from stridewise.core.dtypes import HALF_TYPES
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import GpuTarget
from stridewise.errors import UnsupportedError
from stridewise.passes.ir.executables import Export
from stridewise.passes.ir.launch import Launch
from stridewise.passes.targets.base import Backend, Code
from stridewise.passes.targets.gpu.builder import MOST_NARROW_ELEMENTS
from stridewise.passes.targets.gpu.decode_attention import GpuDecodeAttention
from stridewise.passes.targets.gpu.gemv import GpuProducts
from stridewise.passes.targets.gpu.maps import GpuMaps
from stridewise.passes.targets.gpu.probes import gpu_probes
from stridewise.passes.targets.gpu.ragged import GpuRagged
from stridewise.passes.targets.gpu.recurrence import GpuRecurrences
from stridewise.passes.targets.gpu.reduction import GpuReductions
from stridewise.passes.targets.gpu.scatter import GpuScatters
from stridewise.passes.targets.gpu.sorting import GpuTopK
from stridewise.passes.targets.gpu.spirv import read_spirv
from stridewise.passes.targets.gpu.stencil import GpuStencils
from stridewise.passes.targets.gpu.suppression import GpuSuppressions
from stridewise.passes.targets.gpu.transpose import GpuTransposes
from stridewise.passes.targets.gpu.unpacking import GpuUnpacking

# These flags are for the targets on which IREE's own kernels use the matrix units.
MATRIX_FLAGS = (
    # Otherwise strided convolutions fail with "padding must be non-negative".
    "--iree-codegen-llvmgpu-igemm-pad-convolution=false",
    # Otherwise the pad in a matrix kernel becomes a copy of the whole tensor to shared memory.
    "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
)
# SPIR-V kernels compute their addresses in 32 bits.
_LARGEST_SPIRV_BYTES = 2**31


class GpuBackend(Backend[GpuTarget]):
    """A backend for GPUs, with the portable generators that all of them can use."""

    generators: ClassVar = [
        GpuProducts,
        GpuUnpacking,
        GpuDecodeAttention,
        GpuStencils,
        GpuReductions,
        GpuScatters,
        GpuTopK,
        GpuMaps,
        GpuTransposes,
        GpuRecurrences,
        GpuSuppressions,
        GpuRagged,
    ]
    coalesces = records_once = True
    most_dynamic_elements = MOST_NARROW_ELEMENTS - 1

    def absent_types(self) -> set[str]:
        return {dtype for dtype in HALF_TYPES if dtype not in self.target.half_types}

    def check(self, spec: TensorSpec) -> None:
        super().check(spec)
        if spec.dtype in self.absent_types():
            raise UnsupportedError(
                f"{spec.name!r} is {spec.dtype}, which {self.target.name} does not support"
            )

    def probes(self) -> list[Launch]:
        return gpu_probes(self.target)

    def spelled_out(self, formats: str, arch: str, features: str, abilities: str) -> str:
        """Return the iree-compile flag that describes the target device in full.

        `formats` names IREE's backend and its binary format. IREE's named targets will not do: they
        lack sm_90 and sm_100, give sm_86 more shared memory than it has, and assume a subgroup size
        that the device may not have.
        """
        target, threads = self.target, self.target.workgroup_threads
        gpu = (
            f'#iree_gpu.target<arch = "{arch}", features = "{features}", wgp = <{abilities}, '
            f"subgroup_size_choices = [{target.subgroup_size}], "
            f"max_workgroup_sizes = [{threads}, {threads}, 64], "
            f"max_thread_count_per_workgroup = {threads}, "
            f"max_workgroup_memory_bytes = {target.shared_memory_bytes}, "
            f"max_workgroup_counts = {list(target.workgroup_counts)}>>"
        )
        executable = f"#hal.executable.target<{formats}, {{iree_codegen.target_info = {gpu}}}>"
        device = f'#hal.device.target<"{self.name}", [{executable}]> : !hal.device'
        return f"--iree-hal-target-device=gpu={device}"


class SpirvBackend(GpuBackend):
    """A GPU backend that compiles through SPIR-V, as Vulkan and Metal do."""

    most_dynamic_elements = _LARGEST_SPIRV_BYTES // 8
    is_spirv = stages_arguments = True

    def check_size(self, spec: TensorSpec, subject: str | None = None) -> None:
        if spec.nbytes > _LARGEST_SPIRV_BYTES:
            raise UnsupportedError(
                f"{subject or repr(spec.name)} takes {spec.nbytes / 2**30:,.1f} GiB, and a "
                f"kernel for {self.target.name} can address 2 GiB: use a smaller batch"
            )

    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        code = {}
        for path in sorted(dumps.glob("*.spv")):
            name, resources = read_spirv(path.read_bytes())
            listing = path.with_suffix(".spirv.mlir")
            assembly = listing.read_text() if listing.exists() else None
            code[plain_symbol(name)] = Code(assembly, resources)
        return code
