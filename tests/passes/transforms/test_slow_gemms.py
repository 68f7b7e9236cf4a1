"""Matmuls and convolutions in the dtypes that the GEMM kernels do not take."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import Function

import stridewise as sw

SETTINGS = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}


def gradients(x, w, dy):
    geometry = SETTINGS["stride"], SETTINGS["padding"], SETTINGS["dilation"], False, [0, 0], 2
    return torch.ops.aten.convolution_backward(dy, x, w, [6], *geometry, [True] * 3)


def assert_ours_and_right(function, *args, **options):
    kernel = sw.compile(Function(function), args, **options)
    assert kernel.artifact.manifest.plan
    torch.testing.assert_close(kernel(*args), function(*args), equal_nan=True)


def test_convolutions_and_their_gradients_in_float64():
    def every(x, w, bias):
        y = F.conv2d(x, w, bias, **SETTINGS)
        return y, F.conv_transpose2d(y, w, bias[:4], **SETTINGS), *gradients(x, w, y)

    shapes = (2, 4, 7, 5), (6, 2, 3, 2), (6,)
    assert_ours_and_right(every, *(torch.randn(shape, dtype=torch.float64) for shape in shapes))


def test_an_infinite_weight_reaches_only_the_outputs_that_it_touches():
    x, w = torch.ones(1, 1, 4).double(), torch.tensor([[[torch.inf, 1.0]]]).double()
    assert_ours_and_right(lambda x, w: F.conv_transpose1d(x, w, stride=2), x, w)


def test_integers_stay_exact():
    x, w = torch.randint(2**25, (1, 2, 9)), torch.randint(2**25, (3, 2, 4))
    assert_ours_and_right(lambda x, w: (F.conv1d(x, w, padding=1), x[0] @ x[0].T), x, w)


def test_addmm_in_float64():
    a, c = torch.randn(3, 3).double(), torch.full((3,), torch.nan).double()
    assert_ours_and_right(
        lambda a, c: (a.addmm(a, a, beta=3), c.addmm(a, a, beta=0, alpha=2)), a, c
    )


@pytest.mark.parametrize("left_out", ["normalize-convs", "normalize-matmuls"])
def test_a_program_is_right_without_the_passes_for_gemms(left_out):
    passes = [each for each in sw.default_passes() if each.name != left_out]
    x, w = torch.randn(1, 2, 6), torch.randn(6, 2, 1)
    assert_ours_and_right(lambda x, w: F.conv1d(x, w)[0] @ w[:, :, 0], x, w, passes=passes)
