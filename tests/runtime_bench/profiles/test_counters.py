import csv
import json
from dataclasses import replace

import pytest
from support.checks import invoke
from support.light_cli import run_light
from support.made_up import ENVIRONMENT, case, failed, simulated

from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.profile import Profile


@pytest.fixture
def save(tmp_path):
    def save(name, *cases):
        Profile(replace(ENVIRONMENT, simulated=True), cases).save(tmp_path / name)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("counts", "words"),
    [
        ((1, 0, 0, 0, 0, 0), "1 instruction, none on the matrix units"),
        (
            (9, 2, 64, 4, 8, 4),
            "uses 50% of each sector; 2-way bank conflicts; 9 instructions, 2 on",
        ),
        ((9, 2, 64, 2, 8, 0), "uses 100% of each sector; no bank conflicts;"),
        ((9, 2, 128, 1, 13, 3), "uses each sector 4 times over; 1.3-way bank conflicts;"),
        ((9, 2, 0, 0, 1000, 1), "few bank conflicts;"),
    ],
)
def test_words(counts, words):
    assert str(Counters(*counts)).startswith(words)


def test_the_report_and_its_exports(save):
    path = save("run.swp", simulated())
    table = run_light("report", path).stdout
    assert "uses 50% of each sector; 2-way bank conflicts" in table
    assert "median" not in table and "kernel time" not in table
    (found,) = json.loads(invoke("report", path, "--json").stdout)["cases"]
    conv, fill = found["kernels"]
    assert (found["median_us"], conv["median_us"], fill["counters"]) == (None, None, None)
    assert conv["counters"] == {
        "instructions": 9216,
        "matrix_instructions": 512,
        "global_bytes": 4096,
        "global_sectors": 256,
        "shared_wavefronts": 200,
        "bank_conflicts": 100,
    }
    rows = csv.DictReader(invoke("report", path, "--csv", "--kernels").stdout.splitlines())
    assert [row["bank_conflicts"] for row in rows] == ["100", ""]
    assert "no times" in invoke("report", path, "--trace").stderr


def test_diff_shows_counters_and_gates_on_what_broke(save):
    before = save("before.swp", simulated())
    done = invoke("diff", before, save("after.swp", simulated(bank_conflicts=0)), "--fail-above", 5)
    assert done.exit_code == 0
    assert "after: uses 50% of each sector; no bank conflicts" in done.stdout
    assert invoke("diff", before, save("broken.swp", failed("a")), "--fail-above", 5).exit_code == 1
    assert invoke("diff", save("timed.swp", case()), before, "--fail-above", 5).exit_code == 2
