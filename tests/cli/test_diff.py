import os
import subprocess
from dataclasses import replace

import pytest
from support.light_cli import light_command, run_light
from support.made_up import ENVIRONMENT, HOSTILE_NAME, case, failed

from stridewise import Profile


@pytest.fixture
def against_baseline(tmp_path):
    def save(*cases, environment=ENVIRONMENT):
        Profile(ENVIRONMENT, [case("a"), case("b")]).save(tmp_path / "a.swp")
        Profile(environment, cases).save(tmp_path / "b.swp")
        return "diff", tmp_path / "a.swp", tmp_path / "b.swp"

    return save


def test_drift_passes_the_gate_and_lone_cases_are_listed(against_baseline):
    result = run_light(*against_baseline(case("a", 150, 300), case("c")), "--fail-above", 15)
    assert (result.returncode, result.stderr) == (0, "")
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert rows[2] == "conv a 100 us 150 us +50.0% +50.0% +0.0% 29% same"
    assert rows[3] == "conv_0123abcd 75.0 us 112 us +50.0%"
    assert rows[rows.index("only before median status") + 2] == "conv b 100 us ok"
    assert rows[rows.index("only after median status") + 2] == "conv c 100 us ok"


def test_a_slowdown_or_a_broken_case_fails_only_the_gate(against_baseline):
    words = against_baseline(case("a", 200), failed("b"))
    assert run_light(*words).returncode == 0
    result = run_light(*words, "--fail-above", 15)
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "conv b: was ok, now failed",
        "conv a: 100% slower, above the limit of 15%",
    ]
    assert "the compiler crashed" in result.stdout


def test_says_what_it_cannot_tell(against_baseline):
    words = against_baseline(case("a", 125), environment=replace(ENVIRONMENT, threads=4))
    result = run_light(*words, "--fail-above", 15)
    assert result.returncode == 0
    assert "warning: the number of threads differs: 2 before, 4 after" in result.stderr
    assert "conv a: may be over 15% slower" in result.stderr
    assert "Drift cannot be told from a real change in 1 case" in result.stdout
    assert run_light(*words, "--fail-above", 15, "--steady").returncode == 1


def test_a_failure_on_an_overloaded_machine_says_so(against_baseline):
    result = run_light(*against_baseline(case("a", 2000, 1000)), "--fail-above", 15)
    assert result.returncode == 1
    assert "(but the machine was far busier in one run)" in result.stderr


def test_names_stay_text(against_baseline):
    hostile = replace(ENVIRONMENT, device=HOSTILE_NAME)
    words = against_baseline(case("a", 300, name=HOSTILE_NAME), environment=hostile)
    result = run_light(*words, "--fail-above", 15)
    for output in (result.stdout, result.stderr):
        assert "[bold]x[/bold]" in output
        assert output.replace("\n", "").isprintable()


def test_a_closed_pipe_does_not_decide_the_gate(against_baseline):
    read_end, write_end = os.pipe()
    os.close(read_end)
    for time, status in [(100, 0), (200, 1)]:
        command = light_command(*against_baseline(case("a", time)), "--fail-above", 15)
        assert subprocess.run(command, stdout=write_end).returncode == status
    os.close(write_end)


@pytest.mark.parametrize(
    ("after", "limit", "message"),
    [
        (case("z"), "15", "no case in common"),
        (case("a", status="skipped"), "15", "nothing to judge"),
        (case("a"), "nan", "0 or more"),
        (case("a"), "-5", "0 or more"),
    ],
)
def test_a_gate_that_cannot_judge_does_not_pass(against_baseline, after, limit, message):
    result = run_light(*against_baseline(after), "--fail-above", limit)
    assert result.returncode == 2
    assert message in result.stderr
