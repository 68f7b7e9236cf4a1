"""Passes that users write, through the API, torch.compile and the command line."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from support.checks import invoke
from torch.nn import functional

import stridewise as sw

SAMPLE = Path(__file__).parents[3] / "samples" / "swap_gelu.py"
SwapGelu = runpy.run_path(SAMPLE)["SwapGelu"]
X = torch.linspace(-3, 3, 64).view(8, 8)
SMALL = "conv -n 1 -c 4 -k 4 -H 6 -W 6 -F 1 -I NHWC"


class Layer(torch.nn.Module):
    def forward(self, x, approximate="none"):
        return functional.gelu(x @ x.T / 8, approximate=approximate)


class Scale(sw.Pass):
    factor = 2.0

    def apply(self, module, compilation):
        last = sw.Op.all_in(module)[-1]
        both = last.new("aten.cat", [last, last], 0, shape=(16, 8))
        half = last.new("aten.slice.Tensor", both, 0, 8, 16, 1)
        last.replace_with(last.new("aten.mul.Scalar", half, self.factor))


def assert_swapped(result):
    exact, swapped = (Layer()(X.double(), each) for each in ("none", "tanh"))
    assert (result - swapped).abs().max() < 2e-5 < 2e-4 < (result - exact).abs().max()


def test_a_pass_rewrites_and_its_bundle_is_rebuilt_without_it(tmp_path):
    kernel = sw.compile(Layer(), (X,), passes=[SwapGelu(), "cse", *sw.default_passes()])
    assert [s.name for s in kernel.artifact.manifest.stages][:3] == ["input", "swap-gelu", "cse"]
    assert_swapped(kernel(X))
    kernel.save(tmp_path / "old.swb")
    assert invoke("compile", tmp_path / "old.swb", "--output", tmp_path / "new.swb").exit_code == 0
    assert_swapped(sw.load(tmp_path / "new.swb")(X))


def test_a_changed_pass_misses_the_cache_and_an_unchanged_one_hits_it(own_cache):
    step, program = Scale(), sw.export(Layer(), (X,))
    for step.factor in (2.0, 3.0, 2.0):
        torch.testing.assert_close(sw.compile(program, passes=[step])(X), step.factor * Layer()(X))
    assert len(list((own_cache / "binaries").iterdir())) == 2


def test_torch_compile_runs_passes_and_does_not_hide_their_errors():
    torch.compiler.reset()
    options = {"passes": [SwapGelu(), *sw.default_passes()]}
    assert_swapped(torch.compile(Layer(), backend="stridewise", options=options)(X))

    class Broken(sw.Pass):
        def apply(self, module, compilation):
            raise KeyError("oops")

    with pytest.raises(sw.PassError, match=r"broken failed: .*test_user_passes.py:\d+: KeyError"):
        torch.compile(Layer(), backend="stridewise", options={"passes": [Broken()]})(X)


def test_a_pass_that_breaks_the_ir_is_named():
    class Breaks(sw.Pass):
        def apply(self, module, compilation):
            (op := sw.Op.all_in(module)[-1]).replace_with(op.new("aten.relu", op, op))

    with pytest.raises(sw.PassError, match="breaks left invalid IR"):
        sw.compile(Layer(), (X,), passes=[Breaks()])
    with pytest.raises(sw.InvalidValueError, match=r"instance of stridewise\.Pass"):
        sw.compile(Layer(), (X,), passes=[Breaks])


def test_an_edited_plugin_is_run_afresh(tmp_path):
    (source := tmp_path / "layer.mlir").write_text(sw.export(Layer(), (X,)).mlir)
    plugin, bundle = tmp_path / "mine.py", tmp_path / "out.swb"
    for approximation in ("tanh", "none"):
        plugin.write_text(SAMPLE.read_text().replace('x, "tanh"', f'x, "{approximation}"'))
        assert invoke("compile", source, "--plugin", plugin, "--output", bundle).exit_code == 0
        torch.testing.assert_close(sw.load(bundle)(X), Layer()(X, approximation))


def test_opt_lists_and_refuses_by_name(tmp_path):
    listed = invoke("opt", "--list", "--plugin", SAMPLE).stdout
    assert re.search(r"(?m)^swap-gelu +GELU by", listed)
    assert all(step.name in listed for step in sw.default_passes())
    assert "unknown pass 'swap-gelu'" in invoke("run", SMALL, "--passes", "swap-gelu").stderr
    (broken := tmp_path / "broken.py").write_text("import stridewise\n1 / 0")
    assert "broken.py:2: ZeroDivisionError" in invoke("run", SMALL, "--plugin", broken).stderr


def test_every_stage_that_opt_prints_compiles_to_the_same_launches(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(4, 8, 3, padding=1)

        def forward(self, x):
            y = self.conv(x).relu()
            return y.slice_scatter(y[:, :2] * 2, 1, 2, 4)

    model, x = Model(), torch.randn(1, 4, 6, 6)
    source = sw.export(model, (x,)).mlir
    printed = invoke(
        "opt", "-", "--passes", "canonicalize,default", "--print-after-all", input=source
    )
    stages = re.split(r"// -----// IR Dump After .*\n", printed.stderr)[1:]
    assert len(stages) == 1 + len(sw.default_passes())
    assert stages[-1] == printed.stdout
    launches = set()
    for stage in dict.fromkeys(stages):
        (tmp_path / "stage.mlir").write_text(stage)
        done = invoke("compile", tmp_path / "stage.mlir", "--output", tmp_path / "out.swb")
        assert done.exit_code == 0, done.stderr
        kernel = sw.load(tmp_path / "out.swb")
        torch.testing.assert_close(kernel(x), model(x))
        launches.add(tuple((d.kind, d.schedule, d.flops) for d in kernel.dispatches))
    assert len(launches) == 1
    assert (
        "holds kernels for cpu"
        in invoke("compile", tmp_path / "stage.mlir", "--target", "cuda").stderr
    )
