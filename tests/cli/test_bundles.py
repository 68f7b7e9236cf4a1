import json
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support.checks import assert_matches_float64, invoke, run_without_compiler

import stridewise as sw
from stridewise.core.targets import host_architecture
from stridewise.errors import DeviceError, FileFormatError, InvalidValueError
from stridewise.formats.bundle import read_index, read_source, write_archive
from stridewise.passes.compiler.child import iree_version
from stridewise.runtime_bench.measure.bundled import bundle_batch
from stridewise.runtime_bench.measure.jobs import Settings
from stridewise.runtime_bench.measure.running import run_job
from stridewise.runtime_bench.measure.timing import Effort

SMALL = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -p 1 -q 1"
SIGNATURE = sw.ConvSignature((2, 4, 6, 6), (4, 4, 3, 3), padding=1)
# Written by the first release, for cuda:sm_80 with IREE 3.14. Never regenerate it.
FIRST_FORMAT = Path(__file__).with_name("format-1.swb")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "layers.txt").write_text(f"{SMALL} -F 3\n{SMALL} -F 1\n")
    outputs = "--output", folder / "layers.swb", "--dump", folder / "dump"
    done = invoke("compile", folder / "layers.txt", *outputs, "--jobs", 2)
    assert done.exit_code == 0, done.stderr
    return folder / "layers.swb"


def rewritten(bundle, path, old, new):
    with zipfile.ZipFile(bundle) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            content = source.read(name)
            copy.writestr(name, content.replace(old, new) if name.endswith(".json") else content)
    return path


def test_a_bundle_runs_without_the_compiler_or_textual(bundle, tmp_path):
    listed = invoke("cases", bundle, "--json").stdout.splitlines()
    cases = [(case["direction"], case["count"]) for case in map(json.loads, listed)]
    assert cases == [("forward", 2), ("input_grad", 1)]
    done = run_without_compiler("run", bundle, "--seconds", 0, "--output", tmp_path / "run.swp")
    assert done.returncode == 0, done.stderr
    assert "2 cases: 2 ok" in done.stdout


def test_compiling_without_the_compiler_names_it(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    assert "iree-base-compiler" in invoke("compile", bundle).stderr


def test_dump_has_ir_and_assembly_for_each_case(bundle):
    folders = list((bundle.parent / "dump").iterdir())
    assert [{path.suffix for path in f.iterdir()} for f in folders] == [{".mlir", ".s"}] * 2


def test_another_release_is_refused_and_then_rebuilt(bundle, tmp_path):
    version = read_index(bundle)[0].iree_version
    old = rewritten(bundle, tmp_path / "old.swb", f'"{version}"'.encode(), b'"3.11.0"')
    with pytest.raises(FileFormatError, match=r"IREE 3\.11\.0.*stridewise compile"):
        sw.load(old, case=SIGNATURE.name)
    with pytest.raises(FileFormatError, match=r"IREE 3\.11\.0"):
        bundle_batch(old)
    new = tmp_path / "new.swb"
    done = invoke("compile", old, "--output", new, "--target", "cuda:sm_90", "--dump", tmp_path)
    assert "registers" in done.stdout
    assert len(list(tmp_path.glob("*/*.ptx"))) == 2
    assert [(e.target, e.count) for e in read_index(new)] == [("cuda:sm_90", 2), ("cuda:sm_90", 1)]


def test_the_first_format_can_still_be_rebuilt():
    (job,) = bundle_batch(FIRST_FORMAT, "cpu").jobs
    assert_matches_float64(job.signature, sw.Kernel(job.build(Settings().options)))


def test_the_first_format_runs_as_it_is_or_else_is_rebuilt():
    """This bundle is for plain x86-64, with IREE 3.14. Never regenerate it either."""
    path = FIRST_FORMAT.with_name("format-1-cpu.swb")
    if host_architecture() == "x86_64" and iree_version().startswith("3.14."):
        assert_matches_float64(SIGNATURE, sw.load(path))
    (job,) = bundle_batch(path, "cpu:host").jobs
    assert_matches_float64(SIGNATURE, sw.Kernel(job.build(Settings().options)))


def test_a_model_of_the_first_format_keeps_its_weights_keywords_and_reference(tmp_path):
    """Nor this one."""
    rebuilt = tmp_path / "rebuilt.swb"
    invoke(
        "compile",
        FIRST_FORMAT.with_name("format-1-model.swb"),
        "--target",
        "cpu",
        "--output",
        rebuilt,
    )
    kernel = sw.load(rebuilt)
    (case,) = sw.profile(kernel).cases
    assert case.status == "ok" and case.error is not None
    assert list(kernel(torch.ones(1, 3, 6, 6), scale=torch.ones(4))) == ["features", "means"]


def test_a_model_of_the_second_format_keeps_its_weights_and_ranges(tmp_path):
    """Nor this one."""
    stored, rebuilt = FIRST_FORMAT.with_name("format-2-model.swb"), tmp_path / "rebuilt.swb"
    invoke("compile", stored, "--target", "cpu", "--output", rebuilt)
    (case,) = sw.profile(sw.load(rebuilt)).cases
    assert case.status == "ok" and case.error is not None
    assert case.ranges == "batch = 2 (from 1 to 8)"


@pytest.mark.parametrize("name", ["format-1.swb", "format-2-cuda.swb"])
def test_a_cuda_bundle_with_no_plan_runs_as_it_is(name, monkeypatch):
    """The second is a stripped model with dynamic shapes, for sm_90. Never regenerate it."""
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    kernel = sw.load(FIRST_FORMAT.with_name(name), device="cuda-sim")
    assert kernel.artifact.manifest.plan is None
    if kernel.sizer:
        x = torch.randn(5, 8)
        torch.testing.assert_close(kernel(x), (x @ torch.arange(32.0).view(4, 8).T).softmax(1))
    else:
        assert sw.profile(kernel).cases[0].standing == "ok"


def test_a_rebuilt_module_keeps_its_weights(tmp_path):
    layers = [torch.nn.Conv1d(channels, 5, 3) for channels in (3, 5, 5)]
    model, x = torch.nn.Sequential(*layers), torch.randn(2, 3, 9)
    sw.compile(model, (x,), target="metal").save(tmp_path / "model.swb")
    (job,) = bundle_batch(tmp_path / "model.swb", "cpu").jobs
    rebuilt = job.build(Settings().options)
    torch.testing.assert_close(sw.Kernel(rebuilt)(x), model(x))
    assert rebuilt.reference


def test_the_stored_ir_is_bytecode_that_names_its_properties(bundle):
    version = read_source(bundle, 0)[4] >> 1
    assert version == 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="the device is present")
def test_a_kernel_for_an_absent_device_compiles_but_does_not_run():
    kernel = sw.compile(SIGNATURE, target="cuda:sm_80")
    with pytest.raises(DeviceError, match="cuda:sm_80: there is no cuda device"):
        kernel(*SIGNATURE.sample_args())
    with pytest.raises(DeviceError, match="cannot run on vulkan"):
        sw.Kernel(kernel.artifact, "vulkan")


def test_a_later_format_asks_for_an_upgrade(bundle, tmp_path):
    later = rewritten(bundle, tmp_path / "later.swb", b'"version": 3', b'"version": 4')
    with pytest.raises(FileFormatError, match="upgrade stridewise"):
        sw.load(later)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:60] + bytes(20) + b[80:]]
)
def test_a_damaged_bundle_is_named(bundle, tmp_path, damage):
    (tmp_path / "bad.swb").write_bytes(damage(bundle.read_bytes()))
    with pytest.raises(FileFormatError, match=r"bad\.swb is damaged"):
        bundle_batch(tmp_path / "bad.swb")


def test_cases_that_share_a_name_can_each_be_loaded(tmp_path):
    x = torch.ones(3)
    models = [torch.nn.Hardtanh(0, limit) for limit in (0.25, 0.5)]
    write_archive(tmp_path / "two.swb", [sw.compile(model, (x,)).artifact for model in models])
    assert sw.load(tmp_path / "two.swb", case="Hardtanh #2")(x).tolist() == [0.5] * 3
    with pytest.raises(InvalidValueError, match="'Hardtanh', 'Hardtanh #2'"):
        sw.load(tmp_path / "two.swb")
    case, _ = run_job(
        bundle_batch(tmp_path / "two.swb").jobs[1], Settings(effort=Effort(0), peers=())
    )
    assert (case.name, case.status, case.error) == ("Hardtanh #2", "ok", None)
