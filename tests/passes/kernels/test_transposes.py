import pytest
import torch
from support.checks import DEVICES, Function

import stridewise as sw

CASES = [
    ((3, 70, 9, 11), (0, 2, 3, 1), torch.float32),
    ((130, 129), (1, 0), torch.float16),
    ((5, 33, 3, 41), (3, 2, 0, 1), torch.float32),
]


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_innermost_axis_takes_one_exact_copy(device):
    def program(*tensors):
        return [x.permute(order).contiguous() for x, (_, order, _) in zip(tensors, CASES)]

    args = [torch.randn(shape).to(dtype) for shape, _, dtype in CASES]
    kernel = sw.compile(Function(program), args, device=device)
    assert [each.name.split("_")[0] for each in kernel.dispatches] == ["transpose"] * len(CASES)
    assert all(map(torch.equal, kernel(*args), program(*args)))
