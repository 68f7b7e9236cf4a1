"""Pools on channels-first tensors, whose vectors run along the rows."""

import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.runtime_bench.measure.verification import verify


class Pools(torch.nn.Module):
    def forward(self, x):
        return [
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, 3, 1, 1, dilation=2),
            F.max_pool2d(x, (2, 5), (1, 3), (1, 2), ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x, 4, 4, 2),
        ]


@pytest.mark.parametrize(("width", "dtype"), [(5, torch.float32), (71, torch.bfloat16)])
def test_edges_and_tails(width, dtype):
    x = torch.randn(2, 3, 9, width).to(dtype) - 3
    x[1, 1, 4, 2] = torch.nan
    assert verify(sw.compile(Pools(), (x,))(x), Pools()(x.double())).fault is None
