import json
import re
import runpy

import pytest
import torch
from support.checks import invoke

import stridewise as sw

SCRIPT = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Softmax(1))
    return model.eval(), (torch.randn(1, 3, 4, 4),)

def bare():
    return nn.ReLU()

def broken():
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "net.py").write_text(SCRIPT)


def cli(line):
    done = invoke(*line.split())
    assert done.exit_code == 0, done.output
    return done


def run(workload):
    done = cli(f"run {workload} --seconds 0 --output run.swp")
    return done, sw.Profile.load("run.swp").cases[0]


def test_a_factory_is_verified_and_timed_beside_its_peers():
    done, case = run("net.py:build --via direct,compile,eager")
    assert 0 < case.error < 1e-4
    assert case.speed_against("eager") and case.speed_against("compile"), done.stderr
    assert case.intermediate_bytes >= case.arena_bytes > 0
    assert "of intermediates" in done.stdout
    dispatches = [kernel.dispatch for kernel in case.kernels]
    assert all(d.bytes and d.source and d.operands for d in dispatches)
    assert {d.module for d in dispatches if d.flops} == {"0", "1"}


def test_a_bundle_verifies_itself_and_an_absent_peer_is_explained():
    cli("compile net.py:build --output net.swb")
    done, case = run("net.swb --via direct,inductor")
    assert 0 < case.error < 1e-4
    assert "vs inductor" in done.stdout
    assert "inductor is not timed: the workload holds no torch module" in done.stderr
    for flag in ("--json", "--csv", "--trace"):
        assert "Sequential" in cli(f"report run.swp {flag}").stdout


def test_mlir_runs_unverified(tmp_path):
    (tmp_path / "net.mlir").write_text(cli("export net.py:build").stdout)
    done, case = run("net.mlir")
    assert case.error is None
    assert "unverified" in done.stdout


def test_pt2_is_verified():
    torch.export.save(torch.export.export(*runpy.run_path("net.py")["build"]()), "net.pt2")
    assert json.loads(cli("cases net.pt2 --json").stdout)["inputs"][0]["shape"] == [1, 3, 4, 4]
    assert 0 < run("net.pt2")[1].error < 1e-4


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        ("net.py", "net.py:build"),
        ("net.py:absent", "no function 'absent'"),
        ("net.py:bare", r"must return \(module, args\)"),
        ("net.py:broken", "net.py:14: ZeroDivisionError"),
        ("absent.py:build", "cannot read absent.py"),
        ("bad.pt2", "torch.export.save"),
        ("bad.mlir", "not valid MLIR"),
    ],
)
def test_a_bad_model_is_explained(tmp_path, workload, cause):
    for name in ("bad.pt2", "bad.mlir"):
        (tmp_path / name).write_text("nonsense")
    done = invoke("cases", workload)
    assert done.exit_code == 2 and re.search(cause, done.stderr)
