"""Random products under random tensor-core schedules, checked on a simulated or a real card."""

from dataclasses import replace
from random import Random

import torch

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.passes.compiler.driver import build
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.targets.cuda.heuristics import ranked_schedules, suits_tensor_cores
from stridewise.passes.targets.cuda.space import tensor_core_neighbours, varied_schedules
from stridewise.passes.targets.registry import backend_for, resolve_target
from stridewise.passes.transforms.base import Compilation
from stridewise.runtime_bench.check.convolutions import draw_layout, draw_signature
from support.several import Several, faults_of
from support.strategies import channels_last

TF32 = Options(tf32_convs=True, tf32_matmuls=True)
DTYPES = ("float16", "float16", "bfloat16", "float32")
# Groups, and the channels in one: too few for a copy, odd, whole copies, whole lines.
CHANNELS = [
    (1, (1, 3, 4, 16, 64)),
    (1, (5, 19, 35, 72)),
    (1, (8, 24, 40, 136, 200)),
    (1, (64, 128)),
    (1, (32, 64, 64, 192)),
    (2, (16, 20, 64)),
    # Any, most of which are left to the portable kernels.
    None,
]
ACTIVATIONS = [torch.relu, torch.nn.functional.silu, torch.nn.functional.gelu]


class Fused(Signature):
    """A product, a scale for each channel, a residual and an activation."""

    name, flops = "", 0

    def __init__(self, product, activation):
        self.product, self.activation = product, activation
        self.name, self.flops = f"{product.name} {activation.__name__}", product.flops

    @property
    def arguments(self):
        (result,) = self.results
        channel = 1 if isinstance(self.product, sw.ConvSignature) else len(result.shape) - 1
        shape = tuple(n if axis == channel else 1 for axis, n in enumerate(result.shape))
        return *self.product.arguments, replace(result, name="scale", shape=shape), result

    @property
    def results(self):
        return self.product.results

    def to_json(self):
        return {"op": "fused", "of": self.product.to_json(), "then": self.activation.__name__}

    def module(self):
        product, activation = self.product.module(), self.activation

        class Layer(torch.nn.Module):
            def forward(self, *args):
                return activation(product.forward(*args[:-2]) * args[-2] + args[-1])

        return Layer()


def draw_matmul(random):
    rows, depth, columns = (random.choice([1, 7, 16, 40, 64, 100, 136, 264, 520]) for _ in range(3))
    batch = random.choice([(), (), (3,)])
    orders = ["012", "021", "102"] if batch else ["01", "10"]
    layouts = {f"{name}_layout": random.choice(orders) for name in ("input", "other", "output")}
    settings = {"bias": random.random() < 0.5, "dtype": random.choice(DTYPES), **layouts}
    return sw.MatmulSignature((*batch, rows, depth), (*batch, depth, columns), **settings)


def draw_product(random):
    if random.random() < 0.15:
        product = draw_matmul(random)
    else:
        layout = random.choice([channels_last, channels_last, draw_layout])
        stride = random.choice([1, None, None])
        channels = random.choice(CHANNELS)
        product = draw_signature(random, DTYPES, channels=channels, layout=layout, stride=stride)
    # Unfused, each step would be rounded, and add to the error.
    fuses = getattr(product, "direction", "forward") == "forward" and not any(
        low != high for low, high in getattr(product, "sides", ())
    )
    if fuses and random.random() < 0.3:
        return Fused(product, random.choice(ACTIVATIONS))
    return product


def draw_schedule(random, problem, target):
    """The default, or any that a search could reach."""
    kind = random.random()
    if kind < 0.2 or not suits_tensor_cores(problem, target, TF32):
        return backend_for(target, TF32).generator_for(problem).default(problem)
    # With fewer processors, small problems get the schedules of large ones.
    target = replace(target, processors=random.choice([1, 4, target.processors]))
    schedule = random.choice(
        (varied_schedules if kind < 0.6 else ranked_schedules)(problem, target)
    )
    for _ in range(random.randrange(4)):
        schedule = random.choice([schedule, *tensor_core_neighbours(problem, target, schedule)])
    return schedule


def compile_for(source, target, schedule_for, device="cuda-sim", args=()):
    compilation = Compilation(resolve_target(target), TF32, lambda g, p: schedule_for(p, g.target))
    return sw.Kernel(build(sw.export(source, *args), compilation), device)


def tensor_core_faults_by_seed(target, seeds, device="cuda-sim"):
    drawn = {seed: draw_product(Random(seed)) for seed in seeds}

    def schedule_for(problem, resolved):
        return draw_schedule(Random(repr(problem)), problem, resolved)

    kernel = compile_for(Several(list(drawn.values())), target, schedule_for, device)
    faults = faults_of(list(drawn.values()), kernel)
    return {seed: f"{each.name}: {faults[each]}" for seed, each in drawn.items() if each in faults}
