"""What `sw.compile` takes beside a module."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from support.checks import invoke
from torch import nn

import stridewise as sw

MODEL, X = nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU()).eval(), torch.randn(2, 3, 9)


def test_a_function_and_a_method():
    def scaled(signal, by=2):
        return MODEL(signal) * by

    kernel = sw.compile(scaled, (X,), {"by": 3})
    assert kernel.name == "scaled"
    torch.testing.assert_close(kernel(X, by=3), scaled(X, 3))
    assert sw.profile(sw.compile(MODEL.forward, (X,))).cases[0].error < 1e-6


def test_an_exported_program_keeps_its_ranges_and_its_modules(tmp_path):
    shapes = ({0: torch.export.Dim("batch", max=6)},)
    torch.export.save(
        exported := torch.export.export(MODEL, (X,), dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    for kernel in sw.compile(exported), sw.compile(tmp_path / "m.pt2"):
        for x in torch.randn(5, 3, 9), X[:1]:
            torch.testing.assert_close(kernel(x), MODEL(x))
        with pytest.raises(sw.InvalidValueError, match="axis 0"):
            kernel(torch.randn(7, 3, 9))
        assert "0" in {dispatch.module for dispatch in kernel.dispatches}


def test_the_path_of_mlir(tmp_path):
    (tmp_path / "m.mlir").write_text(sw.export(MODEL, (X,)).mlir)
    torch.testing.assert_close(sw.compile(str(tmp_path / "m.mlir"))(X), MODEL(X))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent.onnx", "cannot read"),
        ("m.swb", "load opens"),
        (3, "got int"),
        (abs, "needs example"),
    ],
)
def test_other_sources_are_refused(source, cause):
    with pytest.raises(sw.InvalidValueError, match=cause):
        sw.compile(source)


def saved(path, nodes, shape, **weights):
    graph = helper.make_graph(
        nodes,
        "a graph",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path)
    return path


def test_an_onnx_model_reaches_our_kernels(tmp_path):
    node, w, v, g = helper.make_node, torch.randn(8, 3, 3, 3), torch.randn(5, 72), torch.randn(5)
    nodes = [
        node("Conv", ["x", "w"], ["a"], "/stem/conv/Conv", pads=[1, 1, 1, 1]),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Shape", ["c"], ["batch"], end=1),
        node("Concat", ["batch", "rest"], ["shape"], axis=0),
        node("Reshape", ["c", "shape"], ["d"]),
        node("Gemm", ["d", "v", "g"], ["e"], transB=1),
        node("LayerNormalization", ["e", "g"], ["y"]),
    ]
    path = saved(tmp_path / "m.onnx", nodes, ["n", 3, 6, 6], w=w, v=v, g=g, rest=[-1])
    x = torch.randn(4, 3, 6, 6)
    pooled = torch.max_pool2d(torch.conv2d(x, w, padding=1).relu(), 2).flatten(1)
    kernel = sw.compile(path, (x,))
    torch.testing.assert_close(kernel(x), torch.layer_norm(pooled @ v.T + g, [5], g))
    kinds = {each.name.partition("_")[0]: each.module for each in kernel.dispatches}
    assert {"conv", "matmul", "layer"} <= kinds.keys() and kinds["conv"] == "stem.conv.Conv"
    with pytest.warns(UserWarning, match="leaves its batch open"):
        done = invoke("run", path, "--seconds", "0.01")
    assert done.exit_code == 0 and "1 ok" in done.stdout


def test_onnx_models_that_are_refused(tmp_path, monkeypatch):
    relu = [helper.make_node("Relu", ["x"], ["y"])]
    with pytest.raises(sw.InvalidValueError, match="leaves the size 'steps'"):
        sw.compile(path := saved(tmp_path / "m.onnx", relu, [1, "steps"]))
    with pytest.raises(sw.InvalidValueError, match=r"x \(float32 \[1, 'steps'\]\)"):
        sw.compile(path, (X,))
    monkeypatch.setattr(
        "stridewise.passes.frontend.onnx_models.interpreted", lambda *_: nn.Identity()
    )
    with pytest.raises(sw.UnsupportedError, match="misreads"):
        sw.compile(path, (-torch.ones(1, 4),))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(sw.InvalidValueError, match="damaged"):
        sw.compile(path)
