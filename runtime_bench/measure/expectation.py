"""Inputs, and the results that any way of computing a case must give for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stridewise.passes.archive import contents
from stridewise.passes.export.model import Model
from stridewise.passes.export.references import unpack_reference
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import empty
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, Verdict, poisoned, verify
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.precision import uses_tf32


@dataclass(frozen=True)
class Expectation:
    inputs: Sequence[torch.Tensor]
    results: Sequence[torch.Tensor]
    # A long chain of ops may be further from float64 than its dtype alone would allow.
    least_tolerance: float = 0

    def judge(self, results: Sequence[torch.Tensor], tf32: bool = False) -> Verdict:
        return verify(results, self.results, self.least_tolerance, tf32)

    def check(self, kernel: Kernel) -> Verdict:
        session = kernel.session
        specs = session.manifest.interface.outputs
        outputs = [poisoned(empty(spec, session.torch_device)) for spec in specs]
        session.poison()
        return self.judge(kernel.run(self.inputs, outputs), uses_tf32(kernel.artifact))


def computed_expectation(
    kernel: Kernel, subject: Signature | Model, inputs: Sequence[torch.Tensor]
) -> Expectation:
    if isinstance(subject, Model):
        return Expectation(inputs, subject.reference(*inputs), MODEL_TOLERANCE)
    device = kernel.session.reference_device()
    results = subject.reference(*(tensor.to(device) for tensor in inputs))
    return Expectation(inputs, results)


def stored_expectation(kernel: Kernel) -> Expectation | None:
    """What a model's bundle holds."""
    artifact = kernel.artifact
    if artifact.reference is None:
        return None
    inputs, results = unpack_reference(contents(artifact.reference), artifact.manifest.interface)
    return Expectation(kernel.placed(inputs), results, MODEL_TOLERANCE)
