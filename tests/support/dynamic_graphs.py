"""Random graphs that are compiled once, and then called at other sizes."""

from itertools import islice
from random import Random

import torch
from torch.export import Dim

import stridewise as sw
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, verify
from support.random_graphs import RandomGraph

_SIZES, _CALLS, _TRIES, _MOST_ELEMENTS = [1, 1, 2, 3, 4, 7, 8, 15, 16, 17, 33], 10, 100, 30_000


def _expected(graph, x):
    """None if torch refuses that shape, or a tensor on the way is large."""
    tensors = [x.double()]
    for (_, source, function), weights in zip(graph.steps, graph.weights):
        try:
            tensors.append(function(tensors[source], tensors, weights.detach().double()))
        except (RuntimeError, IndexError, ValueError):
            return None
        if not 0 < tensors[-1].numel() <= _MOST_ELEMENTS:
            return None
    return [tensors[position] for position in graph.returned]


def outcomes(seed, target, device=None):
    """For each call None, "refused", or what is wrong."""
    graph, random = RandomGraph(seed), Random(seed)
    shapes = (dict.fromkeys(range(4), Dim.AUTO),)
    kernel = sw.compile(
        graph, (graph.example,), target=target, device=device, dynamic_shapes=shapes
    )
    manifest = kernel.artifact.manifest
    (spec,) = (manifest.dynamic or manifest).interface.inputs

    def drawn():
        changed = {size: random.choice(_SIZES) for size in spec.shape if random.random() < 0.6}
        pairs = zip(spec.shape, graph.example.shape)
        shape = [n if isinstance(size, int) else changed.get(size, n) for size, n in pairs]
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    inputs = {x.shape: x for x in (drawn() for _ in range(_TRIES)) if x.numel() <= _MOST_ELEMENTS}
    cases = ((x, expected) for x in inputs.values() if (expected := _expected(graph, x)))
    for x, expected in islice(cases, _CALLS):
        try:
            fault = verify(kernel(x), expected, MODEL_TOLERANCE).fault
        except sw.InvalidValueError:
            yield "refused"
        else:
            yield fault and f"at {list(x.shape)}, {fault}"


def changing_faults_by_seed(target, seeds, device=None):
    found = {seed: set(outcomes(seed, target, device)) - {None, "refused"} for seed in seeds}
    return {seed: "; ".join(faults) for seed, faults in found.items() if faults}
