"""A random convolution in all three directions, compiled once and called at other sizes."""

from random import Random

import torch
from torch.export import Dim

import stridewise as sw
from stridewise.passes.compiler.driver import build
from stridewise.passes.targets.registry import resolve_target
from stridewise.passes.transforms.base import Compilation
from stridewise.runtime_bench.check.convolutions import draw_signature
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, verify
from support.checks import Function
from support.strategies import draw_cpu_schedule

aten = torch.ops.aten
_CALLS = 6


def _all_directions(signature):
    padding = [sides if isinstance(sides, int) else sides[0] for sides in signature.padding]
    s = signature
    settings = s.stride, padding, s.dilation, s.transposed, s.output_padding, s.groups

    def run(x, w):
        y = aten.convolution(x, w, None, *settings)
        return y, *aten.convolution_backward(y.sin(), x, w, None, *settings, [True, True, False])[
            :2
        ]

    return run


def _fault(seed, target, device):
    random = Random(seed)
    winograd = random.choice([0, 2, 4])
    signature = draw_signature(random, ["float32"], **{"taps": 3, "stride": 1} if winograd else {})
    run, weight = _all_directions(signature), torch.randn(signature.weight_shape) / 8
    batch, channels, *sides = signature.input_shape
    example = [batch + 1, channels, *(side + 2 for side in sides)]
    axes = [axis for axis in range(len(example)) if axis != 1 and random.random() < 0.75] or [0]

    def image(shape):
        x = torch.randn(shape)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 2 else x

    def schedule(generator, problem):
        if target == "cpu" and generator.schedule_types and seed % 3:
            return draw_cpu_schedule(random, problem, generator.target, winograd)
        return None

    shapes = ((dict.fromkeys(axes, Dim.AUTO), None),)
    program = sw.export(Function(run), (image(example), weight), dynamic_shapes=shapes)
    kernel = sw.Kernel(build(program, Compilation(resolve_target(target), tuned=schedule)), device)
    for _ in range(_CALLS):
        shape = list(example)
        for axis in axes:
            longest = 7 if axis == 0 else [300, 70, 17][len(sides) - 1]
            shape[axis] = random.randint(1, random.choice([example[axis], longest]))
        x = image(shape)
        try:
            expected = run(x.double(), weight.double())
        except RuntimeError:  # The window does not fit.
            continue
        if expected[0].numel() and (
            fault := verify(kernel(x, weight), expected, MODEL_TOLERANCE).fault
        ):
            return f"{signature.name} at {shape}: {fault}"
    return None


def changing_convolution_faults_by_seed(target, seeds, device=None):
    """On a CPU, most of them run under random schedules."""
    return {seed: fault for seed in seeds if (fault := _fault(seed, target, device))}
