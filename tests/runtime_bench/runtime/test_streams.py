"""Calls on torch's stream, through the session that a real card gets."""

from ctypes import byref, c_uint64, c_void_p

import pytest
import torch
from support.checks import Function
from support.streams import on_the_stand_in
from torch import nn

import stridewise as sw
from stridewise.runtime_bench.runtime.kernel import _home_of

QUEUEING = {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel", "cuMemcpyAsync"}


@pytest.fixture(scope="module")
def model():
    """Its weights are packed at load, it has an arena, and its slice takes a spare buffer."""
    first, second = nn.Conv2d(3, 16, 3).half(), nn.Conv2d(16, 16, 1).half()
    model = Function(lambda x: second(first(x).relu()).flatten()[3:].softmax(0))
    model.layers = nn.ModuleList([first, second])
    return model, sw.compile(model, (image(),), target="cuda:sm_90").artifact


def image():
    return torch.randn(1, 3, 6, 6).half()


@pytest.fixture
def card(model):
    kernel = sw.Kernel(model[1])
    card = on_the_stand_in(kernel)
    x, out = card.on_card(image()), card.on_card(model[0](image()).detach().clone())

    def check():
        card.stand_in.raise_any_fault()
        torch.testing.assert_close(out, model[0](x), rtol=5e-3, atol=1e-5)
        x.copy_(image())

    card.kernel, card.call, card.check = kernel, lambda: kernel(x, out=out), check
    card.stand_in.calls.clear()
    return card


def test_a_call_only_queues_its_work(card):
    for _ in range(2):
        card.call()
        card.check()
    assert set(card.stand_in.calls) <= QUEUEING
    assert card.stand_in.calls["cuLaunchKernel"] >= 2 * 3


def test_weights_are_lent_once_to_each_further_stream(card):
    card.call()
    assert not card.lent
    card.stream = 7
    card.call()
    card.call()
    assert card.kernel.session._launcher._stream.value == 7
    assert len(card.lent) == len({tensor.data_ptr() for tensor in card.lent}) > 0


def test_a_captured_call_replays_on_new_data(card):
    driver, stream, graph = card.driver, c_void_p(7), c_void_p()
    card.stream, card.capturing, card.kernel.session.uses_graphs = 7, True, True
    driver.call("cuStreamBeginCapture", stream, 0)
    card.call()
    driver.call("cuStreamEndCapture", stream, byref(graph))
    with pytest.raises(AssertionError):
        card.check()
    executable = driver.made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
    for _ in range(2):
        driver.call("cuGraphLaunch", executable, stream)
        card.check()


def test_addresses_that_repeat_become_one_graph(card):
    session = card.kernel.session
    arena = session._allocate(session._arena_bytes)
    session.uses_graphs, session._allocate = True, lambda _: arena
    for _ in range(4):
        card.stand_in.calls.clear()
        card.call()
        card.check()
    assert card.stand_in.calls["cuGraphLaunch"] == 1
    assert "cuLaunchKernel" not in card.stand_in.calls
    session.close()
    assert card.stand_in.calls["cuGraphExecDestroy"] == 1


def test_a_failed_check_is_an_assertion_on_the_card():
    kernel = sw.compile(nn.Embedding(10, 4), (torch.tensor([1]),), target="cuda:sm_90")
    on_the_stand_in(kernel)
    kernel.session.raise_if_failed(torch.zeros(1, dtype=torch.int32))
    with pytest.raises(RuntimeError, match="axis 0 has size 10"):
        kernel.session.raise_if_failed(torch.ones(1, dtype=torch.int32))


def test_irees_runtime_gives_the_same_bits(model, monkeypatch):
    x, results = image(), []
    for launcher in "stream", "iree":
        monkeypatch.setenv("STRIDEWISE_CUDA_LAUNCHER", launcher)
        results.append(sw.Kernel(model[1], "cuda-sim")(x))
    assert torch.equal(*results)


def test_a_number_on_the_host_does_not_bring_the_results_there():
    assert _home_of([torch.tensor(2.0), torch.empty(3, device="meta")]).type == "meta"
    assert _home_of([torch.empty(3), torch.empty(3, device="meta")]).type == "cpu"
