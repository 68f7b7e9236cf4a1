import json
import subprocess
import sys

import pytest
from support.checks import invoke

import stridewise as sw
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.profiles.comparison import differences
from stridewise.tui.commands import Command

pytestmark = pytest.mark.usefixtures("workers_in_this_process")

SMALL = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -p 1 -q 1 -F 1"


def test_run_writes_a_profile_that_report_reads(tmp_path):
    profile = tmp_path / "run.swp"
    done = invoke("run", *SMALL.split(), "--output", profile, "--via", "direct,eager,stock")
    assert (done.exit_code, done.stderr) == (0, "")
    assert "GFLOP/s" in done.stdout
    assert "stock" in done.stdout
    (case,) = json.loads(invoke("report", profile, "--json").stdout)["cases"]
    assert case["status"] == "ok"
    assert 0 < case["error"] < 2e-5
    assert all(kernel["median_us"] > 0 for kernel in case["kernels"])


def test_bad_lines_and_failed_cases_do_not_stop_a_file(tmp_path):
    workload = tmp_path / "mixed.txt"
    workload.write_text(f"conv -c 64 -g 3\nconv -n 20000 -c 64 -H 512 -W 512 -F 1\n{SMALL}\n")
    done = invoke("run", workload, "--output", tmp_path / "run.swp")
    assert done.exit_code == 1
    assert "mixed.txt:1: groups (3) must divide" in done.stderr
    assert "GiB" in done.stdout + done.stderr
    cases = json.loads(invoke("report", tmp_path / "run.swp", "--json").stdout)["cases"]
    assert cases[-1]["status"] == "ok"


def test_a_killed_sweep_of_reorders_resumes(tmp_path):
    table, profile = tmp_path / "shapes.csv", tmp_path / "run.swp"
    rows = [f"{batch};3;5;7;{batch % 2};FP32" for batch in range(1, 61)]
    table.write_text("\n".join(["Batch;Tables;Ads;Length;Broadcast;dtype", *rows]))
    words = ["run", table, "--output", profile, "--seconds", "0.02"]
    command = [sys.executable, "-m", "stridewise", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as killed:
        next(line for line in killed.stderr if line.startswith("[3/60]"))
        killed.kill()
    first = sw.Profile.load(profile).cases
    done = invoke(*words)
    assert done.exit_code == 0
    assert f"{len(first)} of 60 cases are done" in done.stderr
    assert "Speed against baseline" in done.stdout
    cases = sw.Profile.load(profile).cases
    assert (len(cases), cases[: len(first)]) == (60, first)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run conv -c 64 -g 3", "groups (3)"),
        ("run conv -H 2 -y 5", "empty"),
        ("run conv -I NHCX", "NHCX"),
        ("run conv --frobnicate 1", "--frobnicate"),
        ("run missing.txt", "missing.txt"),
        ("run conv --output nowhere/run.swp", "nowhere"),
        ("run conv --via magic", "magic"),
        ("run conv --device abacus", "abacus"),
        ("opt missing.mlir", "missing.mlir"),
    ],
)
def test_bad_input_gets_one_message(words, cause):
    done = invoke(*words.split())
    assert done.exit_code == 2
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_what_export_prints_goes_through_opt():
    exported = invoke("export", "conv -n 1 -c 4 -k 4 -F 3 -I NHWC").stdout
    assert "torch.aten.permute" in exported
    done = invoke("opt", "-", "--passes", "normalize-convs,propagate-permutations", input=exported)
    assert done.stdout.count("stridewise.conv") == 2
    assert "permute" not in done.stdout


def test_devices_says_why_a_driver_is_unavailable():
    listing = dict(line.split(None, 1) for line in invoke("devices").stdout.splitlines())
    assert "unavailable" not in listing["cpu"]
    assert any(text.startswith("unavailable: ") for text in listing.values())


def test_a_recorded_command_runs_the_same_kernels(tmp_path):
    def run(*words):
        invoke(*words, "--seconds", 0, "--output", tmp_path / "run.swp", "--overwrite")
        profile = sw.Profile.load(tmp_path / "run.swp")
        return profile.cases[0], profile.environment

    case, environment = run("run", SMALL)
    again, same = run(*Command.of(case, environment).words())
    assert [k.dispatch for k in again.kernels] == [k.dispatch for k in case.kernels]
    assert not list(differences(environment, same))


def test_this_processor_is_planned_for_alike_under_its_own_name():
    host = find_target("cpu")
    named = find_target(host.name)
    assert (named.machine, named.device_name) == (host.machine, host.device_name)
    assert set(named.features) <= set(host.features)
