import itertools
import json
import time
from dataclasses import replace

import pytest
import torch
from support.checks import assert_matches_float64, invoke, run_python, run_without_compiler
from support.faults import CrashesOnArrival

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.formats.tuning_file import TuningFile, read_tunings
from stridewise.formats.tunings import Tuning
from stridewise.passes.compiler.tuning_cache import own_path
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.tuning import bench
from stridewise.runtime_bench.tuning.candidates import compile_candidate, mixed_schedules
from stridewise.runtime_bench.tuning.discovery import tasks_in
from stridewise.runtime_bench.tuning.search import Search
from stridewise.runtime_bench.tuning.tuner import in_tuning_order
from stridewise.workers import Pool

COMMAND = "conv -n 2 -c 16 -H 12 -W 12 -k 16 -p 1 -q 1 -F 1"
SIGNATURE = sw.ConvSignature((2, 16, 12, 12), (16, 16, 3, 3), padding=1)

pytestmark = pytest.mark.usefixtures("own_cache")


def task_of(source=SIGNATURE, target="cpu", count=1):
    return tasks_in(source, count, find_target(target), Options())[0]


def schedules_of(task, count):
    return list(itertools.islice(mixed_schedules(task.problem, task.target, task.options), count))


def store(task, schedule):
    tuning = Tuning(task.key, task.target.device_name, time.time(), task.label, schedule, 1, 2)
    TuningFile(own_path()).add([tuning])


def scheduled(kernel):
    return [(d.schedule, d.tuned) for d in kernel.dispatches if d.schedule]


def test_a_stored_schedule_replaces_the_cached_binary_and_only_for_its_own_problem():
    task, untuned = task_of(), scheduled(sw.compile(SIGNATURE))
    store(task, schedules_of(task, 2)[1])
    ((schedule, tuned),) = scheduled(assert_matches_float64(SIGNATURE))
    assert tuned and [(schedule, False)] != untuned
    others = task_of(replace(SIGNATURE, bias=True)), task_of(target="cpu:x86-64-v3")
    direct = tasks_in(SIGNATURE, 1, task.target, Options(winograd=False))
    assert task.key not in [other.key for other in (*others, *direct)]


@pytest.mark.usefixtures("workers_in_this_process")
def test_a_second_process_compiles_with_the_winner_and_measures_nothing():
    assert scheduled(winner := sw.tune(SIGNATURE, budget=1))[0][1]
    done = run_python(
        "import sys, stridewise as sw\n"
        "kernel = sw.compile(sw.ConvSignature((2, 16, 12, 12), (16, 16, 3, 3), padding=1))\n"
        "print([(d.schedule, d.tuned) for d in kernel.dispatches if d.schedule])\n"
        "assert 'stridewise.runtime_bench.measure.timing' not in sys.modules"
    )
    assert (done.returncode, done.stdout.strip()) == (0, str(scheduled(winner)))


def test_wrong_crashing_and_unbuilt_candidates_are_recorded_and_passed_over():
    task = task_of()
    (default,) = schedules_of(task, 1)
    right = compile_candidate(task.problem, task.target, task.options, default)
    # Quick enough to be worth verifying.
    wrong = compile_candidate(
        replace(task.problem, epilogue=("relu",)), task.target, task.options, default
    )
    built = {default: right, "a": sw.CompileError("no"), "b": CrashesOnArrival(), "c": wrong}

    class Supply:
        offer = staticmethod(lambda *_: iter(built))
        build = staticmethod(lambda schedules: [built[each] for each in schedules])

    Supply.default = default
    with pytest.MonkeyPatch.context() as patch, Pool(1, 600) as pool:
        patch.setattr("stridewise.runtime_bench.tuning.search._TOO_SLOW", 1e9)
        tuning = Search(task, Supply, pool, None).run(time.monotonic() + 600, "here")
    assert (tuning.schedule, tuning.tried, tuning.speed_up) == (default, 4, 1)
    reasons = [rejection.reason for rejection in tuning.rejected]
    assert reasons[0] == "no" and "crashed" in reasons[1] and "relative error" in reasons[2]


def test_the_costliest_goes_first_and_what_was_tuned_goes_last():
    small, large = task_of(), task_of(replace(SIGNATURE, input_shape=(9, 16, 12, 12)))
    assert in_tuning_order([[small], [large]], None) == [large, small]
    assert in_tuning_order([[small] * 9, [large]], None)[0] == replace(small, count=9)
    store(large, "{}")
    assert in_tuning_order([[small], [large]], None) == [small, large]


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("cpu", replace(SIGNATURE, stride=2, dilation=(1, 2), direction="input_grad")),
        ("cpu", replace(SIGNATURE, padding=((0, 2), 1), direction="weight_grad", dtype="bf16")),
        ("cpu", "model"),
        pytest.param(
            "vulkan",
            sw.ConvSignature((2, 8, 9, 9), (8, 1, 3, 3), groups=8, direction="weight_grad"),
            marks=pytest.mark.vulkan,
        ),
    ],
)
def test_candidates_match_the_float64_reference(target, source):
    if source == "model":
        layers = torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.SiLU()
        source = sw.export(torch.nn.Sequential(*layers).eval(), (torch.randn(1, 8, 9, 9),))
    task = task_of(source, target)
    for schedule in schedules_of(task, 6)[2::3]:
        artifact = compile_candidate(task.problem, task.target, task.options, schedule)
        assert bench.fault_of((task, None, torch.get_num_threads()), artifact) is None


@pytest.mark.vulkan
@pytest.mark.usefixtures("workers_in_this_process")
def test_a_bundle_is_tuned_with_no_compiler_and_the_result_is_carried_back(tmp_path):
    bundle, carried = tmp_path / "all.swb", tmp_path / "carried.swt"
    target = "--target", "vulkan:generic"
    assert invoke("compile", COMMAND, *target, "--candidates", 2, "--output", bundle).exit_code == 0
    assert sw.load(bundle).dispatches[0].tuning == "untuned"
    done = run_without_compiler("tune", bundle, "--output", carried, cache=tmp_path / "there")
    assert done.returncode == 0, done.stderr
    assert [tuning.tried for tuning in read_tunings(carried)] == [2]
    invoke("cache", "merge", carried)
    assert "compute, tuned" in invoke("compile", COMMAND, *target).stdout


def test_a_cluster_tunes_and_the_result_is_stored_here():
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **local) as cluster:
        done = invoke("tune", COMMAND, "--budget", 1, "--cluster", cluster.scheduler_address)
    assert done.exit_code == 0, done.stderr
    (listed,) = map(json.loads, invoke("cache", "list", "--json").stdout.splitlines())
    assert listed["key"]["problem"] == task_of().key.problem


@pytest.mark.parametrize(
    ("words", "cause"),
    [(f"tune {COMMAND} --budget 0", "positive"), ("tune bnorm -F 1", "no convolution")],
)
def test_bad_requests_are_refused(words, cause):
    done = invoke(*words.split())
    assert done.exit_code == 2 and cause in done.stderr
