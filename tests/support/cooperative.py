"""Tiny random convolutions, GEMMs and attentions, on a Vulkan device's cooperative matrices."""

from random import Random
from unittest.mock import patch

import stridewise as sw
from stridewise.core.artifact import MATRIX_INSTRUCTIONS
from stridewise.runtime_bench.check.convolutions import draw_signature
from support.attentions import attention_faults_by_seed
from support.polite_vulkan import Polite, drivers
from support.several import Several, faults_of


def draw_product(seed):
    random, dtype = Random(seed), "int8" if seed % 5 == 1 else "float16"
    if random.random() < 0.5:
        only = {"direction": "forward"} if dtype == "int8" else {}
        return draw_signature(random, [dtype], channels=(1, (5, 8, 19)), stride=1, **only)
    rows, depth, columns = (random.choice([7, 16, 24, 40]) for _ in range(3))
    orders = {f"{n}_layout": random.choice(["01", "10"]) for n in ("input", "other", "output")}
    return sw.MatmulSignature((rows, depth), (depth, columns), dtype=dtype, **orders)


def cooperative_faults_by_seed(target, seeds):
    attentions, faults = [seed for seed in seeds if seed % 5 == 0], {}
    drawn = {seed: draw_product(seed) for seed in seeds if seed not in attentions}
    with patch.object(drivers, "OpenDevice", Polite):
        if drawn:
            kernel = sw.compile(Several([*drawn.values()]), target=target)
            assert sum(bool(d.resources[MATRIX_INSTRUCTIONS]) for d in kernel.dispatches) == len(
                drawn
            )
            found = faults_of([*drawn.values()], kernel)
            faults = {
                n: f"{each.name}: {found[each]}" for n, each in drawn.items() if each in found
            }
        if attentions:
            limits = {"dtypes": ["float16"], "lengths": (9, 16, 20, 40), "depths": (5, 16)}
            faults |= attention_faults_by_seed(target, attentions, None, **limits)
    return faults
