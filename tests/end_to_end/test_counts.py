"""Sizes that depend on the data."""

import pytest
import torch
from support.checks import DEVICES
from torch.testing import assert_close

import stridewise as sw

ONE = torch.zeros(5, 4).index_fill(0, torch.tensor(2), 3)
INPUTS = torch.randn(5, 4), torch.zeros(5, 4), ONE, ONE[2:3], torch.randn(700, 4)


def selecting(x):
    positive, y = x[x > 0], x.clone()
    y[x > 0] = positive.cumsum(0)
    return y, torch.cat([positive[positive > 1], x.flatten()[:1]]), positive.sum()


def rows(x):
    return x[x[:, 0] > 0].softmax(-1) @ torch.ones(4, 3), (x > 1).nonzero()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", [selecting, rows])
def test_any_count_from_an_example_with_none(function, device):
    shapes = ({0: torch.export.Dim.AUTO},)
    kernel = sw.compile(function, (torch.zeros(5, 4),), device=device, dynamic_shapes=shapes)
    for x in INPUTS if device == "cpu" else INPUTS[:3]:
        assert_close(kernel(x), function(x), rtol=1e-4, atol=1e-4)


def test_a_profile_and_a_bundle(tmp_path):
    kernel = sw.compile(rows, (INPUTS[0],))
    assert sw.profile(kernel).cases[0].error < 1e-6
    kernel.save(tmp_path / "m.swb")
    assert_close(sw.load(tmp_path / "m.swb")(ONE), rows(ONE))


def test_what_eager_refuses_at_no_elements_is_refused():
    kernel = sw.compile(lambda x: x[x > 0].max(), (ONE,))
    assert kernel(ONE) == 3
    with pytest.raises(sw.InvalidValueError, match="count0"):
        kernel(-ONE)


def test_a_branch_on_a_count_is_refused():
    with pytest.raises((sw.CompileError, sw.UnsupportedError)):
        sw.compile(lambda x: x + 1 if len(x[x > 0]) > 2 else x, (ONE,))
