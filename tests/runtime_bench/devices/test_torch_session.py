"""What the simulated card cannot show, since torch has no tensors on it: streams and clocks.

Here IREE's CPU driver and a made-up torch.cuda stand in. test_simulated_card.py runs real binaries.
"""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.errors import DeviceError
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.devices.gpu import torch_gpu, torch_trace
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.registry import device_at, device_name, present_gpu
from stridewise.runtime_bench.measure import profiling
from stridewise.runtime_bench.measure.timing import Effort

SIGNATURE = sw.ConvSignature((1, 3, 5, 5), (3, 3, 3, 3), padding=1, layout="NHWC")


class Stream(list):
    """Work that has been queued, and is done only when someone waits for it."""

    def synchronize(self):
        while self:
            self.pop(0)()


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: stream)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: stream.synchronize())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return stream


@pytest.fixture
def kernel(stream):
    kernel = sw.Kernel(compile_source(SIGNATURE, resolve_target("cpu"), Options(stock=True)))
    gpu = Gpu("local-sync", "stand-in", resolve_target("cuda"), 4096, torch.device("cpu"))
    kernel.device, kernel._session = (
        device_at("cuda"),
        torch_gpu.TorchGpuSession(kernel.artifact, gpu),
    )
    return kernel


def pretend(monkeypatch, hip=None, **card):
    card = SimpleNamespace(name="Card", multi_processor_count=7, L2_cache_size=2**20, **card)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", None if hip else "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)


def test_a_call_sees_what_torchs_stream_had_queued(kernel, stream):
    x, w = SIGNATURE.sample_args()
    late = torch.zeros_like(x)
    assert not kernel(late, w).any()
    stream.append(lambda: late.copy_(x))
    torch.testing.assert_close(kernel(late, w), SIGNATURE.baseline(x, w)())


def test_a_call_through_iree_refuses_to_be_captured(kernel, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(DeviceError, match="cannot capture"):
        kernel(*SIGNATURE.sample_args())


def test_timed_calls_rotate_through_more_than_the_cache(kernel, monkeypatch):
    inputs, seen = SIGNATURE.sample_args(), []
    monkeypatch.setattr(kernel.session, "run", lambda given, _: seen.append(given[0].data_ptr()))
    call = profiling.timed_call(kernel, inputs)
    for _ in range(50):
        call()
    assert (len(set(seen)) - 1) * sum(tensor.nbytes for tensor in inputs) >= 4096


@pytest.mark.parametrize("tf32", [False, True])
def test_measuring_gives_torch_our_tf32_and_deals_out_the_launches(kernel, monkeypatch, tf32):
    options = Options(tf32_convs=tf32, tf32_matmuls=tf32)
    kernel.session.manifest = replace(kernel.session.manifest, options=options)
    names, settings = [dispatch.name for dispatch in kernel.dispatches], []

    def trace(call, calls):
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        settings.append((cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark))
        return [("Memset (Device)", 9.0), *((n, i + 1.0) for i, n in enumerate(names))] * calls

    monkeypatch.setattr(torch_gpu, "trace_device", trace)
    monkeypatch.setattr(torch_trace, "trace_device", lambda call, calls: [("cudnn", 7.0)] * calls)
    inputs = SIGNATURE.sample_args()
    peers = {"eager": kernel.clock.peer_call(SIGNATURE.baseline, inputs)}
    case = profiling.measure(kernel, SIGNATURE, inputs, Effort(0.01), peers)
    assert (case.status, set(case.timings)) == ("ok", {"direct", "eager"})
    assert [k.median_us for k in case.kernels] == [i + 1.0 for i in range(len(names))]
    assert case.transfer_us > 0 and case.eager_kernels_us == 7
    assert settings == [(tf32, tf32, True)]
    assert torch.backends.cudnn.allow_tf32


def test_a_cuda_card_is_described_from_torch(monkeypatch):
    pretend(monkeypatch, major=9, minor=0, shared_memory_per_block_optin=200_000)
    target = present_gpu("auto", None)
    assert (target.name, target.processors) == ("cuda:sm_90", 7)
    assert target.shared_memory_bytes == 200_000
    assert device_at("cuda").find().torch_device == torch.device("cuda", 1)
    assert device_at("cuda://0").find().uri == "cuda://0"
    with pytest.raises(DeviceError, match="no device cuda://2"):
        device_at("cuda://2").find()


def test_ptx_runs_on_later_cards_only(monkeypatch):
    pretend(monkeypatch, major=8, minor=8)
    assert device_name(resolve_target("cuda:sm_75"), None) == "Card"
    with pytest.raises(DeviceError, match="compiled for cuda:sm_120, but Card is sm_8"):
        device_name(resolve_target("cuda:sm_120"), None)
    pretend(monkeypatch, major=7, minor=0)
    with pytest.raises(DeviceError, match="sm_75 or later"):
        device_name(resolve_target("cuda"), None)


def test_an_amd_card_runs_only_its_own_binaries(monkeypatch):
    pretend(monkeypatch, hip="7.0", gcnArchName="gfx942:sramecc+:xnack-")
    assert present_gpu("auto", None).name == "rocm:gfx942"
    with pytest.raises(DeviceError, match="Card is gfx942"):
        device_name(resolve_target("rocm:gfx90a"), None)
    with pytest.raises(DeviceError, match="no cuda device"):
        device_name(resolve_target("cuda"), None)
