"""Reductions, scans and norms in each of the ways that they are launched, against float64."""

import pytest
import torch
from support.checks import DEVICES, Function
from torch.nn import functional

import stridewise as sw
from stridewise.runtime_bench.measure.verification import verify

aten = torch.ops.aten


def checked(function, *args, device="cpu"):
    kernel = sw.compile(Function(function), args, device=device)
    wide = [arg.double() if arg.is_floating_point() else arg for arg in args]
    for number, (ours, right) in enumerate(zip(kernel(*args), function(*wide), strict=True)):
        assert verify([ours], [right]).fault is None, number
    return kernel


def images(*shape, channels_last=False, mean=3):
    x = torch.randn(shape) + mean
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


@pytest.mark.parametrize("device", DEVICES)
def test_reductions_along_rows_and_columns_whole_and_in_chunks(device):
    def reductions(small, long):
        whole = small.sum(1), small.amax((0, 2)), small.argmin(2), small.softmax(1), small.cumsum(0)
        chunked = long.mean(0), *torch.var_mean(long), long.flatten().log_softmax(0), long.argmax()
        return *whole, *chunked, long.cumsum(0), (small > 3).sum(2), *small.sort(2, True)

    checked(reductions, images(3, 70, 21), images(13999, 5), device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_norms_and_their_gradients(device, channels_last):
    def norms(x, dy, w, b, last):
        y, mean, rstd = aten.native_group_norm(
            x.contiguous(memory_format=form), w, b, 2, 12, 27 * 29, 4, 1e-5
        )
        group = aten.native_group_norm_backward(dy, x, mean, rstd, w, 2, 12, 27 * 29, 4, [True] * 3)
        z, mean, rstd = aten._native_batch_norm_legit(x, w, b, True, 0.1, 1e-5)
        batch = aten.native_batch_norm_backward(
            dy, x, w, None, None, mean, rstd, True, 1e-5, [True] * 3
        )
        u, mean, rstd = aten.native_layer_norm(x, [29], last, last, 1e-5)
        layer = aten.native_layer_norm_backward(dy, x, [29], mean, rstd, last, last, [True] * 3)
        return functional.silu(y), z, u, *group, *batch, *layer, functional.rms_norm(x, [29], last)

    form = torch.channels_last if channels_last else torch.contiguous_format
    x, dy = (images(2, 12, 27, 29, channels_last=channels_last, mean=mean) for mean in (3, 0))
    checked(norms, x, dy, torch.randn(12), torch.randn(12), torch.randn(29), device=device)


def test_a_norm_takes_its_casts_and_its_activation():
    def block(x, w):
        wide = x.float()
        by_hand = w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return by_hand, functional.silu(functional.group_norm(x, 2))

    kernel = checked(block, images(2, 8, 6, 64).half(), torch.randn(64).half())
    assert [each.name.split("_")[0] for each in kernel.dispatches] == ["mean", "group"]


def test_long_sums_stay_near_float64():
    x = torch.randn(3_000_001) + 100
    total, variance, running = sw.compile(
        Function(lambda x: (x.sum(), x.var(), x.cumsum(0))), (x,)
    )(x)
    torch.testing.assert_close(total.double(), x.double().sum(), rtol=2e-7, atol=0)
    torch.testing.assert_close(variance.double(), x.double().var(), rtol=1e-6, atol=0)
    torch.testing.assert_close(running.double(), x.double().cumsum(0), rtol=3e-7, atol=0)


@pytest.mark.parametrize("channels_last", [False, True])
def test_halves_in_vectors_on_the_simulated_card(channels_last):
    def norms(x, w):
        batch = functional.batch_norm(x, None, None, w, w, training=True)
        return functional.silu(functional.group_norm(x, 2, w)), batch, x.softmax(1), x.argmax(3)

    x = images(2, 16, 25, 24, channels_last=channels_last).half()
    checked(norms, x, torch.randn(16).half(), device="cuda-sim")


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_a_norm_of_a_norm_whole_and_in_chunks(device):
    def twice(x):
        y = functional.layer_norm(x, x.shape[1:]).relu()
        return functional.layer_norm(y, x.shape[1:]).softmax(1)

    checked(lambda *args: [*map(twice, args)], images(9, 40), images(1, 150_000), device=device)
