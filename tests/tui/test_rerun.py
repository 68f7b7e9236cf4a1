import asyncio
import os
import shlex
import sys
from dataclasses import replace

import pytest
from support.made_up import ENVIRONMENT, case, kernel

from stridewise.core.spec import dense
from stridewise.errors import StridewiseError
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import describe_case
from stridewise.runtime_bench.workloads.reading import read_workload
from stridewise.tui import child
from stridewise.tui.commands import Command
from stridewise.tui.screens import page

TINY = tuple(shlex.split("conv -n 1 -c 2 -H 4 -W 4 -k 2 -y 1 -x 1 -F 1"))
NET = """
import torch
def build():
    layers = torch.nn.Conv2d(1, 32, 1), torch.nn.Conv2d(32, 64, 3, stride=2, dilation=2)
    return torch.nn.Sequential(*layers), (torch.randn(1, 1, 48, 48),)
"""


async def finish(user):
    waits = (worker.wait() for worker in user.app.workers if worker.group == "rerun")
    await asyncio.gather(*waits, return_exceptions=True)
    await user.settle()


async def test_runs_the_case_for_real_and_keeps_the_result_in_a_copy(dashboard, save):
    (only,) = read_workload(TINY).cases
    path = save([case(describe_case("", only.signature.to_json()).key, command=TINY)])
    recorded = path.read_bytes()
    async with dashboard(path) as user:
        await user.press("c")
        assert user.app.clipboard == f"stridewise run --target cpu {' '.join(TINY)}"
        await user.press("r")
        await finish(user)
        assert "Recorded 100 us, now " in user.screen
        assert "the device differs: Example CPU before" in user.screen
        await user.press("escape")
        assert "Recorded" not in user.screen
    assert path.read_bytes() == recorded
    assert Profile.load(path.with_name("run-2.swp")).cases[-1].device


async def test_a_child_that_dies_is_reported(dashboard, run, monkeypatch):
    monkeypatch.setattr(child, "PROGRAM", (sys.executable, "-c", "print('[b]no\\x1b'); exit(3)"))
    async with dashboard(run) as user:
        await user.press("r")
        await finish(user)
        assert "ended with status 3" in user.screen
        assert "[b]no\\x1b" in user.screen


async def test_tuning_comes_before_the_run(dashboard, run, monkeypatch):
    script = "import sys; print('asked to', *sys.argv[1:5])"
    monkeypatch.setattr(child, "PROGRAM", (sys.executable, "-c", script))
    async with dashboard(run) as user:
        await user.press("t")
        await finish(user)
        assert (
            0
            < user.screen.index("asked to tune --target cpu conv")
            < user.screen.index("asked to run")
        )


async def test_closing_ends_the_child(dashboard, run, monkeypatch, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    script = f"import signal; f = open({str(pipe)!r}, 'w'); signal.alarm(60); signal.pause()"
    monkeypatch.setattr(child, "PROGRAM", (sys.executable, "-c", script))
    async with dashboard(run) as user:
        await user.press("r")
        with await asyncio.to_thread(open, pipe) as held_by_child:
            await user.press("escape")
            assert await asyncio.wait_for(asyncio.to_thread(held_by_child.read), 30) == ""


async def test_a_foreign_command_is_neither_run_nor_copied(dashboard, save):
    async with dashboard(save([case(command=("model.py:build",))])) as user:
        await user.press("r", "c")
        assert ["Only a MIOpenDriver command" in notice for notice in user.notices] == [True, True]
        assert "$ stridewise" not in user.screen and not user.app.clipboard


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (None, ()),
        (("conv",), ()),
        (("conv", "-n"), ()),
        (("model.py:build", "-n", "1"), ()),
        (("conv", "--output", "notes"), ()),
        (("conv", "-n", "1 --output notes"), ()),
        (("conv", "-n", "1\n"), ()),
        (TINY, ("--output", "notes")),
        (TINY, ("model.py:build",)),
        (TINY, ("--target",)),
        (TINY, ("--target", "--output")),
        (TINY, ("--device", "hip://0?hip_dylib_path=mine.so")),
    ],
)
def test_refuses_what_run_would_not_have_recorded(command, options):
    with pytest.raises(StridewiseError):
        Command.of(case(command=command), replace(ENVIRONMENT, options=options))


@pytest.mark.parametrize(
    "command",
    [("net.py:build", "--output", "notes"), ("--plugin=x.py:build",), ("a.onnx", "--module", "-x")],
)
def test_refuses_what_run_would_not_have_recorded_of_a_model(command):
    with pytest.raises(StridewiseError):
        Command.of(case(command=command, op="model"), ENVIRONMENT)


async def test_a_models_file_runs_only_after_a_yes(dashboard, save, tmp_path, monkeypatch):
    (tmp_path / "net.py").touch()
    monkeypatch.setattr(child, "PROGRAM", (sys.executable, "-c", "open('ran', 'w')"))
    async with dashboard(save([case(command=("net.py:build",), op="model")])) as user:
        await user.press("r")
        assert "Run this file?" in user.screen and "net.py" in user.screen
        await user.press("enter", "n")
        await finish(user)
        assert not (tmp_path / "ran").exists()
        await user.press("r", "y")
        await finish(user)
        assert (tmp_path / "ran").exists()


async def test_keys_that_cannot_work_are_not_offered(dashboard, save):
    async with dashboard(save([case(command=None, signature=None, op="model")])) as user:
        assert (
            "Modules" in user.screen and "Re-run" not in user.screen and "Tune" not in user.screen
        )


async def test_from_a_new_run_to_a_tuned_layer(dashboard, tmp_path, monkeypatch, own_cache):
    monkeypatch.setattr(page, "BUDGET", 1)
    (tmp_path / "net.py").write_text(NET)
    async with dashboard(size=(160, 40)) as user:
        await user.press("n", *"net.py:build --seconds 0.05", "enter")
        await finish(user)
        assert "Kernels of Sequential" in user.screen
        await user.press("m")
        assert "1: Conv2d" in user.line("▾")
        assert "▌" in user.line("conv_1x32x48x48_64x32x3x3")
        await user.press("e")
        await finish(user)
        await user.press("escape")
        assert "▌1: conv 1x32x48x48 k64 3x3" in user.line("▌1: conv")
        assert " untuned" in user.line("untuned")
        await user.press("t")
        await finish(user)
        assert "Recorded" in user.screen and "Stored 1 schedule" in user.screen
        await user.press("escape")
        assert " tuned" in user.screen and "untuned" not in user.screen
        await user.press("d")
        assert "2 cases in both runs" in user.screen
    assert [len(Profile.load(tmp_path / n).cases) for n in ("run.swp", "run-2.swp")] == [1, 2]


async def test_another_type_stands_beside_the_recorded_one(dashboard, save):
    async with dashboard(save([case(command=TINY)])) as user:
        await user.press("v", "down", "down", "enter")
        await finish(user)
        assert "100 us" in user.line("conv a") and "bf16" in user.line("conv 1x2x4x4")
        await user.press("escape")
        assert "2 cases" in user.screen


def test_accepts_what_run_records():
    command = tuple(shlex.split("convbfp16 --spatial_dim 3 --in_d 4 --pad_d 1 -m trans -I NDHWC"))
    options = ("--target", "cuda:sm_90", "--device", "cuda://GPU-12ab-cd", "--no-winograd")
    arguments = Command.of(case(command=command), replace(ENVIRONMENT, options=options)).words()
    assert arguments == ["run", *options, *command]


async def test_one_key_tries_the_advice_and_says_what_it_saved(dashboard, save, monkeypatch):
    wide = kernel("sum_4", 90.0)
    wide = replace(wide, dispatch=replace(wide.dispatch, operands=(dense("x", (4,), "float64"),)))
    mended = save([case("b", 40.0)], "mended.swp")
    script = "import shutil, sys; assert 'float32' in sys.argv; "
    script += f"shutil.copy({str(mended)!r}, sys.argv[-1])"
    monkeypatch.setattr(child, "PROGRAM", (sys.executable, "-c", script))
    async with dashboard(save([case(command=TINY, kernels=(wide,))])) as user:
        assert "float64" in user.line("saves ≈72.0 us")
        await user.press("a")
        await finish(user)
        assert "It promised to save 72.0 us, and saved 60.0 us." in user.screen
