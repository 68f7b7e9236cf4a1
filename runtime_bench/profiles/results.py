"""The data model of a run's results. What was not measured is None.

A case is one problem or model of a workload. A way of calling is one implementation of it that is
timed, such as ours or torch's. A round times each way once, for several samples.

Profiles store these classes by field name: add fields with defaults, and never rename one. This
module must import neither torch nor IREE.
"""

import hashlib
import itertools
import json
import math
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from stridewise.core.artifact import Dispatch, Glossary, Listing, Manifest, Stage, plain_symbol
from stridewise.core.sizes import Symbol
from stridewise.runtime_bench.profiles.ceilings import Roof
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.occupancy import Occupancy
from stridewise.runtime_bench.profiles.units import counted

Status = Literal["ok", "wrong", "failed", "skipped"]
# The statuses as users see them. "unverified" is stored as "ok" with no error.
STANDINGS = ("ok", "unverified", "wrong", "failed", "skipped")
# The ops of cases that have no signature.
MODEL, STEP = "model", "step"

# Ways of calling a case. DIRECT is ours, and EAGER is torch's own kernel on the same tensors.
DIRECT = "direct"
EAGER = "eager"

# Beyond this spread, threads were waiting for cores.
NOISY_SPREAD = 0.5
# Shorter launches vary that much on a quiet machine too.
_STEADY_US = 100

ON_THE_HOST = "on the host"
# A name is the op, then sizes or a digest. IREE's own start with the function and a number.
_OP_IN_NAME = re.compile(r"(?:.*dispatch_\d+_)?(.*?)(?:_\d.*|_[0-9a-f]{8})?", re.DOTALL)


def standing_of(status: Status, error: float | None) -> str:
    """Return the status to show to users, where "ok" with no measured error is "unverified"."""
    return "unverified" if status == "ok" and error is None else status


@dataclass(frozen=True)
class Timing:
    """The microseconds that each call took, grouped by round and without the warm-up.

    The ways of calling a case take turns, round by round.
    """

    rounds: tuple[tuple[float, ...], ...]

    def __bool__(self) -> bool:
        """Return whether there are any samples, so that an empty timing counts as none."""
        return any(self.rounds)

    @cached_property
    def samples(self) -> list[float]:
        """The samples of all rounds, in the order in which they were taken."""
        return [sample for samples in self.rounds for sample in samples]

    @cached_property
    def median_us(self) -> float:
        """The median over the samples of all rounds."""
        return statistics.median(self.samples)

    def percentile_us(self, percent: float) -> float:
        """Return the sample nearest to a percentile, from 0 to 100."""
        ordered = sorted(self.samples)
        return ordered[round(percent / 100 * (len(ordered) - 1))]

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        return (self.percentile_us(75) - self.percentile_us(25)) / (self.median_us or 1)


@dataclass(frozen=True)
class Recorded:
    """The time of one call by torch, from a trace that was taken elsewhere."""

    each_us: float
    device: str
    # Whether it is an even share of calls that computed two gradients at once.
    shared: bool = False


@dataclass(frozen=True)
class Span:
    """A launch, or an op in torch, within a recorded call."""

    # Its place among the case's `kernels`.
    row: int
    start_us: float
    length_us: float


@dataclass(frozen=True)
class Recording:
    """One call as it happened. Between its spans, the host was at work."""

    length_us: float
    spans: tuple[Span, ...]

    @property
    def gaps(self) -> list[tuple[float, float]]:
        """The start and the length of each stretch that no span covers."""
        ends = [0, *(span.start_us + span.length_us for span in self.spans)]
        starts = [*(span.start_us for span in self.spans), self.length_us]
        return [(end, start - end) for end, start in zip(ends, starts) if start > end]


@dataclass(frozen=True)
class Lifetime:
    """A tensor that a call makes, and the first and the last launch in which it is alive."""

    # The module, or else the kernel, that writes it.
    origin: str
    nbytes: int
    first: int
    last: int


@dataclass(frozen=True)
class KernelResult:
    """The measurements of one kernel launch in a call.

    Layers that share a kernel each have their own result.
    """

    dispatch: Dispatch
    timing: Timing | None = None
    roof: Roof | None = None
    # Only the simulator gives these.
    counters: Counters | None = None
    occupancy: Occupancy | None = None
    # In a step: "forward" or "backward". A row there may also be an op that is left to torch, or
    # the host's time around the kernels.
    phase: str | None = None
    runs_in: Literal["kernel", "torch", "host"] = "kernel"

    @property
    def kind(self) -> str:
        """The dispatch's kind, or "torch" or "host" for a row that is not a kernel."""
        return self.dispatch.kind if self.runs_in == "kernel" else self.runs_in

    @property
    def op(self) -> str:
        """The name of the op, which is the kernel's name without its sizes or digest."""
        if self.runs_in == "host":
            return ON_THE_HOST
        match = _OP_IN_NAME.fullmatch(self.dispatch.name)
        return match[1] if match else self.dispatch.name

    @property
    def roofline(self) -> float | None:
        """The least time that the device's ceilings allow, as a fraction of the median."""
        return self.roof.least_us / self.median_us if self.roof and self.median_us else None

    @property
    def median_us(self) -> float | None:
        """The launch's median time, or None if it was not timed."""
        return self.timing.median_us if self.timing else None


@dataclass(frozen=True)
class CaseResult:
    """The status, timings and kernels of one case.

    `key` is equal for the same problem in any run. `name` is for people, and may repeat.
    """

    key: str
    name: str
    op: str
    status: Status
    # Why the status is not "ok".
    reason: str | None = None
    # How often the workload holds this case.
    count: int = 1
    # The words after `stridewise run` that run this case alone, where there are any.
    command: tuple[str, ...] | None = None
    signature: Mapping[str, Any] | None = None
    # Relative L2 error against float64.
    error: float | None = None
    flops: int | None = None
    bytes: int | None = None
    # By way of calling: direct, eager, and perhaps stock, compile or inductor.
    timings: Mapping[str, Timing] = field(default_factory=dict)
    # The time to copy the arguments to a GPU and the results back, which `timings` leaves out.
    transfer_us: float | None = None
    kernels: tuple[KernelResult, ...] = ()
    compile_seconds: float | None = None
    # The memory plan: the arena, and what its tensors would take if none shared space.
    arena_bytes: int | None = None
    intermediate_bytes: int | None = None
    # Set where it differs from the environment's, as on a cluster.
    device: str | None = None
    # Whether it ran on the GPU simulator, which times nothing.
    simulated: bool = False
    # Whether it has f32 matmuls or convolutions that were allowed TF32, ours and torch's alike.
    tf32: bool = False
    # The dynamic sizes, with their ranges. Each one's `example` is the value measured.
    sizes: tuple[Symbol, ...] = ()
    recorded: Recorded | None = None
    glossary: Glossary = field(default_factory=Glossary)
    # The reference for drift: a constant piece of torch's work, timed in the same rounds. An edit
    # to a model cannot change it.
    yardstick: Timing | None = None
    # On a GPU, torch's kernels together by the device's clock, without the cost of calling them.
    eager_kernels_us: float | None = None
    recording: Recording | None = None
    lifetimes: tuple[Lifetime, ...] = ()

    @property
    def standing(self) -> str:
        """The status as users see it, which tells "unverified" apart from "ok"."""
        return standing_of(self.status, self.error)

    @property
    def is_whole_model(self) -> bool:
        """Whether the case is a model or a training step, and not a single op."""
        return self.op in (MODEL, STEP)

    @property
    def widest_spread(self) -> float:
        """The largest relative interquartile range among all the ways of calling."""
        return max((timing.spread for timing in self.timings.values() if timing), default=0)

    @property
    def is_noisy(self) -> bool:
        """Whether any timing varies so much that the machine must have been busy."""
        return self.widest_spread > NOISY_SPREAD

    @property
    def saved_us(self) -> float | None:
        """The time that our kernels would save over all the calls recorded in a trace."""
        if not (self.recorded and self.median_us):
            return None
        return self.count * (self.recorded.each_us - self.median_us)

    @property
    def ranges(self) -> str:
        """A text that gives each dynamic size's measured value and its range."""
        return ", ".join(f"{size} = {size.example} ({size.range})" for size in self.sizes)

    @property
    def median_us(self) -> float | None:
        """The median time of our direct call, or None unless the status is "ok".

        A wrong result has no time worth ranking.
        """
        timing = self.timings.get(DIRECT)
        return timing.median_us if timing and self.status == "ok" else None

    @property
    def spread(self) -> float | None:
        """The relative interquartile range of our direct call, or None if it has no median."""
        return None if self.median_us is None else self.timings[DIRECT].spread

    @property
    def gflops(self) -> float | None:
        """The problem's operations over the median time, in GFLOP/s."""
        return self.flops / self.median_us / 1e3 if self.flops and self.median_us else None

    @property
    def gbps(self) -> float | None:
        """The bytes of the arguments, weights and results over the median time, in GB/s."""
        return self.bytes / self.median_us / 1e3 if self.bytes and self.median_us else None

    @cached_property
    def kernels_us(self) -> float | None:
        """The sum of the kernels' medians."""
        return sum(kernel.median_us or 0 for kernel in self.kernels) or None

    @property
    def kernel_speed(self) -> float | None:
        """Torch's kernel time over ours, by the device's clock. Above 1, ours are faster."""
        ours, theirs = self.kernels_us, self.eager_kernels_us
        return theirs / ours if ours and theirs and self.status == "ok" else None

    @cached_property
    def _fastest_us(self) -> dict[str, float]:
        timed = sorted((k.median_us, k.dispatch.name) for k in self.kernels if k.median_us)
        return {name: us for us, name in reversed(timed)}

    def is_disturbed(self, kernel: KernelResult) -> bool:
        """Return whether a launch's times scatter, or are twice the same kernel's elsewhere."""
        if not kernel.timing or kernel.runs_in != "kernel" or kernel.timing.median_us < _STEADY_US:
            return False
        is_outlier = kernel.timing.median_us > 2 * self._fastest_us[kernel.dispatch.name]
        return is_outlier or kernel.timing.spread > NOISY_SPREAD

    def share_of(self, kernel: KernelResult) -> float | None:
        """Return a kernel's fraction of the time spent in this case's kernels."""
        if kernel.median_us is None or not self.kernels_us:
            return None
        return kernel.median_us / self.kernels_us

    @property
    def copy_share(self) -> float | None:
        """The fraction of the kernels' time that goes to moving data, if all of that was timed."""
        copies = [self.share_of(k) for k in self.kernels if k.dispatch.kind == "copy"]
        return sum(filter(None, copies), 0.0) if self.kernels_us and None not in copies else None

    @property
    def roofline(self) -> float | None:
        """The time-weighted mean of the roofline fractions of the kernels that have one."""
        known = [(k.roofline, k.median_us or 0) for k in self.kernels if k.roofline is not None]
        if not known or self.status != "ok":
            return None
        return sum(fraction * us for fraction, us in known) / sum(us for _, us in known)

    def speed_against(self, way: str = EAGER) -> float | None:
        """Return the median of another way of calling over ours. Above 1, we are faster."""
        other = self.timings.get(way)
        return other.median_us / self.median_us if other and self.median_us else None


def timeline_of(case: CaseResult) -> Recording:
    """Return a case's recorded call, or if it has none its launches' medians end to end."""
    if case.recording:
        return case.recording
    timed = [(row, k.median_us) for row, k in enumerate(case.kernels) if k.median_us]
    timed = [(row, us) for row, us in timed if 0 < us < math.inf]
    starts = itertools.accumulate((us for _, us in timed), initial=0.0)
    spans = tuple(Span(row, start, us) for (row, us), start in zip(timed, starts))
    return Recording(case.median_us or 0, spans)


def describe_case(name: str, signature: Mapping[str, Any] | None) -> CaseResult:
    """Return a result that holds only a case's identity, to be filled in as the case runs."""
    identity = json.dumps(signature or name, sort_keys=True)
    key = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return CaseResult(key, name, signature["op"] if signature else MODEL, "ok", signature=signature)


def describe_compiled(manifest: Manifest) -> CaseResult:
    """Return a result with what the compiler knows about a case, but without its kernels."""
    plan = manifest.plan
    weights = (plan.storages[number] for number in plan.resident) if plan else ()
    tensors: list[Any] = [*manifest.interface.inputs, *manifest.interface.outputs]
    tensors += (each for each in weights if isinstance(each.nbytes, int))
    return replace(
        describe_case(manifest.name, manifest.signature),
        bytes=sum(each.nbytes for each in tensors),
        arena_bytes=manifest.arena_bytes,
        intermediate_bytes=manifest.intermediate_bytes,
        sizes=manifest.dynamic_dims,
        glossary=manifest.glossary,
    )


def code_of(manifest: Manifest, annotated: Mapping[str, str] | None = None) -> "CaseCode":
    """Return the IR and the assembly that a manifest holds, or any `annotated` PTX in its place."""
    listings = {
        name: replace(each, assembly=(annotated or {}).get(plain_symbol(name), each.assembly))
        for name, each in manifest.listings.items()
    }
    return CaseCode(manifest.stages, listings)


@dataclass(frozen=True)
class CaseCode:
    """The bulky text behind a case: the IR after each pass, and each kernel by name."""

    stages: tuple[Stage, ...] = ()
    listings: Mapping[str, Listing] = field(default_factory=dict)


@dataclass(frozen=True)
class Environment:
    """The device, software versions and settings that all the cases of a run share."""

    device: str
    target: str
    threads: int
    # The versions of stridewise, IREE, torch and Python.
    versions: Mapping[str, str]
    flags: tuple[str, ...]
    timing_method: str
    # The start of the run, in ISO 8601.
    started: str
    # The options of `stridewise run` that every case shares, such as ("--target", "vulkan").
    options: tuple[str, ...] = ()
    simulated: bool = False
    # False for a view of a bundle.
    ran: bool = True

    @property
    def title(self) -> tuple[str, ...]:
        """The phrases that head a report of the run, such as its device, target and threads."""
        if not self.ran:
            return self.target, "compiled, not run"
        last = "not timed" if self.simulated else counted(self.threads, "thread")
        return self.device, self.target, last
