import asyncio
import os
import shlex
import sys
from dataclasses import replace

import pytest
from support.made_up import ENVIRONMENT, case

from stridewise.errors import StridewiseError
from stridewise.tui import child
from stridewise.tui.commands import run_arguments

TINY = tuple(shlex.split("conv -n 1 -c 2 -H 4 -W 4 -k 2 -y 1 -x 1 -F 1"))


async def finish(user):
    await asyncio.gather(*(worker.wait() for worker in user.app.workers if worker.group == "rerun"))
    await user.settle()


async def test_runs_the_case_for_real_and_leaves_the_profile(dashboard, save):
    path = save([case(command=TINY)])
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
        run_arguments(case(command=command), replace(ENVIRONMENT, options=options))


def test_accepts_what_run_records():
    command = tuple(shlex.split("convbfp16 --spatial_dim 3 --in_d 4 --pad_d 1 -m trans -I NDHWC"))
    options = ("--target", "cuda:sm_90", "--device", "cuda://GPU-12ab-cd", "--no-winograd")
    arguments = run_arguments(case(command=command), replace(ENVIRONMENT, options=options))
    assert arguments == ["run", *options, *command]
