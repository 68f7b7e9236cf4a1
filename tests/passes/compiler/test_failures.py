"""What a user is told when a graph cannot be compiled."""

import pytest
import torch
from torch import nn

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.passes.compiler.driver import build
from stridewise.passes.targets.registry import resolve_target
from stridewise.passes.transforms.base import Compilation


class Wide(nn.Module):
    def forward(self, x):
        return x.double().exp().float()


class Outer(nn.Module):
    def forward(self, x):
        return (x @ x.T).softmax(1).sum(0)


def test_a_failure_names_the_module_and_the_line_and_keeps_its_dump(tmp_path):
    program = sw.export(nn.Sequential(nn.Identity(), Wide()), (torch.randn(64),))
    with pytest.raises(sw.CompileError, match=r"failed on 1 at .*test_failures\.py:16"):
        build(program, Compilation(resolve_target("metal"), Options()), tmp_path)
    assert {"0-input.mlir"} < {path.name for path in tmp_path.iterdir()}
    assert any(tmp_path.glob("kernel-*.mlir"))


def test_an_intermediate_over_2_gib_is_refused_for_spirv():
    with pytest.raises(sw.UnsupportedError, match=r"test_failures\.py:21 takes 3\.4 GiB"):
        sw.compile(Outer(), (torch.randn(30_000, 8),), target="vulkan:generic")
