"""The cheap exponentials and reciprocals, on every f16 and bf16 that there is."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import Function

import stridewise as sw


def activations(x):
    return x.exp(), x.tanh(), x.sigmoid(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_stay_within_the_types_rounding(dtype):
    x, info = torch.arange(-(2**15), 2**15).short().view(dtype), torch.finfo(dtype)
    found = sw.compile(Function(activations), [x], device="cuda-sim")(x)
    for number, (ours, exact) in enumerate(zip(found, activations(x.double()))):
        # GELU's tail is 1 + erf(x), which eager too computes only to f32's absolute precision.
        least = 1e-6 if number >= 4 else max(info.tiny * info.eps, 1e-36)
        torch.testing.assert_close(ours, exact.to(dtype), rtol=info.eps, atol=least, equal_nan=True)
