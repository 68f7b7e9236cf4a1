"""Fits the CPU's cost model to this machine.

`time` draws schedules that the model would pick under other rates, and times them in turn. `fit`
prints the rates that explain those times best, for `backends/cpu/rates.py`.
"""

import argparse
import math
import pickle
import random
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, astuple
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cases import suite
from cpu_architectures import build
from schedule_timing import problem_of
from scipy.optimize import least_squares

from stridewise.core.artifact import Artifact, Options
from stridewise.core.targets import CpuTarget
from stridewise.machine import keep_freed_memory
from stridewise.passes.frontend.exporter import export_module
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.kernels.generator import schedule_to_text
from stridewise.passes.targets.cpu.costs import CostModel
from stridewise.passes.targets.cpu.heuristics import cheapest
from stridewise.passes.targets.cpu.rates import FITTED, Rates
from stridewise.passes.targets.cpu.schedule import CpuSchedule
from stridewise.passes.targets.cpu.tiles import RegisterTiling
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.tuning.candidates import compile_candidate, problems_in
from stridewise.runtime_bench.tuning.operands import frozen_position, sample_operands

MODELS = ("resnet", "mobilevit", "detector")
SCHEDULES, SPREAD = 5, 0.9
# How strongly a rate is held to its default. Repeated calls find frozen weights in the cache, where
# a model does not, so some rates cannot be learnt here.
PRIOR, UNFITTED = 0.12, ("memory_byte", "launch")


class Timed(NamedTuple):
    problem: GemmProblem
    schedules: Sequence[CpuSchedule]
    microseconds: Sequence[float]


def problems(target: CpuTarget) -> Iterator[GemmProblem]:
    """Two thirds of the suite, and a third of some models' layers."""
    yield from (problem_of(each, target) for n, each in enumerate(suite()) if (n + n // 6) % 3)
    for name in MODELS:
        yield from [*problems_in(export_module(*build(name), {}), target, Options())][::3]


def candidates(target: CpuTarget, problem: GemmProblem) -> list[tuple[CpuSchedule, Artifact]]:
    draw, found, rates = random.Random(repr(problem)), {}, Rates()
    for _ in range(SCHEDULES + 3):
        FITTED[target.cpu] = rates
        if len(found) < SCHEDULES:
            schedule = cheapest(problem, target, True).schedule
            found[schedule_to_text(schedule)] = schedule
        rates = Rates(*(rate * draw.lognormvariate(-0.2, SPREAD) for rate in astuple(Rates())))
    return [(each, compile_candidate(problem, target, Options(), t)) for t, each in found.items()]


def time_all(target: CpuTarget) -> Iterator[Timed]:
    chosen = list(problems(target))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        built = list(pool.map(partial(candidates, target), chosen))
    for problem, pairs in zip(chosen, built):
        frozen = frozen_position(problem, target)
        args = [t for n, t in enumerate(sample_operands(problem)) if n != frozen]
        calls = {str(n): partial(Kernel(each).run, args) for n, (_, each) in enumerate(pairs)}
        timings = time_in_rounds(calls, Effort(0.08, 12), pause=False).values()
        yield Timed(problem, [s for s, _ in pairs], [t.percentile_us(30) for t in timings])


def estimates(target: CpuTarget, timed: Timed) -> list[float]:
    problem, found = timed.problem, []
    for each in timed.schedules:
        tiling = RegisterTiling(each.nest_for(problem), target, each.lane, each.tile, each.unroll)
        model = CostModel(tiling, each.block, problem.frozen_filter)
        found.append(model.cycles_with(each.placements))
    return found


def fit(target: CpuTarget, data: Sequence[Timed]) -> Rates:
    """Only ratios within one problem count, since the machine's speed drifts between them."""
    default = asdict(Rates())
    free = [name for name in default if name not in UNFITTED]

    def rates(logs: np.ndarray) -> Rates:
        return Rates(**{n: float(f"{default[n] * math.exp(x):.2g}") for n, x in zip(free, logs)})

    def errors(logs: np.ndarray) -> np.ndarray:
        FITTED[target.cpu] = Rates(**{n: default[n] * math.exp(x) for n, x in zip(free, logs)})
        each = [np.log(estimates(target, timed)) - np.log(timed.microseconds) for timed in data]
        return np.concatenate([*(own - own.mean() for own in each), PRIOR * logs])

    start = np.zeros(len(free))
    return rates(least_squares(errors, start, loss="soft_l1", f_scale=0.1, max_nfev=6).x)


def judge(label: str, target: CpuTarget, rates: Rates, data: Sequence[Timed]) -> None:
    FITTED[target.cpu] = rates
    losses = [t.microseconds[np.argmin(estimates(target, t))] / min(t.microseconds) for t in data]
    mean = statistics.geometric_mean(losses)
    print(f"{label}: the choice takes {mean:.3f}x the best one's time, {max(losses):.2f}x at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("time", "fit"))
    parser.add_argument("file", type=Path)
    arguments, target = parser.parse_args(), resolve_target("cpu")
    if arguments.command == "time":
        keep_freed_memory()
        arguments.file.write_bytes(pickle.dumps([tuple(each) for each in time_all(target)]))
        return
    data = [Timed(*each) for each in pickle.loads(arguments.file.read_bytes())]
    print(f"{sum(len(each.schedules) for each in data)} schedules of {len(data)} problems")
    judge("Default rates, on every other problem", target, Rates(), data[1::2])
    judge("Fitted to the rest", target, fit(target, data[::2]), data[1::2])
    print(fit(target, data))


if __name__ == "__main__":
    main()
