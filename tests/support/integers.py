"""Random convolutions and matmuls of bytes, which have to be exact."""

from dataclasses import replace
from random import Random

import torch

import stridewise as sw
from stridewise.runtime_bench.check.convolutions import draw_signature
from stridewise.runtime_bench.measure.profiling import check


def draw_integers(seed):
    random = Random(seed)
    if seed % 3 == 0:
        m, k, n = (random.choice(each) for each in ([1, 5, 70], [3, 64, 130, 1100], [1, 24, 67]))
        order = random.choice([(0, 1), (1, 0)])
        return sw.MatmulSignature((m, k), (k, n), bias=seed % 2, dtype="int8", other_layout=order)
    wide = {"channels": (1, (32, 64, 128)), "taps": 3, "dilation": 1} if seed % 5 == 0 else {}
    signature = draw_signature(random, ["int8"], direction="forward", **wide)
    return replace(signature, unsigned_input=random.random() < 0.5)


def integer_fault(signature, kernel):
    """Runs it on random bytes, on a mix of both extremes, and on each pair of extremes alone."""
    given = signature.sample_args()
    limits = [(torch.iinfo(t.dtype).min, torch.iinfo(t.dtype).max) for t in given[:2]]
    trials = [
        given,
        [t.clone().copy_(torch.where(t % 2 == 0, *own)) for t, own in zip(given, limits)],
    ]
    for ends in ((a, b) for a in limits[0] for b in limits[1]):
        trials.append([torch.full_like(t, end) for t, end in zip(given, ends)])
    bias = [torch.randint_like(each, -(2**20), 2**20) for each in given[2:]]
    faults = (check(kernel, signature, (*each[:2], *bias)).fault for each in trials)
    return next(filter(None, faults), None)


def integer_faults_by_seed(target, seeds, device=None):
    signatures = {seed: draw_integers(seed) for seed in seeds}
    faults = {
        seed: integer_fault(each, sw.compile(each, target=target, device=device))
        for seed, each in signatures.items()
    }
    return {seed: f"{signatures[seed].name}: {fault}" for seed, fault in faults.items() if fault}
