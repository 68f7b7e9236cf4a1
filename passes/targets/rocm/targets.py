"""The AMD GPUs that can be named as targets. This module needs neither torch nor IREE."""

from stridewise.core.dtypes import HALF_TYPES
from stridewise.core.targets import GpuTarget
from stridewise.errors import InvalidValueError

# Each entry is the wavefront size, the compute units, and the KiB of shared memory.
_GPUS = {
    "gfx908": (64, 120, 64),
    "gfx90a": (64, 104, 64),
    "gfx942": (64, 304, 64),
    "gfx950": (64, 256, 160),
    "gfx1100": (32, 96, 64),
    "gfx1101": (32, 60, 64),
    "gfx1151": (32, 40, 64),
    "gfx1200": (32, 32, 64),
    "gfx1201": (32, 64, 64),
}


def rocm_target(arch: str | None) -> GpuTarget:
    """Return the target for an architecture such as "gfx942". There is no default."""
    if arch not in _GPUS:
        problem = f"unknown ROCm architecture {arch!r}" if arch else "no supported AMD GPU is here"
        raise InvalidValueError(f"{problem}: use {', '.join(f'rocm:{name}' for name in _GPUS)}")
    # The first MFMA takes bf16 only with a smaller K.
    multiplied = HALF_TYPES[:1] if arch == "gfx908" else HALF_TYPES
    (wavefront, processors, kib), counts = _GPUS[arch], (2**31 - 1, 65535, 65535)
    return GpuTarget(
        "rocm", arch, wavefront, kib * 1024, 1024, processors, HALF_TYPES, multiplied, (), counts
    )
