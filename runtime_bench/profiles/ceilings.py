"""The roofline model: a device's measured limits, and the least time that they allow a kernel.

The ceilings are the peak rates that `stridewise probe` measures on a device. A roof is the pair of
them that applies to one kernel, and gives time >= max(flops / peak rate, bytes / bandwidth).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stridewise.core.artifact import MATRIX_INSTRUCTIONS, Dispatch
from stridewise.core.dtypes import DType
from stridewise.core.serialization import from_json

# Under this name a profile's extras hold the ceilings of each device, by its name.
EXTRA = "ceilings"

# The factor by which a curve may dip or spike before it is distrusted.
_CURVE_TOLERANCE = 2
# Beyond this, threads were waiting for cores.
_SLOWEST_LAUNCH_US = 2000
# In a cycle, a Hopper SM does 2,048 FMAs in f16 by wgmma, and 128 in f32.
_WGMMA_OVER_FMA = 16


@dataclass(frozen=True)
class Point:
    """One measurement on a curve: a size in bytes, and the rate or latency at that size."""

    bytes: int
    value: float


@dataclass(frozen=True)
class Roof:
    """The ceilings that apply to one kernel, and the work that it cannot avoid."""

    flops: int
    bytes: int
    peak_gflops: float
    # The bandwidth for a working set of the kernel's size.
    gbps: float
    # Whether the peak is that of the matrix units.
    matrix: bool = False

    def __post_init__(self) -> None:
        if not (self.bytes > 0 and self.peak_gflops > 0 and self.gbps > 0):
            raise ValueError("a roof has a size or a rate that is not positive")

    @property
    def least_us(self) -> float:
        """The lower bound on the kernel's time, in microseconds."""
        return max(self.flops / self.peak_gflops, self.bytes / self.gbps) / 1e3

    @property
    def bound(self) -> Literal["compute", "memory"]:
        """The ceiling that takes longer for this kernel's work.

        A kernel that runs far below its roof is held back by something else.
        """
        return "compute" if self.flops * self.gbps > self.bytes * self.peak_gflops else "memory"

    @property
    def name(self) -> str:
        """The roof's name in reports: "compute", "memory", or "matrix" for the matrix units."""
        return "matrix" if self.matrix and self.bound == "compute" else self.bound


@dataclass(frozen=True)
class Ceilings:
    """A device's measured peak rates, latencies and cache sizes."""

    device: str
    target: str
    # None on a GPU.
    threads: int | None
    # The time of the measurement, in ISO 8601.
    measured: str
    peak_gflops: float
    # The better of reading and copying, where a copy counts its bytes twice.
    dram_gbps: float
    copy_gbps: float
    shared_gbps: float | None
    launch_us: float
    cache_bytes: tuple[int, ...]
    cache_line_bytes: int | None
    # The read bandwidth of all threads together, by working set.
    read_gbps: tuple[Point, ...]
    # The latency of one dependent load, by working set, and by the width of the stripes that the
    # loads are spread over.
    latency_ns: tuple[Point, ...]
    stride_ns: tuple[Point, ...]
    # The peak MMA rate in f16, on a GPU that has matrix units.
    matrix_gflops: float | None = None
    # The peak rate of products of bytes, on a CPU.
    integer_gops: float | None = None

    @property
    def doubt(self) -> str | None:
        """The reason to distrust these measurements, or None if they look sound.

        Other work on the machine leaves dips and spikes in the curves.
        """
        reads, waits = ([p.value for p in curve] for curve in (self.read_gbps, self.latency_ns))
        for at, rate in enumerate(reads):
            if _CURVE_TOLERANCE * rate < min(max(reads[: at + 1]), max(reads[at:])):
                return "bandwidth falls and then rises again with the working set"
        if any(wait > _CURVE_TOLERANCE * min(waits[at:]) for at, wait in enumerate(waits)):
            return "latency falls as the working set grows"
        if self.launch_us > _SLOWEST_LAUNCH_US:
            return f"a call that does nothing took {self.launch_us / 1000:.1f} ms"
        return None

    def roof_of(self, dispatch: Dispatch) -> Roof | None:
        """Return the roof of a kernel, or None if its bytes or its peak rate are unknown."""
        flops = dispatch.flops if dispatch.least_flops is None else dispatch.least_flops
        nbytes = dispatch.least_bytes or dispatch.bytes
        matrix = bool(dispatch.resources.get(MATRIX_INSTRUCTIONS))
        peak = self.integer_gops if dispatch.is_integer and self.threads else self.peak_gflops
        if not (nbytes and (peak := self._matrix_peak(dispatch) if matrix else peak)):
            return None
        # Repeated calls find a small working set in the caches.
        rates = [point.value for point in self.read_gbps if 2 * point.bytes > nbytes]
        return Roof(flops or 0, nbytes, peak, max([*rates, self.dram_gbps]), matrix)

    def _matrix_peak(self, dispatch: Dispatch) -> float | None:
        is_wgmma = (dispatch.schedule or "").startswith("wgmma")
        peak = _WGMMA_OVER_FMA * self.peak_gflops if is_wgmma else self.matrix_gflops
        # An instruction takes as many bytes of K in TF32 and in 8 bits as it does in f16.
        itemsize = DType(dispatch.operands[0].dtype).itemsize if dispatch.operands else 2
        return peak and peak * 2 / (itemsize or 2)


def ceilings_in(extras: Mapping[str, Any], device: str) -> Ceilings | None:
    """Return a device's ceilings from a profile's extras, or None if they are absent or invalid."""
    try:
        return from_json(Ceilings, extras[EXTRA][device])
    except (LookupError, TypeError):
        return None
