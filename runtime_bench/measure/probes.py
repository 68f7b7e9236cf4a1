"""Runs the probe kernels, and reads a device's ceilings from their times."""

import math
import statistics
import time
from collections.abc import Sequence
from datetime import UTC, datetime

import torch

from stridewise.core import probing
from stridewise.core.artifact import Artifact
from stridewise.core.probing import LINKS_PER_ITERATION, ProbePlan
from stridewise.machine import require_memory
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.measure import cache_levels
from stridewise.runtime_bench.measure.cache_levels import Ring
from stridewise.runtime_bench.profiles.ceilings import Ceilings, Point
from stridewise.runtime_bench.runtime.kernel import Kernel

# Long beside a launch, and short enough that some samples meet no other load.
_SAMPLE_SECONDS = 0.002
# A shared machine is slow for seconds at a time, so each figure is the best of several visits.
_VISITS = 4
_VISIT_SECONDS = 0.012
_TOO_SLOW_TO_REVISIT = 0.05
_ALIGNMENT_BYTES = 2**21


class _Loaded:
    """A probe kernel, with its data resident on the device."""

    def __init__(self, kernel: Kernel, data: torch.Tensor) -> None:
        self.kernel, self.clock = kernel, kernel.clock
        self._data = self.clock.resident(len(kernel.artifact.manifest.interface.inputs) - 1, data)

    def bind(self, plan: ProbePlan[int] | None) -> Call:
        plans = [torch.tensor(plan, dtype=torch.int32, device="cpu")] if plan else []
        return self.clock.call_on([*(self.clock.resident(0, each) for each in plans), self._data])


class _Probe:
    """One kernel under one plan, and its best time so far."""

    def __init__(self, loaded: _Loaded, plan: ProbePlan[int] | None, launch: float) -> None:
        """Start at `plan.turns`, the fewest loop iterations that cover the working set.

        `launch` is the overhead of a launch, in seconds.
        """
        self._loaded, self._plan, self._launch, self._best = loaded, plan, launch, math.inf

    def visit(self) -> None:
        """Time the probe again, with more iterations whenever a call proves too short to time.

        Every visit checks this, since a stall can make a short call look long enough.
        """
        if _TOO_SLOW_TO_REVISIT < self._best < math.inf:
            return
        most = self._loaded.clock.most_iterations
        while True:
            self._best = min(self._best, *_samples(self._loaded.bind(self._plan), _VISIT_SECONDS))
            seconds = max(self._best - self._launch, self._launch / 4)
            if seconds > _SAMPLE_SECONDS / 2 or not self._plan or self._plan.turns >= most:
                return
            turns = min(self._plan.turns * math.ceil(_SAMPLE_SECONDS / seconds), most)
            self._plan, self._best = self._plan._replace(turns=turns), math.inf

    def turn_ns(self) -> float:
        # A launch that was timed under load must not inflate the rate.
        seconds = max(self._best - self._launch, 0.9 * self._best)
        return 1e9 * seconds / (self._plan.turns if self._plan else 1)

    def rate(self) -> float:
        """Return the best rate so far: GFLOP/s, or GB/s for a probe with no flops."""
        (dispatch,) = self._loaded.kernel.dispatches
        return (dispatch.flops or dispatch.bytes or 0) / self.turn_ns()


def _samples(call: Call, seconds: float) -> list[float]:
    call()
    samples, deadline = list[float](), time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return samples


def measure_ceilings(artifacts: Sequence[Artifact], device: str | None) -> Ceilings:
    """Run the compiled probes, and return the device's peak rates, latencies and cache sizes."""
    kernels = {artifact.manifest.name: Kernel(artifact, device) for artifact in artifacts}
    fma, read, chase = (kernels[name] for name in (probing.FMA, probing.READ, probing.CHASE))
    target = read.artifact.manifest.target
    require_memory(2 * probing.largest_bytes(target), "the probes")
    ones = torch.ones(_data_elements(read), dtype=torch.float32, device="cpu")
    start = torch.full((_data_elements(fma),), 0.5, dtype=torch.float32, device="cpu")
    links = _aligned_zeros(_data_elements(chase))

    idle = _samples(_Loaded(chase, links).bind(ProbePlan(0, 0, 0, 0)), 5 * _VISIT_SECONDS)
    launch = min(idle)
    peak = _Probe(_Loaded(fma, start), ProbePlan(1, 0, 0, 0), launch)
    copy = _Probe(_Loaded(kernels[probing.COPY], ones[: len(ones) // 2]), None, launch)
    reading, plans = _Loaded(read, ones), probing.read_plans(target)
    reads = {size: _Probe(reading, plan, launch) for size, plan in plans}
    shared = matrix = dots = None
    if kernel := kernels.get(probing.DOT):
        words = torch.arange(_data_elements(kernel), dtype=torch.int32, device="cpu")
        dots = _Probe(_Loaded(kernel, words), ProbePlan(1, 0, 0, 0), launch)
    if kernel := kernels.get(probing.MATRIX):
        loaded = _Loaded(kernel, ones[: probing.GPU_THREADS].half())
        matrix = _Probe(loaded, ProbePlan(1, 0, 0, 0), launch)
    if kernel := kernels.get(probing.SHARED):
        size = probing.SHARED_ELEMENTS
        shared = _Probe(_Loaded(kernel, ones[:size]), ProbePlan(1, size - 1, size // 2, 0), launch)
    _visit([copy, *reads.values(), *filter(None, [shared, matrix, dots])], peak)

    curve = tuple(Point(size, probe.rate()) for size, probe in reads.items())
    latencies = _latencies(chase, links, cache_levels.link_rings(links.numpy()), launch, peak)
    caches = cache_levels.implied_caches(latencies)
    rings = cache_levels.link_stripes(links.numpy(), caches[0] if caches else 2**15)
    stripes = _latencies(chase, links, rings, launch, peak)
    return Ceilings(
        device=fma.device.name_for(target),
        target=target.name,
        threads=fma.device.threads(),
        measured=datetime.now(UTC).isoformat(timespec="seconds"),
        peak_gflops=peak.rate(),
        dram_gbps=max(curve[-1].value, copy.rate()),
        copy_gbps=copy.rate(),
        shared_gbps=shared.rate() if shared else None,
        launch_us=1e6 * statistics.median(idle),
        cache_bytes=cache_levels.with_last_level(caches, curve),
        cache_line_bytes=cache_levels.implied_line(stripes),
        read_gbps=curve,
        latency_ns=latencies,
        stride_ns=stripes,
        matrix_gflops=matrix.rate() if matrix else None,
        integer_gops=dots.rate() if dots else None,
    )


def _visit(probes: list[_Probe], peak: _Probe) -> None:
    """Time each probe several times, and `peak` after each, as most kernels are held against it."""
    for probe in probes * _VISITS:
        probe.visit()
        peak.visit()


def _data_elements(kernel: Kernel) -> int:
    return kernel.artifact.manifest.interface.inputs[-1].elements


def _aligned_zeros(elements: int) -> torch.Tensor:
    """Return int32 zeros that start on a 2 MiB boundary.

    Zen predicts an L1 way from a hash of the address, which collides across a round boundary.
    """
    spare = torch.zeros(elements + _ALIGNMENT_BYTES // 4, dtype=torch.int32, device="cpu")
    return spare[-spare.data_ptr() % _ALIGNMENT_BYTES // 4 :][:elements]


def _latencies(
    kernel: Kernel, links: torch.Tensor, rings: dict[int, Ring], launch: float, peak: _Probe
) -> tuple[Point, ...]:
    loaded = _Loaded(kernel, links)
    probes = {
        size: _Probe(loaded, ProbePlan(-(-length // LINKS_PER_ITERATION), 0, 0, start), launch)
        for size, (start, length) in rings.items()
    }
    _visit([*probes.values()], peak)
    return tuple(Point(size, p.turn_ns() / LINKS_PER_ITERATION) for size, p in probes.items())
