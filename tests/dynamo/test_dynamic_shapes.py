import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from stridewise.passes.compiler import driver


@pytest.fixture
def compiles():
    """Those that the cache answers count too."""
    with mock.patch.object(driver, "compile_identified", wraps=driver.compile_identified) as calls:
        yield calls


def compiled(model, dynamic=True):
    return torch.compile(model, backend="stridewise", dynamic=dynamic, options={"strict": True})


def step(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), (x, *model.parameters()))


def test_training_compiles_once_for_all_sizes(compiles):
    model = nn.Sequential(nn.Conv1d(4, 6, 3, 2, 1, padding_mode="replicate"), nn.GroupNorm(1, 6))
    fast, exact = compiled(model), copy.deepcopy(model).double()
    for batch, length in (3, 21), (2, 70), (1, 9), (5, 2):
        x = torch.randn(batch, 4, length, requires_grad=True)
        found, wanted = step(fast, x), step(exact, x.double())
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4, check_dtype=False)
    assert compiles.call_count == 2


@pytest.mark.parametrize(("marked", "count"), [(True, 1), (False, 2)])
def test_marked_sizes_change_from_the_start_and_others_from_the_second(compiles, marked, count):
    fast = compiled(lambda x: functional.softmax(x, -1), None)
    for length in 5, 9, 33, 2:
        x = torch.randn(3, length)
        if marked and length == 5:
            torch._dynamo.mark_dynamic(x, 1)
        torch.testing.assert_close(fast(x), x.softmax(-1))
    assert compiles.call_count == count


def test_fixed_sizes_get_kernels_of_their_own_beside_a_program_for_all(compiles):
    model = nn.Linear(4, 6)
    with torch.no_grad():
        for dynamic, batch, count in (True, 3, 1), (True, 1, 1), (False, 5, 2):
            compiled(model, dynamic)(torch.randn(batch, 4))
            assert compiles.call_count == count


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x * 3,
        lambda x: x.squeeze(0).sum(0),
        lambda x: x / max(x.shape[0], 4),
    ],
)
def test_a_graph_serves_a_size_of_1_only_if_it_does_the_same_there(function):
    fast = compiled(function)
    for x in torch.randn(6, 3), torch.randn(1, 3):
        torch.testing.assert_close(fast(x), function(x))
