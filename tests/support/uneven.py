"""Convolutions under Winograd, on inputs whose pixels differ by many orders of magnitude."""

import itertools
from random import Random

import torch

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.passes.kernels.gemm.nest import nest_of
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.check.convolutions import draw_signature
from stridewise.runtime_bench.tuning.candidates import problems_in
from support.checks import compile_with
from support.several import Several
from support.strategies import draw_cpu_schedule

# Taps and stride.
_WINDOWS = [(3, 1)] * 4 + [(5, 1), (7, 1), (3, 2), (4, 2), (7, 2)]


def draw_winograd_signature(random, target):
    taps, stride = random.choice(_WINDOWS)
    # Where only some axes have these taps, the others get no transform.
    fixed = {"taps": taps} if taps != 3 or random.random() < 0.7 else {}
    while True:
        dilation = int(stride > 1)
        signature = draw_signature(random, ["float32"], stride=stride, dilation=dilation, **fixed)
        (problem,) = problems_in(sw.export(signature), target, Options())
        if nest_of(problem).winograd_axes:
            return signature


def uneven_args(signature, seed):
    """Return arguments, and a bound on each one's magnitudes that is the same for all channels."""
    torch.manual_seed(seed)
    args, bounds = signature.sample_args(), []
    for spec, arg in zip(signature.arguments, args):
        if spec.name not in ("x", "dy"):
            arg *= spec.name == "w"
            bounds.append(torch.full_like(arg, arg.abs().max()))
            continue
        groups = arg.unflatten(1, (signature.groups, -1))
        draw = torch.rand_like(groups[:, :, :1])
        scale = torch.where(draw < 0.05, 1e9, torch.where(draw < 0.5, 1.0, 1e-6))
        groups *= scale * (torch.rand_like(draw) < (0.2, 0.9)[seed % 2])
        bounds.append(groups.abs().amax(2, keepdim=True).expand_as(groups).flatten(1, 2))
    return args, bounds


def uneven_faults_by_seed(target, seeds, device=None):
    """Each result's error must follow from its own window, so one of zeros allows none."""
    target, random = resolve_target(target), Random(seeds[0])
    signatures = [draw_winograd_signature(Random(seed), target) for seed in seeds]
    kernel = compile_with(
        Several(signatures),
        target,
        lambda problem: draw_cpu_schedule(random, problem, target, random.choice([2, 4, 4])),
    )
    assert all("winograd" in each.schedule for each in kernel.dispatches if each.schedule)
    drawn = list(map(uneven_args, signatures, seeds))
    kernel.session.poison()
    results, faults = kernel.run([*itertools.chain(*(args for args, _ in drawn))]), {}
    for seed, signature, (args, bounds), result in zip(seeds, signatures, drawn, results):
        ((right,), (bound,)) = signature.reference(*args), signature.reference(*bounds)
        if wrong := int((~((result - right).abs() <= 1e-4 * bound)).sum()):
            faults[seed] = f"{signature.name}: {wrong} results are rounded too coarsely"
    return faults
