"""What a binary is compiled for. Generators read these facts and never look at the host."""

import platform
from dataclasses import dataclass, field
from typing import ClassVar

MANY_CORES = 64


@dataclass(frozen=True)
class CpuTarget:
    """An LLVM processor, with the caches and cores that schedules plan for."""

    cpu: str
    architecture: str
    features: tuple[str, ...]
    l2_bytes: int
    cores: int
    # The name of the device that it was detected from. It is empty for a target chosen by name.
    device_name: str = field(default="", compare=False)
    backend: str = "cpu"

    matrix_types: ClassVar[tuple[str, ...]] = ()
    buffer_bytes: ClassVar[None] = None
    # Whether schedules differ in how they pack frozen weights, which they do at load.
    packs_weights: ClassVar[bool] = True
    # The width in which kernels do arithmetic on dynamic sizes.
    index_bits: ClassVar[int] = 64

    @property
    def name(self) -> str:
        """The name by which users choose the target, such as `cpu:znver4`."""
        return f"{self.backend}:{self.cpu}"

    @property
    def machine(self) -> str:
        """The hardware that a schedule is planned for, as a tuning's key spells it."""
        return f"{self.name} lanes={self.lanes} threads={self.cores}"

    @property
    def lanes(self) -> int:
        """The number of f32 elements in a vector register."""
        if "avx512f" in self.features:
            return 16
        return 8 if "avx" in self.features else 4

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if "avx512f" in self.features or self.architecture == "aarch64" else 16

    @property
    def most_workgroups(self) -> int:
        """The most workgroups into which a launch is split.

        Several for each core even out noise, and a binary may run on many more cores.
        """
        return max(8 * self.cores, MANY_CORES)

    @property
    def has_bf16_dot(self) -> bool:
        """Whether kernels should use a bf16 dot product: AVX-512's `vdpbf16ps`, or Arm's `bfdot`.

        On processors with AMX, published timings have the former slower than FMAs on f32.
        """
        if self.architecture == "aarch64":
            return "bf16" in self.features
        return "avx512bf16" in self.features and "amx-bf16" not in self.features

    @property
    def has_integer_dot(self) -> bool:
        """Whether it has `vpmaddwd` and `vpmaddubsw` on whole registers."""
        return ("avx512bw" if self.lanes == 16 else "avx2") in self.features

    @property
    def has_vnni(self) -> bool:
        """Whether it has `vpdpbusd`, which adds four products of an unsigned and a signed byte."""
        return ("avx512vnni" if self.lanes == 16 else "avxvnni") in self.features

    @property
    def has_sdot(self) -> bool:
        """Whether it has Arm's `sdot` and `udot`, which add four products of bytes of one sign."""
        return "dotprod" in self.features

    @property
    def has_usdot(self) -> bool:
        """Whether it has Arm's `usdot`, which is as `vpdpbusd`."""
        return "i8mm" in self.features

    @property
    def has_fma(self) -> bool:
        """Whether the processor has a fused multiply-add instruction."""
        return "fma" in self.features or self.architecture == "aarch64"


@dataclass(frozen=True)
class GpuTarget:
    """A GPU's architecture, with the limits that schedules keep to."""

    backend: str
    arch: str
    subgroup_size: int
    # The most shared memory and threads that one workgroup may have.
    shared_memory_bytes: int
    workgroup_threads: int
    # Multiprocessors or compute units: how many workgroups it takes to fill the GPU.
    processors: int
    # Which of f16 and bf16 kernels can load and store, and the types that MMA instructions take.
    half_types: tuple[str, ...]
    matrix_types: tuple[str, ...]
    # Vulkan's optional features that kernels may use. With "subgroups" come shuffles and
    # arithmetic across exactly `subgroup_size` threads.
    features: tuple[str, ...] = ()
    # The most workgroups along each axis of a launch.
    workgroup_counts: tuple[int, ...] = (65535, 65535, 65535)
    # The most that one binding may span, where the device has such a limit.
    buffer_bytes: int | None = None
    device_name: str = field(default="", compare=False)
    # The architecture that a CUDA binary's PTX is written for.
    ptx: str | None = None
    # Whether its limits are the least of all the GPUs that run its binaries, not those of `arch`.
    portable: bool = False

    packs_weights: ClassVar[bool] = False
    has_vnni: ClassVar[bool] = False
    index_bits: ClassVar[int] = 32

    @property
    def name(self) -> str:
        """The name by which users choose the target, such as `cuda:sm_90`."""
        return f"{self.backend}:{self.arch}"

    @property
    def machine(self) -> str:
        """The hardware that a schedule is planned for, as a tuning's key spells it."""
        return self.name + " portable" * self.portable


Target = CpuTarget | GpuTarget

# This entry of `matrix_types` is f32 with its significand rounded to 10 bits.
TF32 = "tfloat32"
# The Vulkan features that stand for cooperative matrices from f16 to f32, the best first, each with
# its M, N and K.
COOPERATIVE_SHAPES = {
    "cooperative": (16, 16, 16),
    "cooperative-8x16x16": (8, 16, 16),
    "cooperative-8x8x16": (8, 8, 16),
    "cooperative-8x8x8": (8, 8, 8),
}
# The same from signed bytes to i32, and the feature with which either operand may be unsigned.
BYTE_SHAPES = {
    "cooperative-int8-{}x{}x{}".format(*shape): shape
    for shape in ((16, 16, 32), (16, 16, 16), (8, 16, 32), (8, 8, 32), (8, 8, 8))
}
UNSIGNED_MATRICES = "cooperative-uint8"


def cooperative_feature(target: GpuTarget, of_bytes: bool = False) -> str | None:
    """Return the feature of the cooperative matrices that a target's kernels use, if any."""
    known = BYTE_SHAPES if of_bytes else COOPERATIVE_SHAPES
    return next((each for each in known if each in target.features), None)


def names_a_cpu(name: str) -> bool:
    """Return whether a target's name, as a profile stores it, is that of a CPU."""
    return name.startswith("cpu")


def has_dependent_launch(target: GpuTarget) -> bool:
    """Return whether a kernel may be launched before the previous one has ended: from sm_90 on."""
    return target.backend == "cuda" and int(target.arch.removeprefix("sm_")) >= 90


def mma_instruction(name: str) -> str | None:
    """Return what the GPU target of this name calls its warp-level matrix instruction."""
    known = {"cuda": "mma.sync", "rocm:gfx1": "WMMA", "rocm": "MFMA", "vulkan": "cooperative"}
    return next((each for start, each in known.items() if name.startswith(start)), None)


def host_architecture() -> str:
    """Return this machine's architecture as LLVM names it, such as `x86_64` or `aarch64`."""
    machine = platform.machine().lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)
