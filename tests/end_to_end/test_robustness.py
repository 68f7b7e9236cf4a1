"""Forks, kills, damaged files and a cache that cannot be written."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from support.checks import assert_matches_float64, invoke, run_python
from support.damage import KINDS, read_damaged

import stridewise as sw

SIGNATURE = sw.ConvSignature((1, 2, 4, 4), (2, 2, 1, 1))

FORKING = """
import os, signal, sys, threading, torch, stridewise as sw
signature = sw.ConvSignature((2, 32, 40, 40), (32, 32, 1, 1), layout="NHWC")
x, w = signature.sample_args()
kernel, other = sw.compile(signature), sw.compile(signature, device=sys.argv[1])
expected, _, strided = kernel(x, w), other(x, w), x.contiguous()

def keep_calling():
    while not forked.is_set():
        kernel(x, w)

class Data(torch.utils.data.Dataset):
    __len__ = lambda self: 2
    __getitem__ = lambda self, number: kernel(strided, w)

forked = threading.Event()
threading.Thread(target=keep_calling, daemon=True).start()
loader = torch.utils.data.DataLoader(Data(), None, num_workers=1, timeout=120)
assert [torch.equal(y, expected) for y in loader] == [True, True]
if not os.fork():
    signal.alarm(60)
    assert torch.equal(kernel(strided, w), expected)
    for attempt in other, lambda *args: sw.Kernel(other.artifact, sys.argv[1])(*args):
        try:
            attempt(x, w)
        except sw.DeviceError as error:
            print(error)
    sys.exit()
forked.set()
assert os.wait()[1] == 0
other(x, w)
"""


@pytest.mark.parametrize("device", ["local-task", pytest.param("vulkan", marks=pytest.mark.vulkan)])
def test_after_a_fork_the_cpu_works_and_other_devices_raise(device):
    done = run_python(f"import sys; sys.argv[1:] = [{device!r}]\n{FORKING}")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("spawn method") == 2


def test_a_cache_that_cannot_be_written_is_only_a_warning(own_cache):
    own_cache.write_text("a file, where even root can make no folder")
    with pytest.warns(UserWarning, match="cannot write to the cache"):
        assert_matches_float64(SIGNATURE)
    with pytest.raises(sw.StridewiseError, match=r"cannot use .*tuning\.swt"):
        sw.tune(SIGNATURE)


def test_a_full_disk_leaves_no_half_written_entry(own_cache, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("zipfile.ZipFile.writestr", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert_matches_float64(SIGNATURE)
    assert not list((own_cache / "binaries").iterdir())


def test_a_killed_compile_leaves_the_earlier_bundle_and_a_sound_cache(own_cache, tmp_path):
    sw.compile(torch.nn.ReLU(), (torch.ones(4),)).save(bundle := tmp_path / "out.swb")
    earlier = bundle.read_bytes()
    (scratch := tmp_path / "scratch").mkdir()
    words = ["compile", "conv -n 1 -c 2 -k 2 -y 1 -x 1 -F 1", "--output", bundle]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-m", "stridewise", *words], env=environment) as killed:
        while not list(scratch.glob("stridewise-*")) and killed.poll() is None:
            time.sleep(0.01)
        killed.kill()
    assert (killed.returncode, bundle.read_bytes()) == (-signal.SIGKILL, earlier)
    assert invoke(*words).exit_code == 0


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files_raise_only_our_own_errors(kind, tmp_path):
    refused = [read_damaged(kind, random.Random(seed), tmp_path / "file") for seed in range(100)]
    # Damage that nothing noticed, or that always broke the first byte, would test nothing.
    assert 10 <= sum(refused) < 100
