"""Verifies one compiled kernel, times it beside its peers, and times each of its launches."""

import copy
import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch

from stridewise.core.artifact import Dispatch, Manifest
from stridewise.core.serialization import to_json
from stridewise.errors import DeviceError, OutOfRangeError, UnsupportedError
from stridewise.machine import require_memory
from stridewise.passes.frontend.model import Model
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import random_tensors
from stridewise.progress import doing
from stridewise.runtime_bench.devices.clock import Call, Clock
from stridewise.runtime_bench.devices.device_tensor import DeviceTensor
from stridewise.runtime_bench.measure import expectation
from stridewise.runtime_bench.measure.environment import describe_environment
from stridewise.runtime_bench.measure.expectation import Expectation
from stridewise.runtime_bench.measure.known_ceilings import known_ceilings
from stridewise.runtime_bench.measure.peers import (
    ON_TORCHS_THREADS,
    YARDSTICK,
    torch_peer,
    yardstick_for,
)
from stridewise.runtime_bench.measure.recording import record
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds, without_warm_up
from stridewise.runtime_bench.measure.verification import Verdict
from stridewise.runtime_bench.profiles import results
from stridewise.runtime_bench.profiles.ceilings import EXTRA, Ceilings
from stridewise.runtime_bench.profiles.memory import lifetimes_in
from stridewise.runtime_bench.profiles.occupancy import occupancy_of
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult, KernelResult, Timing
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.precision import allows_tf32

_TRACED_CALLS = range(3, 41)
_TRANSFER_EFFORT = Effort(seconds=0.01, rounds=2)
# Bytes for each element while verifying: the float64 reference and what is derived from it.
VERIFYING_BYTES = 32


def require_room_to_verify(signature: Signature) -> None:
    """Raise unless the host has memory for the case's tensors and their float64 reference."""
    tensors = (*signature.arguments, *signature.results)
    references = VERIFYING_BYTES * sum(spec.elements for spec in signature.results)
    needed = 2 * sum(spec.nbytes for spec in tensors) + references
    require_memory(needed, "the tensors and their float64 reference")


def check(kernel: Kernel, signature: Signature, inputs: Sequence[torch.Tensor]) -> Verdict:
    """Run `kernel` on `inputs`, and compare its results with the signature's reference."""
    return expectation.computed_expectation(kernel, signature, inputs).check(kernel)


def inputs_and_expectation(
    kernel: Kernel, subject: Signature | Model | None, given: Sequence[torch.Tensor] | None = None
) -> tuple[Sequence[torch.Tensor], Expectation | None]:
    """Return the inputs to time a kernel on, `given` or made up, and what to verify it against."""
    if subject:
        inputs = kernel.placed(subject.sample_args()) if given is None else given
        return inputs, expectation.computed_expectation(kernel, subject, inputs)
    stored = expectation.stored_expectation(kernel)
    if given is None:
        specs = kernel.artifact.manifest.interface.inputs
        given = stored.inputs if stored else kernel.placed(random_tensors(specs, seed=0))
    return given, stored


def timed_call(kernel: Kernel, inputs: Sequence[torch.Tensor]) -> Call:
    """Return the call of `kernel` on `inputs` that is timed, as its device's clock defines it."""
    if not kernel.artifact.manifest.interface.updates:
        return kernel.clock.timed_call(kernel.run, inputs)
    own = expectation.with_own_updates(kernel, inputs)

    def run_or_start_over(tensors: Sequence[torch.Tensor]) -> None:
        """Call the kernel. A position that counts the calls will leave its cache at some point."""
        try:
            kernel.run(tensors)
        except OutOfRangeError:
            kernel.reset()
            for at in kernel.artifact.manifest.interface.updated:
                tensors[at].copy_(inputs[at])
            kernel.run(tensors)

    return kernel.clock.timed_call(run_or_start_over, own)


def copy_rows(kernel: Kernel, given: Sequence[torch.Tensor]) -> list[KernelResult]:
    """Return a row for each argument that a call has to copy first, with that copy's time."""
    rows, device = [], kernel.session.torch_device
    for parameter, tensor in zip(kernel.fitted_to(given).inputs, given):
        if type(tensor) is not DeviceTensor and not parameter.fits(tensor, device):
            copying = {"": partial(parameter.conform, tensor, device)}
            timing = time_in_rounds(copying, _TRANSFER_EFFORT, pause=False)[""]
            dispatch = Dispatch.over(f"copy of {parameter.label}", "copy", [parameter.spec] * 2)
            rows.append(KernelResult(dispatch, thinned(timing.samples), runs_in="torch"))
    return rows


def measure(
    kernel: Kernel,
    expected: Signature | Expectation | None,
    inputs: Sequence[torch.Tensor],
    effort: Effort,
    peers: Mapping[str, Call],
    ceilings: Ceilings | None = None,
    given: Sequence[torch.Tensor] | None = None,
) -> CaseResult:
    """Verify `kernel`, and if it is right, time it beside `peers` and time each of its launches.

    With nothing to verify against, the error stays unmeasured. A simulated device is not timed.
    `given` are the inputs as the user has them, which each timed call may have to copy.
    """
    manifest, session, clock = kernel.artifact.manifest, kernel.session, kernel.clock
    signature = signature_from_json(manifest.signature) if manifest.signature else None
    if isinstance(expected, Signature):
        expected = expectation.computed_expectation(kernel, expected, inputs)
    doing(f"Verifying {manifest.name}")
    verdict = expectation.thorough_verdict(kernel, expected) if expected else Verdict(None)
    case = replace(
        results.describe_compiled(manifest),
        error=verdict.error,
        flops=signature.flops if signature else _known_flops(manifest),
        kernels=kernel_results(kernel),
        tf32=has_tf32_gemms(manifest),
        lifetimes=() if signature else lifetimes_in([manifest]),
    )
    if kernel.device.simulated:
        if not expected:
            kernel.run(expectation.with_own_updates(kernel, inputs))
        case = replace(case, kernels=kernel_results(kernel), simulated=True)
    if verdict.fault:
        return replace(case, status="wrong", reason=verdict.fault)
    if case.simulated:
        return case
    doing(f"Timing {manifest.name}")
    copies = copy_rows(kernel, given) if given and kernel.device.is_host else []
    calls = {results.DIRECT: timed_call(kernel, given if given and copies else inputs), **peers}
    inputs = expectation.with_own_updates(kernel, inputs)
    if not signature and results.EAGER in peers:
        calls |= yardstick_for(kernel.device)
    pause = clock.needs_pause(set(peers) <= ON_TORCHS_THREADS)
    with session.lock, torch.no_grad(), clock.fair_to_torch():
        with clock.watching(effort.most_calls) as watched:
            timings = time_in_rounds(calls, effort, pause)
        if watched:
            times = [without_warm_up(each, timings[results.DIRECT]) for each in watched]
        else:
            times = _captured(clock, inputs, timings[results.DIRECT], effort)
        if clock.device_timer and results.EAGER in peers:
            # Without the right to profile a GPU, the whole calls' times still stand.
            with suppress(DeviceError):
                case = replace(case, eager_kernels_us=clock.device_timer(peers[results.EAGER]))
        if transfer := clock.transfer(inputs):
            transfers = time_in_rounds({"": transfer}, _TRANSFER_EFFORT, pause=False)
            case = replace(case, transfer_us=transfers[""].median_us)
    kernels, yardstick = kernel_results(kernel, times, ceilings), timings.pop(YARDSTICK, None)
    case = replace(case, timings=timings, kernels=(*copies, *kernels), yardstick=yardstick)
    if not case.is_whole_model:
        return case
    with session.lock, torch.no_grad():
        return replace(case, recording=record(calls[results.DIRECT], [clock], case))


def kernel_results(
    kernel: Kernel, times: Sequence[list[float]] = (), ceilings: Ceilings | None = None
) -> tuple[KernelResult, ...]:
    """Return a result for each launch, with the last call's counters if the device has any."""
    manifest = kernel.artifact.manifest
    return tuple(
        KernelResult(
            dispatch,
            thinned(samples),
            ceilings.roof_of(dispatch) if ceilings else None,
            counters,
            occupancy_of(dispatch, manifest.target),
        )
        for dispatch, samples, counters in zip_longest(
            manifest.dispatches, times, kernel.session.counters
        )
    )


def has_tf32_gemms(manifest: Manifest) -> bool:
    """Return whether the program has an f32 GEMM or convolution, and allows it to use TF32."""
    gemms = (each for each in manifest.dispatches if each.schedule)
    in_f32 = any(each.operands[0].dtype == "float32" for each in gemms)
    return in_f32 and allows_tf32(manifest.options)


def thinned(samples: list[float] | None) -> Timing | None:
    """Return a timing of at most 41 evenly spaced samples, or None if there are none."""
    return Timing((tuple(samples[:: len(samples) // _TRACED_CALLS.stop + 1]),)) if samples else None


def _captured(
    clock: Clock[Any], inputs: Sequence[torch.Tensor], whole: Timing, effort: Effort
) -> list[list[float]]:
    """Return each launch's times, from calls of their own, where they could not be watched."""
    if clock.is_one_launch():
        return [whole.samples]
    wanted = int(effort.seconds / 3 * 1e6 / whole.median_us)
    return clock.time_kernels(inputs, min(max(wanted, _TRACED_CALLS[0]), _TRACED_CALLS[-1]))


def _known_flops(manifest: Manifest) -> int | None:
    return sum(dispatch.flops or 0 for dispatch in manifest.dispatches) or None


def profile_kernel(
    kernel: Kernel, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Profile:
    """Verify and time `kernel` beside eager torch, on the given arguments or on samples."""
    if kernel.artifact.manifest.interface.state:
        kernel = copy.deepcopy(kernel)
    given, raw, example = None, None, kernel.artifact.manifest.sizes
    if args is not None or kwargs is not None:
        given = kernel.placed(raw := kernel.checked(args or (), dict(kwargs or {})))
    if kernel.sizer:
        kernel = kernel.at(example) if given is None else kernel.sized_for(given)
    manifest, effort = kernel.artifact.manifest, Effort()
    signature = signature_from_json(manifest.signature) if manifest.signature else None
    subject = signature or kernel.model
    inputs, expected = inputs_and_expectation(kernel, subject, given)
    peers, simulated = {}, kernel.device.simulated
    if subject and expected and not simulated and not (signature and signature.shares_binary):
        try:
            peers = torch_peer(results.EAGER, kernel, subject, expected)
        except (UnsupportedError, RuntimeError) as error:
            warnings.warn(f"torch is not timed: {error}", stacklevel=3)
    ceilings = ceilings_of(kernel)
    case = measure(kernel, expected, inputs, effort, peers, ceilings, raw)
    return profile_of(
        case, results.code_of(manifest, kernel.session.annotated), kernel, effort, ceilings
    )


def ceilings_of(kernel: Kernel) -> Ceilings | None:
    """Return the roofline ceilings of the device that `kernel` runs on, probing it if need be."""
    target = kernel.artifact.manifest.target
    return known_ceilings(target, kernel.device.uri, logging.getLogger("stridewise").info)


def profile_of(
    case: CaseResult, code: CaseCode, kernel: Kernel, effort: Effort, ceilings: Ceilings | None
) -> Profile:
    """Return the profile of one case, which ran on the device of `kernel`."""
    manifest = kernel.artifact.manifest
    device = kernel.device.name_for(manifest.target)
    extras = {EXTRA: {device: to_json(ceilings)}} if ceilings else {}
    environment = describe_environment(kernel.device, device, kernel.target, manifest.flags, effort)
    return Profile(environment, [case], {case.key: code}, extras=extras)
