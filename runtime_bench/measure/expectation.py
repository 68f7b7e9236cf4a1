"""Inputs with their reference results, and the checks of a kernel against them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from stridewise.core.spec import TensorSpec
from stridewise.errors import UnsupportedError
from stridewise.formats.bundle import contents
from stridewise.passes.frontend.model import Model, in_float64
from stridewise.passes.frontend.references import unpack_reference
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import empty, torch_dtype
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, Verdict, poisoned, verify
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.parts import Compiled
from stridewise.runtime_bench.runtime.precision import uses_tf32

# For results that large inputs would take out of their type's range.
_SMALL_SCALE = 0.01
_BEHIND_TORCH, _MOST_NOISE = 10, 0.25
# A result that torch itself misses by this much is zero but for rounding.
_ALL_ROUNDING = 0.1


@dataclass(frozen=True)
class Expectation:
    """Inputs, and the reference results that any way of computing a case must match."""

    inputs: Sequence[torch.Tensor]
    results: Sequence[torch.Tensor]
    # A long chain of ops may be further from float64 than its dtype alone would allow.
    least_tolerance: float = 0
    # The source of the results, which can also give references for other inputs.
    subject: Signature | Model | None = None

    def judge(self, results: Sequence[torch.Tensor], tf32: bool = False) -> Verdict:
        """Compare `results` with the references."""
        return verify(results, self.results, self.least_tolerance, tf32)

    def check(self, kernel: Kernel) -> Verdict:
        """Run `kernel` on the inputs, and compare its results with the references."""
        return self.judge_for(
            kernel, run_on_poison(kernel, self.inputs), uses_tf32(kernel.artifact)
        )

    def judge_for(self, kernel: Kernel, results: Sequence[torch.Tensor], tf32: bool) -> Verdict:
        """Judge any way of computing what `kernel` does, allowing for a quantized model's steps."""
        verdict = self.judge(results, tf32)
        if not (verdict.fault and verdict.error and any(d.is_integer for d in kernel.dispatches)):
            return verdict
        if isinstance(self.subject, Model):
            return verify(results, self.results, self.subject.rounding_noise(*self.inputs), tf32)
        # A bundle has no model with which to tell a fault from a rounding that went the other way.
        return verdict if self.subject or verdict.error > _MOST_NOISE else Verdict(None)


def run_on_poison(kernel: Kernel, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run `kernel` with its outputs and working memory poisoned, so that a missed write shows."""
    session = kernel.session
    specs = () if session.manifest.interface.counts else session.manifest.interface.outputs
    outputs = [poisoned(empty(spec, session.torch_device)) for spec in specs]
    session.poison()
    kernel.reset()
    return kernel.run(with_own_updates(kernel, inputs), outputs)


def with_own_updates(kernel: Kernel, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the inputs with a clone of each that `kernel` updates, so that the caller's stay."""
    updated = kernel.artifact.manifest.interface.updated
    return [tensor.clone() if at in updated else tensor for at, tensor in enumerate(inputs)]


def verdict_on_part(part: Compiled, inputs: Sequence[torch.Tensor]) -> Verdict:
    """Verify one compiled part of a step against float64.

    A gradient may be a sum that cancels, so a result passes if it is about as near as torch's own.
    """
    try:
        references = in_float64(part.in_torch, with_own_updates(part.kernel, inputs))
    except UnsupportedError:
        return Verdict(None)
    kernel, errors = part.sized, [0.0]
    torchs = cache(lambda: part.in_torch(*with_own_updates(kernel, inputs)))
    bounds = MODEL_TOLERANCE, uses_tf32(kernel.artifact)
    outputs = kernel.artifact.manifest.written
    for at, (result, reference) in enumerate(zip(run_on_poison(kernel, inputs), references)):
        ours = verify([result], [reference], *bounds)
        if ours.fault:
            theirs = verify([torchs()[at]], [reference], *bounds)
            if theirs.fault and (theirs.error or math.inf) > _ALL_ROUNDING:
                continue
            if (ours.error or math.inf) > _BEHIND_TORCH * (theirs.error or 0):
                return Verdict(ours.error, f"in {outputs[at].name} of {kernel.name}, {ours.fault}")
        errors.append(ours.error or 0)
    return Verdict(max(errors))


def thorough_verdict(kernel: Kernel, expected: Expectation) -> Verdict:
    """Verify `kernel` on the expected inputs, and then on inputs with a non-zero mean.

    Zero-mean inputs hide sums that stall, overflow or cancel. The others may suit a model badly, so
    a model's failure on them counts only where torch's own result does much better.
    """
    verdict, subject = expected.check(kernel), expected.subject
    first = next((tensor for tensor in expected.inputs if tensor.is_floating_point()), None)
    if verdict.fault or not subject or first is None or getattr(subject, "shares_binary", False):
        return verdict
    for scale in getattr(subject, "largest_inputs", Signature.largest_inputs), _SMALL_SCALE:
        inputs = [
            (t + 1) * scale if t.is_floating_point() and t.shape == first.shape else t
            for t in expected.inputs
        ]
        try:
            moved = computed_expectation(kernel, subject, kernel.placed(inputs))
        except UnsupportedError:
            continue
        if all(map(_fits, moved.results, kernel.artifact.manifest.interface.outputs)):
            other = moved.check(kernel)
            if other.fault and not (
                isinstance(subject, Model) and _torch_is_as_far(subject, moved, other)
            ):
                return Verdict(
                    other.error, f"on inputs with a mean and a spread of {scale:g}, {other.fault}"
                )
            break
    return verdict


def _fits(result: torch.Tensor, spec: TensorSpec) -> bool:
    if not (result.is_floating_point() and result.numel()):
        return True
    return bool(result.abs().max() < torch.finfo(torch_dtype(spec.dtype)).max / 2)


def _torch_is_as_far(model: Model, expected: Expectation, ours: Verdict) -> bool:
    with torch.no_grad():
        theirs = expected.judge(model.module().cpu()(*(tensor.cpu() for tensor in expected.inputs)))
    return bool(theirs.fault) or (ours.error or math.inf) < _BEHIND_TORCH * (theirs.error or 0)


def computed_expectation(
    kernel: Kernel, subject: Signature | Model, inputs: Sequence[torch.Tensor]
) -> Expectation:
    """Compute the reference results of `subject` for `inputs`."""
    if isinstance(subject, Model):
        return Expectation(inputs, subject.reference(*inputs), MODEL_TOLERANCE, subject)
    device = kernel.session.reference_device()
    results = subject.reference(*(tensor.to(device) for tensor in inputs))
    return Expectation(inputs, results, subject=subject)


def stored_expectation(kernel: Kernel) -> Expectation | None:
    """Return the inputs and reference results that a model's bundle holds, if it has any."""
    artifact = kernel.artifact
    if artifact.reference is None:
        return None
    inputs, results = unpack_reference(contents(artifact.reference), artifact.manifest.interface)
    return Expectation(kernel.placed(inputs), results, MODEL_TOLERANCE)
