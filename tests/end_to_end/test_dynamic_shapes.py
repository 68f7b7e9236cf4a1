import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.checks import DEVICES, Function, invoke
from support.dynamic_convolutions import changing_convolution_faults_by_seed
from support.dynamic_graphs import outcomes
from torch import nn
from torch.export import Dim
from torch.nn import functional

import stridewise as sw
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, verify


class Mixed(nn.Module):
    """A kernel of each family."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 8, 3, 2, 1), nn.ConvTranspose2d(8, 8, 3, 1, 1)
        self.norm, self.project = nn.GroupNorm(2, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = functional.max_pool2d(self.norm(self.down(x)).relu(), 3, 2, 1)
        x = self.up(functional.interpolate(x, scale_factor=2.0, mode="bilinear"))
        tokens = self.project(x.flatten(2).mT)[:, None]
        return functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)


def assert_right(kernel, model, *args):
    wide = {name: tensor.double() for name, tensor in model.state_dict().items()}
    expected = torch.func.functional_call(model, wide, tuple(x.double() for x in args))
    assert verify([kernel(*args)], [expected], MODEL_TOLERANCE).fault is None


@pytest.mark.parametrize("device", DEVICES)
def test_one_program_is_right_at_any_size(device):
    torch.manual_seed(0)
    model, shapes = Mixed(), (dict.fromkeys((0, 2, 3), Dim.AUTO),)
    kernel = sw.compile(model, (torch.randn(2, 3, 12, 10),), device=device, dynamic_shapes=shapes)

    @settings(max_examples=6 if device == "cuda-sim" else 25)
    @given(st.integers(1, 3), st.integers(1, 37), st.integers(1, 21))
    @example(1, 1, 1)
    def check(batch, height, width):
        assert_right(kernel, model, torch.randn(batch, 3, height, width))

    check()


def test_a_channels_last_example_allows_sizes_of_1():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1), nn.GroupNorm(1, 4), nn.AdaptiveAvgPool2d(1))
    x = torch.randn(2, 3, 6, 5).contiguous(memory_format=torch.channels_last)
    kernel = sw.compile(model, (x,), dynamic_shapes=(dict.fromkeys((0, 2, 3), Dim.AUTO),))
    assert_right(kernel, model, torch.randn(1, 3, 1, 1))


@pytest.mark.parametrize("seed", [2, 4])
def test_a_random_graph_is_right_at_other_sizes(seed):
    found = list(outcomes(seed, "cpu"))
    assert None in found and set(found) <= {None, "refused"}


def test_a_random_convolution_is_right_at_other_sizes_under_any_schedule():
    assert not changing_convolution_faults_by_seed("cpu", range(1, 3))


@pytest.fixture(scope="module")
def ranged():
    batch, half = Dim("batch", max=8), Dim("half", min=3, max=20)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU())
    shapes = ({0: batch, 2: 2 * half},)
    return model, sw.compile(model, (torch.randn(2, 2, 10),), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((9, 2, 10), "axis 0 must be from 1 to 8"),
        ((2, 2, 42), "axis 2 must be from 6 to 40"),
        ((2, 2, 11), r"axis 2 must be 2\*half"),
        ((2, 3, 10), "axis 1 must be 2"),
        ((2, 10), "needs 3 axes"),
    ],
)
def test_a_call_outside_the_ranges_names_the_axis(ranged, shape, reason):
    with pytest.raises(sw.InvalidValueError, match=reason):
        ranged[1](torch.randn(shape))


def test_bundles_keep_the_ranges_and_weights_when_rebuilt(ranged, tmp_path):
    (model, kernel), first, second = ranged, tmp_path / "first.swb", tmp_path / "second.swb"
    kernel.save(first)
    assert invoke("compile", first, "--output", second, "--no-winograd").exit_code == 0
    for loaded in map(sw.load, (first, second)):
        assert_right(loaded, model, torch.randn(1, 2, 40))
        with pytest.raises(sw.InvalidValueError, match="from 1 to 8"):
            loaded(torch.randn(9, 2, 10))


def test_a_profile_has_the_ranges_and_the_sizes_that_it_timed(ranged, tmp_path):
    sw.profile(ranged[1], (torch.randn(5, 2, 14),)).save(tmp_path / "run.swp")
    (case,) = sw.Profile.load(tmp_path / "run.swp").cases
    found = [(size.name, size.example, size.low, size.high) for size in case.sizes]
    assert (case.status, found) == ("ok", [("batch", 5, 1, 8), ("half", 7, 3, 20)])


def test_a_branch_on_a_size_is_not_taken_for_all():
    model = Function(lambda x: x + 1 if x.shape[0] > 4 else x - 1)
    kernel = sw.compile(model, (torch.randn(6),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert_right(kernel, model, torch.randn(9))
    with pytest.raises(sw.InvalidValueError, match="axis 0"):
        kernel(torch.randn(3))


@pytest.mark.parametrize(
    "function", [lambda x: x * 2 if x.shape[0] == 1 else x + 1, lambda x: x.squeeze(0) + 1]
)
def test_a_model_that_differs_at_a_size_of_1_refuses_it(function):
    model = Function(function)
    kernel = sw.compile(model, (torch.randn(6, 2),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert_right(kernel, model, torch.randn(2, 2))
    with pytest.raises(sw.InvalidValueError, match="axis 0"):
        kernel(torch.randn(1, 2))


def test_a_gpu_without_64_bit_integers_compiles_a_norm_of_a_strided_size():
    model = nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.GroupNorm(2, 4))
    shapes = (dict.fromkeys((2, 3), Dim.AUTO),)
    kernel = sw.compile(
        model, (torch.randn(2, 4, 9, 7),), target="vulkan:generic", dynamic_shapes=shapes
    )
    assert kernel.dispatches
