"""Ops that only GPU builds of torch produce, held against what the CPU's build computes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import stridewise as sw
from stridewise.passes.frontend.gpu_ops import GPU_REWRITES

aten = torch.ops.aten


def test_miopens_batch_norm_in_inference():
    x, numbers = torch.randn(2, 4, 5, 5), torch.rand(4, 4) + 0.5
    kernel = sw.compile(lambda x: aten.miopen_batch_norm(x, *numbers, False, 0.1, 1e-5)[0], (x,))
    torch.testing.assert_close(kernel(x), functional.batch_norm(x, *numbers[2:], *numbers[:2]))


def test_miopens_batch_norm_in_training_updates_its_statistics():
    def normalize(x, weight, bias, mean, variance):
        return aten.miopen_batch_norm(x, weight, bias, mean, variance, True, 0.1, 1e-5)[0]

    x, norm = torch.randn(2, 4, 5, 5, requires_grad=True), nn.BatchNorm2d(4)
    statistics = norm.running_mean.clone(), norm.running_var.clone()
    fast = torch.compile(normalize, backend="stridewise", options={"strict": True})
    results = fast(x, norm.weight, norm.bias, *statistics), norm(x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(statistics, (norm.running_mean, norm.running_var))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x.detach().sin()) for y in results))


def gates(cell, x, hidden):
    return x @ cell.weight_ih.T, hidden @ cell.weight_hh.T


def test_the_fused_lstm_cell_and_its_gradient():
    cell, (x, h, c, dh, dc) = nn.LSTMCell(6, 6), torch.randn(5, 3, 6).requires_grad_()

    def fused(x, h, c):
        return aten._thnn_fused_lstm_cell(*gates(cell, x, h), c, cell.bias_ih, cell.bias_hh)

    *state, saved = sw.compile(fused, (x, h, c))(x, h, c)
    torch.testing.assert_close(state, expected := cell(x, (h, c)))
    backward = GPU_REWRITES[aten._thnn_fused_lstm_cell_backward_impl.default]
    d_gates, *rest = backward(dh, dc, c, state[1], saved, True)
    wanted = torch.autograd.grad(expected, (x, c, cell.bias_ih), (dh, dc))
    torch.testing.assert_close((d_gates @ cell.weight_ih, *rest), wanted)


def test_the_fused_gru_cell_and_its_gradient():
    cell, (x, h, dy) = nn.GRUCell(6, 6), torch.randn(3, 3, 6).requires_grad_()

    def fused(x, h):
        return aten._thnn_fused_gru_cell(*gates(cell, x, h), h, cell.bias_ih, cell.bias_hh)

    state, saved = sw.compile(fused, (x, h))(x, h)
    torch.testing.assert_close(state, expected := cell(x, h))
    of_x, of_h, dh, *biases = GPU_REWRITES[aten._thnn_fused_gru_cell_backward.default](
        dy, saved, True
    )
    wanted = torch.autograd.grad(expected, (x, h, cell.bias_ih, cell.bias_hh), dy)
    torch.testing.assert_close((of_x @ cell.weight_ih, of_h @ cell.weight_hh + dh, *biases), wanted)


def test_cudnns_grids():
    def warp(x, theta):
        return aten.cudnn_grid_sampler(x, aten.cudnn_affine_grid_generator(theta, *x.shape))

    x, theta = torch.randn(2, 3, 5, 6), torch.randn(2, 2, 3)
    expected = functional.grid_sample(
        x, functional.affine_grid(theta, x.shape, True), align_corners=True
    )
    torch.testing.assert_close(sw.compile(warp, (x, theta))(x, theta), expected)


@pytest.mark.parametrize(
    ("on_a_gpu", "widened"),
    [
        (lambda x: aten._softmax(x, 1, True), lambda x: x.softmax(1)),
        (lambda x: aten.mm.dtype(x, x, torch.float32), lambda x: x @ x),
    ],
    ids=["softmax", "mm"],
)
def test_halves_with_results_in_f32(on_a_gpu, widened):
    x = torch.randn(8, 8).half()
    torch.testing.assert_close(sw.compile(on_a_gpu, (x,))(x), widened(x.float()))
