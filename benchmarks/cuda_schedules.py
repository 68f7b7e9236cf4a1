"""Fits the tensor-core cost model to schedules that were timed on a card.

`time` draws layers, and adds the times of schedules for each to a file. `fit` needs no card, but it
needs scipy. By default it reads the times of a prototype with the same pipeline, on an H200.
"""

import argparse
import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path
from random import Random

import torch
from schedule_timing import problem_of, time_layers

import stridewise as sw
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.passes.targets.cuda.costs import GpuRates, Work, cycles, work_of
from stridewise.passes.targets.cuda.heuristics import ranked_schedules
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule
from stridewise.passes.targets.cuda.space import varied_schedules
from stridewise.passes.targets.cuda.tiling import tiling_of
from stridewise.passes.targets.registry import resolve_target

TIMES = Path(__file__).with_name("prototype_times.jsonl")
TARGET = resolve_target("cuda:sm_90")
CYCLES_IN_A_MICROSECOND = 1750
CHANNELS = (32, 48, 64, 64, 96, 128, 128, 160, 192, 256, 256, 320, 384, 512, 768, 1024, 1280, 2048)
SIDES = (6, 8, 10, 13, 16, 20, 24, 30, 40, 48, 60, 80, 96, 120, 160)
FOLDS = 4
# Where a fit starts and what it is drawn towards, so that it owes nothing to an earlier one.
GUESSES = GpuRates(2500, 128, 60, 12, 30, 2500, 900, 20, 150, 10, 25, 8, 3000, 16, 6, 4, 4)

# A layer's schedules: what each asks of the card, and its microseconds.
Timed = list[tuple[Work, float]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("time", "fit"))
    parser.add_argument("--times", type=Path, help="a line of JSON for each layer")
    parser.add_argument("--layers", type=int, default=96)
    parser.add_argument("--schedules", type=int, default=12, help="for each layer")
    parser.add_argument("--seed", type=int, default=0, help="of the first layer")
    arguments = parser.parse_args()
    if arguments.command == "fit":
        report_fit(read_times(arguments.times or TIMES))
        return
    if not arguments.times:
        parser.error("time needs --times")
    seeds = range(arguments.seed, arguments.seed + arguments.layers)
    jobs = [draw_job(Random(seed), arguments.schedules) for seed in seeds]
    with arguments.times.open("a") as times:
        for layer in time_layers(jobs, os.cpu_count() or 1):
            for schedule, fault in layer.faults.items():
                print(f"{layer.signature.name}, {schedule}: {fault}")
            sound = {s: each for s, each in layer.times.items() if s not in layer.faults}
            rows = [[*astuple(schedule), round(sum(each), 2)] for schedule, each in sound.items()]
            record = {"layer": layer.signature.to_json(), "cudnn_us": layer.cudnn_us, "times": rows}
            print(json.dumps(record, separators=(",", ":")), file=times, flush=True)


def draw_layer(random: Random) -> sw.ConvSignature:
    """No side is one of the suite's, so the suite shows how the fit does on new layers."""
    while True:
        channels, side = random.choice(CHANNELS), random.choice(SIDES)
        features = random.choice([channels, random.choice(CHANNELS)])
        window = random.choice([(1, 1)] * 3 + [(3, 3)] * 6 + [(5, 5), (1, 7), (4, 4), (3, 3, 3)])
        signature = sw.ConvSignature(
            (2 ** random.randrange(8), channels, *[side] * len(window)),
            (features, channels, *window),
            stride=random.choice([1, 1, 1, 2]),
            padding=[(taps - 1) // 2 for taps in window],
            dtype=random.choice([torch.float16] * 7 + [torch.float32]),
            layout="NHWC" if len(window) == 2 else "NDHWC",
            direction=random.choice(["forward", "input_grad", "weight_grad"]),
        )
        largest = max(spec.elements for spec in (*signature.arguments, *signature.results))
        if 1e8 < signature.flops < 1e11 and largest < 2**26:
            return signature


def draw_job(random: Random, count: int) -> tuple[sw.ConvSignature, list[TensorCoreSchedule]]:
    """Most are promising. The rest teach the model what is slow."""
    signature = draw_layer(random)
    problem = problem_of(signature, TARGET)
    good = varied_schedules(problem, TARGET)[: count * 2 // 3]
    others = [each for each in ranked_schedules(problem, TARGET) if each not in good][:100]
    return signature, good + random.sample(others, min(count - len(good), len(others)))


def read_times(path: Path) -> list[list[Timed]]:
    """A layer's directions and types stay together, so that a fit sees all of them or none."""
    by_shape = defaultdict(list)
    for record in map(json.loads, path.read_text().splitlines()):
        signature = signature_from_json(record["layer"])
        problem, timed = problem_of(signature, TARGET), []
        for unit, block, warps, *others, microseconds in record["times"]:
            schedule = TensorCoreSchedule(unit, tuple(block), tuple(warps), *others)
            timed.append((work_of(tiling_of(problem, schedule), TARGET), microseconds))
        by_shape[signature.input_shape, signature.weight_shape].append(timed)
    return list(by_shape.values())


def fit(layers: Sequence[Timed]) -> GpuRates:
    """An error that all of a layer's schedules share changes no choice, and so counts less."""
    from scipy.optimize import least_squares

    start = astuple(GUESSES)

    def rates(logarithms: Sequence[float]) -> GpuRates:
        return GpuRates(*(usual * math.exp(each) for usual, each in zip(start, logarithms)))

    def errors(logarithms: Sequence[float]) -> list[float]:
        tried, found = rates(logarithms), [0.1 * each for each in logarithms]
        for layer in layers:
            own = [math.log(cycles(work, tried) / CYCLES_IN_A_MICROSECOND / t) for work, t in layer]
            shared = 0.7 * statistics.fmean(own)
            found += [error - shared for error in own]
        return found

    return rates(least_squares(errors, [0.0] * len(start), loss="soft_l1", f_scale=0.05).x)


def regret(layer: Timed, rates: GpuRates) -> float:
    """The time of the schedule that the model picks, over the best one's."""
    _, picked = min(layer, key=lambda timed: cycles(timed[0], rates))
    return picked / min(microseconds for _, microseconds in layer)


def report_fit(shapes: Sequence[Sequence[Timed]]) -> None:
    layers = [layer for shape in shapes for layer in shape]
    fitted = fit(layers)
    for field in fields(GpuRates):
        print(f"{field.name}: float = {getattr(fitted, field.name):.4g}")
    unseen = []
    for fold in range(FOLDS):
        seen = (shape for number, shape in enumerate(shapes) if number % FOLDS != fold)
        rates = fit([layer for shape in seen for layer in shape])
        unseen += [regret(layer, rates) for shape in shapes[fold::FOLDS] for layer in shape]
    print(f"\n{len(layers)} cases, {sum(map(len, layers))} schedules. The pick over the best:")
    regrets = {
        "today": [regret(layer, GpuRates()) for layer in layers],
        "left out of a fit": unseen,
    }
    for name, each in regrets.items():
        print(f"{name}: {statistics.geometric_mean(each):.3f}, at worst {max(each):.2f}")


if __name__ == "__main__":
    main()
