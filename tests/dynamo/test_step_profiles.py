import json

import pytest
import torch
from support.checks import invoke
from torch import nn

import stridewise as sw
from stridewise.runtime_bench.runtime.kernel import Kernel

pytestmark = pytest.mark.filterwarnings("ignore::stridewise.backend.FallbackWarning")

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.drop, self.odd, self.head = nn.Dropout(0.5), nn.RReLU(), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = self.block(x)
        return self.head(self.odd(self.drop(x)) if self.training else x) + x

def build():
    return Net().eval(), (torch.randn(2, 3, 8, 8),)
"""


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return f"{tmp_path}/net.py:build"


def run(tmp_path, *words):
    output = ("--output", tmp_path / "run.swp", "--overwrite", "--seconds", 0.02)
    done = invoke("run", *words, *output)
    return done, json.loads(invoke("report", tmp_path / "run.swp", "--json").stdout)["cases"]


def test_a_training_step_is_one_profile(net, tmp_path):
    done, (step,) = run(tmp_path, net, "--train")
    assert (done.exit_code, step["verified"], step["command"]) == (0, True, [net, "--train"])
    assert 0 < step["error"] < 1e-4 and {"direct", "eager"} == step["timings"].keys()
    rows = {(k["runs_in"], k["phase"], k["module"], k["module_class"]) for k in step["kernels"]}
    assert rows >= {
        ("kernel", "forward", "block.0", "Conv2d"),
        ("kernel", "backward", "block.0", "Conv2d"),
        ("kernel", "backward", "block.1", "BatchNorm2d"),
        ("torch", "forward", "odd", "RReLU"),
        ("host", None, None, None),
    }
    assert all(row["median_us"] is not None for row in step["kernels"])
    assert "x = self.block(x)" in {row["source_text"] for row in step["kernels"]}
    assert "Verifying Net training step" in done.stderr


def test_a_wrong_gradient_is_found(net, tmp_path, monkeypatch):
    right = Kernel.run

    def wrong(self, *args):
        results = right(self, *args)
        if self.name == "backward":
            max(results, key=torch.Tensor.numel).mul_(1.01)
        return results

    monkeypatch.setattr(Kernel, "run", wrong)
    done, (step,) = run(tmp_path, net, "--train")
    assert (done.exit_code, step["status"], step["median_us"]) == (1, "wrong", None)
    assert "of backward" in step["reason"]


def test_any_compiled_code_is_profiled_from_python():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    compiled = torch.compile(model, backend="stridewise", dynamic=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(x):
        optimizer.zero_grad()
        (compiled(x).sum() + compiled(x[:3]).sum()).backward()
        optimizer.step()

    (step,) = sw.profile(train, (torch.randn(5, 8),)).cases
    assert (step.name, step.standing) == ("train", "ok") and step.speed_against()
    products = [k for k in step.kernels if k.phase == "forward" and k.dispatch.schedule]
    assert [k.dispatch.operands[-1].elements for k in products] == [40, 24]
    assert all(k.median_us for k in products)
    with pytest.raises(sw.InvalidValueError, match="runs nothing from"):
        sw.profile(model, (torch.randn(5, 8),))


def test_kernels_have_their_names_in_torchs_profiler():
    signature = sw.ConvSignature((1, 8, 8, 8), (8, 8, 3, 3))
    kernel, args = sw.compile(signature), signature.sample_args()
    with torch.profiler.profile() as profiler:
        result = kernel(*args)
    names = [event.name for event in profiler.events() if event.name.startswith("stridewise::")]
    assert names == [f"stridewise::{each.name}" for each in (kernel, *kernel.dispatches)]
    assert torch.equal(result, kernel(*args))


def test_a_model_takes_another_batch_type_and_layout(net, tmp_path):
    options = ("--module", "block", "--batch", 3, "--dtype", "bf16", "--layouts", "nchw,NHWC")
    done, cases = run(tmp_path, net, *options)
    names = [f"Net batch 3 block bf16 {layout}" for layout in ("NCHW", "NHWC")]
    assert (done.exit_code, [case["name"] for case in cases]) == (0, names)
    listed = json.loads(invoke("cases", *cases[1]["command"], "--json").stdout)
    (given,) = listed["inputs"]
    assert (given["shape"], given["dtype"], given["order"]) == (
        [3, 3, 8, 8],
        "bfloat16",
        [0, 2, 3, 1],
    )
    assert "did you mean block?" in invoke("cases", net, "--module", "blok").stderr


def test_a_layer_is_a_workload(net):
    kernel = sw.compile(nn.Conv1d(4, 6, 3, stride=2, padding=1), (torch.randn(2, 4, 10),))
    (layer,) = {each.layer for each in kernel.dispatches} - {None}
    expected = sw.ConvSignature((2, 4, 10), (6, 4, 3), stride=2, padding=1).to_json()
    for done in invoke("cases", layer, "--json"), invoke("cases", "-", "--json", input=layer):
        listed = json.loads(done.stdout)
        assert all(listed[name] == expected[name] for name in expected if "layout" not in name)
    assert "no field 'strides'" in invoke("cases", layer.replace('"stride"', '"strides"')).stderr


@pytest.mark.parametrize("train", [(), ("--train",)])
@pytest.mark.usefixtures("own_cache")
def test_tuning_a_model_names_modules_and_gives_its_gain(net, train):
    done = invoke("tune", net, *train, "--filter", "^head$", "--budget", 0.1)
    assert done.exit_code == 0 and "block" not in done.stdout
    assert "  head\n" in done.stdout and " before, and now " in done.stdout
