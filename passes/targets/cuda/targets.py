"""The NVIDIA GPUs that can be named as targets. This module needs neither torch nor IREE."""

from dataclasses import replace

from stridewise.core.dtypes import HALF_TYPES
from stridewise.core.targets import TF32, GpuTarget
from stridewise.errors import InvalidValueError, UnsupportedError

# Each entry is the KiB of shared memory that a block may opt in to, the multiprocessors of a
# typical GPU, and the PTX version, which the driver has to know.
_CUDA = {
    "sm_75": (64, 40, 76),
    "sm_80": (163, 108, 76),
    "sm_86": (99, 82, 76),
    "sm_87": (163, 16, 76),
    "sm_89": (99, 128, 84),
    "sm_90": (227, 132, 84),
    "sm_100": (227, 148, 86),
    "sm_103": (227, 148, 88),
    "sm_110": (227, 20, 90),
    "sm_120": (99, 170, 87),
    "sm_121": (99, 48, 88),
}
PORTABLE = "portable"
# The most tensors that IREE's CUDA driver binds to one kernel.
MOST_BINDINGS = 16
# Only this PTX architecture has wgmma, and it runs only on sm_90.
HOPPER_PTX = "sm_90a"


def target_of_capability(major: int, minor: int) -> GpuTarget:
    """Return a GPU's target. One that is not listed takes the one before it, whose PTX it runs."""
    capability = 10 * major + minor
    earlier = [arch for arch in _CUDA if int(arch.removeprefix("sm_")) <= capability]
    return cuda_target(earlier[-1] if earlier else f"sm_{capability}")


def ptx_architecture(target: GpuTarget) -> str:
    """Return the architecture that the target's PTX is written for, such as "sm_90a"."""
    return target.ptx or target.arch


def ptx_version(target: GpuTarget) -> int:
    """Return the PTX ISA version for a target, as 80 for 8.0."""
    return _CUDA[ptx_architecture(target).removesuffix("a")][2]


def has_fp8_units(target: GpuTarget) -> bool:
    """Return whether the target's tensor cores take fp8."""
    return int(target.arch.removeprefix("sm_")) >= 89


def cuda_mismatch(wanted: GpuTarget, present: GpuTarget) -> str | None:
    """Return why the `present` GPU cannot take the `wanted` target's PTX, if it cannot."""
    needed, own = (name.removeprefix("sm_") for name in (ptx_architecture(wanted), present.arch))
    runs = needed == f"{own}a" if needed.endswith("a") else int(needed) <= int(own)
    return None if runs else f"is {present.arch}"


def cuda_target(arch: str | None) -> GpuTarget:
    """Return the named target. The default is portable: it fits every GPU from sm_80 on."""
    if arch in (None, PORTABLE):
        least = min(kib for name, (kib, *_) in _CUDA.items() if name != "sm_75")
        return replace(cuda_target("sm_80"), shared_memory_bytes=least * 1024, portable=True)
    if arch not in _CUDA:
        number = arch.removeprefix("sm_")
        if number.isdecimal() and int(number) < 75:
            raise UnsupportedError(f"cuda:{arch} is too old: stridewise needs sm_75 or later")
        raise InvalidValueError(
            f"unknown CUDA architecture {arch!r}: use {', '.join((*_CUDA, PORTABLE))}"
        )
    kib, processors, _ = _CUDA[arch]
    # IREE emits an mma.sync shape that Turing lacks, and aborts.
    matrix_types = () if arch == "sm_75" else (*HALF_TYPES, TF32)
    target = GpuTarget("cuda", arch, 32, kib * 1024, 1024, processors, HALF_TYPES, matrix_types)
    ptx = HOPPER_PTX if arch == "sm_90" else arch
    return replace(target, workgroup_counts=(2**31 - 1, 65535, 65535), ptx=ptx)
