"""Both bundles were written by release 0.1.0, with IREE 3.14. Never regenerate them."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.checks import invoke

import stridewise as sw
from stridewise.core.artifact import Dispatch
from stridewise.formats.bundle import read_artifact, read_index
from stridewise.formats.upgrades import upgraded
from stridewise.passes.targets.rocm.targets import rocm_target

pytestmark = pytest.mark.usefixtures("workers_in_this_process")

# For cuda:sm_90: a 1x1 and a 3x3 weight gradient, each in two splits, with candidates.
LAYERS = Path(__file__).with_name("0.1.0-weight-gradients.swb")
# For cuda:sm_80: a module that computes a 1x1 weight gradient in bf16, with no splits.
MODEL = LAYERS.with_name("0.1.0-model-gradient.swb")
POINTWISE, WINDOWED = (entry.name for entry in read_index(LAYERS))


def status(kernel):
    return sw.profile(kernel).cases[0].status


@pytest.mark.parametrize("bundle", [LAYERS, MODEL], ids=["splits", "model"])
def test_the_released_binary_is_wrong_and_is_rebuilt_at_load(bundle):
    released = sw.Kernel(read_artifact(bundle, 0), "cuda-sim")
    (case,) = sw.profile(released).cases
    assert case.status == "wrong" and case.error == pytest.approx(1, abs=0.15)
    with pytest.warns(UserWarning, match="rebuilt now"):
        rebuilt = sw.load(bundle, device="cuda-sim", case=released.name)
    (case,) = sw.profile(rebuilt).cases
    assert case.status == "ok" and case.error < 1e-2


def test_each_threads_two_by_two_sums_are_what_is_transposed():
    signature = sw.ConvSignature(
        (8, 32, 8, 8), (16, 32, 1, 1), dtype=torch.float16, layout="NHWC", direction="weight_grad"
    )
    args = signature.sample_args()
    wrong = sw.Kernel(read_artifact(LAYERS, 0), "cuda-sim")(*args)
    # A thread holds two neighbouring filters, for two channels that are 8 apart.
    mended = wrong.reshape(8, 2, 2, 2, 8).transpose(1, 3).reshape(wrong.shape)
    torch.testing.assert_close(mended, signature.reference(*args)[0].half(), atol=1e-2, rtol=1e-2)


def test_with_no_compiler_only_the_wrong_case_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    windowed = sw.load(LAYERS, device="cuda-sim", case=WINDOWED)
    assert windowed.dispatches[0].schedule == "delegated splits(2)"
    assert status(windowed) == "ok"
    with pytest.raises(sw.FileFormatError, match=r"stridewise compile .*gradients\.swb --output"):
        sw.load(LAYERS, case=POINTWISE)
    done = invoke("run", LAYERS, "--device", "cuda-sim")
    assert "1 ok, 1 failed" in done.stdout and "stridewise compile" in done.stdout
    assert "--candidates 2 --output NEW.swb" in invoke("tune", LAYERS).stderr


def test_a_real_card_is_never_given_it():
    kernel = sw.Kernel(read_artifact(MODEL, 0), "cuda")
    with pytest.raises(sw.FileFormatError, match="1x1 weight gradient"):
        sw.profile(kernel)


def test_run_and_compile_rebuild_it(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="rebuilt now"):
        assert "2 cases: 2 ok" in invoke("run", LAYERS, "--device", "cuda-sim").stdout
    assert invoke("compile", MODEL, "--output", tmp_path / "new.swb").exit_code == 0
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    assert status(sw.load(tmp_path / "new.swb", device="cuda-sim")) == "ok"


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("conv_dw_2x32x16_64x32x1", True),
        ("conv_dw_2x32x4x4x4_16x16x1x1x1", True),
        ("unheard_of", True),
        ("conv_dw_2x32x16x16_64x32x1x11", False),
        ("conv_dw_2x32x4x4x4_64x32x3x1x1", False),
        ("conv_dx_2x32x8x8_64x32x1x1", False),
        ("conv_2x32x8x8_64x32x1x1", False),
    ],
)
def test_which_delegated_kernels_count(name, wrong):
    dispatch = Dispatch(f"{name}_12345678", "compute", schedule="delegated splits(1)")
    manifest = replace(read_artifact(MODEL, 0).manifest, dispatches=(dispatch,), fault=None)
    assert bool(upgraded(manifest, 1).fault) == wrong
    assert not upgraded(replace(manifest, target=rocm_target("gfx942")), 1).fault
