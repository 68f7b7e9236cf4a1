"""The NVIDIA cards that can be named. Needs neither torch nor IREE."""

from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.passes.targets import HALVES, TF32, GpuTarget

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


def cuda_target(arch: str | None) -> GpuTarget:
    """With no `arch`, the one whose binaries run on the most cards."""
    if (arch := arch or "sm_80") not in _CUDA:
        number = arch.removeprefix("sm_")
        if number.isdecimal() and int(number) < 75:
            raise UnsupportedError(f"cuda:{arch} is too old: stridewise needs sm_75 or later")
        raise InvalidValueError(f"unknown CUDA architecture {arch!r}: use {', '.join(_CUDA)}")
    kib, processors, _ = _CUDA[arch]
    # IREE emits an mma.sync shape that Turing lacks, and aborts.
    matrix_types = () if arch == "sm_75" else (*HALVES, TF32)
    counts = (2**31 - 1, 65535, 65535)
    ptx = HOPPER_PTX if arch == "sm_90" else arch
    return GpuTarget(
        "cuda", arch, 32, kib * 1024, 1024, processors, HALVES, matrix_types, (), counts, ptx=ptx
    )
