"""Calls on torch's stream, through the session that a real GPU gets."""

import subprocess

import pytest
import torch
from support.checks import Function
from torch import nn

import stridewise as sw
from stridewise.core import weights
from stridewise.core.dtypes import F32
from stridewise.core.spec import dense
from stridewise.runtime_bench.devices.streams import TorchStreams
from stridewise.runtime_bench.runtime.arguments import Parameter
from stridewise.runtime_bench.runtime.kernel import _home_of

QUEUEING = {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernelEx", "cuMemcpyAsync"}
QUEUEING |= {"cuLaunchKernel"}


@pytest.fixture(scope="module")
def model():
    """Its weights are packed at load, and it has an arena."""
    first, second = nn.Conv2d(3, 16, 3).half(), nn.Conv2d(16, 16, 1).half()
    model = Function(lambda x: second(first(x).relu()).flatten()[3:].softmax(0))
    model.layers = nn.ModuleList([first, second])
    return model, sw.compile(model, (image(),), target="cuda:sm_90").artifact


def image():
    return torch.randn(1, 3, 6, 6).half()


@pytest.fixture
def gpu(model, mock_cuda):
    gpu, kernel = mock_cuda, sw.Kernel(model[1])
    x, out = image(), model[0](image()).detach().clone()

    def check():
        gpu.mock.raise_any_fault()
        torch.testing.assert_close(out, model[0](x), rtol=5e-3, atol=1e-5)
        x.copy_(image())

    gpu.session, gpu.call, gpu.check = kernel.session, lambda: kernel(x, out=out), check
    gpu.mock.calls.clear()
    return gpu


def test_loading_and_calling_start_no_process(model, mock_cuda, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    x = image()
    for device in "cuda", "cuda-sim":
        result = sw.Kernel(model[1], device)(x)
        torch.testing.assert_close(result, model[0](x), rtol=5e-3, atol=1e-5)


def test_a_call_only_queues_its_work(gpu):
    for _ in range(2):
        gpu.call()
        gpu.check()
    assert set(gpu.mock.calls) <= QUEUEING
    assert gpu.mock.calls["cuLaunchKernelEx"] >= 2 * 3


def test_weights_are_lent_once_to_each_further_stream(gpu):
    gpu.call()
    assert not gpu.lent
    gpu.stream = gpu.mock.held_stream()
    gpu.call()
    gpu.call()
    assert len(gpu.mock.held[gpu.stream]) == 2 * len(gpu.session.manifest.dispatches)
    assert len(gpu.lent) == len({tensor.data_ptr() for tensor in gpu.lent}) > 0


def test_a_captured_call_replays_on_new_data(gpu):
    gpu.session.uses_graphs = True
    replay = TorchStreams(torch.device("cpu")).capture(gpu.call)
    with pytest.raises(AssertionError):
        gpu.check()
    for _ in range(2):
        replay()
        gpu.check()


def test_addresses_that_repeat_become_one_graph(gpu):
    arena = gpu.session.arena()
    gpu.session.uses_graphs, gpu.session.arena = True, lambda: arena
    for _ in range(4):
        gpu.mock.calls.clear()
        gpu.call()
        gpu.check()
    assert gpu.mock.calls["cuGraphLaunch"] == 1
    assert not {"cuLaunchKernel", "cuLaunchKernelEx"} & gpu.mock.calls.keys()
    gpu.session.close()
    assert gpu.mock.calls["cuGraphExecDestroy"] == 1


def test_a_failed_check_is_an_assertion_on_the_gpu(mock_cuda):
    kernel = sw.compile(nn.Embedding(10, 4), (torch.tensor([1]),), target="cuda:sm_90")
    kernel(torch.tensor([9]))
    with pytest.raises(RuntimeError, match="axis 0 has size 10") as raised:
        kernel(torch.tensor([10]))
    assert not isinstance(raised.value, sw.OutOfRangeError)


def test_a_float64_model_has_a_plan_too():
    layer, x = nn.Linear(8, 8).double(), torch.randn(4, 8).double()
    model = Function(lambda x: (y := layer(x), y.softmax(0) + layer.bias.exp()))
    model.layer = layer
    kernel = sw.compile(model, (x,), device="cuda-sim")
    assert kernel.artifact.manifest.plan.loading and kernel.session.is_capturable
    torch.testing.assert_close(kernel(x), model(x))


def test_weights_are_held_once_on_the_device():
    layers = [nn.Conv2d(32, 32, 3, padding=1, bias=False).half() for _ in range(12)]
    kernel = sw.compile(
        nn.Sequential(*layers), (torch.randn(1, 32, 8, 8).half(),), device="cuda-sim"
    )
    assert len(kernel.artifact.manifest.packed_weights) == len(layers)
    memory, each = kernel.session.mock.gpu.memory, layers[0].weight.nbytes
    assert (memory.nbytes, memory.peak_bytes) == (12 * each, 13 * each)


def test_a_weight_streams_in_pieces(monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK_BYTES", 1000)
    table, rows = nn.Embedding(300, 9), torch.tensor([0, 150, 299])
    kernel = sw.compile(table, (rows,), device="cuda-sim")
    assert kernel.session.mock.calls["cuMemcpyHtoDAsync"] == 11
    assert torch.equal(kernel(rows), table(rows))


def test_irees_runtime_gives_the_same_bits(model, monkeypatch):
    x, results = image(), []
    for launcher in "stream", "iree":
        monkeypatch.setenv("STRIDEWISE_CUDA_LAUNCHER", launcher)
        results.append(sw.Kernel(model[1], "cuda-sim")(x))
    assert torch.equal(*results)


def test_a_number_on_the_host_does_not_bring_the_results_there():
    assert _home_of([torch.tensor(2.0), torch.empty(3, device="meta")]).type == "meta"
    assert _home_of([torch.empty(3), torch.empty(3, device="meta")]).type == "cpu"


def test_a_number_on_the_host_reaches_a_gpu_without_a_copy():
    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            return function(*args, **(kwargs or {}))

    called, number = [], torch.tensor(2.5)
    with Recording():
        Parameter(dense("n", (), F32), "n", 16).conform(number, torch.device("meta"))
    assert "fill_" in called and "copy_" not in called


def test_under_nsight_each_launch_has_a_range_with_its_module(monkeypatch):
    ranges = []
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "injection.so")
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", ranges.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: ranges.append(None))
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)), torch.ones(5, 8)
    sw.compile(model, (x,), device="cuda-sim")(x)
    assert ranges == ["0", None, "1", None]
