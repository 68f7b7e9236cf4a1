import math

import pytest
import torch

from stridewise.runtime_bench.measure.verification import verify

REFERENCE = torch.randn(4_000_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_passes(dtype):
    verdict = verify([REFERENCE.to(dtype)], [REFERENCE])
    assert verdict.fault is None
    assert 0 < verdict.error < torch.finfo(dtype).eps


def test_a_small_error_everywhere_fails():
    assert "relative error" in verify([REFERENCE.float() * 1.0001], [REFERENCE]).fault


@pytest.mark.parametrize(("change", "fault"), [(0.01, "one element"), (math.nan, "NaN")])
def test_one_bad_element_in_a_large_tensor_fails(change, fault):
    result = REFERENCE.float()
    result[12345] += change
    assert fault in verify([REFERENCE.float(), result], [REFERENCE] * 2).fault


def test_a_reference_of_zeros():
    zeros = torch.zeros(4)
    assert verify([zeros], [zeros]).fault is None
    assert verify([zeros + 1e-6], [zeros]).fault
