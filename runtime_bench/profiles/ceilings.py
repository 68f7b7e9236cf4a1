"""What a device can do at best, and the least time that this allows a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stridewise.passes.artifact import MATRIX_INSTRUCTIONS, Dispatch
from stridewise.serialization import from_json

# Under this name a profile's extras hold the ceilings of each device, by its name.
EXTRA = "ceilings"


@dataclass(frozen=True)
class Point:
    bytes: int
    value: float


@dataclass(frozen=True)
class Roof:
    """The ceilings that apply to one kernel, and the work that it cannot avoid."""

    flops: int
    bytes: int
    peak_gflops: float
    # For a working set of the kernel's size.
    gbps: float

    def __post_init__(self) -> None:
        if not (self.bytes > 0 and self.peak_gflops > 0 and self.gbps > 0):
            raise ValueError("a roof has a size or a rate that is not positive")

    @property
    def least_us(self) -> float:
        return max(self.flops / self.peak_gflops, self.bytes / self.gbps) / 1e3

    @property
    def bound(self) -> Literal["compute", "memory"]:
        return "compute" if self.flops * self.gbps > self.bytes * self.peak_gflops else "memory"


@dataclass(frozen=True)
class Ceilings:
    device: str
    target: str
    # None on a GPU.
    threads: int | None
    # In ISO 8601.
    measured: str
    peak_gflops: float
    # The better of reading and copying, where a copy counts its bytes twice.
    dram_gbps: float
    copy_gbps: float
    shared_gbps: float | None
    launch_us: float
    cache_bytes: tuple[int, ...]
    cache_line_bytes: int | None
    # By working set, of all threads together.
    read_gbps: tuple[Point, ...]
    # Of one dependent load, by working set, and by the width of the stripes that it is spread over.
    latency_ns: tuple[Point, ...]
    stride_ns: tuple[Point, ...]

    def roof_of(self, dispatch: Dispatch) -> Roof | None:
        """Matrix units have a peak of their own, which is not probed."""
        flops = dispatch.flops if dispatch.least_flops is None else dispatch.least_flops
        nbytes = dispatch.least_bytes or dispatch.bytes
        if not nbytes or dispatch.resources.get(MATRIX_INSTRUCTIONS):
            return None
        # Repeated calls find a small working set in the caches.
        rates = [point.value for point in self.read_gbps if 2 * point.bytes > nbytes]
        return Roof(flops or 0, nbytes, self.peak_gflops, max([*rates, self.dram_gbps]))


def ceilings_in(extras: Mapping[str, Any], device: str) -> Ceilings | None:
    try:
        return from_json(Ceilings, extras[EXTRA][device])
    except (LookupError, TypeError):
        return None
