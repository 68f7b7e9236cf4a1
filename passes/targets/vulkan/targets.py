"""The Vulkan devices that can be named as targets. This module needs neither torch nor IREE."""

from stridewise.core.dtypes import HALF_TYPES
from stridewise.core.targets import UNSIGNED_MATRICES, GpuTarget
from stridewise.errors import InvalidValueError

_SMALL_TYPES = ("fp16", "int16", "int8", "storage16", "storage8")
_DESKTOP = ("fp64", "int64", *_SMALL_TYPES)
_WITH_MATRICES = (*_DESKTOP, "subgroups", "cooperative")
_NVIDIA = (*_WITH_MATRICES, "cooperative-int8-16x16x32")
# Each entry is the subgroup size, the KiB of shared memory, the threads, the processors and the
# features. Subgroups are used only where their size can be pinned: a sum over a
# subgroup of another size is silently wrong.
GPUS = {
    "generic": (32, 32, 256, 32, ("fp16", "int16", "storage16")),
    "turing": (32, 48, 1024, 40, _NVIDIA),
    "ampere": (32, 48, 1024, 82, _NVIDIA),
    "ada": (32, 48, 1024, 128, _NVIDIA),
    "rdna2": (64, 32, 1024, 72, (*_DESKTOP, "subgroups")),
    "rdna3": (64, 32, 1024, 96, (*_WITH_MATRICES, "cooperative-int8-16x16x16", UNSIGNED_MATRICES)),
    "valhall4": (16, 32, 512, 10, _SMALL_TYPES),
    "adreno": (64, 32, 1024, 4, ("fp16", "int16", "storage16")),
}


def vulkan_target(arch: str | None) -> GpuTarget:
    """Return the target for a named architecture, or a conservative generic one for None."""
    if (arch := arch or "generic") not in GPUS:
        raise InvalidValueError(
            f"unknown Vulkan architecture {arch!r}: use {', '.join(GPUS)}, or plain vulkan "
            "for the device that is present"
        )
    subgroup, kib, threads, processors, features = GPUS[arch]
    half_types = vulkan_half_types(features)
    return GpuTarget(
        "vulkan", arch, subgroup, kib * 1024, threads, processors, half_types, (), features
    )


def vulkan_half_types(features: tuple[str, ...]) -> tuple[str, ...]:
    """Return which of f16 and bf16 a device can load and store. bf16 is stored as int16."""
    needs = {"float16": "fp16", "bfloat16": "int16"}
    return tuple(half for half in HALF_TYPES if {"storage16", needs[half]} <= set(features))
