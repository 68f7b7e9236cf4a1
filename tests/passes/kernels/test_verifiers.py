"""IR that was edited by hand gets a message, where its kernels would read outside their tensors."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.checks import Function, invoke

import stridewise as sw
from stridewise.passes.kernels.op import KERNEL_OPS, KernelOp


def model(x, w, index):
    y = F.max_pool2d(F.conv2d(x, w).tanh(), 2)
    y = F.interpolate(y, scale_factor=2.0, mode="bilinear").flatten(2)
    heads = F.scaled_dot_product_attention(*[y[None]] * 3)[0, 0]
    return (heads @ heads.T).softmax(1).topk(3)[0].index_add(0, index, heads[:2, 1:4])


@pytest.fixture(scope="module")
def lowered():
    args = torch.randn(1, 3, 6, 6), torch.randn(8, 3, 3, 3), torch.tensor([0, 1])
    passes = ",".join(each.name for each in sw.default_passes()[:-1])
    text = sw.export(Function(model), args).mlir
    return invoke("opt", "-", "--passes", passes, input=text).stdout


@pytest.mark.parametrize(
    ("op", "old", "new", "complaint"),
    [
        ("conv", "groups = 1", "groups = 2", "the batch and channels must be"),
        ("conv", "stride = array<i64: 1, 1>", "stride = array<i64: 1>", "for each spatial axis"),
        ("conv", "operand float32 0", "operand float32 1", "reads operand 1 as float32"),
        ("conv", 'computes = "features", ', "", "it cannot be read"),
        (
            "matmul",
            r"layouts = \[array<i64: 0, 1>",
            "layouts = [array<i64: 1, 0>",
            "second operand",
        ),
        ("pool", 'kind = "max"', 'kind = "median"', "its kind must be one of"),
        ("resize", r"samplings = \[array<[^>]*>, ", "samplings = [", "each axis needs a sampling"),
        (
            "attention",
            r"\[array<i64: (\d), (\d), (\d), (\d)>",
            r"[array<i64: \1, \2, \4, \3>",
            "shape",
        ),
        ("fold", "spans = array<i64: ", "spans = array<i64: 1, ", "a span for each axis"),
        ("select", "count = 3", "count = 9", "more than a row holds"),
        ("scatter", 'combining = "sum"', 'combining = "mean"', "cannot combine by 'mean'"),
        ("map", r"walks = \[array<i64: \d+", "walks = [array<i64: 999", "outside a tensor"),
    ],
)
def test_an_op_that_does_not_add_up_is_named(lowered, op, old, new, complaint):
    line = next(each for each in lowered.splitlines() if f'"stridewise.{op}"' in each)
    edited = re.sub(old, new, line, count=1)
    assert edited != line
    result = invoke("opt", "-", "--passes", "cse", input=lowered.replace(line, edited))
    assert result.exit_code and f"stridewise.{op}" in result.stderr
    assert complaint in " ".join(result.stderr.split())


def test_every_op_has_a_verifier_of_its_own():
    ours = [kind for kind in KERNEL_OPS.values() if kind.__module__.startswith("stridewise.")]
    assert len(ours) > 10 and all(kind.verify is not KernelOp.verify for kind in ours)
