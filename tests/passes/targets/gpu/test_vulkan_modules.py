"""Vulkan's modules before Khronos's validator, and on a driver with cooperative matrices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.checks import Function
from support.spirv import VALIDATOR, objections_to

import stridewise as sw
from stridewise.core.artifact import MATRIX_INSTRUCTIONS


def need(present, reason):
    if not present:
        (pytest.fail if os.environ.get("STRIDEWISE_TEST_LAVAPIPE") else pytest.skip)(reason)


def block(x, w):
    y = F.layer_norm(F.conv1d(x, w, padding=1).mT, [32])[None]
    return F.scaled_dot_product_attention(y, y, y, is_causal=True)


@pytest.mark.parametrize(("arch", "on_units"), [("generic", 0), ("ampere", 2), ("rdna3", 2)])
def test_modules_are_valid(arch, on_units):
    need(VALIDATOR, "spirv-val is not on PATH")
    args = torch.zeros(2, 16, 40).half(), torch.zeros(32, 16, 3).half()
    kernel = sw.compile(Function(block), args, target=f"vulkan:{arch}")
    assert objections_to(kernel) == []
    assert sum(bool(each.resources[MATRIX_INSTRUCTIONS]) for each in kernel.dispatches) == on_units


def printed_on_new_lavapipe(code):
    """A process keeps the driver that it first loaded, so this takes one of its own."""
    driver = os.environ.get("STRIDEWISE_TEST_LAVAPIPE")
    need(driver, "STRIDEWISE_TEST_LAVAPIPE does not name the ICD file of lavapipe 26 or later")
    paths = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    settings = {**os.environ, "VK_ICD_FILENAMES": driver, "PYTHONPATH": paths}
    return subprocess.check_output([sys.executable, "-c", code], env=settings, text=True).strip()


def test_cooperative_matrices_give_right_results():
    code = (
        "from support.cooperative import *; print(cooperative_faults_by_seed('vulkan', [4, 5, 6]))"
    )
    assert printed_on_new_lavapipe(code) == "{}"


def test_arithmetic_is_not_reassociated():
    code = """if True:
        import torch, stridewise as sw
        from support.checks import Function
        model = Function(lambda x: torch.stack([x - x, x + 1e8 + -1e8, x * 1e30 * 1e-30]))
        x = torch.tensor([torch.inf, 1e20, 1.0])
        found = sw.compile(model, (x,), target="vulkan")(x)
        print(found.allclose(model(x), equal_nan=True))"""
    assert printed_on_new_lavapipe(code) == "True"
