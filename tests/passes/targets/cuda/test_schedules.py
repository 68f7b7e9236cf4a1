import statistics
from dataclasses import replace
from pathlib import Path

import pytest

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.passes.targets.cuda.costs import GpuRates
from stridewise.passes.targets.cuda.heuristics import is_valid, ranked_schedules
from stridewise.passes.targets.cuda.tiling import tiling_of
from stridewise.passes.targets.registry import backend_for, resolve_target
from stridewise.runtime_bench.tuning.candidates import problems_in

HOPPER = resolve_target("cuda:sm_90")


def problem_of(batch, channels, side, **fields):
    fields = {"padding": 1, "dtype": "float16", "layout": "NHWC", **fields}
    shapes = (batch, channels, side, side), (channels, channels, 3, 3)
    (problem,) = problems_in(sw.export(sw.ConvSignature(*shapes, **fields)), HOPPER, Options())
    return problem


def test_the_model_picks_well_among_schedules_that_were_timed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "benchmarks")
    from cuda_schedules import TIMES, read_times, regret

    regrets = [regret(layer, GpuRates()) for shape in read_times(TIMES) for layer in shape]
    assert len(regrets) == 54
    assert statistics.geometric_mean(regrets) < 1.08


@pytest.mark.parametrize("processors", [78, 114, 132])
def test_the_last_wave_is_nearly_full_on_any_card(processors):
    problem, target = problem_of(100, 256, 15), replace(HOPPER, processors=processors)
    waves = tiling_of(problem, ranked_schedules(problem, target)[0]).workgroups / processors
    assert waves / -(-waves // 1) > 0.85


def key_under(options, problem):
    return backend_for(HOPPER, options).generator_for(problem).tuning_key(problem)


def test_a_reduction_is_split_only_where_tiles_are_few():
    few, many = (ranked_schedules(problem_of(batch, 512, 7), HOPPER)[0] for batch in (1, 256))
    assert few.splits > 1 == many.splits


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90"])
def test_the_tuner_is_offered_only_what_the_card_can_hold(arch):
    problem, target = problem_of(32, 128, 28), resolve_target(f"cuda:{arch}")
    generator = backend_for(target).generator_for(problem)
    offered = [
        *generator.starts(problem),
        *generator.neighbours(problem, generator.default(problem)),
    ]
    assert len({schedule.block for schedule in offered}) > 5
    assert {schedule.unit for schedule in offered} == {"wgmma" if arch == "sm_90" else "mma.sync"}
    for schedule in offered:
        assert is_valid(problem, target, schedule)
        assert tiling_of(problem, schedule).shared_bytes <= target.shared_memory_bytes


def test_a_schedule_tuned_for_tf32_never_serves_plain_f32():
    single, half = problem_of(2, 64, 8, dtype="float32"), problem_of(2, 64, 8)
    allowed, other_kind = Options(tf32_convs=True), Options(tf32_matmuls=True)
    assert key_under(allowed, single) != key_under(Options(), single)
    assert key_under(other_kind, single) == key_under(Options(), single)
    assert key_under(allowed, half) == key_under(Options(), half)
