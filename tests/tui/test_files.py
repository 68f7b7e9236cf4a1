"""Choosing files, and files that are damaged or mean harm."""

import math
import os
import pty
import select
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest
from support.light_cli import light_command, run_light
from support.made_up import HOSTILE_NAME, case, kernel

from stridewise.core.artifact import Listing, Stage
from stridewise.core.dtypes import DType
from stridewise.core.spec import TensorSpec
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseCode, Timing
from stridewise.tui.commands import Command
from stridewise.tui.open_profile import SAMPLE


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


async def test_offers_the_folder_and_the_sample(dashboard, run, tmp_path):
    (tmp_path / "empty.swp").touch()
    (tmp_path / ".notes.txt.swp").touch()
    async with dashboard() as user:
        assert user.order("run.swp", "empty.swp", ".notes", "sample") == [
            "run.swp",
            "empty.swp",
            "sample",
        ]
        await user.press("down", "enter")
        assert "is empty, and not a profile" in user.notices[0]
        await user.press("end", "enter")
        assert "Kernels of " in user.screen and "sample.swp" in user.screen
        await user.press("o", "enter")
        assert "tiny net" in user.screen


async def test_leaving_the_first_choice_quits(dashboard):
    async with dashboard() as user:
        await user.pilot.press("escape")
    assert user.app.return_code == 0


def test_the_sample_is_whole_and_can_be_run_again():
    sample = Profile.load(SAMPLE)
    assert sample.cases
    for recorded in sample.cases:
        assert recorded.median_us and recorded.kernels_us and sample.code[recorded.key].listings
        if recorded.command:
            assert Command.of(recorded, sample.environment).words()[0] == "run"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "newer format 99"),
        ("UPDATE cases SET median_us = 'soon'", "is damaged: a case has an impossible median_us"),
        ("UPDATE cases SET status = 'fine'", "is damaged: a case has an impossible status"),
        ("SELECT 1", "needs a terminal"),
    ],
)
def test_the_command_says_why_it_cannot_open(run, statement, message):
    execute(run, statement)
    done = run_light("tui", run)
    assert done.returncode == 2
    assert message in done.stderr and "Traceback" not in done.stderr


async def test_a_damaged_case_leaves_the_dashboard_open(dashboard, run, baseline):
    execute(run, "UPDATE details SET result = x'00' WHERE position = 3")
    async with dashboard(run, baseline, size=(200, 30)) as user:
        assert "is damaged" in user.screen
        await user.press("escape", "enter")
        assert "is damaged" in user.screen
        await user.press("down")
        assert "pack_w" in user.screen


async def test_names_stay_text_and_odd_values_do_no_harm(dashboard, save):
    name = HOSTILE_NAME
    operand = TensorSpec(name, (2, 3), DType(name), (5, 5))
    facts = {"module": name, "source": name, "schedule": name, "resources": {name: 1}}
    odd = kernel(name, 5, operands=(operand,), **facts)
    odd = replace(odd, timing=Timing(((5.0, 5.0, 0.0, math.inf),)))
    hostile = case(name=name, op=name, reason=name, kernels=(odd,), signature={name: name})
    code = CaseCode((Stage(name, name),), {name: Listing(name, name)})
    path = save([hostile], "[red]x.swp", {"a": code}, device=name)
    async with dashboard(path, path, size=(170, 40)) as user:
        for keys in ["g", "escape g", "enter", "2", "3", "escape tab enter", "2", "3", "escape o"]:
            await user.press(*keys.split())
            assert "[bold]x[/bold] :smile: \\x1b[2J" in user.screen, keys
            assert user.screen.replace("\n", "").isprintable(), keys
        assert "[red]x.swp" in user.screen


def test_runs_on_a_terminal_with_neither_torch_nor_iree(run, baseline):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    size = {"COLUMNS": "120", "LINES": "30"}
    command = light_command("tui", run, baseline)
    with subprocess.Popen(command, env=os.environ | size, **streams) as process:
        os.close(theirs)
        try:
            # The comparison imports every other screen.
            for text, keys in (
                (b"in both runs", b"\r"),
                (b"Memory plan", b"q"),
                (b"\x1b[?1049l", b""),
            ):
                seen = b""
                while text not in seen:
                    assert select.select([ours], [], [], 60)[0], seen
                    seen += os.read(ours, 1 << 16)
                os.write(ours, keys)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
