"""`topk` and `sort` on the CPU, against torch's stable sort."""

import pytest
import torch
from torch.export import Dim

import stridewise as sw


class Best(torch.nn.Module):
    def __init__(self, *requests):
        super().__init__()
        self.requests = requests

    def forward(self, x):
        return [x.topk(*request) for request in self.requests] + [x.sort(stable=True)]


def check(kernel, model, x):
    *tops, whole = kernel(x)
    for found, (count, axis, largest) in zip(tops, model.requests, strict=True):
        wanted = x.sort(dim=axis, descending=largest, stable=True)
        torch.testing.assert_close(
            list(found), [t.narrow(axis, 0, count) for t in wanted], rtol=0, atol=0, equal_nan=True
        )
    torch.testing.assert_close(
        list(whole), list(x.sort(stable=True)), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_ties_extremes_and_any_axis(dtype):
    torch.manual_seed(0)
    x = torch.randint(-40, 40, (5, 3, 301)).to(dtype)
    if dtype.is_floating_point:
        x[0, 0, 5:290:41] = torch.tensor([torch.nan, -0.0, torch.inf, 0, -torch.nan, -torch.inf, 1])
    else:
        x[0, 0, 200], x[0, 0, 100] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    model = Best((1, 2, True), (20, 2, True), (32, 2, False), (2, 0, True))
    kernel = sw.compile(model, (x,))
    assert sum(each.name.startswith("select") for each in kernel.dispatches) == 5
    check(kernel, model, x)


def test_rows_of_any_length():
    model, shapes = Best((4, 1, True)), ({0: Dim("rows"), 1: Dim("length", min=4)},)
    kernel = sw.compile(model, (torch.randn(3, 50).double(),), dynamic_shapes=shapes)
    for shape in (1, 4), (2, 17), (3, 100_000):
        check(kernel, model, torch.randn(shape).double())
