"""What inference graphs get: updates in place, frozen weights, and a cache above AOTAutograd."""

import copy
import logging
import warnings

import pytest
import torch
from support.decoders import Decoder
from torch import nn
from torch.testing import assert_close

import stridewise as sw
from stridewise.backend import FallbackWarning, recorded_calls


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="stridewise", dynamic=dynamic, options=options)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def restored(own_cache, caplog):
    """Returns whether a call, as in a new process, takes its graph from the cache."""

    def call(function, *args, dynamic=None):
        torch.compiler.reset()
        caplog.clear()
        with caplog.at_level(logging.INFO, "stridewise"):
            call.fast = compiled(function, dynamic)
            assert_close(call.fast(*args), function(*args))
        return "restored from the cache" in caplog.text

    return call


def misaligned(tensor):
    """As a safetensors file maps it."""
    memory = bytearray(tensor.nbytes + 3)
    moved = torch.frombuffer(memory, dtype=tensor.dtype, offset=3).view(tensor.shape)
    return moved.copy_(tensor)


def test_weights_are_read_where_they_lie_at_any_byte():
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(576, 512)
    )
    for parameter in model.eval().parameters():
        parameter.data = misaligned(parameter.data)
    fast, x = compiled(model), misaligned(torch.randn(1, 8, 8, 8))
    with warnings.catch_warnings():
        warnings.simplefilter("error", sw.CopyWarning)
        assert_close(fast(x), model(x))
        model[3].weight.data.add_(0.01)
        assert_close(fast(x), model(x))


def test_an_argument_that_is_copied_warns_once_and_is_a_row_of_the_profile():
    x = torch.randn(600, 600)
    kernel = sw.compile(lambda x: x * 2, (x,))
    with pytest.warns(sw.CopyWarning, match=r"'x' \(1.4 MiB\).*strides are \(1, 600\)") as caught:
        kernel(x.T), kernel(x.T)
    assert len(caught) == 1
    (case,) = sw.profile(kernel, (x.T,)).cases
    assert [row.dispatch.name for row in case.kernels][:1] == ["copy of argument 'x'"]
    assert case.kernels[0].timing and len(case.kernels) == 2


def test_a_cache_is_updated_in_place_and_only_where_it_changes():
    model = Decoder(length=4096)
    eager, fast, token = copy.deepcopy(model), compiled(model, strict=True), torch.tensor([[3]])
    for positions in [0], [1], [2, 3, 4]:
        given = token.expand(1, len(positions)).clone(), torch.tensor(positions)
        with recorded_calls() as calls:
            assert_close(fast(*given), eager(*given))
        others = (each for each in calls[0].kernel.dispatches if "attention" not in each.name)
        if len(positions) == 1:
            assert max(each.bytes for each in others) < model.layers[0].keys.nbytes / 4
    assert_close(model.state_dict(), eager.state_dict())


def test_updates_keep_their_order_around_ops_in_torch():
    def step(a, b):
        before = torch.linalg.det(a)
        a.mul_(2)
        b[0], a[1] = a[1].clone(), b[0].clone()
        return before + torch.linalg.det(b), a[0]

    ours, theirs = (given := torch.randn(2, 3, 3)).clone(), given.clone()
    with pytest.warns(FallbackWarning):
        results = compiled(step)(*(pair := [each.clone() for each in ours]))
    assert_close((results, pair), (step(*theirs), list(theirs)))
    assert results[1].data_ptr() == pair[0].data_ptr()


def test_frozen_weights_are_constants_of_each_module():
    def new():
        return nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()

    first, second, x = new(), new(), torch.randn(1, 8, 9, 9)
    fast = compiled(lambda model, x: model(x), freeze=True)
    for model in first, second, first:
        with recorded_calls() as calls:
            assert_close(fast(model, x), model(x))
        assert len(calls[0].args) == len(calls[0].kernel.dispatches) == 1
    for _ in range(6):
        first.load_state_dict(new().state_dict())
        with recorded_calls() as calls:
            assert_close(fast(first, x), first(x))
    assert len(calls[0].args) > 1


def test_batch_norms_share_the_launches_of_their_scales():
    model = nn.Sequential(
        *(f(8) for _ in range(4) for f in (lambda n: nn.Conv2d(n, n, 1), nn.BatchNorm2d))
    )
    with recorded_calls() as calls:
        assert_close(compiled(model.eval())(x := torch.randn(1, 8, 6, 6)), model(x))
    assert sum(each.name.startswith("elementwise") for each in calls[0].kernel.dispatches) == 1


def test_a_warm_start_skips_aot_autograd_and_misses_on_any_difference(restored):
    scale, x = [2.0], torch.randn(4, 6)

    def function(x):
        return (x * scale[0] + torch.tensor([1.0, 2, 3, 4, 5, 6])) @ x.T, x[1:]

    assert [restored(function, x), restored(function, torch.randn(4, 6))] == [False, True]
    assert restored.fast(x)[1].data_ptr() == x[1].data_ptr()
    assert not restored(function, x.T.contiguous().T)
    with torch.autocast("cpu"):
        assert [restored(function, x), restored(function, x)] == [False, True]
    scale[0] = 3.0
    assert not restored(function, x)


def test_a_warm_start_keeps_dynamic_shapes_and_fallbacks(restored):
    def function(x):
        return torch.linalg.det(x[:2, :2]) + x.sum(0)[: len(x) // 2]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        assert not restored(function, torch.randn(8, 9), dynamic=True)
        assert restored(function, torch.randn(10, 12), dynamic=True)
        for shape in (5, 7), (30, 4), (64, 64):
            assert_close(restored.fast(x := torch.randn(shape)), function(x))


def test_a_graph_with_the_users_own_op_is_not_cached(restored):
    @torch.compiler.allow_in_graph
    def opaque(x):
        return x + offset[0]

    offset, x = [1], torch.ones(3)
    assert not restored(lambda x: opaque(x) * 2, x)
    offset[0] = 5
    assert not restored(lambda x: opaque(x) * 2, x)
