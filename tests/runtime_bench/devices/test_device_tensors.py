"""What crosses between the host and a Vulkan device."""

import pytest
import torch
from support.checks import Function
from torch import nn

import stridewise as sw
from stridewise.runtime_bench.devices.gpu.staged import StagedSession

pytestmark = pytest.mark.vulkan


@pytest.fixture
def copies(monkeypatch):
    seen, copy = [], StagedSession._copy
    monkeypatch.setattr(StagedSession, "_copy", lambda *args: (seen.append(1), copy(*args)))
    return seen


@torch.no_grad()
def test_a_second_call_moves_only_what_changed(copies):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    compiled = torch.compile(model, backend="stridewise", options={"device": "vulkan"})
    for moved in 6, 2, 3:
        if moved == 3:
            # torch does not count this as a change.
            model[0].weight.data.add_(torch.randn(8, 8))
        copies.clear()
        x = torch.randn(3, 8)
        torch.testing.assert_close(compiled(x), model(x))
        assert len(copies) == moved


def test_a_chain_of_kernels_moves_nothing_between_them(copies):
    x = torch.randn(2, 3, 4, 5)
    first, second = (sw.compile(Function(f), (x,), device="vulkan") for f in (torch.exp, torch.neg))
    result = second(first(first.upload(x)))
    assert isinstance(result, sw.DeviceTensor)
    assert len(copies) == 1
    torch.testing.assert_close(result.cpu(), -x.exp())
    torch.testing.assert_close(result * 2, -2 * x.exp())
    with pytest.raises(sw.UnsupportedError, match="call cpu"):
        result.add_(1)

    other_layout = x.contiguous(memory_format=torch.channels_last)
    for device in "cpu", "vulkan":
        elsewhere = sw.compile(Function(torch.neg), (other_layout,), device=device)
        torch.testing.assert_close(elsewhere(result).cpu(), x.exp())
