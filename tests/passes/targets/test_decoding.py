"""The kernels for few rows: GEMV, and attention for few queries."""

import pytest
import torch
from support.checks import DEVICES
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw

attend = functional.scaled_dot_product_attention


def check(cases, device, kernel_name, tolerance):
    """Each case is a function and its arguments. They compile as one program."""
    torch.manual_seed(0)
    functions, arguments = [case[0] for case in cases], [case[1:] for case in cases]

    def every(given):
        return [f(*own) for f, own in zip(functions, given)]

    kernel = sw.compile(every, (arguments,), device=device)
    assert sum(kernel_name(each) for each in kernel.dispatches) == len(cases)
    wide = [[t.double() if t.is_floating_point() else t for t in own] for own in arguments]
    for ours, exact in zip(kernel(arguments), every(wide)):
        bound = tolerance if ours.dtype == torch.float32 else 2e-2
        assert_close(ours.double(), exact, atol=bound, rtol=bound, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
def test_gemv_in_either_order_of_the_weights(device):
    def layer(x, weights, bias):
        return (x @ weights + bias).relu()

    half = torch.float16 if device == "vulkan" else torch.bfloat16
    sizes = [
        (1, 64, 96, half),
        (3, 77, 61, torch.float32),
        (4 + 3 * (device == "cpu"), 40, 136, torch.float32),
    ]
    cases = [
        (layer, torch.randn(m, k).to(dtype), weights.to(dtype), torch.randn(n).to(dtype))
        for m, k, n, dtype in sizes
        for weights in (torch.randn(k, n) / 8, torch.randn(n, k).T / 8)
    ]
    cases.append((layer, torch.randn(2, 331), torch.randn(331, 123) / 8, torch.randn(123)))
    cases.append((torch.bmm, torch.randn(3, 2, 70), torch.randn(3, 70, 65)))
    check(cases, device, lambda dispatch: "gemv" in str(dispatch.schedule), 2e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_for_few_queries(device):
    def tensors(heads, shared, queries, keys, d, v, dtype=torch.float32):
        shapes = (2, heads, queries, d), (2, shared, keys, d), (2, shared, keys, v)
        return [torch.randn(shape).to(dtype) for shape in shapes]

    def grouped(*given):
        return attend(*given, enable_gqa=True)

    def by_hand(q, k, v, mask):
        return torch.softmax(q @ k.mT * 0.3 + mask, -1) @ v

    sparse = torch.rand(2, 1, 3, 270) < 0.3
    sparse[0, :, 1], sparse[1, :, :, :130] = False, False
    added = torch.randn(1, 2, 2, 9)
    added[:, 0, 0] = -torch.inf
    poisoned = tensors(2, 1, 1, 20, 8, 8)
    poisoned[1][0, 0, 3, 2] = torch.nan
    cases = [
        (grouped, *tensors(6, 2, 3, 270, 24, 20), sparse),
        (grouped, *tensors(2, 1, 1, 300, 32, 32, torch.float16)),
        (lambda *given: attend(*given, is_causal=True), *tensors(1, 1, 5, 13, 7, 5)),
        (by_hand, *tensors(2, 2, 2, 9, 16, 16), added),
        (attend, *(t.mT.contiguous().mT for t in tensors(2, 2, 2, 11, 6, 6))),
        (grouped, *poisoned),
    ]
    check(cases, device, lambda dispatch: dispatch.name.startswith("attention_decode"), 2e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_attention_over_a_cache_that_grows(device):
    q, keys = torch.randn(1, 2, 1, 16), {2: torch.export.Dim("keys")}
    cache = torch.randn(2, 1, 2, 600, 16)
    example = q, *cache[..., :9, :].clone()
    kernel = sw.compile(
        lambda q, k, v: attend(q, k, v), example, dynamic_shapes=(None, keys, keys), device=device
    )
    for length in 2, 128, 600:
        assert_close(kernel(q, *cache[..., :length, :]), attend(q, *cache[..., :length, :]))


def test_few_rows_in_the_example_do_not_bind_a_dynamic_size():
    def block(x, weights):
        y = (x @ weights).view(1, 1, -1, 128)
        return attend(y, y, y)

    weights, rows = torch.randn(512, 128) / 64, {0: torch.export.Dim("rows")}
    kernel = sw.compile(block, (torch.randn(2, 512), weights), dynamic_shapes=(rows, None))
    for x in torch.randn(2, 512), torch.randn(40, 512):
        assert_close(kernel(x, weights), block(x, weights))
