"""What a Vulkan driver may do unless it is asked not to: fold NaN away, and cut loops short."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import Function

import stridewise as sw

pytestmark = pytest.mark.vulkan


def on_vulkan(function, *args):
    return sw.compile(Function(function), args, target="vulkan")(*args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_special_values_are_kept(dtype):
    def function(x):
        return torch.stack([x * 0, x - x, 1 / (x + 0)])

    x = torch.tensor([torch.inf, torch.nan, -1.0, -0.0], dtype=dtype)
    assert str(on_vulkan(function, x).tolist()) == str(function(x).tolist())


@pytest.mark.parametrize("sizes", [(2, 270_000, 2), (8, 270_000, 2), (5, 540_000, 5)])
def test_a_long_product_is_summed_whole(sizes):
    assert on_vulkan(torch.matmul, torch.ones(sizes[:2]), torch.ones(sizes[1:])).eq(sizes[1]).all()


def test_a_long_sum_that_cannot_be_split_is_refused():
    with pytest.raises(sw.UnsupportedError, match="too long for Vulkan"):
        on_vulkan(lambda a, b: (a @ b).relu(), torch.ones(8, 600_000), torch.ones(600_000, 2))


def test_causal_attention_hides_a_nan_in_the_future():
    q, k, v = torch.randn(3, 1, 2, 80, 16).unbind()
    k[:, :, -1] = torch.nan
    found = on_vulkan(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), q, k, v)
    assert found.isnan().any(-1).nonzero()[:, 2].tolist() == [79, 79]
