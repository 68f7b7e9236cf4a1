"""Several signatures as one program, so that they share the fixed cost of a compile."""

import itertools
from random import Random

import torch

import stridewise as sw
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import empty
from stridewise.runtime_bench.check.convolutions import draw_signature
from stridewise.runtime_bench.measure.verification import poisoned, verify
from stridewise.runtime_bench.runtime.precision import uses_tf32


class Several(Signature):
    name, flops = "several", 0

    def __init__(self, signatures):
        self.signatures = signatures
        self.needs_decomposing = any(each.needs_decomposing for each in signatures)

    @property
    def arguments(self):
        return tuple(spec for each in self.signatures for spec in each.arguments)

    @property
    def results(self):
        return tuple(spec for each in self.signatures for spec in each.results)

    def to_json(self):
        return {"op": "several", "of": [each.to_json() for each in self.signatures]}

    def module(self):
        signatures = self.signatures

        class Each(torch.nn.Module):
            def forward(self, *args):
                rest = iter(args)
                return [
                    each.module().forward(*itertools.islice(rest, len(each.arguments)))
                    for each in signatures
                ]

        return Each()


def faults_of(signatures, kernel=None, **settings):
    """For each convolution whose result does not match float64, why."""
    several = Several(signatures)
    kernel = kernel or sw.compile(several, **settings)
    inputs = [each.sample_args() for each in signatures]
    kernel.session.poison()
    results = kernel.run([*itertools.chain(*inputs)], [poisoned(empty(s)) for s in several.results])
    verdicts = (
        verify([y], each.reference(*args), tf32=uses_tf32(kernel.artifact))
        for each, args, y in zip(signatures, inputs, results)
    )
    return {each: verdict.fault for each, verdict in zip(signatures, verdicts) if verdict.fault}


def faults_by_seed(target, seeds, device=None):
    drawn = {draw_signature(Random(seed)): seed for seed in seeds}
    faults = faults_of(list(drawn), target=target, device=device)
    return {drawn[each]: f"{each.name}: {fault}" for each, fault in faults.items()}
