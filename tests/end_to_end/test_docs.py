"""Runs the commands and snippets of the README and docs/.

What needs a network, a GPU, a cluster or many minutes is only checked for its files and flags.
"""

import argparse
import importlib
import re
import runpy
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer
from support import made_up, onnx_text
from support.checks import invoke

import stridewise as sw
from stridewise.cli.app import app
from stridewise.tui.app import Dashboard

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """What a reader is taken to have: the samples, and some files of their own."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "samples", "samples")
    shutil.copy("samples/small_layers.txt", "train.log")
    Path("layers.csv").write_text("c,k,h,r\n4,4,8,3\n")

    async def leave(pilot):
        await pilot.pause()
        pilot.app.exit()

    run = Dashboard.run
    monkeypatch.setattr(Dashboard, "run", lambda self: run(self, headless=True, auto_pilot=leave))
    monkeypatch.setattr("stridewise.cli.tui._require_terminal", lambda: None)
    monkeypatch.setattr("stridewise.runtime_bench.measure.probes._VISITS", 1)
    torch.compiler.reset()


def check_flags(words):
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    assert not words or not hasattr(command, "commands") or words[0].startswith("--"), words
    known = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"--[\w-]+", " ".join(words))) <= known | {"--help"}, words


def check_script(words):
    """It has to import, and its own parser has to take the words."""
    script, parse = ROOT / words[0], argparse.ArgumentParser.parse_args

    source = script.read_text()

    def parse_and_leave(parser):
        parse(parser, words[1:])
        raise StopIteration

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(script.parent)
        # A script imports those beside it, which import others.
        folder = ROOT / "benchmarks" if '/ "benchmarks"' in source else script.parent
        imports = "".join(path.read_text() for path in folder.glob("*.py"))
        # Stood in for even where they are installed, so that the test is the same everywhere.
        extras = PROJECT["project"]["optional-dependencies"]["benchmarks"]
        for name in re.findall(r"^\s*(?:import|from) ([\w.]+)", imports, re.MULTILINE):
            if (package := name.partition(".")[0]).replace("_", "-") in extras:
                for each in (package, name):
                    stand_in = mock.MagicMock(__spec__=ModuleSpec(each, None))
                    patch.setitem(sys.modules, each, stand_in)
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_leave)
        if "parse_args" not in source:
            assert "main" in runpy.run_path(str(script)) and not words[1:], words
            return
        with pytest.raises(StopIteration):
            runpy.run_path(str(script), run_name="__main__")


def check_other_program(program, words):
    if program == "pip":
        needed = " ".join(PROJECT["project"]["dependencies"])
        assert words[0] == "install"
        assert all(word in (".", "--no-deps") or word in needed for word in words[1:]), words
    elif program == "dask":
        importlib.import_module(f"distributed.cli.dask_{words[0]}").main.make_context("", words[1:])
    else:
        markers = PROJECT["tool"]["pytest"]["ini_options"]["markers"]
        assert [program, words[0]] == ["pytest", "-m"]
        assert words[1] in [marker.partition(":")[0] for marker in markers]


def run_line(line):
    program, *words = shlex.split(line, comments=True)
    if program == "stridewise" and "--cluster" in words:
        check_flags(words)
    elif program == "stridewise":
        piped = None
        for stage in line.split(" | "):
            stage, _, source = stage.partition(" < ")
            words = shlex.split(stage, comments=True)[1:]
            if words[0] == "tui":
                for name in (word for word in words[1:] if not Path(word).exists()):
                    if name.endswith(".swb"):
                        invoke("compile", "conv -n 1 -c 2 -k 2 -y 1 -x 1 -F 1", "--output", name)
                    else:
                        sw.Profile(made_up.ENVIRONMENT, [made_up.case()]).save(name)
            done = invoke(*words, input=Path(source).read_text() if source else piped)
            # Timings on a busy machine may well trip the gate.
            assert done.exit_code in ((0, 1) if words[0] == "diff" else (0,)), (line, done.stderr)
            piped = done.stdout
    elif program == "sqlite3":
        sw.Profile(made_up.ENVIRONMENT, [made_up.case()]).save(words[0])
        assert sqlite3.connect(words[0]).execute(words[1]).fetchall()
    elif program == "python":
        check_script(words)
    elif program == "make":
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
    else:
        check_other_program(program, words)


@each_page
@pytest.mark.usefixtures("readers_folder", "workers_in_this_process")
def test_blocks_run(page, request):
    if page.name in ("tuning.md", "roofline.md"):
        request.getfixturevalue("own_cache")
    model, (images,) = runpy.run_path("samples/tiny.py")["build"]()
    names = {"torch": torch, "sw": sw, "model": model, "images": images}
    if page.name == "profiles.md":
        signature = sw.ConvSignature((1, 16, 14, 14), (16, 16, 3, 3), padding=1)
        names |= dict(zip(("kernel", "x", "w"), (sw.compile(signature), *signature.sample_args())))
    if page.name == "onnx.md":
        text = """(int64[n,t] input_ids, int64[n,t] attention_mask)
            => (int64[n,t] last_hidden_state, int64[n,t] other) {
            last_hidden_state = Mul(input_ids, attention_mask)
            other = Neg(input_ids)
        }"""
        onnx_text.saved(Path(), text)
        names |= dict.fromkeys(("ids", "mask"), torch.ones(2, 3, dtype=torch.int64))
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "csv":
            assert invoke("cases", "-", input=text).exit_code == 0
        elif language == "sh":
            for line in text.splitlines():
                run_line(line)
        else:
            assert language == "text"


@each_page
def test_commands_and_links_in_the_text_exist(page):
    text = BLOCK.sub("", page.read_text())
    for program, rest in re.findall(r"`(stridewise|python) ([^`]+)`", text):
        (check_flags if program == "stridewise" else check_script)(shlex.split(rest))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = (page.parent / name if name else page).read_text()
        headings = re.findall(r"^#+ (.*)", linked, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, (name, anchor)
