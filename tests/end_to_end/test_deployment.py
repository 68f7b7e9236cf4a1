import copy
import pickle
import runpy
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.checks import DEVICES, Function, invoke, run_python
from torch import nn

import stridewise as sw
from stridewise.runtime_bench.devices.drivers import runtime_tool

TINY = Path(__file__).parents[2] / "samples/tiny.py"
WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = sys.modules["iree.compiler"] = None
import numpy as np
import stridewise as sw

if DEVICE == "cuda":
    from stridewise.passes.targets.cuda.targets import cuda_target
    from stridewise.runtime_bench.devices import cuda_driver
    from stridewise.runtime_bench.devices.simulated import mock_driver
    from stridewise.runtime_bench.devices.simulated import simulated_gpu

    mock = mock_driver.MockDriver(simulated_gpu.SimulatedGpu(cuda_target("sm_89")))
    cuda_driver.installed_look_up = lambda: mock.look_up
kernel = pickle.loads(pickle.dumps(sw.load("model.swb", device=DEVICE)))
ids, x = np.load("ids.npy"), np.load("x.npy")
np.save("y.npy", kernel(ids, image=x)["y"])
for wrong in (ids + 100, x), (ids, x.astype("float64")), (ids, x[:, :2]):
    try:
        kernel(wrong[0], image=wrong[1])
    except sw.StridewiseError as error:
        print(type(error).__name__)
"""


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(9, 16), nn.Conv2d(4, 16, 3, padding=1)

    def forward(self, ids, image):
        return {"y": self.conv(image) + self.table(ids)[:, :, None, None]}


@pytest.mark.parametrize("device", [*DEVICES, "cuda"])
def test_a_stripped_bundle_runs_where_torch_cannot_be_imported(tmp_path, device):
    model, ids, x = Mixed(), torch.tensor([1, 8, 3]), torch.randn(3, 4, 6, 6)
    example = {"image": x[:2].contiguous(memory_format=torch.channels_last)}
    batch = {0: torch.export.Dim("batch")}
    kernel = sw.compile(model, (ids[:2],), example, device=device, dynamic_shapes=(batch, batch))
    kernel.save(tmp_path / "model.swb", strip=True)
    np.save(tmp_path / "ids.npy", ids), np.save(tmp_path / "x.npy", x)
    done = run_python(f"DEVICE = {device!r}{WITHOUT_TORCH}", cwd=tmp_path)
    assert done.stdout.split() == ["OutOfRangeError", *["InvalidValueError"] * 2], done.stderr
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "y.npy")), model(ids, x)["y"])


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_a_bundle_holds_no_absolute_path_and_its_weights_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, ids, x = Mixed(), torch.tensor([1, 8]), torch.randn(2, 4, 6, 6)
    kernel = sw.compile(nn.Sequential(model.conv, nn.GroupNorm(2, 16)), (x,))
    kernel.save("plain.swb")
    sw.compile(model, (ids, x), dynamic_shapes=({}, {2: torch.export.Dim.AUTO})).save("sized.swb")
    for name in "plain.swb", "sized.swb":
        whole = b"".join(members(name).values())
        for folder in Path(__file__).parent, Path(torch.__file__).parents[2], "/tmp/":
            assert str(folder).encode() not in whole
        assert whole.count(model.conv.weight.detach().numpy().tobytes()) == 1
    assert kernel.dispatches[0].source.startswith("torch/nn/modules/conv.py:")


def test_strip_leaves_what_a_call_needs(tmp_path):
    path = tmp_path / "m.swb"
    assert invoke("compile", f"{TINY}:build", "--strip", "--output", path).exit_code == 0
    held = members(path)
    assert not held["0/source.mlirbc"] and "0/reference.bin" not in held
    assert b"torch.aten" not in held["0/manifest.json"]
    assert "unverified" in invoke("run", path, "--seconds", "0.01").stdout
    rebuilt = invoke("compile", path, "--output", tmp_path / "new.swb")
    assert rebuilt.exit_code == 2 and "was stripped of its IR" in rebuilt.stderr


@pytest.mark.parametrize("driver", ["local-task", pytest.param("vulkan", marks=pytest.mark.vulkan)])
def test_a_vmfb_runs_under_iree_run_module(tmp_path, driver):
    module, script = tmp_path / "m.vmfb", tmp_path / "model.py"
    script.write_text(f"import torch\ntorch.manual_seed(0)\n{TINY.read_text()}")
    target = "cpu" if driver == "local-task" else driver
    done = invoke("compile", f"{script}:build", "--target", target, "--output", module)
    assert done.exit_code == 0, done.stderr
    model, (x,) = runpy.run_path(str(script))["build"]()
    np.save(tmp_path / "x.npy", x)
    flags = [f"--module={module}", f"--device={driver}", "--input=@x.npy", "--output=@y.npy"]
    subprocess.run([runtime_tool("iree-run-module"), *flags], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "y.npy")), model(x))


def test_a_kernel_can_be_pickled_and_copied():
    model, x = Function(lambda x: layer(x).relu()), torch.randn(3, 8)
    model.layer = layer = nn.Linear(8, 4)
    kernel = sw.compile(model, (x,))
    expected = kernel(x)
    for other in pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel), copy.copy(kernel):
        assert other.session is not kernel.session and torch.equal(other(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_beside_torch_arrays_go_in_and_come_out(dtype):
    from stridewise.passes.signatures.tensors import as_array

    x = torch.randn(4, 6).to(dtype)
    result = sw.compile(lambda x: x * 2, (x,))(as_array(x)[::-1])
    assert np.array_equal(result, as_array(x.flip(0) * 2))
