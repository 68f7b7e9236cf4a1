"""Runs one job: compiles or loads it, verifies it, and times it beside its peers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from stridewise.core.artifact import Artifact
from stridewise.errors import StridewiseError, UnsupportedError
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.progress import doing
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.measure import profiling
from stridewise.runtime_bench.measure.expectation import Expectation, computed_expectation
from stridewise.runtime_bench.measure.jobs import Job, Outcome, Settings, failure
from stridewise.runtime_bench.measure.peers import (
    BASELINE,
    COMPILE,
    FBGEMM,
    INDUCTOR,
    STOCK,
    fbgemm_peer,
    require_right,
    torch_peer,
    why_not_timed,
)
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, TF32_TOLERANCE
from stridewise.runtime_bench.profiles.results import EAGER, CaseResult, Timing, code_of
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.precision import uses_tf32

_FAILURES = (StridewiseError, MemoryError, RuntimeError)
# Gives the calls to time beside ours, and the names of the peers that have none.
_FindPeers = Callable[
    [Job, Kernel, Settings, Sequence[torch.Tensor], Expectation | None],
    tuple[dict[str, Call], list[str]],
]


def run_job(
    job: Job,
    settings: Settings,
    built: Artifact | None = None,
    find_peers: _FindPeers | None = None,
) -> Outcome:
    """Run one job, and return its result and its code. A failure is a result, and not raised."""
    try:
        if job.step:
            case, code = _run_step(job, settings)
        else:
            case, code = _run_kernel(job, settings, built, find_peers or _peers)
    except _FAILURES as error:
        return _failed(job, settings, error), None
    known = job.case
    case = replace(case, key=known.key, name=known.name, count=known.count, command=known.command)
    return replace(case, recorded=job.recorded), code


def _failed(job: Job, settings: Settings, error: Exception) -> CaseResult:
    return failure(job, settings, str(error) or type(error).__name__)


def _run_step(job: Job, settings: Settings) -> Outcome:
    assert job.step
    started = time.perf_counter()
    with job.step(settings.device, settings.options) as step:
        seconds = time.perf_counter() - started
        case = step.measure(
            settings.effort, settings.ceilings, EAGER in settings.peers, settings.complain
        )
    return replace(case, compile_seconds=seconds), step.code()


def _run_kernel(
    job: Job, settings: Settings, built: Artifact | None, find_peers: _FindPeers
) -> Outcome:
    effort = (job.shares_binary and settings.brief_effort) or settings.effort
    if signature := job.signature:
        profiling.require_room_to_verify(signature)
    doing(f"Compiling {job.name}")
    started = time.perf_counter()
    kernel = Kernel(built or job.built(settings.options), settings.device)
    seconds, code = time.perf_counter() - started, code_of(kernel.artifact.manifest)
    try:
        doing(f"Running {job.name} in torch")
        inputs, expected = profiling.inputs_and_expectation(kernel, signature or job.model)
        for_peers = expected
        if settings.splat is not None and not kernel.device.simulated:
            inputs = [_splatted(tensor, settings.splat) for tensor in inputs]
            if subject := signature or job.model:
                for_peers = computed_expectation(kernel, subject, inputs)
        peers, absent = find_peers(job, kernel, settings, inputs, for_peers)
        case = profiling.measure(kernel, expected, inputs, effort, peers, settings.ceilings)
    except _FAILURES as error:
        return _failed(job, settings, error), code
    if kernel.device.simulated:
        code = code_of(kernel.artifact.manifest, kernel.session.annotated)
    timings = {**case.timings, **dict.fromkeys(absent, Timing(()))}
    return replace(case, compile_seconds=seconds, timings=timings), code


def _splatted(tensor: torch.Tensor, value: float) -> torch.Tensor:
    """Return a float tensor's like, filled with `value`. Integers may be indices, so they stay."""
    if not tensor.is_floating_point():
        return tensor
    return torch.empty_like(tensor).copy_(torch.tensor(value))


def _peers(
    job: Job,
    kernel: Kernel,
    settings: Settings,
    inputs: Sequence[torch.Tensor],
    expected: Expectation | None,
) -> tuple[dict[str, Call], list[str]]:
    """Return the calls of the peers that are right, and the names of those shown as a dash."""
    if kernel.device.simulated:
        return {}, []
    if {COMPILE, INDUCTOR} & set(settings.peers):
        # Cases share their code, and after a few shapes Dynamo would quietly run it eagerly.
        torch.compiler.reset()
    peers: dict[str, Call] = {}
    absent = []
    ways = [way for way in settings.peers if (way == FBGEMM) == job.shares_binary]
    for way in [*[BASELINE] * job.shares_binary, *ways]:
        try:
            if way in (STOCK, BASELINE):
                options = replace(settings.options, stock=way == STOCK, baseline=way == BASELINE)
                other = Kernel(job.built(options), settings.device)
                peers[way] = _rebuilt_peer(other, kernel, inputs, expected)
            elif isinstance(job.signature, ReorderSignature) and expected:
                peers[way] = fbgemm_peer(kernel.clock, job.signature, expected)
            elif (subject := job.signature or job.model) and expected:
                peers |= torch_peer(way, kernel, subject, expected)
            else:
                raise UnsupportedError("the workload holds no torch module")
        except Exception as error:  # Other compilers fail with any kind of error.
            settings.complain(f"{job.name}: {why_not_timed(way, error)}")
            absent += [] if way == EAGER else [way]
    return peers, absent


def _rebuilt_peer(
    other: Kernel, kernel: Kernel, inputs: Sequence[torch.Tensor], expected: Expectation | None
) -> Call:
    # With no reference, it must at least agree with us.
    tolerance = TF32_TOLERANCE if uses_tf32(kernel.artifact) else MODEL_TOLERANCE
    expected = expected or Expectation(inputs, kernel.run(inputs), tolerance)
    require_right(expected.check(other))
    return profiling.timed_call(other, inputs)
