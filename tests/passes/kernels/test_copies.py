import pytest
import torch
from support.checks import DEVICES, Function
from torch.nn import functional

import stridewise as sw
from stridewise.runtime_bench.measure.verification import verify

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


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_moves_rows_with_kernels_of_ours(device):
    def program(x, y, table, index):
        windows = x.view(3, 4, 5, 7, 48).transpose(1, 2).contiguous()
        return windows, torch.cat([x, y], 2), x[..., 6:-2].clone(), table[index]

    args = [torch.randn(shape).half() for shape in ((3, 140, 48), (3, 140, 20), (9, 72))]
    args.append(torch.randint(-9, 9, (5, 50)))
    kernel = sw.compile(Function(program), args, device=device)
    names = sorted(each.name.split("_")[0] for each in kernel.dispatches)
    # The gather and two copies share the launches of other copies.
    assert names == ["check", "copy", "copy"]
    assert all(map(torch.equal, kernel(*args), program(*args)))


@pytest.mark.parametrize("device", DEVICES)
def test_an_image_and_its_tokens_share_channels_last(device):
    def program(x, scale):
        tokens = (x * scale).flatten(2).transpose(1, 2).softmax(-1)
        return functional.max_pool2d(tokens.transpose(1, 2).reshape(x.shape), 2)

    x = torch.randn(2, 24, 18, 20).half().contiguous(memory_format=torch.channels_last)
    args = x, torch.randn(2, 24, 1, 1).half()
    kernel = sw.compile(Function(program), args, device=device)
    assert "copy" not in {each.kind for each in kernel.dispatches}
    torch.testing.assert_close(kernel(*args), program(*args), atol=1e-3, rtol=2e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_products_write_straight_into_a_concatenation(layout):
    def program(x, narrow, wide, rows, matrix):
        branches = functional.conv2d(x, narrow).relu(), functional.conv2d(x, wide, padding=1)
        return torch.cat(branches, 1), torch.cat([rows @ matrix, rows.sin(), rows @ matrix.T], 1)

    x = torch.randn(2, 40, 13, 11).contiguous(memory_format=layout)
    shapes = (5, 40, 1, 1), (35, 40, 3, 3), (7, 19), (19, 19)
    args = x, *(torch.randn(shape) / 4 for shape in shapes)
    kernel = sw.compile(Function(program), args)
    assert not any(each.name.startswith("copy") for each in kernel.dispatches)
    assert verify(kernel(*args), program(*(arg.double() for arg in args))).fault is None


@pytest.mark.parametrize("device", DEVICES)
def test_shifted_windows_take_one_launch(device):
    def program(x):
        shifted = functional.pad(x * 2, (0, 0, 0, 0)).roll((-3, 2), (1, 2))
        return shifted.view(2, 2, 7, 3, 7, 20).transpose(2, 3).contiguous()

    kernel = sw.compile(Function(program), (x := torch.randn(2, 14, 21, 20),), device=device)
    assert len(kernel.dispatches) == 1
    assert torch.equal(kernel(x), program(x))


def test_a_reversed_partition_is_addressing_in_the_sum_that_follows():
    def merge(windows, skip):
        image = windows.view(2, 3, 4, 4, 8).transpose(1, 2).reshape(8, 12, 8)
        return skip + image.roll((2, 2), (0, 1)).view(96, 8)

    args = torch.randn(6, 16, 8), torch.randn(96, 8)
    kernel = sw.compile(Function(merge), args)
    assert torch.equal(kernel(*args), merge(*args))
    assert len(kernel.dispatches) <= 2
