import json
import os
import shutil
import sqlite3
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.checks import invoke
from torch import nn

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.formats.tuning_file import TuningFile, read_tunings
from stridewise.formats.tunings import Key, Rejection, Tuning
from stridewise.passes.cache import binaries
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.compiler.tuning_cache import own_path, stored_tuning
from stridewise.passes.targets.cpu.gemm_launches import CpuGemms
from stridewise.passes.targets.registry import backend_for, resolve_target

KEY = Key("0123", "cpu:x86-64 lanes=4 threads=8", "first")
TUNING = Tuning(KEY, "Example CPU", 1e9, "conv", "{}", 80, 100, 12, (Rejection("[]", "wrong"),))
WRITER = """
import sys, time
from stridewise.formats.tunings import *
from stridewise.passes.compiler.tuning_cache import *
for n in range(10**6):
    key = Key(f"{sys.argv[1]}-{n}", "cpu", "first")
    with_own_file(lambda file: file.add([Tuning(key, "", time.time(), "conv", "x" * 9000, 1, 1)]))
    print(key.problem, flush=True)
"""

pytestmark = pytest.mark.usefixtures("own_cache")


def test_format_1_stays_readable():
    """This file was written by the first release. Never write it again."""
    assert read_tunings(Path(__file__).with_name("format-1.swt")) == [TUNING]


def test_the_newest_wins_and_devices_are_kept_apart():
    file = TuningFile(own_path())
    newer, elsewhere = replace(TUNING, measured=2e9), replace(TUNING, measured=3e9, device="Other")
    assert (file.add([newer, elsewhere]), file.add([TUNING])) == (2, 0)
    found = [file.find(KEY, device) for device in ("Example CPU", "", "A third")]
    assert found == [newer, elsewhere, None]
    assert file.find(replace(KEY, generator="second"), "") is None


def test_concurrent_writers_that_are_killed_lose_nothing_committed():
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, name], stdout=subprocess.PIPE, text=True)
        for name in "abc"
    ]
    committed = {writer.stdout.readline().strip() for writer in writers for _ in range(10)}
    for writer in writers:
        writer.kill()
        committed |= set(writer.communicate()[0].split())
    assert committed <= {tuning.key.problem for tuning in read_tunings(own_path())}


@pytest.mark.parametrize("damage", [lambda b: b"junk" * 99, lambda b: b[:-1], lambda b: b[:4096]])
def test_a_damaged_file_is_set_aside(damage):
    TuningFile(own_path()).add([TUNING])
    own_path().write_bytes(damaged := damage(own_path().read_bytes()))
    with pytest.warns(UserWarning, match="It is kept as"):
        assert stored_tuning(KEY, "") is None
    assert [path.read_bytes() for path in own_path().parent.iterdir()] == [damaged]


def test_a_newer_format_is_left_alone():
    TuningFile(own_path()).add([TUNING])
    sqlite3.connect(own_path()).execute("PRAGMA user_version = 2").connection.close()
    with pytest.warns(UserWarning, match="upgrade stridewise"):
        assert stored_tuning(KEY, "") is None
    assert list(own_path().parent.iterdir()) == [own_path()]


def test_results_are_exported_pruned_and_merged(tmp_path):
    current = replace(
        TUNING, key=replace(KEY, generator=CpuGemms.schedule_version), label="[b]current"
    )
    TuningFile(own_path()).add([TUNING, current])
    assert "[b]current" in invoke("cache").stdout
    invoke("cache", "export", tmp_path / "out.swt")
    invoke("cache", "prune")
    assert len(read_tunings(own_path())) == 2
    invoke("cache", "prune", "--stale")
    assert read_tunings(own_path()) == [current]
    invoke("cache", "merge", tmp_path / "out.swt")
    listed = map(json.loads, invoke("cache", "list", "--json").stdout.splitlines())
    assert sorted(each["stale"] for each in listed) == [False, True]


def test_other_files_are_neither_merged_nor_exported_over(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine" * 99)
    for command in "merge", "export":
        assert invoke("cache", command, notes).exit_code == 2
    assert notes.read_text() == "mine" * 99


def test_the_least_recently_used_binaries_go_first(own_cache):
    (folder := own_cache / "binaries").mkdir(parents=True)
    for age, name in enumerate(["b" * 64 + ".swb", "a" * 64 + ".swb", "notes.txt"]):
        (folder / name).write_bytes(bytes(1000))
        os.utime(folder / name, (0, 1e9 - age))
    invoke("cache", "prune", "--max-size", "1.5K")
    assert [Path(entry.path).name[0] for entry in binaries()] == ["b"]
    assert (folder / "notes.txt").exists()


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("release-0.1.0.swt", "cpu:x86-64-v2"),
        ("release-0.1.0.swt", "vulkan:llvmpipe"),
        ("keyed-by-digest.swt", "cpu:x86-64-v2"),
    ],
)
def test_what_a_release_tuned_still_applies(file, name, merged):
    """`stridewise tune` of 61037f0 and of 30a5286 wrote these files. Never write them again."""
    if merged:
        invoke("cache", "merge", Path(__file__).with_name(file))
    else:
        own_path().parent.mkdir(exist_ok=True)
        shutil.copyfile(Path(__file__).with_name(file), own_path())
    (tuning,) = (each for each in read_tunings(own_path()) if each.key.machine.startswith(name))
    backend, _, arch = name.partition(":")
    target = (
        resolve_target(name) if backend == "cpu" else replace(resolve_target(backend), arch=arch)
    )
    signature = sw.ConvSignature((1, 8, 12, 12), (16, 8, 3, 3))
    (launch,) = compile_source(signature, target, Options()).manifest.dispatches
    generator = backend_for(target).generators[0](target, Options())
    assert (launch.tuned, launch.schedule) == (True, str(generator.read_schedule(tuning.schedule)))
    assert "stale" not in invoke("cache").stdout
    invoke("cache", "prune", "--filter", name)
    assert tuning not in TuningFile(own_path()).all()


def test_a_models_tunings_apply_although_more_ops_are_fused_now():
    """`sw.tune` of 30a5286 wrote this file. It fused all but the leaky ReLU."""
    invoke("cache", "merge", Path(__file__).with_name("fused-by-name.swt"))
    first = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.GELU("tanh")
    model = nn.Sequential(
        *first, nn.Conv2d(16, 16, 3), nn.LeakyReLU(), nn.Conv2d(16, 8, 1), nn.ReLU6()
    )
    kernel = sw.compile(model.eval(), (x := torch.randn(1, 8, 12, 12),), target="cpu:x86-64-v2")
    assert [each.tuned for each in kernel.dispatches if each.schedule] == [True] * 3
    torch.testing.assert_close(kernel(x), model(x))
