"""The Vulkan devices that can be named. Needs neither torch nor IREE."""

from stridewise.core.dtypes import HALF_TYPES
from stridewise.core.targets import GpuTarget
from stridewise.errors import InvalidValueError

_SMALL_TYPES = ("fp16", "int16", "int8", "storage16", "storage8")
_DESKTOP = ("fp64", "int64", *_SMALL_TYPES)
_NVIDIA = (*_DESKTOP, "subgroups", "cooperative")
# Subgroup size, KiB of shared memory, threads, processors and features. Only where the subgroup
# size cannot vary are subgroups used: a sum over a subgroup of another size is silently wrong.
_CARDS = {
    "generic": (32, 32, 256, 32, ("fp16", "int16", "storage16")),
    "turing": (32, 48, 1024, 40, _NVIDIA),
    "ampere": (32, 48, 1024, 82, _NVIDIA),
    "ada": (32, 48, 1024, 128, _NVIDIA),
    "rdna2": (64, 32, 1024, 72, _DESKTOP),
    "rdna3": (64, 32, 1024, 96, _DESKTOP),
    "valhall4": (16, 32, 512, 10, _SMALL_TYPES),
    "adreno": (64, 32, 1024, 4, ("fp16", "int16", "storage16")),
}


def vulkan_target(arch: str | None) -> GpuTarget:
    if (arch := arch or "generic") not in _CARDS:
        raise InvalidValueError(
            f"unknown Vulkan architecture {arch!r}: use {', '.join(_CARDS)}, or plain vulkan "
            "for the device that is present"
        )
    subgroup, kib, threads, processors, features = _CARDS[arch]
    halves = vulkan_half_types(features)
    return GpuTarget(
        "vulkan", arch, subgroup, kib * 1024, threads, processors, halves, (), features
    )


def vulkan_half_types(features: tuple[str, ...]) -> tuple[str, ...]:
    """bfloat16 is stored as 16-bit integers."""
    needs = {"float16": "fp16", "bfloat16": "int16"}
    return tuple(half for half in HALF_TYPES if {"storage16", needs[half]} <= set(features))
