"""Elementwise ops behind a convolution or a matmul, on every target."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICES, Function
from torch import nn

import stridewise as sw
from stridewise.runtime_bench.measure.verification import verify

CHAINS = [
    F.leaky_relu,
    torch.tanh,
    lambda y: y * y + 1,
    lambda y: F.elu(2 - y) / 3,
    lambda y: y * torch.sigmoid(1.7 * y),
]


class Chains(nn.Module):
    def __init__(self, chains, dtype):
        super().__init__()
        self.chains = chains
        self.layers = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1, dtype=dtype) for _ in chains)

    def forward(self, x):
        return [chain(layer(x)) for chain, layer in zip(self.chains, self.layers)]


def image(dtype=torch.float32):
    return torch.randn(1, 16, 5, 8).to(dtype, memory_format=torch.channels_last)


def computing(kernel):
    return [each.name.partition("_")[0] for each in kernel.dispatches if each.kind == "compute"]


@pytest.mark.parametrize("device", DEVICES)
def test_any_chain_fuses_behind_a_convolution(device):
    dtype = torch.float16 if device == "cuda-sim" else torch.float32
    model, x = Chains(CHAINS, dtype), image(dtype)
    kernel = sw.compile(model, (x,), device=device)
    assert set(computing(kernel)) <= {"conv", "sum"}
    assert verify(kernel(x), copy.deepcopy(model).double()(x.double())).fault is None


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "metal"])
def test_chains_fuse_on_targets_that_only_compile_here(target):
    kernel = sw.compile(Chains(CHAINS[:3], torch.float16), (image(torch.float16),), target=target)
    assert set(computing(kernel)) <= {"conv", "sum"}


@pytest.mark.parametrize("device", DEVICES)
def test_an_epilogue_reads_masks_and_integers_and_changes_the_dtype(device):
    def model(a, b, mask, counts):
        return ((a @ b).float() / counts).masked_fill(mask, -7.0)

    a, b = torch.randn(24, 32).half(), torch.randn(32, 40).half()
    args = a, b, torch.rand(24, 40) < 0.5, torch.arange(1, 41, dtype=torch.int32)
    kernel = sw.compile(Function(model), args, device=device)
    assert computing(kernel) == ["matmul"]
    expected = (a.double() @ b.double() / args[3]).masked_fill(args[2], -7.0)
    torch.testing.assert_close(kernel(*args), expected.float(), atol=1e-4, rtol=1e-5)


def test_a_comparison_sees_the_value_that_eager_rounded():
    a, b = torch.tensor([[1.0, 2**-9]]).bfloat16(), torch.tensor([[3.0], [-1.0]]).bfloat16()
    kernel = sw.compile(Function(lambda a, b: (a @ b).floor()), (a, b))
    assert computing(kernel) == ["matmul"]
    assert kernel(a, b).item() == (a @ b).floor().item() == 3


def test_a_chain_that_costs_more_than_the_memory_it_saves_stays_apart():
    model, x = Chains([lambda y: y.relu().sin().cos()], torch.float32), image()
    kernel = sw.compile(model, (x,))
    assert computing(kernel) == ["conv", "elementwise"]
    torch.testing.assert_close(kernel(x), model(x))


def test_an_epilogue_may_read_a_dynamic_size():
    model, rows = Function(lambda a, b: a @ b / a.shape[0]), {0: torch.export.Dim("rows")}
    a, b = torch.randn(9, 8), torch.randn(8, 16)
    kernel = sw.compile(model, (a[:4], b), dynamic_shapes=((rows, None),))
    assert computing(kernel) == ["matmul"]
    torch.testing.assert_close(kernel(a, b), model(a, b))


def test_two_gemms_share_the_ops_between_them():
    def gated(x, w, v):
        gate, up = x @ w, x @ v
        return (F.silu(gate) * up).tanh()

    args = torch.randn(6, 8), torch.randn(8, 16), torch.randn(8, 16)
    kernel = sw.compile(Function(gated), args)
    assert computing(kernel) == ["matmul", "matmul"]
    torch.testing.assert_close(kernel(*args), gated(*args))
