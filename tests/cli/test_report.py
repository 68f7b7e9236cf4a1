import csv
import json

import pytest
from support.light_cli import run_light
from support.made_up import ENVIRONMENT, HOSTILE_NAME, case, failed, kernel

from stridewise import Profile

CASES = [
    case("a"),
    case("b", name=HOSTILE_NAME, torch=None, kernels=(kernel("@fill", None, "copy"),)),
    case("c", status="wrong", error=float("nan"), reason=" -the output holds NaN"),
    failed("d"),
]


@pytest.fixture
def path(tmp_path):
    Profile(ENVIRONMENT, CASES).save(tmp_path / "p.swp")
    return tmp_path / "p.swp"


def report(*words):
    result = run_light("report", *words)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.replace("\n", "").isprintable()
    return result.stdout


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_table(path):
    table = report(path)
    assert "4 cases: 2 ok, 1 wrong, 1 failed." in table
    assert "conv_0123abcd" in table
    assert "conv_0123abcd" not in report(path, "--no-kernels")


def test_json(path):
    document = strict_json(report(path, "--json"))
    assert document["environment"]["versions"] == ENVIRONMENT.versions
    cases = document["cases"]
    assert [(c["name"], c["status"], c["error"], c["median_us"]) for c in cases] == [
        ("conv a", "ok", 2e-7, 100),
        (HOSTILE_NAME, "ok", 2e-7, 100),
        ("conv c", "wrong", None, None),
        ("conv d", "failed", None, None),
    ]
    fields = ("name", "kind", "median_us", "source", "tuned")
    assert [[k[field] for field in fields] for c in cases[:2] for k in c["kernels"]] == [
        ["pack_w_89abcdef", "copy", 25, None, False],
        ["conv_0123abcd", "compute", 75, "net.py:7", True],
        ["@fill", "copy", None, None, False],
    ]
    assert [c["copy_share"] for c in cases[:2]] == [0.25, None]


def test_csv_leaves_unmeasured_empty_and_defuses_formulas(path):
    rows = list(csv.DictReader(report(path, "--csv").splitlines()))
    assert [row["median_us"] for row in rows] == ["100.0", "100.0", "", ""]
    assert rows[1]["name"].startswith("'=1+1")
    assert (rows[2]["error"], rows[2]["reason"]) == ("", "' -the output holds NaN")


def test_csv_of_kernels(path):
    rows = list(csv.DictReader(report(path, "--csv", "--kernels").splitlines()))
    assert [(row["key"], row["name"], row["share"]) for row in rows[:3]] == [
        ("a", "pack_w_89abcdef", "0.25"),
        ("a", "conv_0123abcd", "0.75"),
        ("b", "'@fill", ""),
    ]


def test_trace_lays_out_verified_cases_and_says_so(path):
    events = strict_json(report(path, "--trace"))["traceEvents"]
    assert "its medians end to end" in events[0]["args"]["name"]
    assert [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        ("conv a", 0, 100),
        ("pack_w_89abcdef", 0, 25),
        ("conv_0123abcd", 25, 75),
        (HOSTILE_NAME, 100, 100),
    ]


def test_bad_input_gets_one_line(path):
    path.write_bytes(path.read_bytes()[:5000])
    for words, message in [
        ((path,), "is damaged"),
        ((path.with_name("missing.swp"),), "there is no profile"),
        ((path, "--json", "--csv"), "only one of"),
    ]:
        result = run_light("report", *words)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert message in result.stderr
