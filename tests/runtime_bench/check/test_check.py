"""`stridewise check`, on small samples of its cases and on planted faults."""

import pytest
import torch
from support import faults
from support.checks import invoke

import stridewise as sw
from stridewise.runtime_bench.check import cases, runner
from stridewise.runtime_bench.check.case import CheckCase
from stridewise.runtime_bench.devices.cuda.arrays import HostCudaSession
from stridewise.runtime_bench.devices.cuda.device import CudaDevice
from stridewise.runtime_bench.devices.cuda.launcher import Launcher
from stridewise.runtime_bench.measure.timing import Effort

SMALL = sw.ConvSignature((1, 4, 5, 5), (4, 4, 3, 3))
GOOD = CheckCase("small", SMALL.name, SMALL)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(runner, "EFFORT", Effort(0, rounds=1))
    monkeypatch.setenv("COLUMNS", "200")


@pytest.fixture
def quick_inductor(monkeypatch):
    """Its C++ takes half a minute for each model."""
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, backend="eager", **more: compile(f, backend=backend, **more)
    )


def check_of(monkeypatch, planted, *words):
    monkeypatch.setattr(cases, "cases_for", lambda *_: planted)
    return invoke("check", "--device", "cpu", *words)


def test_every_family_comes_in_every_dtype_and_every_group_comes_early():
    listed = invoke("check", "--device", "cuda-sim", "--list").stdout.splitlines()
    groups = [line.partition(":")[0] for line in listed]
    assert set(groups[:30]) == set(groups) >= {"streams and graphs", "training", "dynamic shapes"}
    for family in "conv", "matmul", "attention", "layernorm", "scatter", "sorting", "resnet":
        for dtype in "f32", "f16", "bf16":
            assert any(f": {family} " in line and dtype in line.split() for line in listed[:150])


def test_a_crash_a_hang_and_a_wrong_kernel_each_fail_it_and_the_rest_go_on(monkeypatch, tmp_path):
    planted = [CheckCase("planted", f.__name__, f) for f in (faults.crash, faults.wrong_kernel)]
    done = check_of(monkeypatch, [*planted, GOOD], "--output", tmp_path / "check.swp")
    assert done.exit_code == 1 and "The check failed: 1 failed, 1 wrong." in done.stdout
    crashed, wrong, good = sw.Profile.load(tmp_path / "check.swp").cases
    assert "crashed" in crashed.reason and "relative error" in wrong.reason
    assert good.status == "ok" and good.speed_against() > 0
    done = check_of(monkeypatch, [CheckCase("planted", "hang", faults.hang)], "--timeout", 0.5)
    assert done.exit_code == 1 and "did not finish in 0.5 s" in done.stdout


@pytest.mark.usefixtures("workers_in_this_process")
class TestInThisProcess:
    def test_a_missing_peer_fails_it(self, monkeypatch):
        assert check_of(monkeypatch, [GOOD]).exit_code == 0
        monkeypatch.setattr(sw.ConvSignature, "baseline", lambda *_: 1 / 0)
        done = check_of(monkeypatch, [GOOD])
        assert done.exit_code == 1 and "1 without a peer's time" in done.stdout
        assert "eager is not timed: division by zero" in done.stdout

    def test_it_says_what_the_budget_left_out(self, monkeypatch):
        done = check_of(monkeypatch, [GOOD, CheckCase("late", "hang", faults.hang)], "--budget", 0)
        assert done.exit_code == 0 and "1 case not reached, from hang on" in done.stdout

    def test_it_replaces_only_its_own_profile(self, monkeypatch, tmp_path):
        for _ in range(2):
            assert check_of(monkeypatch, [GOOD], "--output", tmp_path / "check.swp").exit_code == 0
        (other := tmp_path / "notes.txt").write_text("mine")
        assert check_of(monkeypatch, [GOOD], "--output", other).exit_code == 2
        assert other.read_text() == "mine"

    @pytest.mark.usefixtures("quick_inductor")
    def test_the_lines_that_a_gpu_runs(self, mock_cuda, monkeypatch, tmp_path):
        monkeypatch.setattr(CudaDevice, "is_emulated", lambda _: True)
        sample = "k64 3x3 p1 f16 NHWC fwd|resnet f16|resnet f32 training"
        done = invoke(
            "check", "--device", "cuda", "--filter", sample, "--output", tmp_path / "c.swp"
        )
        assert done.exit_code == 0, done.stdout
        found = {case.name: case for case in sw.Profile.load(tmp_path / "c.swp").cases}
        assert found.keys() >= {"resnet f16 in a graph", "resnet f16 on streams"}
        for name in "resnet f16", "resnet f32 training step":
            assert found[name].timings.keys() == {"direct", "eager", "inductor"}
        assert all(case.kernel_speed for case in found.values() if "training" not in case.name)
        assert mock_cuda.graphs > 2 and "kernels alone" in done.stdout

    @pytest.mark.vulkan
    def test_on_vulkan_torch_runs_beside_it_on_the_cpu(self):
        done = invoke("check", "--target", "vulkan", "--filter", "softmax f32|reorder lengths")
        assert done.exit_code == 0 and "against torch-cpu" in done.stdout

    def test_dynamic_shapes_are_called_at_other_sizes(self, monkeypatch):
        words = "check", "--device", "cuda-sim", "--filter", "convnext f32 dynamic"
        assert invoke(*words).exit_code == 0
        resize = Launcher.resize
        monkeypatch.setattr(Launcher, "resize", lambda self, sizes: resize(self, (32, 32)))
        assert invoke(*words).exit_code == 1

    def test_a_launch_on_the_wrong_stream_shows(self, monkeypatch):
        words = "check", "--device", "cuda-sim", "--filter", "resnet f16 (on|in)"
        assert invoke(*words).exit_code == 0
        call = Launcher.__call__
        monkeypatch.setattr(Launcher, "__call__", lambda self, at, *_: call(self, at, 0))
        assert "The check failed: 2 wrong." in invoke(*words).stdout

    def test_an_arena_that_streams_share_shows(self, monkeypatch):
        def shared(self):
            return vars(self).setdefault("kept", self.allocate(self.arena_bytes))

        monkeypatch.setattr(HostCudaSession, "arena", shared)
        done = invoke("check", "--device", "cuda-sim", "--filter", "resnet f16 on streams")
        assert done.exit_code == 1 and "on a side stream" in done.stdout
