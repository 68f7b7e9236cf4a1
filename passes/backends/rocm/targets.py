"""The AMD GPUs that can be named. Needs neither torch nor IREE."""

from stridewise.errors import InvalidValueError
from stridewise.passes.targets import HALVES, GpuTarget

# Wavefront size and compute units.
_CARDS = {"gfx90a": (64, 104), "gfx942": (64, 304), "gfx1100": (32, 96)}


def rocm_target(arch: str | None) -> GpuTarget:
    if arch not in _CARDS:
        problem = f"unknown ROCm architecture {arch!r}" if arch else "no supported AMD GPU is here"
        raise InvalidValueError(f"{problem}: use {', '.join(f'rocm:{name}' for name in _CARDS)}")
    (wavefront, processors), counts = _CARDS[arch], (2**31 - 1, 65535, 65535)
    return GpuTarget(
        "rocm", arch, wavefront, 64 * 1024, 1024, processors, HALVES, HALVES, (), counts
    )
