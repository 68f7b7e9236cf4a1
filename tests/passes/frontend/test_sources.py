"""What `sw.compile` takes beside a module."""

import pytest
import torch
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
