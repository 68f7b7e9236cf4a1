"""The device `cuda` as a real GPU's user gets it, over the mock driver and a made-up torch.cuda.

Host tensors stand for the GPU's, so every line of ours runs, from the session to the clock.
"""

from contextlib import contextmanager, nullcontext
from ctypes import byref, c_uint64, c_void_p
from types import SimpleNamespace

import torch

from stridewise.passes.targets.cuda.targets import cuda_target
from stridewise.runtime_bench.devices import cuda_driver
from stridewise.runtime_bench.devices.cuda.device import CudaDevice
from stridewise.runtime_bench.devices.gpu import torch_gpu, torch_trace
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.simulated.mock_driver import MockDriver
from stridewise.runtime_bench.devices.simulated.simulated_gpu import (
    Memory,
    SimulatedGpu,
    host_bytes,
    readable_bytes,
)


class HostMemory(Memory):
    """A tensor is the GPU's once its address has been asked for."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def note(self, tensor, address_of=torch.Tensor.data_ptr):
        self.sizes.pop(address := address_of(tensor), None)
        # torch's allocations are multiples of 64 bytes.
        self.sizes[address] = readable_bytes(tensor.nbytes)
        return address

    def onward(self, address):
        ends = (at + n for at, n in reversed(self.sizes.items()) if at <= address < at + n)
        return host_bytes(address, next(ends) - address)


def pretend_cuda(patch, arch="sm_90", bind=MockDriver.driver):
    """`patch` sets an attribute. Returns the mock, the driver, and torch's state of streams."""
    mock = MockDriver(SimulatedGpu(cuda_target(arch), memory := HostMemory()))
    state = SimpleNamespace(mock=mock, driver=bind(mock), stream=0, lent=[], held=[], graphs=0)
    gpu = Gpu("cuda://0", "Mock", cuda_target(arch), 1, torch.device("cpu"))

    def synchronize(*_):
        mock.raise_any_fault()

    class Stream:
        def __init__(self, _=None):
            self.cuda_stream = state.driver.made("cuStreamCreate", 1).value

        def wait_stream(self, other):
            pass

    @contextmanager
    def on_stream(stream):
        before, state.stream = state.stream, stream.cuda_stream
        try:
            yield
        finally:
            state.stream = before

    class Graph:
        def replay(self):
            state.graphs += 1
            state.driver.call("cuGraphLaunch", self.handle, c_void_p(0))

    @contextmanager
    def capture(graph, stream):
        with on_stream(stream):
            state.driver.call("cuStreamBeginCapture", handle := c_void_p(state.stream), 0)
            yield
            state.driver.call("cuStreamEndCapture", handle, byref(made := c_void_p()))
        graph.handle = state.driver.made("cuGraphInstantiateWithFlags", made, c_uint64(0))

    def keeping(allocate):
        """As a graph's own pool does."""

        def allocating(*args, **options):
            tensor = allocate(*args, **options)
            state.held += [tensor] * bool(mock.capturing)
            return tensor

        return allocating

    def trace(call, calls):
        mock.gpu.launches.clear()
        call()
        return [(name, 2.0) for name, _ in mock.gpu.launches or [("torch's kernel", 0)]] * calls

    patch(CudaDevice, "find", lambda self: gpu)
    patch(cuda_driver, "installed_driver", lambda index: state.driver)
    patch(torch._C, "_cuda_getCurrentRawStream", lambda index: state.stream)
    patch(torch.Tensor, "data_ptr", lambda tensor: memory.note(tensor))
    patch(torch.Tensor, "record_stream", lambda tensor, stream: state.lent.append(tensor))
    for name in "empty", "empty_strided":
        patch(torch, name, keeping(getattr(torch, name)))
    for module in torch_gpu, torch_trace:
        patch(module, "trace_device", trace)
    for name, value in {
        "is_current_stream_capturing": lambda: state.stream in mock.capturing,
        "current_stream": lambda _=None: SimpleNamespace(synchronize=synchronize),
        "synchronize": synchronize,
        "device": lambda _: nullcontext(),
        "_sleep": lambda cycles: None,
        "Stream": Stream,
        "stream": on_stream,
        "CUDAGraph": Graph,
        "graph": capture,
    }.items():
        patch(torch.cuda, name, value)
    return state
