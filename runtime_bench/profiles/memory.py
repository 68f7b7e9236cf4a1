"""The memory that a call's own tensors take from launch to launch."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from stridewise.core.artifact import Manifest
from stridewise.core.sizes import with_sizes
from stridewise.runtime_bench.profiles.results import Lifetime


def lifetimes_in(manifests: Sequence[Manifest]) -> tuple[Lifetime, ...]:
    """Return the intermediates and results of programs that run in turn, as a step's do.

    A result counts as alive to the end: a forward pass's results wait for the backward pass.
    """
    found, start = list[Lifetime](), 0
    end = sum(len(each.dispatches) for each in manifests) - 1
    for manifest in manifests:
        plan, interface, alive = manifest.plan, manifest.interface, dict[int, Lifetime]()
        if not plan or len(plan.call) != len(manifest.dispatches):
            return ()
        sizes = manifest.dynamic.named(manifest.sizes) if manifest.dynamic else {}
        results = range(len(interface.inputs), len(interface.inputs) + len(interface.outputs))
        for at, (step, dispatch) in enumerate(zip(plan.call, manifest.dispatches), start):
            for number in step.storages:
                if (storage := plan.storages[number]).role == "intermediate" or number in results:
                    nbytes = with_sizes(storage.nbytes, sizes)
                    new = Lifetime(dispatch.module or dispatch.name, nbytes, at, at)
                    last = end if number in results else at
                    alive[number] = replace(alive.get(number, new), last=last)
        found += alive.values()
        start += len(manifest.dispatches)
    return tuple(found)


def bytes_over_time(lifetimes: Sequence[Lifetime]) -> list[int]:
    """Return the bytes that are alive during each launch."""
    changes = [0] * (max((each.last for each in lifetimes), default=-1) + 2)
    for each in lifetimes:
        changes[each.first] += each.nbytes
        changes[each.last + 1] -= each.nbytes
    return list(itertools.accumulate(changes))[:-1]


def alive_at_the_peak(lifetimes: Sequence[Lifetime]) -> list[Lifetime]:
    """Return the tensors that are alive when most bytes are, the largest first."""
    curve = bytes_over_time(lifetimes)
    peak = curve.index(max(curve)) if curve else 0
    alive = (each for each in lifetimes if each.first <= peak <= each.last)
    return sorted(alive, key=lambda each: -each.nbytes)
