"""The digest of a case, its advice and its timeline, on made-up times and on one real step."""

import json

import pytest
import torch

import stridewise as sw
from stridewise.core.artifact import Dispatch, Glossary
from stridewise.core.spec import dense
from stridewise.runtime_bench.measure.cache_levels import with_last_level
from stridewise.runtime_bench.profiles import exports
from stridewise.runtime_bench.profiles.advice import advice_for
from stridewise.runtime_bench.profiles.ceilings import Point
from stridewise.runtime_bench.profiles.memory import alive_at_the_peak, bytes_over_time
from stridewise.runtime_bench.profiles.results import (
    CaseResult,
    Environment,
    KernelResult,
    Lifetime,
    Timing,
)
from stridewise.runtime_bench.profiles.table import profile_lines


def row(name, us, kind="compute", dtype="float32", runs_in="kernel", **facts):
    dispatch = Dispatch(name, kind, operands=(dense("input", (1, 2, 3, 4), dtype),), **facts)
    return KernelResult(dispatch, Timing(((us,),)), runs_in=runs_in)


def model(*rows, host=0):
    timings = {"direct": Timing(((sum(each.median_us for each in rows) + host,),))}
    classes = Glossary({each.dispatch.module: "Block" for each in rows if each.dispatch.module})
    return CaseResult(
        "k", "m", "model", "ok", error=0, timings=timings, kernels=rows, glossary=classes
    )


def printed(case, **settings):
    profile = sw.Profile(Environment("cpu", "cpu", 2, {}, (), "", ""), [case])
    return [line.plain for line in profile_lines(profile, width=100, **settings)]


GOOD = row("conv_1", 1000, schedule="s", flops=10**8)


@pytest.mark.parametrize(
    ("planted", "word", "saves"),
    [
        (row("copy of x", 300, "copy", runs_in="torch"), "x is copied", 300),
        (row("aten.median", 300, runs_in="torch", source="m.py:3"), "m.py:3 fell back", 300),
        (row("transpose_4", 300, "copy"), "--layouts NHWC", 300),
        (row("sum_4", 500, dtype="float64"), "--dtype float32", 400),
        (row("conv_2", 2000, schedule="s", flops=10**6), "stridewise tune", 160),
    ],
)
def test_advice_names_the_problem_with_no_probe(planted, word, saves):
    (advice,) = advice_for(model(GOOD, planted))
    assert word in advice.text
    assert (advice.saves_us, advice.kernels) == (saves, (planted.dispatch.name,))


def test_a_sound_model_gets_no_advice_and_the_largest_saving_comes_first():
    assert advice_for(model(GOOD, host=50)) == []
    found = advice_for(model(GOOD, row("transpose_4", 300, "copy"), host=2000))
    assert [round(each.saves_us) for each in found] == [1500, 300]


def test_a_steps_host_is_judged_by_its_own_rows():
    calling = row("host, calling forward", 100, runs_in="host")
    assert advice_for(model(GOOD, calling, host=5000)) == []
    (advice,) = advice_for(model(GOOD, calling, row("host, after backward", 4000, runs_in="host")))
    assert "optimizer.step" in advice.text and advice.saves_us == 3000


def test_a_deep_model_prints_briefly_and_marks_a_launch_that_was_disturbed():
    rows = [row(f"conv_{n % 40}", 200 + n, module=f"layers.{n}") for n in range(400)]
    case = model(*rows, row("conv_3", 900))
    lines = printed(case)
    assert len(lines) <= 45
    assert max(map(len, lines)) <= 100
    assert any(line.split() == ["conv_3", "11", "4.73", "ms", "3%", "-", "noisy"] for line in lines)
    assert sum(line.startswith("layers.") for line in printed(case, by="module", top=7)) == 6
    assert len(printed(case, kernels=True)) > 400


def test_the_peak_of_memory():
    lifetimes = [Lifetime("a", 4, 0, 1), Lifetime("b", 8, 1, 2), Lifetime("c", 2, 2, 2)]
    assert bytes_over_time(lifetimes) == [4, 12, 10]
    assert [each.origin for each in alive_at_the_peak(lifetimes)] == ["b", "a"]


def test_the_last_cache_reaches_as_far_as_reads_stay_fast():
    reads = [Point(2**n, 90 if n <= 24 else 40) for n in range(12, 29)]
    assert with_last_level((2**15, 2**20, 2**21), reads) == (2**15, 2**20, 2**24)


def test_a_bare_sequentials_step_has_modules_a_recording_and_lifetimes(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))
    compiled, x = torch.compile(layers, backend="stridewise"), torch.randn(5, 8)
    sw.profile(lambda: compiled(x).sum().backward()).save(tmp_path / "p.swp")
    (case,) = (profile := sw.Profile.load(tmp_path / "p.swp")).cases
    launches = [at for at, each in enumerate(case.kernels) if each.runs_in == "kernel"]
    assert {case.kernels[at].dispatch.module for at in launches} == {"0", "1"}
    assert [span.row for span in case.recording.spans] == launches
    assert len(case.recording.gaps) == len(launches) + 1
    assert ("0", 16 * 8 * 4) in [(each.origin, each.nbytes) for each in case.lifetimes]
    (document,) = json.loads(exports.as_json(profile))["cases"]
    assert {each["kind"] for each in document["kernels"] if each["runs_in"] == "host"} == {"host"}
    events = json.loads(exports.as_trace(profile))["traceEvents"]
    assert sum(each.get("cat") == "host" for each in events) == len(launches) + 1


def test_a_simulated_runs_ptx_has_counters_and_marks_waste():
    kernel = sw.compile(lambda x: x[::8] + 1, (torch.randn(4096),), device="cuda-sim")
    ((listing,),) = (code.listings.values() for code in sw.profile(kernel).code.values())
    marked = [line for line in listing.assembly.splitlines() if "// !!" in line]
    assert marked
    assert all("ld.global" in line and "of each sector" in line for line in marked)
