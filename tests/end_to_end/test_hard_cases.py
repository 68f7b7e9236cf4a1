"""Kinds of input that have broken other convolution libraries.

A damaged or contended cache is in passes/compiler/test_cache.py.
"""

import copy

import pytest
import torch
from support.checks import assert_matches_float64
from support.several import faults_of
from torch import nn

import stridewise as sw
from stridewise.runtime_bench.measure.verification import verify
from stridewise.runtime_bench.workloads.reading import read_workload

CL = torch.channels_last

pytestmark = pytest.mark.parametrize(
    "target", ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan)]
)

COMMANDS = {
    "grouped-strided-weight-gradient": (
        "-n 2 -c 6 -H 8 -W 6 -k 6 -p 1 -q 1 -u 2 -v 2 -g 3 -F 4 -I NHWC -f NHWC -O NHWC"
    ),
    "grouped-3d-weight-gradient": (
        "-n 2 -c 6 --in_d 2 -H 6 -W 4 -k 6 --fil_d 1 -p 1 -q 1 --spatial_dim 3 -g 3 -F 4"
    ),
    "rows-never-read": "-n 1 -c 2 -H 14 -W 4 -k 2 -y 4 -x 1 -u 3 -F 2",
    "transposed-channels-differ": "-n 1 -c 4 -H 5 -W 5 -k 6 -y 2 -x 2 -u 2 -v 2 -m trans",
    "one-channel-and-bias": "-n 1 -c 1 -H 4 -W 4 -k 1 -y 2 -x 2 -b 1 -F 1",
    "depthwise": "-n 2 -c 8 -H 12 -W 12 -k 8 -g 8 -F 1",
}

# Each gives a module and its input.
MODULES = {
    "one-input-channel": lambda: (
        nn.Conv2d(1, 4, 3, padding=1).to(memory_format=CL),
        torch.randn(1, 1, 5, 6).to(memory_format=CL),
    ),
    "one-pixel": lambda: (
        nn.Sequential(nn.Conv2d(8, 6, 1), nn.Conv2d(6, 4, 1)).to(memory_format=CL),
        torch.randn(3, 8, 1, 1).to(memory_format=CL),
    ),
    "swapped-spatial-axes": lambda: (
        nn.Conv2d(2, 3, 3, stride=(2, 1)),
        torch.randn(2, 2, 7, 7).transpose(2, 3),
    ),
    "empty-batch": lambda: (
        nn.Conv2d(3, 4, 3).to(memory_format=CL),
        torch.randn(0, 3, 6, 5).to(memory_format=CL),
    ),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


def check_command(command, target):
    cases = read_workload([command]).cases
    assert cases
    for case in cases:
        assert_matches_float64(case.signature, target=target)


def with_gradients(call, module, x):
    x = x.detach().requires_grad_()
    y = call(x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), (x, *module.parameters()))]


def check_training(compiled, module, x):
    exact = copy.deepcopy(module).double()
    results = with_gradients(compiled, module, x)
    assert verify(results, with_gradients(exact, exact, x.double())).fault is None
    assert results[0].stride() == module(x).stride()


def through_torch_compile(module, target):
    return torch.compile(module, backend="stridewise", options={"target": target, "strict": True})


@pytest.mark.parametrize("driver", ["conv", "convfp16"])
def test_commands(driver, target):
    workloads = [read_workload([f"{driver} {flags}"]) for flags in COMMANDS.values()]
    assert all(workload.cases for workload in workloads)
    signatures = [case.signature for workload in workloads for case in workload.cases]
    assert not faults_of(signatures, target=target)


def test_grouped_3d_weight_gradient_in_bfloat16(target):
    check_command(f"convbfp16 {COMMANDS['grouped-3d-weight-gradient']}", target)


def test_plain_then_transposed_with_the_same_shapes(target):
    command = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -p 1 -q 1 -F 1"
    check_command(command, target)
    check_command(f"{command} -m trans", target)


@pytest.mark.parametrize("kind", MODULES)
@torch.no_grad()
def test_module(kind, target):
    module, x = MODULES[kind]()
    result = sw.compile(module, (x,), target=target)(x)
    assert verify([result], [module.double()(x.double())]).fault is None


@pytest.mark.parametrize("kind", MODULES)
def test_module_through_torch_compile(kind, target):
    module, x = MODULES[kind]()
    check_training(through_torch_compile(module, target), module, x)


def test_a_second_batch_size(target):
    module = nn.Conv2d(2, 3, 3)
    compiled = through_torch_compile(module, target)
    for batch in (2, 3):
        check_training(compiled, module, torch.randn(batch, 2, 5, 5))
