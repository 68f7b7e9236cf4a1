"""Sorts, scatters and the gradients of resizes: their results, and how their work grows."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import Function

import stridewise as sw
from stridewise.dynamo.recording import recorded_calls

DEVICES = ["cuda-sim", pytest.param("vulkan", marks=pytest.mark.vulkan)]


def ordered(x, at, y):
    ups, downs = x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)
    return *ups, *downs, x.topk(40).values, torch.zeros(50, 3).index_add(0, at, y)


def arguments(count):
    x = torch.randint(-20, 20, (3, count)).float()
    x[0, 5], x[1, 7] = torch.nan, -torch.inf
    # Whole numbers add up exactly in any order. Most go to one row.
    at = torch.randint(-100, 50, (count,)).clamp(min=0)
    return x, at, torch.randint(-9, 9, (count, 3)).float()


@pytest.mark.parametrize("device", DEVICES)
def test_sorts_and_scatters_match_eager(device):
    args = arguments(777)
    found = sw.compile(Function(ordered), args, device=device)(*args)
    torch.testing.assert_close(tuple(found), ordered(*args), rtol=0, atol=0, equal_nan=True)


def test_eight_times_the_work_is_far_from_its_square():
    counts = []
    for args in map(arguments, (256, 2048)):
        kernel = sw.compile(Function(ordered), args, device="cuda-sim")
        kernel(*args)
        counts.append(sum(each.instructions for each in kernel.session.counters))
    assert counts[1] <= 12 * counts[0]


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_a_resizes_gradient_is_a_gather(device):
    def resized(x):
        return [
            F.interpolate(x, (23, 9), mode="bilinear"),
            F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=2.5),
        ]

    x = torch.randn(2, 3, 10, 13, requires_grad=True)
    gradients = [torch.randn_like(each) for each in resized(x)]
    torch.compiler.reset()
    ours = torch.compile(resized, backend="stridewise", options={"device": device, "strict": True})
    with recorded_calls() as calls:
        found = torch.autograd.grad(ours(x), x, gradients)
    wanted = torch.autograd.grad(resized(x), x, gradients)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)
    assert len(calls[-1].kernel.dispatches) <= 2 * len(gradients)
