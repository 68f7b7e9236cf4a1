"""Random graphs that are compiled once, and then called at other sizes."""

from random import Random

import torch
from torch.export import Dim

import stridewise as sw
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, verify
from support.random_graphs import RandomGraph

_SIZES, _CALLS, _MOST_ELEMENTS = [1, 1, 2, 3, 4, 7, 8, 15, 16, 17, 33], 12, 200_000


def _is_modest(hollow, shape):
    """Whether torch takes that shape, and no tensor on the way is large."""
    try:
        return max(map(torch.numel, hollow(torch.empty(shape, device="meta")))) <= _MOST_ELEMENTS
    except (RuntimeError, IndexError, ValueError):
        return False


def outcomes(seed, target, device=None):
    """For each call None, "refused", or what is wrong."""
    graph, wide, random = RandomGraph(seed), RandomGraph(seed).double(), Random(seed)
    hollow = RandomGraph(seed).to("meta")
    hollow.returned = range(len(hollow.steps) + 1)
    shapes = (dict.fromkeys(range(4), Dim.AUTO),)
    kernel = sw.compile(
        graph, (graph.example,), target=target, device=device, dynamic_shapes=shapes
    )
    manifest = kernel.artifact.manifest
    (spec,) = (manifest.varying or manifest).interface.inputs
    for _ in range(_CALLS if manifest.varying else 0):
        drawn = {size: random.choice(_SIZES) for size in spec.shape if not isinstance(size, int)}
        shape = [drawn.get(size, size) for size in spec.shape]
        if not _is_modest(hollow, shape):
            continue
        x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        with torch.no_grad():
            expected = wide(x.double())
        try:
            fault = verify(kernel(x), expected, MODEL_TOLERANCE).fault
        except sw.InvalidValueError:
            yield "refused"
        else:
            yield fault and f"at {shape}, {fault}"


def changing_faults_by_seed(target, seeds, device=None):
    found = {seed: set(outcomes(seed, target, device)) - {None, "refused"} for seed in seeds}
    return {seed: "; ".join(faults) for seed, faults in found.items() if faults}
