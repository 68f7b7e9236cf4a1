"""The GPUs that can be named, for compiling where they are absent."""

from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.passes.targets import TF32, GpuTarget

_HALVES = ("float16", "bfloat16")
_KIB = 1024
_LARGEST_COUNT = 2**31 - 1

# KiB of shared memory that a block may opt in to, the multiprocessors of a typical card, and the
# version of PTX, which is what a driver has to know.
_CUDA = {
    "sm_75": (64, 40, 76),
    "sm_80": (163, 108, 76),
    "sm_86": (99, 82, 76),
    "sm_87": (163, 16, 76),
    "sm_89": (99, 128, 78),
    "sm_90": (227, 132, 80),
    "sm_100": (227, 148, 86),
    "sm_103": (227, 148, 88),
    "sm_110": (227, 20, 90),
    "sm_120": (99, 170, 87),
    "sm_121": (99, 48, 88),
}
# It alone has wgmma, and runs on sm_90 alone.
HOPPER_PTX = "sm_90a"
# Bundles that do not name their PTX hold that of sm_80 for these.
_ONCE_SM_80 = ("sm_90", "sm_100", "sm_103", "sm_110")

# Wavefront size and compute units.
_ROCM = {"gfx90a": (64, 104), "gfx942": (64, 304), "gfx1100": (32, 96)}

_SMALL_TYPES = ("fp16", "int16", "int8", "storage16", "storage8")
_DESKTOP = ("fp64", "int64", *_SMALL_TYPES)
# Subgroup size, KiB of shared memory, threads, processors and features. Only where the subgroup
# size cannot vary are subgroups used: a sum over a subgroup of another size is silently wrong.
_VULKAN = {
    "generic": (32, 32, 256, 32, ("fp16", "int16", "storage16")),
    "turing": (32, 48, 1024, 40, (*_DESKTOP, "subgroups")),
    "ampere": (32, 48, 1024, 82, (*_DESKTOP, "subgroups")),
    "ada": (32, 48, 1024, 128, (*_DESKTOP, "subgroups")),
    "rdna2": (64, 32, 1024, 72, _DESKTOP),
    "rdna3": (64, 32, 1024, 96, _DESKTOP),
    "valhall4": (16, 32, 512, 10, _SMALL_TYPES),
    "adreno": (64, 32, 1024, 4, ("fp16", "int16", "storage16")),
}

_METAL = GpuTarget("metal", "apple", 32, 32 * _KIB, 1024, 16, _HALVES, ())


def named_gpu_target(backend: str, arch: str | None) -> GpuTarget:
    """With no `arch`, the one whose binaries run on the most cards."""
    if backend == "cuda":
        return _cuda(arch or "sm_80")
    if backend == "rocm":
        return _rocm(arch)
    if backend == "vulkan":
        return _vulkan(arch or "generic")
    if arch not in (None, _METAL.arch):
        raise InvalidValueError(f"metal takes no architecture, got {arch!r}")
    return _METAL


def nearest_cuda_architecture(capability: int) -> str:
    """PTX runs on every later card, so one that is not listed takes the one before it."""
    earlier = [arch for arch in _CUDA if int(arch.removeprefix("sm_")) <= capability]
    return earlier[-1] if earlier else f"sm_{capability}"


def ptx_architecture(target: GpuTarget) -> str:
    return target.ptx or ("sm_80" if target.arch in _ONCE_SM_80 else target.arch)


def ptx_version(target: GpuTarget) -> int:
    return _CUDA[ptx_architecture(target).removesuffix("a")][2]


def runs_on(target: GpuTarget, arch: str) -> bool:
    """Whether a card of this architecture takes the target's PTX."""
    needed, present = (name.removeprefix("sm_") for name in (ptx_architecture(target), arch))
    return needed == f"{present}a" if needed.endswith("a") else int(needed) <= int(present)


def vulkan_half_types(features: tuple[str, ...]) -> tuple[str, ...]:
    """bfloat16 is stored as 16-bit integers."""
    needs = {"float16": "fp16", "bfloat16": "int16"}
    return tuple(half for half in _HALVES if {"storage16", needs[half]} <= set(features))


def _cuda(arch: str) -> GpuTarget:
    if arch not in _CUDA:
        number = arch.removeprefix("sm_")
        if number.isdecimal() and int(number) < 75:
            raise UnsupportedError(f"cuda:{arch} is too old: stridewise needs sm_75 or later")
        raise InvalidValueError(f"unknown CUDA architecture {arch!r}: use {', '.join(_CUDA)}")
    kib, processors, _ = _CUDA[arch]
    # IREE emits an mma.sync shape that Turing lacks, and aborts.
    matrix_types = () if arch == "sm_75" else (*_HALVES, TF32)
    counts = (_LARGEST_COUNT, 65535, 65535)
    ptx = HOPPER_PTX if arch == "sm_90" else arch
    return GpuTarget(
        "cuda", arch, 32, kib * _KIB, 1024, processors, _HALVES, matrix_types, (), counts, ptx=ptx
    )


def _rocm(arch: str | None) -> GpuTarget:
    if arch not in _ROCM:
        problem = f"unknown ROCm architecture {arch!r}" if arch else "no supported AMD GPU is here"
        raise InvalidValueError(f"{problem}: use {', '.join(f'rocm:{name}' for name in _ROCM)}")
    wavefront, processors = _ROCM[arch]
    counts = (_LARGEST_COUNT, 65535, 65535)
    return GpuTarget(
        "rocm", arch, wavefront, 64 * _KIB, 1024, processors, _HALVES, _HALVES, (), counts
    )


def _vulkan(arch: str) -> GpuTarget:
    if arch not in _VULKAN:
        raise InvalidValueError(
            f"unknown Vulkan architecture {arch!r}: use {', '.join(_VULKAN)}, or plain vulkan "
            "for the device that is present"
        )
    subgroup, kib, threads, processors, features = _VULKAN[arch]
    halves = vulkan_half_types(features)
    return GpuTarget(
        "vulkan", arch, subgroup, kib * _KIB, threads, processors, halves, (), features
    )
